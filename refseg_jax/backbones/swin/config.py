"""Swin's configuration. This module does not import JAX."""

import dataclasses
from typing import Annotated, ClassVar, Literal

import pydantic

from ...config.settings import Dimension, ImageSize, check_head_count
from ...errors import UserError
from ..base import StageDepths, VisionBackboneConfig


@dataclasses.dataclass(frozen=True)
class SwinConfig(VisionBackboneConfig):
    """Swin's architecture. The defaults are Swin-B's."""

    needs_output_norm: ClassVar[bool] = True

    name: Literal["swin"] = "swin"  # selects this backbone
    patch_size: ImageSize = 4  # the side of a patch, in pixels
    width: Dimension = 128  # the number of channels of the first stage; each later stage doubles it
    depths: StageDepths = (2, 2, 18, 2)  # the number of blocks in each stage
    heads: tuple[Dimension, ...] = (4, 8, 16, 32)  # the number of attention heads in each stage
    window: Annotated[int, pydantic.Field(ge=1, le=64)] = 12  # the side of an attention window, in tokens
    mlp_ratio: Annotated[float, pydantic.Field(gt=0, le=64)] = 4.0  # each MLP's hidden width / its input width

    def __post_init__(self) -> None:
        if not self.depths or len(self.depths) != len(self.heads):
            raise UserError(f"depths and heads must have one entry per stage, got {self.depths} and {self.heads}")
        for channel_count, head_count in zip(self.channels, self.heads, strict=True):
            check_head_count(channel_count, head_count)
        if self.mlp_ratio * self.width < 1:
            raise UserError(f"mlp_ratio * width must be at least 1, got {self.mlp_ratio} * {self.width}")

    @property
    def strides(self) -> list[int]:
        return [self.patch_size << stage for stage in range(len(self.depths))]

    @property
    def channels(self) -> list[int]:
        return [self.width << stage for stage in range(len(self.depths))]
