"""Stops all processes at the same step when any of them receives SIGTERM."""

import contextlib
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from .sharding import get_batch_sharding, get_replicated_sharding


class PreemptionHandler(contextlib.ExitStack):
    """A context in which SIGTERM sets a flag instead of terminating the process."""

    def __init__(self, mesh: Mesh) -> None:
        """`mesh` holds the devices over which the processes' flags are combined."""
        super().__init__()
        self._received_sigterm = False
        self._any_received_sigterm = np.False_
        # The two possible values of this process's flag, with one element on each local device.
        self._device_flags = {
            flag: jax.make_array_from_process_local_data(
                get_batch_sharding(mesh), np.full((1, len(mesh.local_devices)), flag)
            )
            for flag in (False, True)
        }
        self._reduce_flags = jax.jit(jnp.any, out_shardings=get_replicated_sharding(mesh))

    def __enter__(self) -> PreemptionHandler:
        if threading.current_thread() is threading.main_thread():  # other threads cannot install signal handlers
            previous_handler = signal.signal(signal.SIGTERM, self._handle_sigterm)
            self.callback(signal.signal, signal.SIGTERM, previous_handler)
        return self

    def should_stop(self) -> bool:
        """Return whether any process has received SIGTERM. All processes must call this after each step.

        With several processes, each call starts an all-reduce of the flags and returns the previous call's result,
        so that it does not block on the current step.
        """
        if jax.process_count() == 1:
            return self._received_sigterm
        previous_result = self._any_received_sigterm
        self._any_received_sigterm = self._reduce_flags(self._device_flags[self._received_sigterm])
        return bool(previous_result)

    def _handle_sigterm(self, *_: object) -> None:
        self._received_sigterm = True
