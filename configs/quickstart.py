"""A tiny PolyFormer, trained from scratch on generated scenes in a few minutes on a CPU."""

from ml_collections import ConfigDict

from refseg_jax.backbones.configs import BertConfig, ResNetConfig, VisionConfig
from refseg_jax.models.polyformer.config import PolyFormerConfig, PolyFormerRecipe
from refseg_jax.training.config import base_config


def make_quickstart_config(vision: VisionConfig) -> ConfigDict:
    """Return the quickstart's config with the vision backbone `vision`."""
    model = PolyFormerConfig(
        image_size=48,
        vision=vision,
        text=BertConfig(width=64, layers=1, heads=2, mlp_width=64, positions=32),
        prompt="{}",
        width=64,
        heads=4,
        mlp_width=128,
        encoder_layers=1,
        decoder_layers=2,
        bins=8,
        token_buckets=16,
        image_buckets=8,
        add_positions=True,
        smooth_embeddings=True,
        max_tokens=16,
        # The paper's loss weights assume a model that was pre-trained on boxes.
        recipe=PolyFormerRecipe(
            box_weight=1.0, class_weight=0.01, augment_probability=0.0, dropout=0.0, drop_path=0.0, vision_drop_path=0.0
        ),
    )
    config = base_config(model)
    config.data.update(train="scenes:train", eval="scenes:val")
    config.train.update(steps=3600, batch_size=48, expressions_per_image=3, eval_every=1200, checkpoint_every=1200)
    config.optimizer.update(name="muon", learning_rate=3e-3, muon_factor=2.0, warmup=0.03, hold=0.2, betas=(0.9, 0.98))
    return config


def get_config() -> ConfigDict:
    """Return the config with a ResNet, which learns to tell shapes apart in fewer steps than a Swin of equal cost."""
    return make_quickstart_config(ResNetConfig(stem_width=24, widths=(64, 128), depths=(1, 1)))
