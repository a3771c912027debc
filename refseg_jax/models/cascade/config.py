"""Cascade's settings. The defaults are those of cascade-base, except for `verifiers`."""

import dataclasses
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

import pydantic

from ...config.settings import Dimension, Fraction, ImageSize, LayerCount, ProperFraction, Settings, check_head_count
from ...errors import UserError
from ...io.downloads import OWLVIT_BASE, SAM2_TINY, SIGLIP2_BASE
from ..base import ModelConfig
from ..fine_tuning_settings import RunSettings

DEFAULT_ADAPTER_WIDTH = 64  # of the adapter that fine-tuning adds
NATIVE_MASK_IMAGE_SIZE = 1024  # the size that SAM 2 was trained at


def _resolve_directory(source: str) -> str:
    """Make a local directory absolute, so that a stored model loads from any working directory."""
    path = Path(source).expanduser()
    return str(path.resolve()) if source and path.is_dir() else source


NetworkSource = Annotated[str, pydantic.AfterValidator(_resolve_directory)]


@dataclasses.dataclass(frozen=True)
class CascadeRecipe(Settings):
    """The settings that only training uses."""

    flip_probability: Fraction = 0.5  # the probability of mirroring the boxes and swapping "left" and "right"
    # The probability of masking the target's candidates, which trains the score for "no candidate matches".
    target_drop_probability: ProperFraction = 0.05
    feature_dropout: ProperFraction = 0.5  # the dropout rate of the frozen embeddings
    word_dropout: ProperFraction = 0.1  # the probability of dropping each word
    dropout: ProperFraction = 0.1  # the dropout rate of the ranker's layers
    max_words: Annotated[int, pydantic.Field(ge=1, le=64)] = 12  # the number of words read of a training expression
    verifier_word_dropout: ProperFraction = 0.3  # the probability of hiding an expression's words from a verifier
    train_rankers: bool = True  # False freezes the rankers and trains only the verifiers, which is much faster
    train_adapter: bool = False  # True trains only the detector's adapter, and False freezes it


