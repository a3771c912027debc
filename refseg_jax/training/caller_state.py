"""The process-wide settings that a run needs, as contexts that restore those of the calling program."""

import contextlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec

import jax
from jax.experimental.compilation_cache import compilation_cache

from ..runtime.process import enable_compilation_cache

_CACHE_OPTIONS = ("jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs")
_SKIPPED_MAIN_SPEC = ModuleSpec("__main__", None)  # a spawned process does not import a main module of this name


@contextlib.contextmanager
def use_compilation_cache() -> Iterator[None]:
    """Enable the package's compilation cache in the block, unless the caller has configured one."""
    previous_values = {name: getattr(jax.config, name) for name in _CACHE_OPTIONS}
    if jax.config.jax_compilation_cache_dir is not None:
        yield
        return
    enable_compilation_cache()
    compilation_cache.reset_cache()  # JAX reads the options only at its first compilation
    try:
        yield
    finally:
        for name, value in previous_values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()


@contextlib.contextmanager
def skip_main_module_in_workers() -> Iterator[None]:
    """Stop the processes that are spawned in the block from running the caller's script again.

    Data workers do not need that script, because Grain pickles its functions and classes by value.
    """
    main_module = sys.modules["__main__"]
    previous_spec = getattr(main_module, "__spec__", None)
    main_module.__spec__ = _SKIPPED_MAIN_SPEC
    try:
        yield
    finally:
        if previous_spec is not _SKIPPED_MAIN_SPEC:  # otherwise a call in another thread restores it
            main_module.__spec__ = previous_spec
