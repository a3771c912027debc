"""PCAN's configuration. This module does not import JAX."""

import dataclasses
import itertools
from typing import Annotated, Literal, Self

import pydantic

from ...backbones.bert.config import BertConfig
from ...backbones.configs import TextConfig, VisionConfig
from ...backbones.resnet.config import ResNetConfig
from ...config.settings import (
    Dimension,
    ImageSize,
    LayerCount,
    NonNegativeFloat,
    ProperFraction,
    Settings,
    check_head_count,
)
from ...errors import UserError
from ..base import ModelConfig
from ..contrastive.config import ContrastConfig
from ..fine_tuning_settings import RunSettings, get_transformer_settings
from ..proposals.config import ProposalConfig


@dataclasses.dataclass(frozen=True)
class PcanRecipe(Settings):
    """The settings that only training uses. The weights of the queries' losses apply to the matching cost too."""

    giou_weight: NonNegativeFloat = 2.0  # the weight of the box's generalized IoU loss
    l1_weight: NonNegativeFloat = 5.0  # the weight of the box's L1 loss
    dice_weight: NonNegativeFloat = 5.0  # the weight of the mask's Dice loss
    mask_weight: NonNegativeFloat = 2.0  # the weight of the mask's focal loss
    class_weight: NonNegativeFloat = 2.0  # the weight of the focal loss on each query's score
    presence_weight: NonNegativeFloat = 2.0  # the weight of the presence head's cross-entropy, if there is one
    dropout: ProperFraction = 0.1  # the dropout rate of the encoder, the decoder and the text backbone
    # The stochastic depth rate of the vision backbone's last block, if it has stochastic depth.
    vision_drop_path: ProperFraction = 0.2
    contrast: ContrastConfig = ContrastConfig()  # the auxiliary losses, PAM and CLUM


@dataclasses.dataclass(frozen=True)
class PcanConfig(ModelConfig):
    """PCAN's architecture. The defaults are the paper's, with ResNet-50."""

    name: Literal["pcan"] = "pcan"  # selects this architecture
    short_side: ImageSize = 360  # the length that an image's short side is resized to, in pixels
    long_side: ImageSize = 640  # the maximum length of its long side, in pixels
    # Each ratio of long side to short side adds a landscape and a portrait canvas. An image is padded to the smallest
    # canvas that contains it, or else to a square of `long_side`. Padding affects the features, so keep it as trained.
    aspect_ratios: tuple[Annotated[float, pydantic.Field(ge=1, le=64)], ...] = ()
    keep_aspect_ratio: bool = True  # if false, every image is stretched to the square canvas, as SigLIP expects
    vision: VisionConfig = ResNetConfig()  # the vision backbone
    # The strides of the feature pyramid that is built on a backbone with a single scale. The first is the masks'.
    pyramid_strides: tuple[ImageSize, ...] = (4, 8, 16, 32)
    text: TextConfig = BertConfig()  # the text backbone
    width: Annotated[Dimension, pydantic.Field(multiple_of=8)] = 256  # the hidden width of the encoder and the decoder
    heads: Dimension = 8  # the number of attention heads
    points: Dimension = 4  # the number of deformable sampling points for each head and level
    mlp_width: Dimension = 2048  # the hidden width of each layer's MLP
    encoder_layers: LayerCount = 4  # the number of deformable encoder layers
    decoder_layers: LayerCount = 4  # the number of deformable decoder layers
    queries: Dimension = 12  # the number of matching queries
    fpn_width: Annotated[Dimension, pydantic.Field(multiple_of=8)] = 256  # the width of the mask feature pyramid
    mask_width: Dimension = 8  # the number of channels of the dynamic convolutions
    presence_head: bool = False  # whether the model learns to report that an expression refers to no object
    # The maximum number of separate objects in an answer. With 1, a plural expression is answered with their union.
    max_instances: Dimension = 1
    # A head that selects the queries' anchor boxes, disabled by default. Its proposals also guide the masks.
    proposals: ProposalConfig = ProposalConfig()
    recipe: PcanRecipe = PcanRecipe()  # the settings that only training uses

    def __post_init__(self) -> None:
        check_head_count(self.width, self.heads)
        if self.vision.needs_pyramid:
            self._check_pyramid_strides()
        if self.aspect_ratios and not self.keep_aspect_ratio:
            raise UserError(f"keep_aspect_ratio=False requires aspect_ratios=(), got {self.aspect_ratios}")
        stage_count = len(self.stage_strides)
        if stage_count < 2:
            raise UserError(f"vision must have at least 2 stages (the first is used only for masks), got {stage_count}")
        if self.max_instances > self.queries:
            raise UserError(f"max_instances must be at most queries ({self.queries}), got {self.max_instances}")

    def _check_pyramid_strides(self) -> None:
        strides, backbone_stride = self.pyramid_strides, self.vision.strides[0]
        is_doubling = all(coarse == 2 * fine for fine, coarse in itertools.pairwise(strides))
        if len(strides) < 2 or backbone_stride not in strides or not is_doubling:
            raise UserError(
                f"pyramid_strides must have at least 2 strides, each twice the one before, and the backbone's "
                f"({backbone_stride}) among them, got {strides}"
            )

    @property
    def learns_absence(self) -> bool:
        return self.presence_head

    def get_fine_tuning_settings(self) -> RunSettings:
        """Return the settings that PCAN shares with PolyFormer."""
        return get_transformer_settings(self)

    def get_new_modules(self, source: Self) -> tuple[str, ...]:
        return ("presence",) if self.presence_head and not source.presence_head else ()

    @property
    def stage_strides(self) -> list[int]:
        """The strides of the backbone's stages, or of the pyramid that replaces them."""
        return list(self.pyramid_strides) if self.vision.needs_pyramid else self.vision.strides

    @property
    def strides(self) -> list[int]:
        """The strides of the transformer's levels: the backbone's stages after the first, and one coarser level."""
        return [*self.stage_strides[1:], 2 * self.stage_strides[-1]]

    @property
    def mask_stride(self) -> int:
        """The number of pixels per mask logit along each axis."""
        return self.stage_strides[0]

    @property
    def padded_size(self) -> int:
        """The side of the square canvas, which contains every other canvas and is a multiple of every stride."""
        return self.long_side + -self.long_side % self.strides[-1]