@dataclasses.dataclass(frozen=True)
class CascadeConfig(ModelConfig):
    """The frozen networks, and the architecture of the rankers and verifiers that are trained on their features."""

    accepts_boxes: ClassVar[bool] = True
    backbones: ClassVar[tuple[str, ...]] = ()  # the frozen networks are not part of its parameter tree

    name: Literal["cascade"] = "cascade"  # selects this architecture
    detector: NetworkSource = OWLVIT_BASE  # the Hub repository or directory of OWL-ViT, which proposes boxes
    region_encoder: NetworkSource = SIGLIP2_BASE  # the Hub repository or directory of SigLIP, which embeds regions
    mask_decoder: NetworkSource = SAM2_TINY  # the Hub repository or directory of SAM 2, which segments a box
    detector_width: Dimension = 512  # the width of the detector's query embeddings
    region_width: Dimension = 768  # the width of the region encoder's embeddings
    mask_image_size: Annotated[ImageSize, pydantic.Field(multiple_of=32)] = 512  # the side of SAM 2's input, in pixels
    # Added to the mask logits inside the box. Without it, SAM at 512 pixels leaves gaps in textured objects.
    mask_logit_bias: float = 1.5
    # The hidden width of the adapter, which corrects the detector's queries, scores and boxes. With 0, there is none.
    adapter_width: Annotated[int, pydantic.Field(ge=0, le=4096)] = 0
    candidates: Annotated[int, pydantic.Field(ge=4, le=256)] = 16  # the number of boxes that are ranked
    members: Annotated[int, pydantic.Field(ge=1, le=64)] = 3  # the number of networks in the ranker's ensemble
    width: Dimension = 64  # the hidden width of each ensemble member
    heads: Dimension = 4  # the number of attention heads
    layers: LayerCount = 2  # the number of transformer layers of each ensemble member
    # The number of networks that predict presence and instances. With 0, every expression gives exactly one object.
    verifiers: Annotated[int, pydantic.Field(ge=0, le=64)] = 0
    verifier_width: Dimension = 48  # the hidden width of each verifier
    instance_candidates: Annotated[int, pydantic.Field(ge=4, le=256)] = 64  # the number of boxes that are verified
    presence_threshold: Fraction = 0.25  # the minimum presence at which an expression is found
    instance_threshold: Fraction = 0.5  # the minimum probability of each instance after the first
    # Whether the detector also searches four tiles and a padded copy of an image for a bare label, such as "cup".
    search_tiles: bool = False
    search_crops: bool = False  # whether the region encoder rescores the detections of such a label from their crops
    recipe: CascadeRecipe = CascadeRecipe()  # the settings that only training uses

    def __post_init__(self) -> None:
        check_head_count(self.width, self.heads)
        if not (self.recipe.train_rankers or self.verifiers):
            raise UserError("recipe.train_rankers=False leaves nothing to train, because verifiers is 0")
        if self.recipe.train_adapter and not self.adapter_width:
            raise UserError("recipe.train_adapter=True leaves nothing to train, because adapter_width is 0")

    @property
    def learns_absence(self) -> bool:
        """Whether the model trains on expressions without a target."""
        return self.verifiers > 0

    @property
    def frozen_modules(self) -> tuple[str, ...]:
        """The networks that the recipe does not train. The adapter trains alone, as it changes the others' inputs."""
        rankers = tuple(f"rankers_{index}" for index in range(self.members))
        if self.recipe.train_adapter:
            return rankers + tuple(f"verifiers_{index}" for index in range(self.verifiers))
        return (() if self.recipe.train_rankers else rankers) + (("adapter",) if self.adapter_width else ())

    def get_new_modules(self, source: Self) -> tuple[str, ...]:
        """Return the verifiers and the adapter that `source` lacks."""
        verifiers = tuple(f"verifiers_{index}" for index in range(source.verifiers, self.verifiers))
        return verifiers + (("adapter",) if self.adapter_width and not source.adapter_width else ())

    def get_fine_tuning_settings(self) -> RunSettings:
        """Return the settings that train the rankers and the verifiers, whichever networks the last run trained."""
        return {
            "model.recipe.train_rankers": True,
            "model.recipe.train_adapter": False,
            "data.workers": 0,
            "train.epochs": 5.0,
            "train.min_steps": 50,
            "train.batch_size": 32,
            "train.dtype": "float32",
            "train.eval_every": 0,  # without a cache, a validation takes far longer than the training
            "optimizer.learning_rate": 3e-4,
        }

    def get_fine_tuning_stages(self) -> dict[str, RunSettings]:
        """Return the stage that adapts the detector, and the one that trains the networks that read its outputs."""
        detector_settings = {
            "model.adapter_width": self.adapter_width or DEFAULT_ADAPTER_WIDTH,
            "model.recipe.train_adapter": True,
            "train.epochs": 8.0,
            "train.min_steps": 100,
            "train.expressions_per_image": 8,
            "train.eval_every": 0,  # new boxes need new masks, so a validation takes longer than the training
            "optimizer.learning_rate": 2e-3,
            "optimizer.weight_decay": 0.1,
        }
        ranker_settings = {"train.epochs": 6.0, "train.min_steps": 300, "optimizer.learning_rate": 1.5e-3}
        if self.instance_threshold == CascadeConfig.instance_threshold:
            # Duplicates split an instance's probability, and a doubtful instance still raises the union's expected IoU.
            ranker_settings["model.instance_threshold"] = 0.2
        return {"detector": detector_settings, "ranker": ranker_settings}

    def get_slower_settings(self, *, has_masks: bool) -> dict[str, bool | int]:
        """Return the values, by field, that cost prediction time and may raise the accuracy without training.

        `has_masks` is whether masks are scored.
        """
        settings: dict[str, bool | int] = {"search_tiles": True, "search_crops": True}
        if has_masks and self.mask_image_size < NATIVE_MASK_IMAGE_SIZE:
            settings["mask_image_size"] = min(2 * self.mask_image_size, NATIVE_MASK_IMAGE_SIZE)
        return {name: value for name, value in settings.items() if getattr(self, name) != value}

    @property
    def frozen_networks(self) -> tuple[str, str, str]:
        """The sources of the detector, the region encoder and the mask decoder."""
        return self.detector, self.region_encoder, self.mask_decoder
