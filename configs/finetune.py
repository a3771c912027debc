"""Fine-tunes any model on a few hundred of your own images. `refseg train` builds on this preset.

python -m refseg_jax.main --config=finetune --config.train.init_from=MODEL \\
    --config.data.train=data/mine:train --config.data.eval=data/mine:val
"""

from ml_collections import ConfigDict

from refseg_jax.models.registry import AnyModelConfig
from refseg_jax.training.config import base_config


def get_config(source: AnyModelConfig) -> ConfigDict:
    """Return the settings for fine-tuning the model of `train.init_from`, whose config is `source`."""
    config = base_config(source)
    config.train.update(log_every=10, eval_at_start=True)
    config.update_from_flattened_dict(source.get_fine_tuning_settings())
    return config
