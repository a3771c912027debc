"""The distinct images and texts that a run's steps give to its backbones, each of which is one cache entry."""

import abc
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, ClassVar

import numpy as np
from PIL import Image
from tqdm import tqdm

from ..data.augmentation import View, transform_image
from ..data.backbone_cache import get_image_key, get_text_key
from ..data.loader import Arrays, BatchLoader, GroupInputs, stack_arrays
from ..data.records import Record
from ..data.tokenization import ACCELERATOR_TEXT_TOKENS, MIN_TEXT_TOKENS, tokenize_texts
from ..models.backbone_module import BackboneModule

type Entry = Any  # a hashable description of one input, from which it can be read

PROBE_IMAGE_SIZES = (640, 480), (150, 900)  # between them, they reach the limits on an image's short and long side


@dataclasses.dataclass(frozen=True)
class BackboneInputs(abc.ABC):
    """The inputs of one backbone in this host's part of the batches of `loader`."""

    backbone: ClassVar[str]  # the name of the backbone's module

    loader: BatchLoader

    def list_entries(self, total_steps: int) -> tuple[list[Entry], int]:
        """Return the distinct entries of a run, sorted by the shape of their input, and the number of their uses."""
        entries: dict[Hashable, None] = {}
        use_count = 0
        for step in tqdm(range(total_steps), "Listing the inputs to cache", leave=False, disable=None, delay=2):
            all_inputs, options = self.loader.plan_step(step)
            for index in self.loader.get_image_indices().flat:
                for entry in self._iterate_entries(all_inputs[index], options):
                    entries[entry] = None
                    use_count += 1
        return sorted(entries, key=self._get_shape), use_count

    @property
    @abc.abstractmethod
    def batch_size(self) -> int:
        """The number of entries that are computed at once."""

    @property
    @abc.abstractmethod
    def max_entries_per_group(self) -> int:
        """An upper estimate of the size of a group's part of a batch, in typical entries."""

    @abc.abstractmethod
    def get_key(self, entry: Entry) -> str:
        """Return the cache key of `entry`."""

    @abc.abstractmethod
    def read_input(self, entry: Entry) -> Arrays:
        """Return the arrays of `entry` that `apply_backbone` takes, without a batch axis."""

    @abc.abstractmethod
    def make_typical_input(self) -> Arrays:
        """Return arrays of the usual shapes of `read_input`."""

    @abc.abstractmethod
    def apply_backbone(self, module: BackboneModule, arrays: Arrays) -> Arrays:
        """Return the outputs [batch, ...] of the backbone of the bound `module` for `arrays` [batch, ...]."""

    def remove_padding(self, arrays: Arrays, outputs: Arrays) -> Arrays:
        """Return the part to store of the `outputs` of one entry, whose input is `arrays`."""
        return outputs

    def probe_preprocessing(self, module: BackboneModule) -> Arrays:
        """Return arrays that differ between two models if they would compute different entries for the same key."""
        return {}

    @abc.abstractmethod
    def _iterate_entries(self, inputs: GroupInputs, options: dict[str, Any]) -> Iterator[Entry]: ...

    @abc.abstractmethod
    def _get_shape(self, entry: Entry) -> Any: ...


@dataclasses.dataclass(frozen=True)
class ImageEntry:
    """One view of an image on one canvas."""

    dataset_index: int
    record_index: int
    view: View
    options: tuple[tuple[str, Any], ...]  # the processor's keyword arguments


class ImageInputs(BackboneInputs):
    """The inputs of the vision backbone."""

    backbone = "vision"
    max_entries_per_group = 2  # a canvas may be larger than the typical one

    @property
    def batch_size(self) -> int:
        return 16 if self.loader.accelerator_count else 2

    def get_key(self, entry: ImageEntry) -> str:
        return get_image_key(self._read_record(entry), dict(entry.options))

    def read_input(self, entry: ImageEntry) -> Arrays:
        image = self._read_record(entry).open_image()
        return self.loader.processor.preprocess_image(image, training=True, **dict(entry.options))

    def make_typical_input(self) -> Arrays:
        return self._preprocess_probe(PROBE_IMAGE_SIZES[0])

    def apply_backbone(self, module: BackboneModule, arrays: Arrays) -> Arrays:
        return module.apply_vision_backbone(arrays)

    def probe_preprocessing(self, module: BackboneModule) -> Arrays:
        probes = {"first_used_stage": np.array(module.first_used_stage)}
        for size in PROBE_IMAGE_SIZES:
            arrays = stack_arrays([self._preprocess_probe(size)])
            arrays["pixels"] = np.asarray(module.apply({}, arrays, method="normalize_pixels"), np.float16)
            probes |= {f"{name} of {size}": array for name, array in arrays.items()}
        return probes

    def _preprocess_probe(self, size: tuple[int, int]) -> Arrays:
        pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
        return self.loader.processor.preprocess_image(Image.fromarray(pixels), training=True)

    def _read_record(self, entry: ImageEntry) -> Record:
        (example,) = self.loader.datasets[entry.dataset_index].read_examples(entry.record_index, [0])
        return transform_image(example.record, entry.view)

    def _iterate_entries(self, inputs: GroupInputs, options: dict[str, Any]) -> Iterator[ImageEntry]:
        yield ImageEntry(inputs.group.dataset_index, inputs.group.record_index, inputs.view, tuple(options.items()))

    def _get_shape(self, entry: ImageEntry) -> Any:
        return entry.options


class TextInputs(BackboneInputs):
    """The inputs of the text backbone. An entry is a prompt."""

    backbone = "text"

    @property
    def batch_size(self) -> int:
        return 256 if self.loader.accelerator_count else 8

    @property
    def max_entries_per_group(self) -> int:
        return self.loader.sampler.expressions_per_image * 2 * ACCELERATOR_TEXT_TOKENS // MIN_TEXT_TOKENS

    def get_key(self, entry: str) -> str:
        arrays = self.read_input(entry)
        return get_text_key(arrays["tokens"][arrays["token_mask"]])

    def read_input(self, entry: str) -> Arrays:
        assert self.loader.tokenizer is not None
        tokens, token_mask = tokenize_texts(self.loader.tokenizer, [entry], self.loader.processor.max_text_tokens)
        return {"tokens": tokens[0], "token_mask": token_mask[0]}

    def make_typical_input(self) -> Arrays:
        all_inputs, _ = self.loader.plan_step(0)
        return self.read_input(next(self._iterate_entries(all_inputs[0], {})))

    def apply_backbone(self, module: BackboneModule, arrays: Arrays) -> Arrays:
        return {"states": module.apply_text_backbone(arrays["tokens"], arrays["token_mask"])}

    def remove_padding(self, arrays: Arrays, outputs: Arrays) -> Arrays:
        return {"states": outputs["states"][arrays["token_mask"]]}

    def _iterate_entries(self, inputs: GroupInputs, options: dict[str, Any]) -> Iterator[str]:
        return (self.loader.processor.format_prompt(summary.text) for summary in inputs.summaries)

    def _get_shape(self, entry: str) -> Any:
        return self.read_input(entry)["tokens"].shape
