"""Hiera's configuration. This module does not import JAX."""

import dataclasses
from typing import Annotated, NamedTuple

import pydantic

from ...config.settings import Dimension, LayerCount, NonNegativeInt, PositiveFloat, Settings
from ...errors import UserError

PATCH_SIZE = 7
PATCH_STRIDE = 4


class BlockSpec(NamedTuple):
    """The hyperparameters of one block."""

    stage: int
    input_width: int
    width: int
    mlp_width: int
    heads: int
    window: int  # the side of an attention window, in input tokens; 0 means global attention
    downsample: bool  # whether the block halves the resolution by max-pooling its queries


@dataclasses.dataclass(frozen=True)
class HieraConfig(Settings):
    """The defaults are those of SAM 2.1 tiny. The first four fields have one entry per stage."""

    widths: tuple[Dimension, ...] = (96, 192, 384, 768)  # the number of channels
    depths: tuple[LayerCount, ...] = (1, 2, 7, 2)  # the number of blocks
    heads: tuple[Dimension, ...] = (1, 2, 4, 8)  # the number of attention heads
    windows: tuple[Dimension, ...] = (8, 4, 14, 7)  # the side of an attention window, in tokens
    global_blocks: tuple[NonNegativeInt, ...] = (5, 7, 9)  # block indices, counted across all stages
    position_grid: tuple[Dimension, Dimension] = (7, 7)  # the position embedding's shape before it is resized
    # The hidden width of each block's MLP, relative to the block's width.
    mlp_ratio: Annotated[float, pydantic.Field(ge=1, le=64)] = 4.0
    epsilon: PositiveFloat = 1e-6  # the epsilon of the layer norms

    def __post_init__(self) -> None:
        lengths = [len(values) for values in (self.widths, self.depths, self.heads, self.windows)]
        if len(set(lengths)) != 1 or not self.widths:
            raise UserError(f"widths, depths, heads and windows must have one entry per stage, got lengths {lengths}")
        if any(width % heads for width, heads in zip(self.widths, self.heads, strict=True)):
            raise UserError(f"widths {self.widths} must be divisible by heads {self.heads}")
        if any(window % 2 for window in self.windows[:-1]):
            raise UserError(f"windows must be even in every stage but the last, got {self.windows}")

    @property
    def strides(self) -> list[int]:
        """The number of pixels per token in each stage."""
        return [PATCH_STRIDE << stage for stage in range(len(self.depths))]

    @property
    def blocks(self) -> list[BlockSpec]:
        """All blocks in order. The first block of a stage uses the window size of the previous stage."""
        specs: list[BlockSpec] = []
        for stage, (width, depth, heads) in enumerate(zip(self.widths, self.depths, self.heads, strict=True)):
            for index in range(depth):
                downsample = stage > 0 and index == 0
                input_stage = stage - 1 if downsample else stage
                window = 0 if len(specs) in self.global_blocks else self.windows[input_stage]
                mlp_width = int(width * self.mlp_ratio)
                specs.append(BlockSpec(stage, self.widths[input_stage], width, mlp_width, heads, window, downsample))
        return specs
