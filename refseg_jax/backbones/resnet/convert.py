"""Conversion of ResNet checkpoints."""

from typing import Any

from ...errors import UserError
from ...io.tensors import Renames
from .config import ResNetConfig

RESNET_RENAMES: Renames = [  # to the names in transformers
    (r"^stem", "embedder.embedder"),
    (r"^stage(\d+)_block(\d+)", r"encoder.stages.\1.layers.\2"),
    (r"\.unit(\d)", r".layer.\1"),
    (r"\.conv\.", ".convolution."),
    (r"\.fixed_scale", ".normalization.weight"),
    (r"\.fixed_bias", ".normalization.bias"),
    (r"\.fixed_(mean|var)", r".normalization.running_\1"),
]


def convert_resnet_config(hub_config: dict[str, Any]) -> ResNetConfig:
    """Convert the content of a transformers `config.json`."""
    has_other_strides = hub_config.get("downsample_in_first_stage") or hub_config.get("downsample_in_bottleneck")
    if hub_config["layer_type"] != "bottleneck" or has_other_strides:
        raise UserError(
            "only ResNets like microsoft/resnet-50 are supported: layer_type must be 'bottleneck', and "
            "downsample_in_first_stage and downsample_in_bottleneck must be false"
        )
    return ResNetConfig(
        stem_width=hub_config["embedding_size"],
        widths=tuple(hub_config["hidden_sizes"]),
        depths=tuple(hub_config["depths"]),
    )
