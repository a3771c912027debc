"""PolyFormer-L's fine-tuning stage, with the settings of the official scripts.

python -m refseg_jax.main --config=polyformer_l --config.train.init_from=polyformer_l_pretrain.pt
"""

from ml_collections import ConfigDict

from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.models.polyformer.config import PolyFormerConfig

from .polyformer_b import make_fine_tuning_config

SWIN_L = SwinConfig(width=192, heads=(6, 12, 24, 48))
POLYFORMER_L = PolyFormerConfig(vision=SWIN_L, heads=16, mlp_width=4096, encoder_layers=12, decoder_layers=12)


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    return make_fine_tuning_config(POLYFORMER_L, batch_size_per_gpu=8)
