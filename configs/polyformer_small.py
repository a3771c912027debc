"""A PolyFormer that a CPU can train: frozen Swin-T and MiniLM under a small encoder and decoder."""

from ml_collections import ConfigDict

from refseg_jax.backbones.bert.config import BertConfig
from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.models.polyformer.config import PolyFormerConfig, PolyFormerRecipe
from refseg_jax.training.config import base_config


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    model = PolyFormerConfig(
        image_size=224,
        vision=SwinConfig(pretrained="microsoft/swin-tiny-patch4-window7-224"),
        text=BertConfig(pretrained="sentence-transformers/all-MiniLM-L6-v2"),
        prompt="{}",
        width=128,
        heads=4,
        mlp_width=384,
        encoder_layers=2,
        decoder_layers=3,
        bins=16,
        token_buckets=64,
        image_buckets=16,
        add_positions=True,
        smooth_embeddings=True,
        max_tokens=48,
        recipe=PolyFormerRecipe(
            box_weight=1.0,
            class_weight=0.005,
            max_vertices=32,
            augment_probability=0.0,
            dropout=0.0,
            drop_path=0.0,
            vision_drop_path=0.0,
        ),
    )
    config = base_config(model)
    config.data.update(train="data/refcoco:train", eval="data/refcoco:val")
    config.train.update(steps=1500, batch_size=32, expressions_per_image=8, frozen=("vision", "text"))
    config.train.update(eval_every=500, checkpoint_every=500)
    config.optimizer.update(name="muon", learning_rate=1.5e-3, warmup=0.03, hold=0.3, betas=(0.9, 0.98))
    return config
