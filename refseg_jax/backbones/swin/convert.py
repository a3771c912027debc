"""Conversion of Swin checkpoints."""

from typing import Any

import numpy as np

from ...errors import UserError
from ...io.tensors import Renames, Tensors, count_layers, require_tensor
from .config import SwinConfig

SWIN_RENAMES: Renames = [  # to Microsoft's names, which PolyFormer and GLIP use
    (r"^patch_embedding", "patch_embed.proj"),
    (r"^patch_norm", "patch_embed.norm"),
    (r"^merge(\d+)", r"layers.\1.downsample"),
    (r"^(stage\w+)\.attention_norm", r"\1.norm1"),
    (r"^(stage\w+)\.mlp_norm", r"\1.norm2"),
    (r"^(stage\w+)\.fc", r"\1.mlp.fc"),
    (r"^(stage\w+)\.attention\.qkv", r"\1.attn.qkv"),
    (r"^(stage\w+)\.attention\.out", r"\1.attn.proj"),
    (r"^(stage\w+)\.attention\.offsets", r"\1.attn.relative_position_bias_table"),
    (r"^stage(\d+)_block(\d+)", r"layers.\1.blocks.\2"),
]
HUB_RENAMES: Renames = [  # to the names in transformers
    *SWIN_RENAMES,
    (r"^patch_embed\.proj", "embeddings.patch_embeddings.projection"),
    (r"^patch_embed\.norm", "embeddings.norm"),
    (r"^layers", "encoder.layers"),
    (r"\.norm1", ".layernorm_before"),
    (r"\.norm2", ".layernorm_after"),
    (r"\.mlp\.fc1", ".intermediate.dense"),
    (r"\.mlp\.fc2", ".output.dense"),
    (r"\.attn\.proj", ".attention.output.dense"),
    (r"\.attn\.", ".attention.self."),
]


def infer_swin_settings(tensors: Tensors, prefix: str, origin: object) -> dict[str, Any]:
    """Return the `SwinConfig` values of the Swin that `tensors` hold under `prefix`, with Microsoft's names.

    `origin` names the checkpoint in error messages.
    """
    width, _, patch_size, _ = require_tensor(tensors, f"{prefix}patch_embed.proj.weight", origin, ndim=4).shape
    stage_count = count_layers(tensors, f"{prefix}layers.")
    stage_prefixes = [f"{prefix}layers.{stage}.blocks." for stage in range(stage_count)]
    bias_tables = [  # each [(2 · window − 1)², heads]
        require_tensor(tensors, f"{stage_prefix}0.attn.relative_position_bias_table", origin, ndim=2)
        for stage_prefix in stage_prefixes
    ]
    mlp_width = len(require_tensor(tensors, f"{stage_prefixes[0]}0.mlp.fc1.weight", origin, ndim=2))
    return {
        "patch_size": patch_size,
        "width": width,
        "depths": [count_layers(tensors, stage_prefix) for stage_prefix in stage_prefixes],
        "heads": [table.shape[1] for table in bias_tables],
        "window": (round(len(bias_tables[0]) ** 0.5) + 1) // 2,
        "mlp_ratio": mlp_width / width,
    }


def convert_swin_config(hub_config: dict[str, Any]) -> SwinConfig:
    """Convert the content of a transformers `config.json`."""
    if hub_config.get("use_absolute_embeddings"):
        raise UserError("Swin with use_absolute_embeddings=true is not supported")
    return SwinConfig(
        patch_size=hub_config["patch_size"],
        width=hub_config["embed_dim"],
        depths=tuple(hub_config["depths"]),
        heads=tuple(hub_config["num_heads"]),
        window=hub_config["window_size"],
        mlp_ratio=hub_config["mlp_ratio"],
    )


def concatenate_qkv(tensors: Tensors, origin: str) -> Tensors:
    """Return a fused "qkv" tensor for each set of separate query, key and value `tensors` in transformers' layout."""
    fused_tensors = {}
    for name in tensors:
        if ".query." in name:
            part_names = [name.replace(".query.", f".{part}.") for part in ("query", "key", "value")]
            parts = [require_tensor(tensors, part_name, origin) for part_name in part_names]
            fused_tensors[name.replace(".query.", ".qkv.")] = np.concatenate(parts)
    return fused_tensors
