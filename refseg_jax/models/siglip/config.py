"""SigLIP's sizes."""

import dataclasses

from ...backbones.vit.config import TextTransformerConfig, VitConfig
from ...config.settings import Settings


@dataclasses.dataclass(frozen=True)
class SiglipConfig(Settings):
    """The defaults are those of SigLIP 2 B/16 at 224 pixels."""

    vision: VitConfig = VitConfig()  # the image encoder
    text: TextTransformerConfig = TextTransformerConfig()  # the text encoder
