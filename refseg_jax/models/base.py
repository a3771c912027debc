"""What the trainer, the predictor and the evaluator know about a model, apart from its Flax module.

A model is a `ModelConfig`, which is plain data; a processor, which runs on the host in NumPy; and a Flax module
(`modules.py`). `registry.py` builds the last two from the first. This module does not import JAX.
"""

import dataclasses
from collections.abc import Sequence, Sized
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from ..backbones.configs import BertConfig, TextConfig
from ..config.settings import Settings, inherit_settings
from ..data.loader import Arrays, ExampleProcessor
from ..structures.prediction import Prediction
from .fine_tuning_settings import END_TO_END_SCHEDULE, RunSettings


class Processor(ExampleProcessor, Protocol):
    """Converts examples to a `GroundingModule`'s inputs, and its outputs to predictions."""

    def make_prediction(self, outputs: Arrays, height: int, width: int) -> Prediction:
        """Convert one row of the outputs of `ground_expressions` to a prediction for an image of this size."""


class TokenCounter(Protocol):
    """Any tokenizer whose encoding has a length."""

    def encode(self, text: str, /) -> Sized:
        """Return the tokens of `text`."""


def fits_token_limit(processor: ExampleProcessor, tokenizer: TokenCounter, expression: str) -> bool:
    """Return whether a model with this `processor` and `tokenizer` reads `expression` without truncating it."""
    token_count = len(tokenizer.encode(processor.format_prompt(expression)))
    return processor.fits_word_limit(expression) and token_count <= processor.max_text_tokens


@dataclasses.dataclass(frozen=True)
class ModelConfig(Settings):
    """A model's architecture, decoding options and training recipe."""

    emits_vertices: ClassVar[bool] = False  # whether it decodes a polygon one vertex at a time
    emits_attention: ClassVar[bool] = False  # whether its predictions have attention maps
    accepts_boxes: ClassVar[bool] = False  # whether it can segment a given box
    cpu_inference_batch_size: ClassVar[int] = 2  # the default number of expressions per call on a CPU
    # The top-level keys of the parameter tree that hold backbones. Each has a config field of the same name.
    backbones: ClassVar[tuple[str, ...]] = ("vision", "text")

    if TYPE_CHECKING:  # each subclass declares these fields itself
        name: str = ""  # the key in `registry.ARCHITECTURES`
        vision: Any = None
        text: TextConfig = BertConfig()
        recipe: Any = None  # what only training uses: loss weights, dropout, augmentation

    @property
    def emits_masks(self) -> bool:
        """Whether the model predicts masks. A model that was trained on boxes alone does not."""
        return True

    @property
    def learns_absence(self) -> bool:
        """Whether the model trains on expressions without a target, and so can answer that nothing matches."""
        return False

    @property
    def has_shared_embeddings(self) -> bool:
        """Whether the two backbones embed patches and texts in one space, as the towers of one SigLIP model do."""
        width = self.vision.embedding_width
        return bool(width) and width == self.text.embedding_width

    @property
    def has_text_backbone(self) -> bool:
        """Whether the model's parameters include a text backbone, whose tokenizer is then stored with them."""
        return "text" in self.backbones

    @property
    def frozen_modules(self) -> tuple[str, ...]:
        """The dotted names of the submodules that this recipe does not train."""
        return ()

    @property
    def constant_parameters(self) -> tuple[str, ...]:
        """Glob patterns of the dotted names of the parameters that no recipe trains."""
        return tuple(
            f"{backbone}.{pattern}"
            for backbone in self.backbones
            for pattern in getattr(self, backbone).constant_parameters
        )

    def get_fine_tuning_settings(self) -> RunSettings:
        """Return the run settings, by dotted key, with which the `finetune` preset continues from this model."""
        return dict(END_TO_END_SCHEDULE)

    def get_fine_tuning_stages(self) -> dict[str, RunSettings]:
        """Return the runs of `refseg train` in order, by name, each as its changes to the `finetune` preset."""
        return {"model": {}}

    def get_new_modules(self, source: Self) -> tuple[str, ...]:
        """Return the dotted names of the submodules that `source` has no weights for, which are newly initialized."""
        return ()

    def inherit_from(self, source: Self, overridden_keys: Sequence[str] = ()) -> Self:
        """Return the config for training from the weights of a model whose config is `source`.

        Each setting that this config leaves at its default is taken from `source`, except for the recipe and the
        dotted `overridden_keys`.
        """
        return inherit_settings(self, source, [*overridden_keys, "recipe"])
