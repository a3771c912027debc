"""The run in this folder. Release 0.1.0 wrote all the other files, and `model/` is a PCAN. Never write them anew."""

from refseg_jax.backbones.bert.config import BertConfig
from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.training.config import base_config


def get_config():
    model = PolyFormerConfig(
        image_size=16,
        vision=SwinConfig(width=4, depths=(1,), heads=(1,), window=4),
        text=BertConfig(width=4, layers=1, heads=1, mlp_width=4, positions=16),
        prompt="{}",
        width=4,
        heads=1,
        mlp_width=4,
        encoder_layers=1,
        decoder_layers=1,
        bins=4,
        token_buckets=4,
        image_buckets=4,
        max_tokens=8,
    )
    config = base_config(model)
    config.model.recipe.update(augment_probability=0.0, dropout=0.0, drop_path=0.0, vision_drop_path=0.0)
    config.data.update(train="dataset:train", eval="dataset:val", workers=0)
    config.train.update(steps=2, batch_size=2, log_every=1)
    config.optimizer.update(learning_rate=0.03, warmup=0.0, hold=1.0)
    return config
