"""PolyFormer-B's fine-tuning stage on ReferIt.

python -m refseg_jax.main --config=polyformer_b_referit --config.train.init_from=polyformer_b_pretrain.pt
"""

from ml_collections import ConfigDict

from . import polyformer_b


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    config = polyformer_b.get_config()
    config.data.update(train="data/referit:train", eval="data/referit:val")
    return config
