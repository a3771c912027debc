"""The rankers and verifiers of cascade-base. docs/guides/cascade.md describes how to prepare their data.

python -m refseg_jax.main --config=cascade_base
"""

from ml_collections import ConfigDict

from refseg_jax.models.cascade.config import CascadeConfig
from refseg_jax.training.config import base_config


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    config = base_config(CascadeConfig(verifiers=3))
    config.data.train = "data/refcoco:train,data/refcoco+:train,data/templates:train"
    config.data.update(eval="data/refcoco:val,data/refcoco+:val,data/refcocog:val", workers=0)
    config.train.update(epochs=8.0, batch_size=64, dtype="float32")
    config.train.update(log_every=100, eval_every=0, checkpoint_every=1000)
    config.optimizer.update(name="muon", learning_rate=4e-3, warmup=0.03, hold=0.2, weight_decay=0.25)
    return config
