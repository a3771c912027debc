"""Mixed precision. A layer multiplies in the dtype of its kernel, so no module takes a dtype.

Norms, softmax and the submodules that a model lists in `float32_modules` compute in float32.
"""

import fnmatch
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util

from ..errors import UserError
from .backend import is_cpu_backend


def choose_dtype(name: str | None) -> jnp.dtype:
    """Return the compute dtype called `name`. None or "auto" gives float32 on a CPU and bfloat16 on an accelerator."""
    if name in (None, "auto"):
        name = "float32" if is_cpu_backend() else "bfloat16"
    if name not in ("float32", "bfloat16"):
        raise UserError(f"dtype must be 'float32' or 'bfloat16', got {name!r}")
    return jnp.dtype(name)


def cast_kernels(params: Any, dtype: jnp.dtype, float32_modules: Sequence[str]) -> Any:
    """Return `params` with each kernel cast to `dtype`, except in the submodules that match `float32_modules`.

    Args:
        params: A nested tree of float32 parameters.
        dtype: The compute dtype.
        float32_modules: Glob patterns of dotted submodule names.
    """

    def cast_parameter(path: tuple[Any, ...], value: jax.Array) -> jax.Array:
        name = ".".join(path)
        is_float32 = any(fnmatch.fnmatchcase(name, f"{pattern}.*") for pattern in float32_modules)
        return value.astype(dtype) if path[-1] == "kernel" and not is_float32 else value

    return traverse_util.path_aware_map(cast_parameter, params)


def get_precision(dtype: jnp.dtype) -> jax.lax.Precision | None:
    """Return the matmul precision for operands of `dtype`. By default, accelerators round float32 operands."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None


def einsum_float32(subscripts: str, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Return the float32 einsum of `lhs` and `rhs`, after casting `lhs` to the dtype of `rhs`."""
    return jnp.einsum(
        subscripts, lhs.astype(rhs.dtype), rhs, precision=get_precision(rhs.dtype), preferred_element_type=jnp.float32
    )
