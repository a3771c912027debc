"""`pcan_siglip` at a size for one accelerator and complete datasets. See docs/guides/siglip.md."""

import dataclasses

from ml_collections import ConfigDict

from refseg_jax.models.proposals.config import ProposalConfig

from .pcan_siglip import MODEL
from .polyformer_siglip_accelerator import make_accelerator_config


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    model = dataclasses.replace(
        MODEL,
        short_side=384,
        long_side=384,
        pyramid_strides=(4, 8, 16, 32),
        width=256,
        heads=8,
        mlp_width=1024,
        encoder_layers=2,
        decoder_layers=3,
        queries=6,
        fpn_width=128,
        mask_width=8,
        proposals=ProposalConfig(layers=4, width=256, weight=MODEL.proposals.weight),
    )
    return make_accelerator_config(model)
