"""The self-attention keys and values of the tokens that a decoder has emitted, for all of its layers.

On a GPU, a decoding step is limited by its number of kernels. There the cache is one array [batch, layers, 2, heads,
length, size], which one kernel updates. Elsewhere it is a list of each layer's `KeyValues`, which needs no slicing.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from .attention import KeyValues
from .platform import get_target_platform

type KeyValueCache = jax.Array | list[KeyValues]


def make_empty_cache(templates: Sequence[KeyValues], length: int) -> KeyValueCache:
    """Return a cache of `length` tokens, with the batch size, the heads and the dtype of each layer's template."""
    layers = jax.tree.map(lambda x: jnp.zeros_like(x, shape=(*x.shape[:2], length, x.shape[3])), list(templates))
    return _stack_layers(layers) if get_target_platform() == "gpu" else layers


def read_cache(cache: KeyValueCache, layer_index: int, latest: KeyValues, step: jax.Array | int) -> KeyValues:
    """Return a layer's keys and values [batch, heads, length, size], with the `latest` token's at position `step`."""
    if isinstance(cache, list):
        return _write_at_step(cache[layer_index], latest, step)  # XLA merges this with the update in `write_cache`
    is_latest = jnp.arange(cache.shape[-2])[:, None] == step
    return KeyValues(*(jnp.where(is_latest, x, cache[:, layer_index, index]) for index, x in enumerate(latest)))


def write_cache(cache: KeyValueCache, latest: list[KeyValues], step: jax.Array | int) -> KeyValueCache:
    """Return `cache` with each layer's `latest` keys and values [batch, heads, 1, size] at position `step`."""
    return _write_at_step(cache, latest if isinstance(cache, list) else _stack_layers(latest), step)


def _stack_layers(layers: Sequence[KeyValues]) -> jax.Array:
    return jnp.stack([jnp.stack(layer, axis=1) for layer in layers], axis=1)


def _write_at_step[Tree](cached: Tree, latest: Tree, step: jax.Array | int) -> Tree:
    def write_array(array: jax.Array, update: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(array, update, step, array.ndim - 2, allow_negative_indices=False)

    return jax.tree.map(write_array, cached, latest)
