"""The training input pipeline: one batch of NumPy arrays for each step, computed in Grain's worker processes."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from .augmentation import AugmentationConfig, View, restrict_view, sample_view, transform_examples, transform_text
from .backbone_cache import BackboneCache
from .canvases import choose_common_canvas, has_several_canvases
from .dataset import Dataset
from .prefetch import prefetch_map
from .records import Example, ExampleSummary
from .sampler import TARGET_STREAM, VIEW_STREAM, Group, Sampler
from .storage.stored_dataset import StoredDataset
from .tokenization import ACCELERATOR_TEXT_TOKENS, MIN_TEXT_TOKENS, pad_token_ids
from .workers import AUTOMATIC_WORKER_COUNT, choose_worker_count, prefetch_in_workers

Arrays = dict[str, Any]  # NumPy or JAX arrays by name

READ_THREAD_COUNT = 32  # concurrent reads of stored records, which hide the latency of a bucket or a network disk
LENGTH_SAMPLE_GROUPS = 512
LONGEST_SUMMARY = ExampleSummary("", rings=1, vertices=10**6, perimeter=0.0)  # exceeds any model's target length


class Batch(NamedTuple):
    """A batch of I images, each with K expressions of T tokens."""

    images: Arrays  # [I, ...]
    tokens: Any  # int32 [I, K, T]
    token_mask: Any  # bool [I, K, T]
    targets: Arrays  # [I, K, ...]
    valid: Any  # bool [I, K]; an invalid slot is padding that repeats a valid example
    text_states: Any = None  # [I, K, T, width]: the output of a frozen text backbone, if it is already computed


class GroupInputs(NamedTuple):
    """What the dataset's tables determine about a group in a step, so that every host knows it."""

    group: Group
    view: View
    summaries: list[ExampleSummary]  # with the texts of that view, and padded to `expressions_per_image`


class ExampleProcessor(Protocol):
    """Converts examples to a model's arrays. Data workers use it, so it must not import JAX."""

    @property
    def max_text_tokens(self) -> int:
        """The number of tokens to which a longer prompt is truncated."""

    @property
    def reads_images(self) -> bool:
        """False if `preprocess_image` returns no arrays, so that training need not decode the images."""

    def check_dataset(self, dataset: Dataset) -> None:
        """Raise `UserError` if the model cannot be trained on `dataset`."""

    def format_prompt(self, expression: str) -> str:
        """Return the text to tokenize for `expression`."""

    def fits_word_limit(self, expression: str) -> bool:
        """Return False if `format_prompt` would truncate `expression`."""

    def preprocess_image(self, image: Image.Image, *, training: bool = False) -> Arrays:
        """Return fixed-shape arrays for an RGB `image`. With `training`, a faster approximate resize is allowed."""

    def get_target_length(self, summaries: Sequence[ExampleSummary]) -> int:
        """Return a padded length that fits the targets of all `summaries`, or 0 if targets have a fixed shape."""

    def make_targets(self, example: Example, length: int, rng: np.random.Generator) -> Arrays:
        """Return the loss's targets for `example`, padded to `length`. All randomness comes from `rng`."""


def stack_arrays(items: Sequence[Arrays]) -> Arrays:
    """Stack the arrays that have the same name in `items` along a new first axis."""
    return {name: np.stack([item[name] for item in items]) for name in items[0]}


