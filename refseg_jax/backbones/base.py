"""What a model may assume of a backbone. This module does not import JAX."""

import abc
import dataclasses
from typing import Annotated, Any, ClassVar, NamedTuple

import numpy as np
import pydantic

from ..config.settings import LayerCount, Settings

StageDepths = Annotated[tuple[LayerCount, ...], pydantic.Field(max_length=8)]


class PixelNormalization(NamedTuple):
    """The mean and the standard deviation of each RGB channel, on a scale of 0 to 1."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def apply(self, pixels: Any) -> Any:
        """Normalize uint8 `pixels` [..., 3] to floating-point values of the same shape."""
        return (pixels / 255 - np.float32(self.mean)) / np.float32(self.std)


IMAGENET_NORMALIZATION = PixelNormalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
SYMMETRIC_NORMALIZATION = PixelNormalization((0.5, 0.5, 0.5), (0.5, 0.5, 0.5))  # to the range [-1, 1]


@dataclasses.dataclass(frozen=True)
class BackboneConfig(Settings):
    """The settings that all vision and text backbones have."""

    # Glob patterns of the dotted names of parameters that are never trained.
    constant_parameters: ClassVar[tuple[str, ...]] = ()

    pretrained: str = ""  # a Hugging Face model id or directory, which supplies the sizes and the initial weights

    @property
    def embedding_width(self) -> int | None:
        """The width of its embeddings in a space that images and texts share, or None if it has none."""
        return None


@dataclasses.dataclass(frozen=True)
class VisionBackboneConfig(BackboneConfig, abc.ABC):
    """A network that maps an image to one feature map per stage, highest resolution first."""

    needs_output_norm: ClassVar[bool]  # its feature maps are the unnormalized residual stream of a transformer
    needs_pyramid: ClassVar[bool] = False  # it has a single scale, from which a model derives the others

    @property
    @abc.abstractmethod
    def strides(self) -> list[int]:
        """The number of pixels per feature along each axis, for each stage."""

    @property
    @abc.abstractmethod
    def channels(self) -> list[int]:
        """The number of channels of each stage's feature map."""

    def get_pixel_normalization(self, preferred: PixelNormalization) -> PixelNormalization:
        """Return the input normalization: the model's `preferred` one, unless this backbone requires another."""
        return preferred
