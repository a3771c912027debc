"""Random keys for dropout, whose generator is a short integer hash.

JAX's default generator is about 200 instructions for each key and each mask. A model has hundreds of them, which
would be most of the code that an accelerator's compiler processes. Dropout needs no cryptographic quality.
"""

import math

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np


def make_dropout_key(key: jax.Array) -> jax.Array:
    """Return a key for `jax.random` that is derived from `key`, and generates at most 32 bits for each element."""
    return jax.random.wrap_key_data(jax.random.bits(key, (1,), jnp.uint32), impl=_HASH_GENERATOR)


def _mix_bits(x: jax.Array) -> jax.Array:
    """Apply MurmurHash3's finalizer, a bijection of uint32 in which each input bit affects every output bit."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _fold_in(key: jax.Array, data: jax.Array | int) -> jax.Array:
    return _mix_bits(key + _mix_bits(~jnp.asarray(data, jnp.uint32)))  # the complement, because 0 is a fixed point


def _generate_bits(key: jax.Array, bit_width: int, shape: tuple[int, ...]) -> jax.Array:
    if bit_width > 32:
        raise NotImplementedError(f"a dropout key generates at most 32 bits for each element, got {bit_width}")
    counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    return _fold_in(key[0], counters).astype(f"uint{bit_width}")


_HASH_GENERATOR = jax.extend.random.define_prng_impl(
    key_shape=(1,),
    seed=lambda seed: jnp.asarray(seed, jnp.uint32)[None],
    split=lambda key, shape: _generate_bits(key, 32, shape)[..., None],
    random_bits=_generate_bits,
    fold_in=_fold_in,
    name="refseg_dropout_hash",
    tag="hash",
)
