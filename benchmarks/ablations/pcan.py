"""The PCAN config of the ablation study on the hard scenes."""

from ml_collections import ConfigDict
from refseg_jax.configs import quickstart_pcan


def get_config() -> ConfigDict:
    """Return the config of `quickstart_pcan`, at the full resolution of the scenes."""
    config = quickstart_pcan.get_config()
    config.model.update(short_side=96, long_side=96)
    config.data.update(train="hard_scenes:train", eval="hard_scenes:val", workers=0)
    config.train.update(eval_every=0, checkpoint_every=1000)
    return config
