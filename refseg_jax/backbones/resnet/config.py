"""ResNet's configuration. This module does not import JAX."""

import dataclasses
from typing import ClassVar, Literal

from ...config.settings import Dimension
from ...errors import UserError
from ..base import IMAGENET_NORMALIZATION, PixelNormalization, StageDepths, VisionBackboneConfig


@dataclasses.dataclass(frozen=True)
class ResNetConfig(VisionBackboneConfig):
    """The architecture of a ResNet with bottleneck blocks. The defaults are ResNet-50's."""

    needs_output_norm: ClassVar[bool] = False
    constant_parameters: ClassVar[tuple[str, ...]] = ("*.fixed_*",)  # the frozen batch norms' parameters

    name: Literal["resnet"] = "resnet"  # selects this backbone
    stem_width: Dimension = 64  # the number of channels of the first convolution
    widths: tuple[Dimension, ...] = (256, 512, 1024, 2048)  # the number of output channels of each stage
    depths: StageDepths = (3, 4, 6, 3)  # the number of blocks in each stage

    def __post_init__(self) -> None:
        if not self.depths or len(self.depths) != len(self.widths):
            raise UserError(f"depths and widths must have one entry per stage, got {self.depths} and {self.widths}")

    @property
    def strides(self) -> list[int]:
        return [4 << stage for stage in range(len(self.depths))]

    @property
    def channels(self) -> list[int]:
        return list(self.widths)

    def get_pixel_normalization(self, preferred: PixelNormalization) -> PixelNormalization:
        return IMAGENET_NORMALIZATION  # the statistics of the frozen batch norms assume it
