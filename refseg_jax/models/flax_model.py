"""A model as a plain Flax module, with its parameters and the functions that prepare its inputs."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer

from ..data.canvases import choose_common_canvas, has_several_canvases
from ..data.dataset import Dataset
from ..data.leakage import find_trainable_records
from ..data.loader import Arrays, Batch, BatchLoader, stack_arrays
from ..data.sampler import Sampler
from ..data.tokenization import check_expression, tokenize_texts
from ..errors import UserError
from ..io.images import ImageSource, open_image
from .base import Processor, fits_token_limit
from .bundle import read_model
from .modules import GroundingModule
from .registry import build_module, build_processor


@dataclasses.dataclass(frozen=True)
class FlaxModel:
    """A model's parts, for use under `jax.grad`, `jax.jvp`, `jax.vmap` and `jax.jit`.

    Attributes:
        module: The Flax Linen module. `module.init(key)` needs no data. `module.apply({"params": params}, ...,
            method=NAME)` runs its method "encode_image", "ground_expressions" or "loss".
        params: The tree of float32 parameters.
        processor: Its `make_prediction(outputs, height, width)` converts one row of the outputs to a prediction.
        tokenizer: The tokenizer of the text backbone.
    """

    module: GroundingModule
    params: Any = dataclasses.field(repr=False)
    processor: Processor
    tokenizer: Tokenizer = dataclasses.field(repr=False)

    def preprocess_images(self, images: Sequence[ImageSource]) -> Arrays:
        """Return the input of `encode_image`: "pixels", uint8 [images, height, width, 3], and PCAN's "size"."""
        opened_images = [open_image(image) for image in images]
        options: dict[str, Any] = {}
        if not opened_images:
            raise UserError("images must be a list of at least one image")
        if has_several_canvases(self.processor):
            options["canvas_size"] = choose_common_canvas(self.processor, (image.size for image in opened_images))
        return stack_arrays([self.processor.preprocess_image(image, **options) for image in opened_images])

    def tokenize_expressions(self, expressions: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return the `tokens`, int32 [expressions, length], and the bool `token_mask` of `ground_expressions`."""
        if isinstance(expressions, str) or not expressions:
            raise UserError(f"expressions must be a list of at least one phrase, got {expressions!r:.80}")
        for expression in expressions:
            if not fits_token_limit(self.processor, self.tokenizer, check_expression(expression)):
                raise UserError(f"the expression {expression[:40]!r}... exceeds the model's token limit: shorten it")
        prompts = [self.processor.format_prompt(expression) for expression in expressions]
        return tokenize_texts(self.tokenizer, prompts, self.processor.max_text_tokens)

    def make_batch(self, dataset: Dataset, batch_size: int, step: int = 0, seed: int = 0) -> Batch:
        """Return the input of `loss`: `batch_size` shuffled examples, with their targets [batch_size, 1, ...].

        As in training, images that are also in a held-out split are omitted, and so are expressions without a target
        unless the model can learn from them.

        Args:
            dataset: The result of `open_dataset`.
            batch_size: The number of examples, each with its own image.
            step: The index of the batch. Consecutive steps cover the dataset once in each epoch.
            seed: The seed of the order.
        """
        self.processor.check_dataset(dataset)
        requires_target = not self.module.config.learns_absence
        sampler = Sampler([dataset], find_trainable_records([dataset], []), 1, seed, requires_target=requires_target)
        if batch_size < 1 or not sampler.expression_count:
            raise UserError(f"cannot draw a batch_size of {batch_size} from {sampler.expression_count} examples")
        batch = BatchLoader([dataset], sampler, self.processor, self.tokenizer, batch_size)(step)
        return jax.tree.map(lambda array: array[0], batch)  # removes the axis of micro-batches


def load_flax_model(source: str | os.PathLike) -> FlaxModel:
    """Load a PolyFormer, a PCAN or a custom model as a Flax module and its parameters.

    Args:
        source: As for `load`, but not an export.

    Raises:
        UserError: If `source` is not a readable model, or is a cascade, which is several networks with host code
            between them.
    """
    model = read_model(source)
    module = build_module(model.config)
    if not isinstance(module, GroundingModule):
        raise UserError(f"{source} is a {model.config.name} model, which is not a single Flax module")
    return FlaxModel(module, jax.device_put(model.params), build_processor(model.config), model.get_tokenizer())
