"""A PolyFormer on frozen SigLIP 2 that a CPU trains from a thousand images. See docs/guides/siglip.md."""

from ml_collections import ConfigDict

from refseg_jax.backbones.vit.config import SiglipTextConfig, VitBackboneConfig
from refseg_jax.io.downloads import SIGLIP2_BASE
from refseg_jax.models.base import ModelConfig
from refseg_jax.models.polyformer.config import PolyFormerConfig, PolyFormerRecipe, RefinementConfig
from refseg_jax.models.proposals.config import ProposalConfig
from refseg_jax.training.config import base_config

VISION, TEXT = VitBackboneConfig(pretrained=SIGLIP2_BASE), SiglipTextConfig(pretrained=SIGLIP2_BASE)
MODEL = PolyFormerConfig(
    image_size=224,
    vision=VISION,
    text=TEXT,
    prompt="{}",
    width=64,
    heads=2,
    mlp_width=128,
    encoder_layers=1,
    decoder_layers=2,
    bins=16,
    token_buckets=64,
    image_buckets=14,
    add_positions=True,
    smooth_embeddings=True,
    max_tokens=29,
    proposals=ProposalConfig(layers=2, weight=0.1),
    refinement=RefinementConfig(passes=2, channels=32, width=48, layers=2),
    recipe=PolyFormerRecipe(
        class_weight=0.005,
        max_vertices=24,
        even_spacing=True,
        point_noise=0.2,
        dropout=0.0,
        drop_path=0.0,
        refinement_weight=1.0,
    ),
)


def make_frozen_backbone_config(model: ModelConfig) -> ConfigDict:
    """Return the settings for training `model` on a CPU, from the cached features of its backbones."""
    config = base_config(model)
    config.data.update(train="data/refcoco:train", eval="data/refcoco:val")
    config.train.update(epochs=4.0, batch_size=32, expressions_per_image=4, frozen=("vision", "text"))
    config.train.update(min_steps=500, eval_every=0, checkpoint_every=1000, checkpoints_kept=1)
    config.optimizer.update(name="muon", learning_rate=2e-3, warmup=0.03, hold=0.2, betas=(0.9, 0.98))
    config.optimizer.weight_decay = 0.05
    return config


def get_config() -> ConfigDict:
    """Return the settings of this preset."""
    return make_frozen_backbone_config(MODEL)
