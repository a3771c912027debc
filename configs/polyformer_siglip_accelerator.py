"""`polyformer_siglip` at a size for one accelerator and complete datasets. See docs/guides/siglip.md."""

import dataclasses

from ml_collections import ConfigDict

from refseg_jax.models.base import ModelConfig
from refseg_jax.models.polyformer.config import RefinementConfig
from refseg_jax.models.proposals.config import ProposalConfig

from .polyformer_siglip import MODEL, make_frozen_backbone_config


def make_accelerator_config(model: ModelConfig) -> ConfigDict:
    """Return the settings for `model`. The image tower is trained too, to adapt it to a larger input."""
    config = make_frozen_backbone_config(model)
    config.data.train = "data/refcoco:train,data/refcoco+:train,data/refcocog:train"
    config.data.augmentation.update(flip_probability=0.5, min_scale=0.8, max_scale=1.25, color_jitter=0.2)
    config.train.update(epochs=12.0, batch_size=128, frozen=("text",), eval_every=5000, checkpoint_every=5000)
    config.optimizer.update(name="adamw", learning_rate=3e-4, backbone_factor=0.05)
    return config


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    model = dataclasses.replace(
        MODEL,
        image_size=384,
        width=256,
        heads=8,
        mlp_width=1024,
        encoder_layers=2,
        decoder_layers=4,
        bins=32,
        max_tokens=74,
        crop_size=14,
        proposals=ProposalConfig(layers=4, width=256, weight=MODEL.proposals.weight),
        refinement=RefinementConfig(passes=2, stages=3),
        recipe=dataclasses.replace(MODEL.recipe, max_vertices=64, point_noise=0.1),
    )
    return make_accelerator_config(model)
