"""A PCAN that a CPU can train: frozen ResNet-50 and MiniLM under a small transformer."""

from ml_collections import ConfigDict

from refseg_jax.backbones.bert.config import BertConfig
from refseg_jax.backbones.resnet.config import ResNetConfig
from refseg_jax.models.pcan.config import PcanConfig, PcanRecipe
from refseg_jax.training.config import base_config


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    model = PcanConfig(
        short_side=192,
        long_side=192,
        vision=ResNetConfig(pretrained="microsoft/resnet-50"),
        text=BertConfig(pretrained="sentence-transformers/all-MiniLM-L6-v2"),
        width=64,
        heads=2,
        mlp_width=192,
        encoder_layers=1,
        decoder_layers=2,
        queries=5,
        fpn_width=24,
        mask_width=4,
        recipe=PcanRecipe(dropout=0.0),
    )
    config = base_config(model)
    config.data.update(train="data/refcoco:train", eval="data/refcoco:val")
    config.train.update(steps=1000, batch_size=16, expressions_per_image=4, frozen=("vision", "text"))
    config.train.update(eval_every=250, checkpoint_every=250)
    config.optimizer.update(name="muon", learning_rate=1.5e-3, warmup=0.03, hold=0.3, betas=(0.9, 0.98))
    return config
