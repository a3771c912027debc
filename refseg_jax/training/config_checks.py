"""Rejects the parts of a config that would have no effect on the run. This module does not import JAX."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict

from ..config.loading import get_config_module_name, read_config
from ..config.overrides import flatten_settings
from ..config.sections import LENGTH_CONFLICT_MESSAGE
from ..errors import UserError
from ..models.custom_code import CUSTOM_CODE

MODEL_PACKAGES = ("refseg_jax.models.", "refseg_jax.backbones.", "refseg_jax.layers.")
TRANSFORM_MODULES = ("flax.", "abc")  # Flax's transforms define subclasses of the modules that they wrap
# The settings that are checked in a config file, each with the keys whose override may disable it.
CHECKED_FILE_SETTINGS = {
    "optimizer.muon_factor": ("optimizer.name",),
    "optimizer.backbone_factor": ("train.frozen", "model.recipe.stage"),
    "train.min_steps": ("train.steps",),
}


def resolve_length_overrides(overrides: Mapping[str, str], train_values: Mapping[str, Any]) -> dict[str, str]:
    """Return `overrides`, extended so that `train.epochs` replaces the length in the config's `train_values`.

    `min_steps` is replaced only by fewer epochs than the config's, so that more epochs never give fewer steps.
    """
    if "train.epochs" not in overrides:
        return dict(overrides)
    if overrides.get("train.steps", "0") != "0":
        raise UserError(LENGTH_CONFLICT_MESSAGE)
    replacements = {"train.steps": "0"}
    with contextlib.suppress(ValueError):  # `parse_settings` reports text that is not a number
        if float(overrides["train.epochs"]) < train_values.get("epochs", 0):
            replacements["train.min_steps"] = "0"
    return replacements | dict(overrides)


def find_inactive_settings(config: Any) -> dict[str, str]:
    """Return why each setting that the `RunConfig` `config` does not read has no effect, by dotted key or prefix."""
    model, train = config.model, config.train
    reasons = {}
    if config.optimizer.name != "muon":
        reasons["optimizer.muon_factor"] = f"optimizer.name is {config.optimizer.name}"
    if set(model.backbones) <= set(config.frozen_modules):
        reasons["optimizer.backbone_factor"] = "no backbone is trained"
    if train.steps:
        reasons["train.min_steps"] = f"train.steps is {train.steps}"
    if not config.data.eval:
        reasons |= dict.fromkeys(("train.eval_", "train.early_stopping", "eval."), "data.eval is empty")
    if train.init_from:
        reasons |= {f"model.{name}.pretrained": "train.init_from supplies the weights" for name in model.backbones}
    else:
        reasons["train.keep"] = "train.init_from is empty"
    switches = {"recipe.contrast": (getattr(model.recipe, "contrast", None), "groups")}
    if not train.init_from:  # otherwise the source model may enable refinement
        switches["refinement"] = (getattr(model, "refinement", None), "passes")
    for section_name, (section, switch) in switches.items():
        if section and not getattr(section, switch):
            names = [field.name for field in dataclasses.fields(section) if field.name != switch]
            reasons |= {f"model.{section_name}.{name}": f"model.{section_name}.{switch} is 0" for name in names}
    return reasons


def check_settings_are_active(config: Any, keys: Iterable[str]) -> None:
    """Raise `UserError` if the `RunConfig` `config` does not read one of the dotted `keys`, unless it is disabled."""
    values = flatten_settings(dataclasses.asdict(config))
    reasons = find_inactive_settings(config)
    for key in keys:
        for prefix, reason in reasons.items():
            if key.startswith(prefix) and values[key] and values[key] != "none":
                raise UserError(f"{key}={values[key]!r} has no effect, because {reason}: remove it")


def select_checked_file_keys(file_keys: Iterable[str], overrides: Mapping[str, str]) -> list[str]:
    """Return the `file_keys` that must have an effect. `overrides` may disable a setting that a config file assigns."""
    return [
        key
        for key in file_keys
        if key in CHECKED_FILE_SETTINGS and overrides.keys().isdisjoint(CHECKED_FILE_SETTINGS[key])
    ]


def check_model_config_types(config: Any) -> None:
    """Raise `UserError` if the model config `config`, or a config inside it, is of an unregistered user class."""
    if getattr(config, "name", None) in {name for _, name in CUSTOM_CODE} and "name" in vars(type(config)):
        return
    if not type(config).__module__.startswith(MODEL_PACKAGES):
        raise _make_subclass_error(type(config))
    for field in dataclasses.fields(config):
        if dataclasses.is_dataclass(value := getattr(config, field.name)):
            check_model_config_types(value)


def read_checked_config(name: str, get_source: Callable[[bool], Any], overrides: Mapping[str, str]) -> ConfigDict:
    """Return `read_config(name, get_source)`, and reject the code in that file that the run would not use."""
    with reject_model_subclasses(name):
        config = read_config(name, get_source)
    values, module_name = flatten_settings(config.to_dict()), get_config_module_name(name)
    for (key, custom_name), code in CUSTOM_CODE.items():
        if code.__module__ == module_name and key not in overrides and (key, values.get(key)) not in CUSTOM_CODE:
            raise UserError(f"{name}: {custom_name!r} is registered, but has no effect until {key} selects it")
    return config


@contextlib.contextmanager
def reject_model_subclasses(config_name: str) -> Iterator[None]:
    """Raise `UserError` if the block, which loads `config_name`, subclasses a model's part and registers nothing."""
    existing_subclasses, existing_code = _find_model_subclasses(), dict(CUSTOM_CODE)
    yield
    if existing_code == CUSTOM_CODE and (new_subclasses := _find_model_subclasses() - existing_subclasses):
        raise UserError(f"{config_name}: {_make_subclass_error(min(new_subclasses, key=str))}")


def _get_direct_subclasses(base_class: type) -> list[type]:
    return type.__subclasses__(base_class)  # unlike `base_class.__subclasses__()`, this accepts a metaclass


def _find_model_subclasses() -> set[type]:
    """Return the direct subclasses of the imported model classes that the model packages do not refer to."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(MODEL_PACKAGES)]
    known_classes = {value for module in modules for value in vars(module).values() if isinstance(value, type)}
    return {
        subclass
        for known_class in known_classes
        if known_class.__module__.startswith(MODEL_PACKAGES)
        for subclass in _get_direct_subclasses(known_class)
        if subclass not in known_classes and not subclass.__module__.startswith(MODEL_PACKAGES + TRANSFORM_MODULES)
    }


def _make_subclass_error(subclass: type) -> UserError:
    return UserError(
        f"{subclass.__name__} is a subclass of {subclass.__bases__[0].__name__}, and would have no effect: a model is "
        "built from model.name and its settings alone. Give it a name with refseg_jax.register_model(), as "
        "docs/guides/extending.md shows"
    )
