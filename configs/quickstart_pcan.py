"""A tiny PCAN, trained from scratch on generated scenes in a few minutes on a CPU."""

from ml_collections import ConfigDict

from refseg_jax.backbones.bert.config import BertConfig
from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.models.contrastive.config import ContrastConfig
from refseg_jax.models.pcan.config import PcanConfig, PcanRecipe
from refseg_jax.training.config import base_config


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    model = PcanConfig(
        short_side=64,
        long_side=64,
        vision=SwinConfig(patch_size=4, width=24, depths=(1, 1), heads=(1, 2), window=4, mlp_ratio=2.0),
        text=BertConfig(width=32, layers=1, heads=2, mlp_width=64, positions=32),
        width=48,
        heads=2,
        mlp_width=96,
        encoder_layers=1,
        decoder_layers=2,
        queries=5,
        fpn_width=16,
        mask_width=4,
        recipe=PcanRecipe(dropout=0.0, vision_drop_path=0.0, contrast=ContrastConfig(groups=1, boxes=5)),
    )
    config = base_config(model)
    config.data.update(train="scenes:train", eval="scenes:val")
    config.train.update(steps=2500, batch_size=24, expressions_per_image=3, eval_every=1000, checkpoint_every=1000)
    config.optimizer.update(name="muon", learning_rate=2e-3, warmup=0.03, hold=0.3, betas=(0.9, 0.98))
    return config
