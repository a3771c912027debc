"""A PCAN on frozen SigLIP 2 that a CPU trains from a thousand images. See docs/guides/siglip.md."""

from ml_collections import ConfigDict

from refseg_jax.models.contrastive.config import ContrastConfig
from refseg_jax.models.pcan.config import PcanConfig, PcanRecipe
from refseg_jax.models.proposals.config import ProposalConfig

from .polyformer_siglip import TEXT, VISION, make_frozen_backbone_config

MODEL = PcanConfig(
    short_side=224,
    long_side=224,
    keep_aspect_ratio=False,
    vision=VISION,
    pyramid_strides=(8, 16),
    text=TEXT,
    width=64,
    heads=2,
    mlp_width=128,
    encoder_layers=1,
    decoder_layers=1,
    queries=3,
    fpn_width=16,
    mask_width=4,
    proposals=ProposalConfig(layers=2, weight=3.0),
    recipe=PcanRecipe(dropout=0.0, contrast=ContrastConfig(groups=1, priors="annotations")),
)


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    return make_frozen_backbone_config(MODEL)
