"""PCAN with ResNet-50, as in its paper: one dataset per run, with GLIP's boxes added by `refseg-prep boxes`."""

from ml_collections import ConfigDict

from refseg_jax.backbones.bert.config import BertConfig
from refseg_jax.backbones.resnet.config import ResNetConfig
from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.models.pcan.config import PcanConfig
from refseg_jax.training.config import base_config


def make_paper_config(vision: ResNetConfig | SwinConfig) -> ConfigDict:
    """Return the settings of PCAN's paper with the backbone `vision`."""
    text = BertConfig(pretrained="FacebookAI/roberta-base")
    config = base_config(PcanConfig(aspect_ratios=(4 / 3, 3 / 2, 16 / 9), vision=vision, text=text))
    config.data.update(train="data/refcoco:train", eval="data/refcoco:val")
    config.train.update(epochs=24.0, batch_size=16, eval_every=5000, checkpoint_every=5000)
    config.optimizer.update(learning_rate=1e-4, backbone_factor=0.1, weight_decay=5e-4, clip_norm=0.1)
    config.optimizer.update(warmup=0.0, hold=1.0, drops=(16 / 24, 22 / 24))
    return config


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    return make_paper_config(ResNetConfig(pretrained="microsoft/resnet-50"))
