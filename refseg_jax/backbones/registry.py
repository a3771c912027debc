"""Builds a backbone's module from its config, and loads its pretrained sizes and weights from the Hugging Face Hub."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn

from ..config.settings import inherit_settings, parse_settings
from ..errors import UserError, wrap_corruption_errors
from ..io import hub
from ..io.files import read_json
from ..io.safetensors_file import read_safetensors
from ..io.tensors import LEAF_RENAMES, Renames, Tensors, fill_parameters
from ..io.torch_file import read_torch_file
from .base import BackboneConfig, VisionBackboneConfig
from .bert.convert import BERT_RENAMES, convert_bert_config
from .bert.model import Bert
from .configs import (
    TEXT_CONFIG_TYPES,
    VISION_CONFIG_TYPES,
    BertConfig,
    ResNetConfig,
    SiglipTextConfig,
    SwinConfig,
    VitBackboneConfig,
)
from .resnet.convert import RESNET_RENAMES, convert_resnet_config
from .resnet.model import ResNet
from .swin.convert import HUB_RENAMES, concatenate_qkv, convert_swin_config
from .swin.model import Swin
from .vit import convert as vit
from .vit.backbones import SiglipTextBackbone, VitBackbone


class Converter(NamedTuple):
    """How to convert one kind of Hugging Face checkpoint."""

    convert_config: Callable[[dict[str, Any]], Any]  # from the content of its config.json
    renames: Renames  # from this package's parameter names to the checkpoint's
    derive_tensors: Callable[[Tensors, str], Tensors] | None = None  # those that renaming alone cannot supply


class Backbone(NamedTuple):
    """A backbone's Flax module, and the checkpoints that it can load."""

    module_type: Callable[..., nn.Module]
    converters: Mapping[str, Converter]  # by the `model_type` in a Hugging Face config.json


BACKBONES: dict[type, Backbone] = {
    SwinConfig: Backbone(Swin, {"swin": Converter(convert_swin_config, HUB_RENAMES, concatenate_qkv)}),
    ResNetConfig: Backbone(ResNet, {"resnet": Converter(convert_resnet_config, RESNET_RENAMES)}),
    VitBackboneConfig: Backbone(
        VitBackbone,
        {
            "siglip": Converter(
                vit.convert_siglip_vision_config, vit.SIGLIP_VISION_RENAMES, vit.extract_value_projection
            ),
            "dinov2": Converter(vit.convert_dinov2_config, vit.DINOV2_RENAMES, vit.squeeze_embeddings),
        },
    ),
    BertConfig: Backbone(
        Bert, dict.fromkeys(("bert", "roberta", "xlm-roberta"), Converter(convert_bert_config, BERT_RENAMES))
    ),
    SiglipTextConfig: Backbone(
        SiglipTextBackbone, {"siglip": Converter(vit.convert_siglip_text_config, vit.SIGLIP_TEXT_RENAMES)}
    ),
}


def build_backbone(config: BackboneConfig, **options: Any) -> Any:
    """Return the Flax module that `config` describes. `options` are that module's other attributes."""
    return BACKBONES[type(config)].module_type(config, **options)


def load_pretrained_config[Config: BackboneConfig](config: Config) -> Config:
    """Return `config` with the sizes of the model that `config.pretrained` names."""
    origin, hub_config = f"the config.json of {config.pretrained}", _read_hub_config(config)
    with wrap_corruption_errors(origin):
        values = dataclasses.asdict(_get_converter(config, hub_config.get("model_type")).convert_config(hub_config))
    pretrained_config = parse_settings(type(config), values | {"pretrained": config.pretrained}, origin)
    if inherit_settings(config, pretrained_config) != pretrained_config:
        raise UserError(f"the config contradicts the sizes of {config.pretrained}, which are {pretrained_config}")
    return pretrained_config


def load_pretrained_parameters(config: BackboneConfig, shapes: Any) -> Any:
    """Return the weights of the model that `config.pretrained` names, as a tree with the structure of `shapes`."""
    source, converter = config.pretrained, _get_converter(config, _read_hub_config(config).get("model_type"))
    path = hub.find_file(source, "model.safetensors")
    checkpoint = read_safetensors(path) if path else read_torch_file(hub.fetch_file(source, "pytorch_model.bin"))
    tensors = {_normalize_tensor_name(name, config): tensor for name, tensor in checkpoint.items()}
    if converter.derive_tensors:
        tensors |= converter.derive_tensors(tensors, source)
    return fill_parameters(shapes, tensors, source, [*converter.renames, *LEAF_RENAMES])


def _read_hub_config(config: BackboneConfig) -> dict[str, Any]:
    return read_json(hub.fetch_file(config.pretrained, "config.json"))


def _get_converter(config: BackboneConfig, model_type: Any) -> Converter:
    converters = BACKBONES[type(config)].converters
    if model_type in converters:
        return converters[model_type]
    if not converters:
        raise UserError(f"cannot load {config.pretrained}: the backbone was registered without converters")
    message = f"{config.pretrained} is a {model_type} model, not {' or '.join(converters)}"
    is_vision = isinstance(config, VisionBackboneConfig)
    for name, config_type in (VISION_CONFIG_TYPES if is_vision else TEXT_CONFIG_TYPES).items():
        if model_type in BACKBONES[config_type].converters:
            message += f": add --config.model.{'vision' if is_vision else 'text'}.name={name}"
    raise UserError(message)


def _normalize_tensor_name(name: str, config: BackboneConfig) -> str:
    """Remove the prefix that a task head adds, and replace TensorFlow's names of a layer norm's parameters."""
    name = re.sub(rf"^({'|'.join(BACKBONES[type(config)].converters)})\.", "", name)
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
