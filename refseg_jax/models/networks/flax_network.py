"""The `Network` of a Flax module, whose methods XLA compiles on first use."""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self, override

import jax
import jax.numpy as jnp
import numpy as np

from ...data.tokenization import round_up_to_power_of_two
from ...ops.compilation import jit_with_backend_options
from ...ops.precision import cast_kernels, choose_dtype
from .base import Network, RowReference, split_options


def _apply_method(module: Any, method: str, options: tuple, params: Any, inputs: tuple, keywords: dict) -> Any:
    return module.apply({"params": params}, *inputs, **keywords, **dict(options), method=method)


def _apply_to_images(module: Any, method: str, options: tuple, params: Any, inputs: tuple, keywords: dict) -> Any:
    image_features, image_indices, *row_inputs = inputs
    row_features = jax.tree.map(lambda x: x[image_indices], image_features)
    return _apply_method(module, method, options, params, (row_features, *row_inputs), keywords)


@functools.cache  # so that networks with equal modules share compilations, as a run's validations do
def get_compiled_function(function: Callable[..., Any] = _apply_method) -> Any:
    """Return `function`, jitted for the default backend."""
    return jit_with_backend_options(function, jax.default_backend(), static_argnums=(0, 1, 2))


@jax.jit  # separate from the methods, whose slow compilation then does not depend on the number of trees
def _gather_from_trees(trees: Sequence[Any], indices: np.ndarray) -> Any:
    """Return the rows at `indices` [n] of the concatenation of `trees`, each a tree of [batch, ...]."""
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays)[indices], *trees)


class FlaxNetwork(Network):
    """A Flax `module` with its `params` on the first local device. The kernels are cast to the compute `dtype`."""

    has_fixed_shapes = False

    def __init__(self, module: Any, params: Any, dtype: str | None) -> None:
        self.module = module
        params = jax.device_put(params, jax.local_devices()[0])
        self.params = cast_kernels(params, choose_dtype(dtype), module.float32_modules)

    @override
    def apply(self, method: str, *inputs: Any, **keywords: Any) -> Any:
        options, keywords = split_options(keywords)
        return get_compiled_function()(self.module, method, tuple(options.items()), self.params, inputs, keywords)

    @override
    def apply_to_images(self, method: str, image_features: Any, image_indices: np.ndarray, *inputs: Any) -> Any:
        all_inputs = image_features, image_indices, *inputs
        return get_compiled_function(_apply_to_images)(self.module, method, (), self.params, all_inputs, {})

    @override
    def gather_rows(self, rows: Sequence[RowReference]) -> Any:
        trees, indices, total_count = [], [], 0
        for _, adjacent_rows in itertools.groupby(rows, key=lambda row: id(row.outputs)):
            rows_of_tree = list(adjacent_rows)
            indices += [total_count + row.row_index for row in rows_of_tree]
            trees.append(rows_of_tree[0].outputs)
            total_count += len(jax.tree.leaves(trees[-1])[0])
        if len(trees) == 1 and indices == list(range(total_count)):
            return trees[0]
        padding = trees[-1:] * (round_up_to_power_of_two(len(trees)) - len(trees))
        return _gather_from_trees(trees + padding, np.array(indices, np.int32))

    @override
    def fetch(self, outputs: Any) -> Any:
        return jax.device_get(outputs)

    @override
    def to_device(self, device: jax.Device) -> Self:
        replica = copy.copy(self)
        replica.params = jax.device_put(self.params, device)
        return replica
