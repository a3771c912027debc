"""PolyFormer-L's fine-tuning stage on ReferIt.

python -m refseg_jax.main --config=polyformer_l_referit --config.train.init_from=polyformer_l_pretrain.pt
"""

from ml_collections import ConfigDict

from . import polyformer_l


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    config = polyformer_l.get_config()
    config.data.update(train="data/referit:train", eval="data/referit:val")
    return config
