"""PolyFormer's configuration. This module does not import JAX."""

import dataclasses
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

import pydantic

from ...backbones.bert.config import BertConfig
from ...backbones.configs import TextConfig, VisionConfig
from ...backbones.swin.config import SwinConfig
from ...config.settings import (
    Dimension,
    Fraction,
    ImageSize,
    LayerCount,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ProperFraction,
    Settings,
    check_head_count,
)
from ...errors import UserError
from ..base import ModelConfig
from ..contrastive.config import ContrastConfig
from ..fine_tuning_settings import RunSettings, get_transformer_settings
from ..proposals.config import ProposalConfig

MAX_POSITIONS = 1024  # the maximum length of the text, and of the output sequence


@dataclasses.dataclass(frozen=True)
class RefinementConfig(Settings):
    """The network that adjusts all vertices in parallel after decoding."""

    passes: Annotated[int, pydantic.Field(ge=0, le=16)] = 0  # the number of refinement passes; 0 disables refinement
    stages: PositiveInt = 2  # the number of backbone feature maps that it samples, highest resolution first
    channels: Dimension = 48  # the width of the feature map that it samples
    width: Dimension = 96  # the width of each vertex's hidden state
    layers: LayerCount = 3  # the number of layers that mix neighboring vertices
    disturbance: Fraction = 0.1  # the noise on its training polygons, as a fraction of the size of their box


@dataclasses.dataclass(frozen=True)
class PolyFormerRecipe(Settings):
    """The settings that only training uses. The defaults are those of the official fine-tuning."""

    # What is trained: boxes alone, boxes and polygons, or only the refiner.
    stage: Literal["boxes", "outlines", "refinement"] = "outlines"
    box_weight: NonNegativeFloat = 0.1  # the weight of the box loss; the polygon loss has weight 1
    class_weight: NonNegativeFloat = 5e-4  # the weight of the token type loss
    label_smoothing: ProperFraction = 0.1  # the label smoothing of the token type loss
    max_vertices: Annotated[int, pydantic.Field(ge=3)] = 200  # a target with more vertices is simplified
    # Whether every target has `max_vertices` evenly spaced vertices, which a small model predicts more easily.
    even_spacing: bool = False
    # The largest standard deviation of the noise on the teacher-forced points, with which decoding learns to recover.
    point_noise: Fraction = 0.0
    ordering: bool = True  # if false, rings come in any order and direction, and start at any vertex
    separators: bool = True  # if false, all rings are joined into one
    augment_probability: Fraction = 0.5  # the probability of resampling a target's vertices
    # The minimum and maximum stride of that resampling, in points of the densified polygon.
    augment_strides: tuple[PositiveInt, PositiveInt] = (25, 40)
    dropout: ProperFraction = 0.1  # the dropout rate of the encoder, the decoder and the text backbone
    drop_path: ProperFraction = 0.1  # the stochastic depth rate of the last encoder and decoder layers
    # The stochastic depth rate of the vision backbone's last block, if it has stochastic depth.
    vision_drop_path: ProperFraction = 0.2
    contrast: ContrastConfig = ContrastConfig(groups=0, weight=0.01)  # PCAN's auxiliary losses, disabled by default
    refinement_weight: NonNegativeFloat = 0.3  # the weight of the refiner's loss
    presence_weight: NonNegativeFloat = 0.1  # the weight of the presence head's loss

    def __post_init__(self) -> None:
        if self.augment_strides[0] > self.augment_strides[1]:
            raise UserError(f"augment_strides must be (minimum, maximum), got {self.augment_strides}")


