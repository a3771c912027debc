"""Checks and restricts the devices that a process uses."""

import os

import jax

from ..errors import UserError

REQUIRE_ACCELERATOR_VARIABLE = "REFSEG_REQUIRE_ACCELERATOR"


def check_required_accelerator() -> None:
    """Raise `UserError` if the launcher requested accelerators and JAX has fallen back to the CPU."""
    if os.environ.get(REQUIRE_ACCELERATOR_VARIABLE) == "1" and jax.default_backend() == "cpu":
        raise UserError(
            "this job requested accelerators, but JAX found only the CPU. Install the plugin with "
            "`pip install -e '.[cuda]'` or `pip install -e '.[tpu]'`, and check the driver and JAX_PLATFORMS"
        )


def hide_accelerators() -> None:
    """Make JAX use the CPU alone. The CUDA plugin then loads its compiler even on a machine without a driver."""
    jax.config.update("jax_platforms", "cpu")
