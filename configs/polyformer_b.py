"""PolyFormer-B's fine-tuning stage, with the settings of the official scripts.

python -m refseg_jax.main --config=polyformer_b --config.train.init_from=polyformer_b_pretrain.pt
"""

from ml_collections import ConfigDict

from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.training.config import base_config


def make_fine_tuning_config(model: PolyFormerConfig, batch_size_per_gpu: int) -> ConfigDict:
    """Return the fine-tuning settings for `model`: 8 GPUs that each accumulate 8 batches of `batch_size_per_gpu`."""
    config = base_config(model)
    config.data.train = "data/refcoco:train,data/refcoco+:train,data/refcocog:train"
    config.data.eval = "data/refcoco:val"
    config.train.update(epochs=100.0, batch_size=64 * batch_size_per_gpu, micro_batches=8, requires_init=True)
    config.optimizer.update(learning_rate=5e-5, warmup=0.06)
    # The official scripts divide the mean gradient by `batch_size_per_gpu` again, and use a clipping norm of 1 and an
    # epsilon of 1e-8. Multiplying both by `batch_size_per_gpu` is equivalent.
    config.optimizer.update(clip_norm=float(batch_size_per_gpu), epsilon=1e-8 * batch_size_per_gpu)
    config.eval.also = ("polyformer",)
    return config


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    return make_fine_tuning_config(PolyFormerConfig(), batch_size_per_gpu=16)
