"""OWL-ViT's weights, from the files that transformers writes."""

import dataclasses
from typing import Any

from ...backbones.vit.convert import ENCODER_RENAMES, convert_settings
from ...config.settings import parse_settings
from ...io.tensors import LEAF_RENAMES, Renames, Tensors, fill_parameters
from ..shapes import get_parameter_shapes
from .config import OwlVitConfig
from .model import OwlVit

TOKEN_TABLE = "owlvit.text_model.embeddings.token_embedding.weight"
RENAMES: Renames = [
    *ENCODER_RENAMES,
    (r"^text_head\.", "owlvit.text_projection."),
    (r"^(vision|text)_model\.", r"owlvit.\1_model."),
    (r"^merge_norm\.", "layer_norm."),
    *LEAF_RENAMES,
]


def convert_owlvit(config_json: dict[str, Any], tensors: Tensors, origin: object) -> tuple[OwlVitConfig, Any]:
    """Return the config and the parameters, which do not include the `TOKEN_TABLE`. Errors name `origin`."""
    settings = dataclasses.asdict(OwlVitConfig())
    for encoder in ("vision", "text"):
        settings[encoder] |= convert_settings(config_json.get(f"{encoder}_config", {}))
    config = parse_settings(OwlVitConfig, settings, str(origin))
    return config, fill_parameters(get_parameter_shapes(OwlVit(config)), tensors, origin, RENAMES)