@dataclasses.dataclass(frozen=True)
class PolyFormerConfig(ModelConfig):
    """PolyFormer's architecture and decoding options. The defaults are PolyFormer-B's."""

    emits_vertices: ClassVar[bool] = True
    emits_attention: ClassVar[bool] = True
    accepts_boxes: ClassVar[bool] = True
    # Decoding reads all its weights for each token, however few the expressions, so it gains most from a batch.
    cpu_inference_batch_size: ClassVar[int] = 32

    name: Literal["polyformer"] = "polyformer"  # selects this architecture
    image_size: ImageSize = 512  # the side of the square that images are resized to, in pixels
    vision: VisionConfig = SwinConfig()  # the vision backbone
    text: TextConfig = BertConfig()  # the text backbone
    prompt: str = 'which region does the text " {} " describe?'  # the text input; the expression replaces {}
    width: Dimension = 768  # the hidden width of the encoder and the decoder
    heads: Dimension = 12  # the number of attention heads
    mlp_width: Dimension = 3072  # the hidden width of each layer's MLP
    encoder_layers: LayerCount = 6  # the number of multimodal encoder layers
    decoder_layers: LayerCount = 6  # the number of decoder layers
    bins: Annotated[int, pydantic.Field(ge=2, le=1024)] = 64  # the side of the grid of coordinate embeddings
    # The number of buckets of 1D relative positions in each direction.
    token_buckets: Annotated[int, pydantic.Field(ge=4, le=MAX_POSITIONS)] = 256
    image_buckets: ImageSize = 42  # the side of the largest feature map that has position embeddings
    # Add position embeddings to the tokens, not only to the attention logits. A small model learns faster with this.
    add_positions: bool = False
    # Initialize embeddings with large values that are similar for nearby points. This is also for small models.
    smooth_embeddings: bool = False
    # The number of classes that each coordinate is quantized to; 0 regresses the coordinates.
    coordinate_classes: Annotated[int, pydantic.Field(ge=0, le=2**16)] = 0
    box_first: bool = True  # if false, the image's bounds replace the box, so that only polygons are learned
    holes: bool = False  # whether a counterclockwise ring is a hole
    presence_head: bool = False  # whether the model learns to answer that no object matches the expression
    # A head that selects the box, disabled by default. The encoder and the decoder then see only that box.
    proposals: ProposalConfig = ProposalConfig()
    crop_size: ImageSize = 7  # with proposals, the side of the grid of image tokens that is sampled in the box
    refinement: RefinementConfig = RefinementConfig()  # vertex refinement, disabled by default
    # The number of tokens that must precede the end token: a box and a triangle. Official checkpoints need 6.
    min_tokens: NonNegativeInt = 5
    max_tokens: Annotated[int, pydantic.Field(ge=6, le=MAX_POSITIONS)] = 210  # the maximum output sequence length
    recipe: PolyFormerRecipe = PolyFormerRecipe()  # the settings that only training uses

    def __post_init__(self) -> None:
        check_head_count(self.width, self.heads)
        recipe, refinement, strides = self.recipe, self.refinement, self.vision.strides
        max_image_size = self.image_buckets * strides[-1]
        if self.proposals.layers:
            self._check_proposal_settings()
        elif self.image_size > max_image_size:
            raise UserError(
                f"image_size must be at most {max_image_size} with image_buckets={self.image_buckets}, "
                f"got {self.image_size}"
            )
        if self.prompt.count("{}") != 1:
            raise UserError(f"prompt must contain exactly one {{}} for the expression, got {self.prompt!r:.80}")
        max_stages = strides[0].bit_length() if self.vision.needs_pyramid else len(strides)
        if refinement.passes and refinement.stages > max_stages:
            raise UserError(
                f"refinement.stages must be at most {max_stages} with this backbone, got {refinement.stages}"
            )
        if recipe.stage == "refinement" and not refinement.passes:
            raise UserError("recipe.stage=refinement requires refinement.passes of at least 1, got 0")
        if self.holes and not (recipe.ordering and recipe.separators):
            raise UserError("holes=True requires recipe.ordering=True and recipe.separators=True")
        if not self.box_first and (recipe.stage == "boxes" or recipe.contrast.groups or refinement.passes):
            raise UserError("recipe.stage=boxes, recipe.contrast.groups and refinement.passes require box_first=True")

    def _check_proposal_settings(self) -> None:
        if self.crop_size > self.image_buckets:
            raise UserError(f"crop_size must be at most image_buckets ({self.image_buckets}), got {self.crop_size}")
        if self.recipe.contrast.groups or self.recipe.stage == "boxes" or not self.box_first:
            raise UserError(
                "proposals.layers replaces the decoder's box, so it excludes recipe.contrast.groups, "
                "recipe.stage=boxes and box_first=False"
            )

    @property
    def emits_masks(self) -> bool:
        return self.recipe.stage != "boxes"

    @property
    def learns_absence(self) -> bool:
        return self.presence_head and self.recipe.stage != "refinement"

    @property
    def frozen_modules(self) -> tuple[str, ...]:
        if self.recipe.stage == "refinement":
            head_names = ["presence_head"] if self.presence_head else []
            head_names += ["box_head", "selector", "membership_projection"] if self.proposals.layers else []
            return "vision", "vision_norm", "image_projection", "text", "encoder", "decoder", *head_names
        return ()

    def get_fine_tuning_settings(self) -> RunSettings:
        """Return the settings that train the polygons, whichever stage the model comes from."""
        # With the `min_tokens` of an official checkpoint, decoding cannot end after a triangle.
        settings = get_transformer_settings(self) | {"model.min_tokens": 5, "model.recipe.stage": "outlines"}
        if not self.recipe.class_weight:  # box pretraining has no token loss, so it never learns where a polygon ends
            settings["model.recipe.box_weight"] = PolyFormerRecipe.box_weight
            settings["model.recipe.class_weight"] = PolyFormerRecipe.class_weight
        return settings

    def get_new_modules(self, source: Self) -> tuple[str, ...]:
        names = []
        if self.refinement.passes and not source.refinement.passes:
            names.append("refiner")
        if self.presence_head and not source.presence_head:
            names.append("presence_head")
        if self.coordinate_classes != source.coordinate_classes:
            names.append("decoder.point_head.layer2")
        return tuple(names)

    def inherit_from(self, source: Self, overridden_keys: Sequence[str] = ()) -> Self:
        if not self.frozen_modules:
            # The training targets include triangles, so a decoder that is trained needs this config's `min_tokens`.
            overridden_keys = [*overridden_keys, "min_tokens"]
        config = super().inherit_from(source, overridden_keys)
        can_reuse_decoder = source.emits_masks and set(config.get_new_modules(source)) <= {"refiner"}
        if config.frozen_modules and not can_reuse_decoder:
            raise UserError(
                "recipe.stage=refinement freezes the decoder, so it requires a source model that predicts polygons "
                "and has the same coordinate_classes and presence_head"
            )
        return config
