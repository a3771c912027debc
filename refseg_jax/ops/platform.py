"""The platform that a function is being traced for, which selects the paths in `cpu.py` and `gpu.py`."""

import contextlib

import jax

# JAX includes a user context in the keys of its tracing caches, so each platform gets its own trace.
_target_platform = jax.make_user_context(default_value=None)


def use_target_platform(platform: str | None) -> contextlib.AbstractContextManager:
    """Return a context that traces operations for `platform`: "cpu", "gpu", "tpu", "onnx", or None for plain JAX."""
    return _target_platform(platform)


def get_target_platform() -> str | None:
    """Return the platform of the enclosing `use_target_platform`, or None if there is none."""
    return _target_platform.value


def is_accelerator_target() -> bool:
    """Return whether operations are being traced for a GPU or a TPU."""
    return get_target_platform() in ("gpu", "tpu")
