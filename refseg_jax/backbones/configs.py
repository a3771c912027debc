"""The config types of the backbones that PolyFormer and PCAN accept. This module does not import JAX."""

from typing import Annotated, get_args

import pydantic

from ..config.custom_types import make_custom_serializer, make_custom_validator
from .bert.config import BertConfig
from .resnet.config import ResNetConfig
from .swin.config import SwinConfig
from .vit.config import SiglipTextConfig, VitBackboneConfig

__all__ = [
    "TEXT_CONFIG_TYPES",
    "VISION_CONFIG_TYPES",
    "BertConfig",
    "ResNetConfig",
    "SiglipTextConfig",
    "SwinConfig",
    "TextConfig",
    "VisionConfig",
    "VitBackboneConfig",
]


def _default_to_name(name: str) -> pydantic.BeforeValidator:
    """Return a validator that supplies the backbone's `name`, which a format 1 model directory may omit."""
    return pydantic.BeforeValidator(lambda values: {"name": name} | values if isinstance(values, dict) else values)


_AnyVisionConfig = SwinConfig | ResNetConfig | VitBackboneConfig
_AnyTextConfig = BertConfig | SiglipTextConfig
VISION_CONFIG_TYPES = {config_type.name: config_type for config_type in get_args(_AnyVisionConfig)}
TEXT_CONFIG_TYPES = {config_type.name: config_type for config_type in get_args(_AnyTextConfig)}
VisionConfig = Annotated[
    _AnyVisionConfig,
    pydantic.Field(discriminator="name"),
    make_custom_validator(_AnyVisionConfig, VISION_CONFIG_TYPES.copy, "vision backbone"),
    make_custom_serializer(_AnyVisionConfig),
    _default_to_name(SwinConfig.name),
]
TextConfig = Annotated[_AnyTextConfig, pydantic.Field(discriminator="name"), _default_to_name(BertConfig.name)]
