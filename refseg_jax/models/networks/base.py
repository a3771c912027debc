"""The interface between a segmenter's host code and its networks. This module does not import JAX."""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import tree

from ...ops.backend import is_cpu_backend


class RowReference(NamedTuple):
    """One row of the outputs of a call."""

    outputs: Any  # a tree of [batch, ...]
    row_index: int


class Network(abc.ABC):
    """Named functions from trees of arrays to trees of arrays, with the weights that they use.

    The default methods are for a network whose outputs are NumPy arrays.
    """

    # Whether only an export's shapes are accepted, all of which have a batch size of 1.
    has_fixed_shapes: ClassVar[bool] = True

    @property
    def prefers_large_batches(self) -> bool:
        """Whether the network runs on an accelerator and accepts any batch size."""
        return not (self.has_fixed_shapes or is_cpu_backend())

    @abc.abstractmethod
    def apply(self, method: str, *inputs: Any, **keywords: Any) -> Any:
        """Start `method`, and return its outputs, which may be on a device and not yet computed.

        Integers and bools among `keywords` are static options. An export returns a dict in place of any container.
        """

    def apply_to_images(self, method: str, image_features: Any, image_indices: np.ndarray, *inputs: Any) -> Any:
        """Apply `method` to the rows `image_indices` [n] of `image_features` [images, ...], and `inputs` [n, ...]."""
        rows = [RowReference(image_features, index) for index in image_indices.tolist()]
        return self.apply(method, self.gather_rows(rows), *inputs)

    def gather_rows(self, rows: Sequence[RowReference]) -> Any:
        """Return a tree of [rows, ...] that can be an input of `apply`."""

        def stack_rows(*arrays: np.ndarray) -> np.ndarray:
            return np.stack([array[row.row_index] for array, row in zip(arrays, rows, strict=True)])

        return map_arrays(stack_rows, *(row.outputs for row in rows))

    def fetch(self, outputs: Any) -> Any:
        """Wait for the tree `outputs`, and return it with NumPy arrays."""
        return outputs

    def to_device(self, device: Any) -> Self:
        """Return a replica whose weights are on the JAX `device`, or this network if JAX does not run it."""
        return self


def split_options(keywords: Mapping[str, Any]) -> tuple[dict[str, int], dict[str, Any]]:
    """Split the `keywords` of `Network.apply` into the static options and the inputs."""
    options = {name: value for name, value in keywords.items() if isinstance(value, int)}
    return options, {name: value for name, value in keywords.items() if name not in options}


def map_arrays(function: Callable[..., Any], *trees: Any) -> Any:
    """Apply `function` to the corresponding arrays of `trees`, as `jax.tree.map` does. None stays None."""
    return tree.map_structure(lambda *leaves: None if leaves[0] is None else function(*leaves), *trees)


def flatten_arrays(arrays: Any) -> dict[str, Any]:
    """Return the leaves of the tree `arrays`, except None, by their dotted paths."""
    return {".".join(map(str, path)): leaf for path, leaf in tree.flatten_with_path(arrays) if leaf is not None}


def pad_rows[Row](rows: Sequence[Row], batch_sizes: Sequence[int]) -> list[Row]:
    """Return `rows` with the last one repeated up to the smallest of `batch_sizes` that holds them all."""
    batch_size = min(size for size in batch_sizes if size >= len(rows))
    return [*rows, *[rows[-1]] * (batch_size - len(rows))]
