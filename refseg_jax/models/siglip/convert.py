"""SigLIP's weights, from the files that transformers writes."""

from typing import Any

import numpy as np

from ...backbones.vit.convert import ENCODER_RENAMES, convert_settings
from ...config.settings import parse_settings
from ...io.tensors import LEAF_RENAMES, Renames, Tensors, fill_parameters, require_tensor
from ..shapes import get_parameter_shapes
from .config import SiglipConfig
from .model import Siglip

TOKEN_TABLE = "text_model.embeddings.token_embedding.weight"
POOLING_ATTENTION = "vision_model.head.attention"
RENAMES: Renames = [
    *ENCODER_RENAMES,
    (r"^text_head\.", "text_model.head."),
    (r"^pooling\.attention\.out\.", "pooling.attention.out_proj."),
    (r"^pooling\.norm\.", "pooling.layernorm."),
    (r"^pooling\.", "vision_model.head."),
    *LEAF_RENAMES,
]


def convert_siglip(config_json: dict[str, Any], tensors: Tensors, origin: object) -> tuple[SiglipConfig, Any]:
    """Return the config and the parameters, which do not include the `TOKEN_TABLE`. Errors name `origin`."""
    settings = {name: convert_settings(config_json.get(f"{name}_config", {})) for name in ("vision", "text")}
    config = parse_settings(SiglipConfig, settings, str(origin))
    tensors = dict(tensors)
    for leaf in ("weight", "bias"):
        stacked = require_tensor(tensors, f"{POOLING_ATTENTION}.in_proj_{leaf}", origin)
        for name, tensor in zip(("query", "key", "value"), np.array_split(stacked, 3), strict=True):
            tensors[f"{POOLING_ATTENTION}.{name}.{leaf}"] = tensor
    return config, fill_parameters(get_parameter_shapes(Siglip(config)), tensors, origin, RENAMES)
