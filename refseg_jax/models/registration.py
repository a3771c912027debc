"""`register_model`, which adds a loss, a model or a vision backbone from outside the package."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from ..backbones.base import VisionBackboneConfig
from ..backbones.configs import VISION_CONFIG_TYPES
from ..backbones.registry import BACKBONES, Backbone, Converter
from ..backbones.vision import VisionBackbone
from ..config.settings import Settings
from ..data.loader import Batch
from ..errors import UserError
from .base import ModelConfig
from .custom_code import BACKBONE_KEY, CUSTOM_CODE, LOSS_KEY, MODEL_KEY
from .modules import GroundingModule
from .registry import ARCHITECTURES, Architecture, import_entry_point


def register_model(
    name: str,
    *,
    loss: Callable[[Any, Batch], Any] | None = None,
    module: type | None = None,
    config: type | None = None,
    processor: type | None = None,
    converters: Mapping[str, Converter] | None = None,
) -> str:
    """Give a name to your own loss, model or vision backbone, by which a config selects it.

    Pass either `loss` or `module`. Registering a name again replaces its code, so a notebook cell can be run again.
    A model that differs only in its loss loads without that code. A custom model or backbone must be registered in
    each process that loads it. The guide to extending the package has an example of each.

    Args:
        name: Letters, digits, underscores and hyphens.
        loss: A function `loss(module, batch)`, which `train.loss` selects. It gets the model's Flax module, bound to
            the parameters, and returns a scalar, or a dict of scalars to log whose "loss" is minimized.
        module: A subclass of `GroundingModule`, such as one of `PolyFormer`, which `model.name` selects; or a subclass
            of `VisionBackbone`, which `model.vision.name` selects.
        config: The frozen dataclass of the module's settings, whose field `name` defaults to `name`. For a subclass of
            a registered model, the default has the settings of that model.
        processor: The class that converts examples to a model's arrays, and its outputs to predictions. For a subclass
            of a registered model, the default is that model's.
        converters: For a backbone with `pretrained` weights, a `Converter` by the `model_type` of their config.json.

    Returns:
        `name`, to assign to the config key.

    Raises:
        UserError: If `name` is that of a built-in model or backbone, or an argument is invalid.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[\w-]+", name):
        raise UserError(f"name must consist of letters, digits, underscores and hyphens, got {name!r:.80}")
    if callable(loss) and not (module or config or processor or converters):
        CUSTOM_CODE[LOSS_KEY, name] = loss
    elif _is_subclass(module, GroundingModule) and not (loss or converters):
        _register_architecture(name, module, config, processor)
    elif _is_subclass(module, VisionBackbone) and not (loss or processor):
        _register_backbone(name, module, config, converters or {})
    else:
        raise UserError(
            "register_model takes a function as loss and nothing else; or a subclass of GroundingModule as module, "
            "with config and processor; or a subclass of VisionBackbone as module, with config and converters"
        )
    return name


def _register_architecture(name: str, module: Any, config_type: Any, processor: type | None) -> None:
    _check_not_builtin(MODEL_KEY, name, ARCHITECTURES)
    architectures = {import_entry_point(entry.module): entry for key, entry in ARCHITECTURES.items() if key != name}
    parent = next((architectures[base] for base in module.__mro__ if base in architectures), None)
    if parent:
        name_field = ("name", Literal[name], name)
        config_type = config_type or dataclasses.make_dataclass(
            f"{module.__name__}Config", [name_field], bases=(parent.config_type,), frozen=True
        )
    _check_config_type(name, config_type, ModelConfig)
    missing_fields = {"recipe", "text", *config_type.backbones} - {f.name for f in dataclasses.fields(config_type)}
    if missing_fields:
        raise UserError(f"config must have the field {min(missing_fields)}, which {config_type.__name__} lacks")
    processor_entry_point = processor or (parent and parent.processor)
    if not processor_entry_point:
        raise UserError(f"processor is required, because {module.__name__} is no subclass of a registered model")
    ARCHITECTURES[name] = Architecture(config_type, processor_entry_point, module)
    CUSTOM_CODE[MODEL_KEY, name] = module


def _register_backbone(name: str, module: Any, config_type: Any, converters: Mapping[str, Converter]) -> None:
    _check_not_builtin(BACKBONE_KEY, name, VISION_CONFIG_TYPES)
    _check_config_type(name, config_type, VisionBackboneConfig)
    VISION_CONFIG_TYPES[name] = config_type
    BACKBONES[config_type] = Backbone(module, converters)
    CUSTOM_CODE[BACKBONE_KEY, name] = module


def _is_subclass(value: object, base_class: type) -> bool:
    return isinstance(value, type) and issubclass(value, base_class)


def _check_not_builtin(key: str, name: str, registry: Mapping[str, Any]) -> None:
    if name in registry and (key, name) not in CUSTOM_CODE:
        raise UserError(f"{key}={name!r} is built in and cannot be replaced: choose another name")


def _check_config_type(name: str, config_type: Any, base_class: type[Settings]) -> None:
    # A subclass without the decorator inherits the fields of its base class, and so ignores its own.
    if not _is_subclass(config_type, base_class) or "__dataclass_fields__" not in vars(config_type):
        raise UserError(
            f"config must be a subclass of {base_class.__name__} with @dataclasses.dataclass(frozen=True), "
            f"got {config_type!r}"
        )
    if {field.name: field.default for field in dataclasses.fields(config_type)}.get("name") != name:
        raise UserError(f'{config_type.__name__} must declare the field `name: str = "{name}"`')
