"""Process-wide settings. Importing the package changes none of them: each command calls `set_up_process`."""

import contextlib
import ctypes
import gc
import platform
import warnings
from collections.abc import Iterator

from ..errors import UserError
from ..io.files import get_cache_directory

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # options of glibc's `mallopt`, from malloc.h


def set_up_process() -> None:
    """Configure the warnings, the garbage collector and the allocator. Call this before JAX starts its threads."""
    configure_warnings()
    gc.set_threshold(100_000)  # importing and tracing create millions of objects, and little garbage
    _configure_allocator()


def configure_warnings() -> None:
    """Print warnings without source lines, and hide Pillow's warnings that a command's user cannot act on."""
    from ..io.images import ignore_pillow_warnings  # imports NumPy and Pillow, which `--help` does not need

    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    ignore_pillow_warnings()


def _configure_allocator() -> None:
    """Make glibc reuse freed blocks below 512 MiB instead of returning them to the kernel.

    On a CPU, XLA allocates a compiled function's scratch space in each call, and the page faults would take 40% of
    a small training step. Larger blocks are returned, because they fragment the heap by gigabytes per step.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_TRIM_THRESHOLD, -1)
    mallopt(M_ARENA_MAX, 1)
    mallopt(M_MMAP_THRESHOLD, 2**25)
    mallopt(M_MMAP_THRESHOLD, 2**29)  # an older glibc rejects this value, and keeps the previous one


def release_free_memory() -> None:
    """Return the allocator's free blocks to the kernel. A compilation leaves gigabytes of small ones."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def enable_compilation_cache() -> None:
    """Store compiled functions in the user's cache directory, unless JAX already has a compilation cache."""
    import jax  # data preparation and `--help` use this module without JAX

    # Only process 0 writes the cache. On GPUs, the others would wait for its part of an autotuning that it skips.
    if jax.distributed.is_initialized() and jax.default_backend() == "gpu":
        return
    if jax.config.jax_compilation_cache_dir is None:
        jax.config.update("jax_compilation_cache_dir", str(get_cache_directory() / "compiled"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@contextlib.contextmanager
def wrap_out_of_memory_errors(remedy: str) -> Iterator[None]:
    """Convert XLA's out-of-memory error to a `UserError` that suggests `remedy`."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise UserError(f"the device ran out of memory: {remedy}") from None
