"""OWL-ViT's sizes."""

import dataclasses

from ...backbones.vit.config import TextTransformerConfig, VitConfig
from ...config.settings import Settings


@dataclasses.dataclass(frozen=True)
class OwlVitConfig(Settings):
    """The defaults are those of OWL-ViT B/32."""

    # The image encoder.
    vision: VitConfig = VitConfig(
        activation="quick_gelu",
        epsilon=1e-5,
        image_size=768,
        patch_size=32,
        clip_stem=True,
        pixel_mean=(0.48145466, 0.4578275, 0.40821073),
        pixel_std=(0.26862954, 0.26130258, 0.27577711),
    )
    # The text encoder.
    text: TextTransformerConfig = TextTransformerConfig(
        width=512, heads=8, mlp_width=2048, activation="quick_gelu", epsilon=1e-5, vocab_size=49_408, max_tokens=16
    )
