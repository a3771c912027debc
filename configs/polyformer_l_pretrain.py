"""PolyFormer-L's pretraining stage, which learns only boxes, with the settings of the official scripts."""

from ml_collections import ConfigDict

from .polyformer_b_pretrain import make_pretraining_config
from .polyformer_l import POLYFORMER_L


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    return make_pretraining_config(
        POLYFORMER_L, batch_size_per_gpu=8, vision_checkpoint="microsoft/swin-large-patch4-window12-384-in22k"
    )
