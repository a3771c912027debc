"""Filling a Flax parameter tree from a checkpoint whose tensors have other names."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from flax import traverse_util

from ..errors import UserError

Tensors = Mapping[str, np.ndarray]
# Pairs of a regular expression and its replacement. Applied in order, they map a dotted Flax name to a checkpoint's.
Renames = Sequence[tuple[str, str]]

LEAF_RENAMES: Renames = [(r"\.(kernel|scale)$", ".weight")]


def scope_renames(flax_prefix: str, checkpoint_prefix: str, renames: Renames) -> Renames:
    """Return `renames` for a submodule at `flax_prefix` in the tree and at `checkpoint_prefix` in the checkpoint.

    Every pattern in `renames` must start with "^".
    """
    prefix_pattern = f"^{re.escape(flax_prefix)}"
    scoped = [(prefix_pattern + pattern[1:], flax_prefix + replacement) for pattern, replacement in renames]
    return [*scoped, (prefix_pattern, checkpoint_prefix)]


def get_source_name(name: str, renames: Renames) -> str:
    """Return the checkpoint's name for the dotted Flax parameter `name`, by applying `renames`."""
    for pattern, replacement in renames:
        name = re.sub(pattern, replacement, name)
    return name


def require_tensor(tensors: Tensors, name: str, origin: object, *, ndim: int | None = None) -> np.ndarray:
    """Return `tensors[name]`. Raise `UserError`, naming `origin`, if it is missing or lacks `ndim` nonempty axes."""
    tensor = tensors.get(name)
    if not isinstance(tensor, np.ndarray):
        raise UserError(f"{origin} lacks the parameter {name}")
    if ndim and (tensor.ndim != ndim or not tensor.size):
        raise UserError(f"{origin}: expected {ndim} nonempty axes for {name}, got shape {tensor.shape}")
    return tensor


def count_layers(tensors: Tensors, prefix: str) -> int:
    """Return the number of distinct layer indices that follow `prefix` in the names of `tensors`, and at least 1."""
    matches = (re.match(re.escape(prefix) + r"(\d+)\.", name) for name in tensors)
    return len({match[1] for match in matches if match}) or 1


def fill_parameters(shapes: Any, tensors: Tensors, origin: object, renames: Renames = ()) -> Any:
    """Return a tree of float32 arrays with the structure of `shapes`.

    Args:
        shapes: The parameter tree, whose leaves have a `shape`.
        tensors: The checkpoint. A missing tensor or a wrong shape raises `UserError`. Unused tensors are ignored.
        origin: Identifies the checkpoint in error messages.
        renames: Maps the names in `shapes` to those in `tensors`.
    """

    def read_parameter(path: tuple[Any, ...], expected: Any) -> np.ndarray:
        return _read_as_float32(tensors, get_source_name(".".join(path), renames), origin, expected.shape)

    return traverse_util.path_aware_map(read_parameter, shapes)


def _read_as_float32(tensors: Tensors, name: str, origin: object, expected_shape: tuple[int, ...]) -> np.ndarray:
    tensor = require_tensor(tensors, name, origin)
    if tensor.shape != expected_shape:
        raise UserError(f"{origin}: expected shape {expected_shape} for {name}, got {tensor.shape}")
    return tensor.astype(np.float32, copy=False)


@dataclasses.dataclass(frozen=True)
class TensorReader:
    """Reads the tensors under `prefix` as float32, and raises `UserError` if one is missing or has the wrong shape."""

    tensors: Tensors
    origin: object
    prefix: str = ""

    def with_prefix(self, name: str) -> TensorReader:
        """Return a reader for the submodule `name`."""
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}.")

    def read_tensor(self, name: str, *shape: int) -> np.ndarray:
        """Return the tensor `name`, which must have `shape`. A float32 tensor is not copied."""
        return _read_as_float32(self.tensors, self.prefix + name, self.origin, shape)

    def read_layer(self, name: str, *shape: int) -> dict[str, np.ndarray]:
        """Return the kernel of `shape` and the bias [shape[0]] of a linear or convolutional layer."""
        return {
            "kernel": self.read_tensor(f"{name}.weight", *shape),
            "bias": self.read_tensor(f"{name}.bias", shape[0]),
        }

    def read_norm(self, name: str, width: int) -> dict[str, np.ndarray]:
        """Return the scale [width] and the bias [width] of a layer norm."""
        return {"scale": self.read_tensor(f"{name}.weight", width), "bias": self.read_tensor(f"{name}.bias", width)}
