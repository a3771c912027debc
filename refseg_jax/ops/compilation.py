"""`jax.jit` for an explicit target platform."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from . import cpu, gpu
from .platform import use_target_platform


def jit_with_backend_options(function: Callable[..., Any], platform: str, **jit_options: Any) -> Any:
    """Return `jax.jit(function, **jit_options)`, with the fast paths and the compiler options of `platform`.

    JAX accepts compiler options only on an outermost `jit`, so the result must not be called inside another one.
    """

    @functools.wraps(function)
    def trace_for_platform(*args: Any) -> Any:
        with use_target_platform(platform):
            return function(*args)

    compiler_options = {"cpu": cpu.COMPILER_OPTIONS, "gpu": gpu.COMPILER_OPTIONS}.get(platform)
    return jax.jit(trace_for_platform, compiler_options=compiler_options, **jit_options)
