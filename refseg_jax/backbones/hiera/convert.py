"""Conversion of transformers' Hiera checkpoints. Shapes follow from the config, so the network is not traced."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...config.settings import parse_settings
from ...io.hub_config import check_fixed_options, rename_options
from ...io.tensors import TensorReader
from .config import PATCH_SIZE, PATCH_STRIDE, BlockSpec, HieraConfig

_CONFIG_KEYS = {
    "widths": "embed_dim_per_stage",
    "depths": "blocks_per_stage",
    "heads": "num_attention_heads_per_stage",
    "windows": "window_size_per_stage",
    "global_blocks": "global_attention_blocks",
    "position_grid": "window_positional_embedding_background_size",
    "mlp_ratio": "mlp_ratio",
    "epsilon": "layer_norm_eps",
}


def convert_hiera_config(section: Mapping[str, Any], origin: object) -> HieraConfig:
    """Convert the JSON form of transformers' `Sam2HieraDetConfig`."""
    config = parse_settings(HieraConfig, rename_options(section, _CONFIG_KEYS), str(origin))
    fixed_options = {
        "hidden_act": "gelu",
        "patch_stride": [PATCH_STRIDE] * 2,
        "patch_padding": [PATCH_SIZE // 2] * 2,
        "query_stride": [2, 2],
        "num_query_pool_stages": len(config.depths) - 1,
    }
    check_fixed_options(section, fixed_options, origin)
    return config


def convert_hiera_params(config: HieraConfig, reader: TensorReader) -> dict[str, Any]:
    """Return the parameters of `Hiera(config)`. The kernels are views of the checkpoint's tensors."""
    width, window = config.widths[0], config.windows[0]

    def read_embedding(name: str, *grid: int) -> np.ndarray:
        return np.ascontiguousarray(reader.read_tensor(name, 1, width, *grid)[0].transpose(1, 2, 0))

    return {
        "patch_embedding": reader.read_layer("patch_embed.projection", width, 3, PATCH_SIZE, PATCH_SIZE),
        "position_embedding": {
            "global_embedding": read_embedding("pos_embed", *config.position_grid),
            "window_embedding": read_embedding("pos_embed_window", window, window),
        },
        **{
            f"block{index}": _convert_block(spec, reader.with_prefix(f"blocks.{index}"))
            for index, spec in enumerate(config.blocks)
        },
    }


def _convert_block(spec: BlockSpec, reader: TensorReader) -> dict[str, Any]:
    qkv = reader.read_layer("attn.qkv", 3 * spec.width, spec.input_width)
    attention = {
        name: {leaf: np.split(tensor, 3)[index] for leaf, tensor in qkv.items()}
        for index, name in enumerate(("query", "key", "value"))
    }
    params = {
        "attention_norm": reader.read_norm("layer_norm1", spec.input_width),
        "attention": attention | {"out": reader.read_layer("attn.proj", spec.width, spec.width)},
        "mlp_norm": reader.read_norm("layer_norm2", spec.width),
        "fc1": reader.read_layer("mlp.proj_in", spec.mlp_width, spec.width),
        "fc2": reader.read_layer("mlp.proj_out", spec.width, spec.mlp_width),
    }
    if spec.downsample:
        params["shortcut"] = reader.read_layer("proj", spec.width, spec.input_width)
    return params
