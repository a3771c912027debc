"""How transformers names the settings and the parameters of CLIP-style encoders and of DINOv2."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...errors import UserError
from ...io.tensors import Renames, Tensors, require_tensor
from ..base import IMAGENET_NORMALIZATION
from .config import SiglipTextConfig, VitBackboneConfig

SETTING_NAMES = {
    "hidden_size": "width",
    "num_hidden_layers": "layers",
    "num_attention_heads": "heads",
    "intermediate_size": "mlp_width",
    "hidden_act": "activation",
    "layer_norm_eps": "epsilon",
    "image_size": "image_size",
    "patch_size": "patch_size",
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_tokens",
}

_BLOCK_RENAMES: Renames = [
    (r"\.transformer\.layer(\d+)\.", r".encoder.layers.\1."),
    (r"(layers\.\d+)\.norm(\d)\.", r"\1.layer_norm\2."),
    (r"(layers\.\d+)\.attention\.(q)uery\.", r"\1.self_attn.\2_proj."),
    (r"(layers\.\d+)\.attention\.(k)ey\.", r"\1.self_attn.\2_proj."),
    (r"(layers\.\d+)\.attention\.(v)alue\.", r"\1.self_attn.\2_proj."),
    (r"(layers\.\d+)\.attention\.(out)\.", r"\1.self_attn.\2_proj."),
    (r"\.position_embedding$", ".embeddings.position_embedding.weight"),
]

# For a `Vit` named `vision` and a `TextTransformer` named `text`.
ENCODER_RENAMES: Renames = [
    *_BLOCK_RENAMES,
    (r"^vision\.transformer\.norm\.", "vision.post_layernorm."),
    (r"^vision\.stem_norm\.", "vision.pre_layernorm."),
    (r"^vision\.class_token$", "vision.embeddings.class_embedding"),
    (r"^vision\.patch_embedding\.", "vision.embeddings.patch_embedding."),
    (r"^text\.transformer\.norm\.", "text.final_layer_norm."),
    (r"^(vision|text)\.", r"\1_model."),
]

# For a `VitBackbone` and a `SiglipTextBackbone`, whose `Vit` or `TextTransformer` is named `encoder`.
SIGLIP_VISION_RENAMES: Renames = [
    (r"^encoder\.", "vision."),
    *ENCODER_RENAMES,
    (r"^head\.out\.", "head.attention.out_proj."),
    (r"^head\.norm\.", "head.layernorm."),
    (r"^head\.", "vision_model.head."),
]
SIGLIP_TEXT_RENAMES: Renames = [
    (r"^encoder\.", "text."),
    (r"^words$", "text.embeddings.token_embedding.weight"),
    (r"^head\.", "text.head."),
    *ENCODER_RENAMES,
]
DINOV2_RENAMES: Renames = [
    (r"^encoder\.class_token$", "class_token"),
    (r"^encoder\.position_embedding$", "position_embedding"),
    (r"^encoder\.patch_embedding\.", "embeddings.patch_embeddings.projection."),
    (r"^encoder\.transformer\.norm\.", "layernorm."),
    (r"^encoder\.transformer\.layer(\d+)\.", r"encoder.layer.\1."),
    (r"\.attention\.(query|key|value)\.", r".attention.attention.\1."),
    (r"\.attention\.out\.", ".attention.output.dense."),
    (r"(layer_scale\d)$", r"\1.lambda1"),
]
SIGLIP_1_VOCAB_SIZE = 32_000  # the default of transformers


def convert_settings(source_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Rename the settings of one encoder in a transformers `config.json`, and drop those that we do not use."""
    return {name: source_settings[key] for key, name in SETTING_NAMES.items() if key in source_settings}


def convert_siglip_vision_config(hub_config: dict[str, Any]) -> VitBackboneConfig:
    """Convert the content of SigLIP's `config.json` to the config of its image encoder."""
    return VitBackboneConfig(**convert_settings(hub_config.get("vision_config", {})))


def convert_siglip_text_config(hub_config: dict[str, Any]) -> SiglipTextConfig:
    """Convert the content of SigLIP 2's `config.json` to the config of its text encoder."""
    settings = convert_settings(hub_config.get("text_config", {}))
    if settings.get("vocab_size", SIGLIP_1_VOCAB_SIZE) == SIGLIP_1_VOCAB_SIZE:
        raise UserError("the text encoder of SigLIP 1 is not supported, because its padding differs: use SigLIP 2")
    return SiglipTextConfig(**settings)


def convert_dinov2_config(hub_config: dict[str, Any]) -> VitBackboneConfig:
    """Convert the content of DINOv2's `config.json`."""
    if hub_config.get("use_swiglu_ffn"):
        raise UserError("DINOv2 with use_swiglu_ffn, the giant size, is not supported")
    settings = convert_settings(hub_config)
    settings["mlp_width"] = int(hub_config["hidden_size"] * hub_config["mlp_ratio"])
    return VitBackboneConfig(
        **settings,
        layer_scale=True,
        class_token=True,
        embedding_head=False,
        pixel_mean=IMAGENET_NORMALIZATION.mean,
        pixel_std=IMAGENET_NORMALIZATION.std,
    )


def extract_value_projection(tensors: Tensors, origin: str) -> Tensors:
    """Return the value projection of SigLIP's head, which the checkpoint stacks below those of queries and keys."""
    stacked = {leaf: f"vision_model.head.attention.in_proj_{leaf}" for leaf in ("weight", "bias")}
    return {
        f"vision_model.head.value.{leaf}": np.array_split(require_tensor(tensors, name, origin), 3)[-1]
        for leaf, name in stacked.items()
    }


def squeeze_embeddings(tensors: Tensors, origin: str) -> Tensors:
    """Return DINOv2's class token [width] and position embeddings [tokens, width], without their leading axes."""
    return {
        "class_token": require_tensor(tensors, "embeddings.cls_token", origin, ndim=3)[0, 0],
        "position_embedding": require_tensor(tensors, "embeddings.position_embeddings", origin, ndim=3)[0],
    }
