"""PCAN with Swin-B, as in its paper."""

from ml_collections import ConfigDict

from refseg_jax.backbones.swin.config import SwinConfig

from .pcan_r50 import make_paper_config


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    return make_paper_config(SwinConfig(pretrained="microsoft/swin-base-patch4-window12-384-in22k"))