@dataclasses.dataclass(frozen=True)
class BatchLoader:
    """Computes each step's batch as a pure function of the step, so every process gets the same result."""

    datasets: Sequence[Dataset]
    sampler: Sampler
    processor: ExampleProcessor
    tokenizer: Tokenizer | None  # None gives batches with no tokens
    images: int  # per step, over all micro-batches and hosts
    micro_batches: int = 1
    local_image_indices: Sequence[int] | None = None  # this host's images within each micro-batch; by default all
    accelerator_count: int = 0  # this process's GPUs or TPU devices
    augmentation: AugmentationConfig = AugmentationConfig()
    cache: BackboneCache = BackboneCache()

    def __call__(self, step: int) -> Batch:
        """Return this host's part of the batch of `step`. Every array has a leading axis of micro-batches."""
        all_inputs, options = self.plan_step(step)
        group_sizes = np.array([len(inputs.group.expression_indices) for inputs in all_inputs])
        valid = np.arange(self.sampler.expressions_per_image) < group_sizes[:, None]

        # Shapes depend only on the tables, so all hosts agree on them without reading each other's records.
        summaries = [summary for inputs in all_inputs for summary in inputs.summaries]
        tokens, token_mask, target_length = self._tokenize_summaries(summaries)

        image_indices = self.get_image_indices()
        local_inputs = [all_inputs[index] for index in image_indices.flat]
        examples_by_group: Iterator[list[Example]]
        if any(isinstance(dataset, StoredDataset) for dataset in self.datasets):
            examples_by_group = prefetch_map(self.read_examples, local_inputs, READ_THREAD_COUNT)
        else:
            examples_by_group = map(self.read_examples, local_inputs)
        preprocessed_groups = [
            self._preprocess_group(inputs.group, examples, target_length, options)
            for inputs, examples in zip(local_inputs, examples_by_group, strict=True)
        ]
        images, targets = zip(*preprocessed_groups, strict=True)
        return Batch(
            images=_stack_to_shape(images, image_indices.shape),
            tokens=tokens[image_indices],
            token_mask=token_mask[image_indices],
            targets=_stack_to_shape(targets, image_indices.shape),
            valid=valid[image_indices],
            text_states=self.cache.read_text_states(tokens[image_indices], token_mask[image_indices]),
        )

    def plan_step(self, step: int) -> tuple[list[GroupInputs], dict[str, Any]]:
        """Return the inputs of all hosts' groups of `step`, and the processor's keyword arguments for their images."""
        groups = self._get_groups(step)
        return list(map(self._plan_group, groups)), self._get_canvas_options(groups)

    def read_examples(self, inputs: GroupInputs) -> list[Example]:
        """Return the examples of a group, in its view."""
        group = inputs.group
        examples = self.datasets[group.dataset_index].read_examples(group.record_index, group.expression_indices)
        return transform_examples(examples, inputs.view)

    def get_example_ids(self, step: int) -> list[str]:
        """Return the ids of the examples in the global batch of `step`."""
        return [
            self.datasets[group.dataset_index].get_id(index)
            for group in self._get_groups(step)
            for index in self._get_example_indices(group)
        ]

    def stream_batches(self, start: int, stop: int, workers: int) -> Any:
        """Return a Grain dataset of the batches of steps [start, stop), computed in `workers` processes.

        With `workers=0`, no process is started. `AUTOMATIC_WORKER_COUNT` selects the number for this host.
        """
        import grain

        batches = grain.MapDataset.range(start, stop).map(self).to_iter_dataset(grain.ReadOptions(0, 0))
        if not workers:
            return batches
        batch_bytes = self._estimate_batch_bytes()
        if workers == AUTOMATIC_WORKER_COUNT:
            workers = min(choose_worker_count(self.accelerator_count, batch_bytes), max(stop - start, 1))
        return prefetch_in_workers(batches, workers, batch_bytes)

    def _estimate_batch_bytes(self) -> int:
        """Return the size of this host's part of a batch, judging by one image on the largest canvas."""
        inputs = self._plan_group(self.sampler.get_group(0))
        options = {"canvas_size": self.processor.canvas_sizes[-1]} if has_several_canvases(self.processor) else {}
        target_length = self.processor.get_target_length(inputs.summaries)
        uncached_loader = dataclasses.replace(self, cache=BackboneCache())  # the cache may lack this view and canvas
        arrays = uncached_loader._preprocess_group(inputs.group, self.read_examples(inputs), target_length, options)
        bytes_per_image = sum(array.nbytes for group_arrays in arrays for array in group_arrays.values())
        return (bytes_per_image + self.cache.bytes_per_group) * self.get_image_indices().size

    def get_image_indices(self) -> np.ndarray:
        """Return the indices [micro_batches, local images], within a step, of this host's images."""
        indices = np.arange(self.images).reshape(self.micro_batches, -1)
        return indices if self.local_image_indices is None else indices[:, self.local_image_indices]

    def _get_groups(self, step: int) -> list[Group]:
        return [self.sampler.get_group(step * self.images + offset) for offset in range(self.images)]

    def _get_example_indices(self, group: Group) -> list[int]:
        first_index = int(self.datasets[group.dataset_index].record_offsets[group.record_index])
        return [first_index + expression_index for expression_index in group.expression_indices]

    def _get_padded_summaries(self, group: Group) -> list[ExampleSummary]:
        dataset = self.datasets[group.dataset_index]
        return self._pad_group([dataset.get_summary(index) for index in self._get_example_indices(group)])

    def _plan_group(self, group: Group) -> GroupInputs:
        summaries = self._get_padded_summaries(group)
        if self.augmentation == AugmentationConfig():
            return GroupInputs(group, View(), summaries)
        rng = np.random.default_rng([*self._get_seed(group, VIEW_STREAM), group.expression_indices[0]])
        view = restrict_view(sample_view(self.augmentation, rng), (summary.text for summary in summaries))
        summaries = [summary._replace(text=transform_text(summary.text, view)) for summary in summaries]
        return GroupInputs(group, view, summaries)

    def _get_seed(self, group: Group, stream: int) -> list[int]:
        return [self.sampler.seed, stream, group.epoch, group.dataset_index, group.record_index]

    def _pad_group[Item](self, items: list[Item]) -> list[Item]:
        return items + items[:1] * (self.sampler.expressions_per_image - len(items))

    def _tokenize_summaries(self, summaries: Sequence[ExampleSummary]) -> tuple[np.ndarray, np.ndarray, int]:
        """Return the tokens and the token mask, each [images, expressions_per_image, length], and the target length.

        A compilation takes minutes on an accelerator, so there a run has a regular pair of lengths, and a longer
        pair for the batches that exceed it. Only a text that exceeds the longer pair too adds a shape.
        """
        processor, target_length = self.processor, self.processor.get_target_length(summaries)
        encodings = []
        if self.tokenizer is not None:
            encodings = [self.tokenizer.encode(processor.format_prompt(summary.text)) for summary in summaries]
        text_length = MIN_TEXT_TOKENS
        if self.accelerator_count:
            longest_text = max(map(len, encodings), default=0)
            if longest_text <= ACCELERATOR_TEXT_TOKENS and target_length <= self._regular_target_length:
                text_length, target_length = ACCELERATOR_TEXT_TOKENS, self._regular_target_length
            else:
                text_length, target_length = 2 * ACCELERATOR_TEXT_TOKENS, processor.get_target_length([LONGEST_SUMMARY])

        batch_shape = self.images, self.sampler.expressions_per_image
        if not encodings:
            return np.zeros((*batch_shape, 0), np.int32), np.zeros((*batch_shape, 0), bool), target_length
        tokens, token_mask = pad_token_ids(encodings, processor.max_text_tokens, text_length)
        return tokens.reshape(*batch_shape, -1), token_mask.reshape(*batch_shape, -1), target_length

    @functools.cached_property
    def _regular_target_length(self) -> int:
        """The target length that fits the first groups of the run, and so nearly all others."""
        groups = map(self.sampler.get_group, range(min(LENGTH_SAMPLE_GROUPS, self.sampler.groups_per_epoch)))
        return self.processor.get_target_length(
            [item for group in groups for item in self._get_padded_summaries(group)]
        )

    def _get_canvas_options(self, groups: Sequence[Group]) -> dict[str, Any]:
        """Return the processor's keyword arguments that give the images of `groups` one canvas."""
        if not has_several_canvases(self.processor):
            return {}
        image_sizes = (self.datasets[group.dataset_index].get_image_size(group.record_index) for group in groups)
        return {"canvas_size": choose_common_canvas(self.processor, image_sizes)}

    def _preprocess_group(
        self, group: Group, examples: Sequence[Example], target_length: int, options: dict[str, Any]
    ) -> tuple[Arrays, Arrays]:
        """Return the arrays of the group's image, and the targets [expressions_per_image, ...] of its `examples`."""
        group_seed = self._get_seed(group, TARGET_STREAM)
        targets = [
            self.processor.make_targets(
                example, target_length, np.random.default_rng([*group_seed, expression_index]), **options
            )
            for example, expression_index in zip(examples, group.expression_indices, strict=True)
        ]
        image_arrays = {}
        if self.cache.images:
            image_arrays = self.cache.read_image_arrays(examples[0].record, options)
        elif self.processor.reads_images:
            image_arrays = self.processor.preprocess_image(examples[0].record.open_image(), training=True, **options)
        return image_arrays, stack_arrays(self._pad_group(targets))


def _stack_to_shape(items: Sequence[Arrays], leading_shape: tuple[int, ...]) -> Arrays:
    return {name: array.reshape(*leading_shape, *array.shape[1:]) for name, array in stack_arrays(items).items()}
