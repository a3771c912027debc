"""The interface that stored and synthetic datasets share."""

import abc
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .records import Example, ExampleSummary, PriorBoxes, Record

FINGERPRINT_LENGTH = 16  # hexadecimal digits


class Dataset(Sequence[Example], abc.ABC):
    """One split of a dataset, as a sequence of examples. The examples of a record are consecutive.

    Attributes:
        name: The name as written in a config, such as "data/refcoco:val".
        split: The name of the split, such as "val".
        source_name: The published dataset that it was prepared from, such as "refcoco", or "" if there is none.
        model_labels: Which labels a model made, and its name, such as "all labels by cascade-base", or "" if none.
        record_offsets: [record_count + 1]: the index of each record's first example, followed by the length.
        target_counts: [len(self)]: the number of objects that each example refers to.
    """

    name: str
    split: str
    source_name: str = ""
    model_labels: str = ""
    record_offsets: np.ndarray
    target_counts: np.ndarray

    @abc.abstractmethod
    def read_record(self, record_index: int) -> Record:
        """Return the record at `record_index`."""

    @abc.abstractmethod
    def get_image_sizes(self) -> np.ndarray:
        """Return int [record_count, 2]: the width and the height of each image, without decoding any."""

    @abc.abstractmethod
    def get_summary(self, index: int) -> ExampleSummary:
        """Return the summary of the example at `index`, without reading its image."""

    @abc.abstractmethod
    def get_priors(self, index: int) -> PriorBoxes | None:
        """Return the prior boxes of the example at `index`, or None if the dataset has none."""

    @abc.abstractmethod
    def get_corpus(self) -> Iterable[str]:
        """Return texts that together contain every word of the expressions."""

    def compute_fingerprint(self) -> str:
        """Return a hash of the split's images, ids, texts and annotations. Its path and prior boxes do not count.

        This default is for a generated dataset, whose name determines its content.
        """
        return hashlib.sha256(self.name.encode()).hexdigest()[:FINGERPRINT_LENGTH]

    def compute_prior_fingerprint(self) -> str:
        """Return a hash of the split's prior boxes, or "" if it has none."""
        return "" if self.get_priors(0) is None else self.compute_fingerprint()

    @property
    def is_video(self) -> bool:
        """Whether the records are video frames in which an expression's object may be absent."""
        return self.source_name == "davis" and self.split != "train"  # its training split has only visible objects

    @property
    def record_count(self) -> int:
        """The number of records, which is the number of images."""
        return len(self.record_offsets) - 1

    def get_image_size(self, record_index: int) -> tuple[int, int]:
        """Return the width and the height of the image at `record_index`."""
        width, height = self.get_image_sizes()[record_index].tolist()
        return width, height

    def get_id(self, index: int) -> str:
        """Return the id of the example at `index`."""
        return self[index].id

    def find_long_expressions(self, min_bytes: int) -> Iterable[tuple[str, str]]:
        """Return the id and text of each expression of at least `min_bytes`. Synthetic expressions are all short."""
        return ()

    def locate_example(self, index: int) -> tuple[int, int]:
        """Return the record index of the example at `index`, and its index among that record's expressions."""
        record_index = int(self.record_offsets.searchsorted(index, side="right")) - 1
        return record_index, index - int(self.record_offsets[record_index])

    def read_examples(self, record_index: int, expression_indices: Iterable[int] | None = None) -> list[Example]:
        """Read the record at `record_index` once, and return its examples at `expression_indices`, by default all."""
        record = self.read_record(record_index)
        first_index = int(self.record_offsets[record_index])
        if expression_indices is None:
            expression_indices = range(len(record.expressions))
        examples = []
        for expression_index in expression_indices:
            expression = record.expressions[expression_index]
            priors = self.get_priors(first_index + expression_index)
            targets = tuple(record.objects[index] for index in expression.targets)
            examples.append(Example(record, expression.id, expression.text, targets, priors, expression.label))
        return examples

    def __len__(self) -> int:
        return int(self.record_offsets[-1])

    def __getitem__(self, index: Any) -> Any:
        selection = range(len(self))[index]  # resolves negative indices and slices, and raises IndexError
        if isinstance(selection, range):
            return [self[example_index] for example_index in selection]
        record_index, expression_index = self.locate_example(selection)
        return self.read_examples(record_index, [expression_index])[0]

    def __iter__(self) -> Iterator[Example]:
        for record_index in range(self.record_count):
            yield from self.read_examples(record_index)
