"""Sizes of the image and text transformers. This module does not import JAX."""

import dataclasses
from typing import ClassVar, Literal

from ...config.settings import Dimension, ImageSize, LayerCount, PositiveFloat, PositiveInt, Settings, check_head_count
from ..base import BackboneConfig, PixelNormalization, VisionBackboneConfig

PAD_TOKEN_ID = 0  # of SigLIP 2


@dataclasses.dataclass(frozen=True)
class TransformerConfig(Settings):
    """The defaults are ViT-B's."""

    width: Dimension = 768  # the hidden width
    layers: LayerCount = 12  # the number of blocks
    heads: Dimension = 12  # the number of attention heads
    mlp_width: Dimension = 3072  # the hidden width of each layer's MLP
    activation: Literal["gelu", "quick_gelu", "gelu_pytorch_tanh"] = "gelu_pytorch_tanh"  # named as in transformers
    epsilon: PositiveFloat = 1e-6  # the epsilon of the layer norms
    layer_scale: bool = False  # whether each residual branch has a learned factor for each channel, as in DINOv2

    def __post_init__(self) -> None:
        check_head_count(self.width, self.heads)


@dataclasses.dataclass(frozen=True)
class VitConfig(TransformerConfig):
    """The defaults are those of SigLIP's image encoder."""

    image_size: ImageSize = 224  # the side of the image that the position embeddings cover, in pixels
    patch_size: ImageSize = 16  # the side of a patch, in pixels
    clip_stem: bool = False  # a class token, a layer norm before the first block, and no bias in the patch embedding
    class_token: bool = False  # a class token without the rest of CLIP's stem, as in DINOv2
    pixel_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)  # the RGB mean, on a scale of 0 to 1
    pixel_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)  # the RGB standard deviation

    @property
    def grid_size(self) -> int:
        """The number of patches along each side of the image."""
        return self.image_size // self.patch_size

    @property
    def prefix_length(self) -> int:
        """The number of tokens that precede the patches."""
        return int(self.clip_stem or self.class_token)


@dataclasses.dataclass(frozen=True)
class TextTransformerConfig(TransformerConfig):
    """The defaults are those of SigLIP 2's text encoder."""

    vocab_size: PositiveInt = 256_000  # the number of token ids
    max_tokens: Dimension = 64  # the number of position embeddings


@dataclasses.dataclass(frozen=True)
class VitBackboneConfig(VitConfig, VisionBackboneConfig):
    """A plain vision transformer, such as SigLIP 2's or DINOv2, at any input size. The defaults are SigLIP 2 B/16's."""

    needs_output_norm: ClassVar[bool] = False
    needs_pyramid: ClassVar[bool] = True

    name: Literal["vit"] = "vit"  # selects this backbone
    embedding_head: bool = True  # whether it has SigLIP's head, which embeds a patch in the space of SigLIP's texts

    @property
    def strides(self) -> list[int]:
        """The patch size, rounded up to a power of two. The backbone resizes its input by the ratio of the two."""
        return [1 << (self.patch_size - 1).bit_length()]

    @property
    def channels(self) -> list[int]:
        return [self.width]

    @property
    def embedding_width(self) -> int | None:
        return self.width if self.embedding_head else None

    def get_pixel_normalization(self, preferred: PixelNormalization) -> PixelNormalization:
        return PixelNormalization(self.pixel_mean, self.pixel_std)


@dataclasses.dataclass(frozen=True)
class SiglipTextConfig(TextTransformerConfig, BackboneConfig):
    """SigLIP 2's text encoder. The defaults are those of the base size."""

    name: Literal["siglip"] = "siglip"  # selects this backbone

    @property
    def embedding_width(self) -> int | None:
        return self.width
