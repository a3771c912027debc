"""SAM 2's configuration. This module does not import JAX."""

import dataclasses
import math
from typing import Annotated

import pydantic

from ...backbones.hiera.config import PATCH_STRIDE, HieraConfig
from ...config.settings import Dimension, Fraction, ImageSize, LayerCount, NonNegativeFloat, Settings
from ...errors import UserError

MlpDepth = Annotated[int, pydantic.Field(ge=2, le=256)]


@dataclasses.dataclass(frozen=True)
class MaskDecoderConfig(Settings):
    """The defaults are those of every SAM 2.1 checkpoint."""

    width: Dimension = 256  # the width of the image and prompt tokens
    layers: LayerCount = 2  # the number of two-way attention blocks
    heads: Dimension = 8  # the number of attention heads
    mlp_width: Dimension = 2048  # the hidden width of each layer's MLP
    attention_downsample_rate: Dimension = 2  # divides the width inside cross-attention
    multimask_count: Dimension = 3  # the number of masks that are predicted in addition to the single-mask output
    iou_head_depth: MlpDepth = 3  # the number of layers of the IoU head
    iou_head_width: Dimension = 256  # the hidden width of the IoU head
    # The stability score of a mask is its area at logit `stability_delta` over its area at `-stability_delta`.
    # Below `stability_threshold`, the multimask output with the highest predicted IoU replaces it; 0 disables that.
    stability_delta: NonNegativeFloat = 0.05
    stability_threshold: Fraction = 0.98

    def __post_init__(self) -> None:
        multiple = math.lcm(8, self.heads * self.attention_downsample_rate)
        if self.width % multiple:
            raise UserError(f"width must be a multiple of {multiple}, got {self.width}")

    @property
    def mask_count(self) -> int:
        """The number of mask tokens."""
        return 1 + self.multimask_count

    @property
    def cross_attention_width(self) -> int:
        """The width of the queries, keys and values in cross-attention."""
        return self.width // self.attention_downsample_rate

    @property
    def mlp_widths(self) -> tuple[int, ...]:
        """The output widths of a block's MLP. In transformers, its depth is the number of blocks, and at least 2."""
        return (*[self.mlp_width] * max(self.layers - 1, 1), self.width)

    @property
    def mask_head_widths(self) -> tuple[int, ...]:
        """The output widths of the MLP that maps a mask token to the weights of a per-pixel classifier."""
        return (self.width, self.width, self.width // 8)

    @property
    def iou_head_widths(self) -> tuple[int, ...]:
        """The output widths of the MLP that predicts the IoU of each mask."""
        return (*[self.iou_head_width] * (self.iou_head_depth - 1), self.mask_count)


@dataclasses.dataclass(frozen=True)
class Sam2Config(Settings):
    """The defaults are those of SAM 2.1 tiny. The parameters do not depend on `image_size`."""

    image_size: ImageSize = 1024  # the side of the input image, in pixels
    backbone: HieraConfig = HieraConfig()  # the image encoder
    decoder: MaskDecoderConfig = MaskDecoderConfig()  # the mask decoder

    def __post_init__(self) -> None:
        if len(self.backbone.depths) != 4:
            raise UserError(f"backbone must have 4 stages, got {len(self.backbone.depths)}")
        multiple = math.lcm(self.backbone.strides[-1], PATCH_STRIDE * self.backbone.windows[0])
        if self.image_size < multiple or self.image_size % multiple:
            raise UserError(f"image_size must be a positive multiple of {multiple}, got {self.image_size}")
