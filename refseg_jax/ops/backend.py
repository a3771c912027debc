"""The kind of device that this process computes on. This module does not import JAX."""

import sys


def is_cpu_backend() -> bool:
    """Return whether this process computes on a CPU, as one that has not imported JAX does.

    This selects defaults such as batch sizes, never a traced path.
    """
    jax = sys.modules.get("jax")
    return jax is None or jax.default_backend() == "cpu"
