"""Coordinates the processes of a multi-host run. Every function also works in a single process."""

import contextlib
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tqdm import tqdm

from ..data.tokenization import round_up_to_power_of_two
from ..errors import RETRYABLE_EXIT_CODE, StorageUnavailableError, UserError

PREEMPTED_EXIT_CODE = 128 + signal.SIGTERM  # the exit code after a checkpoint was saved on SIGTERM
HEARTBEAT_TIMEOUT_SECONDS = 45  # a process that sends no heartbeat for this long is considered dead
# Bounds the wait for the other processes after a `UserError`, which they never raise if its cause is in local data.
SHUTDOWN_TIMEOUT_SECONDS = 30
_BROADCAST_ERROR_TYPES = (UserError, StorageUnavailableError, OSError)
_CLUSTER_VARIABLES = ("JAX_COORDINATOR_ADDRESS", "JAX_NUM_PROCESSES", "JAX_PROCESS_ID")


def initialize_distributed() -> None:
    """Connect to the other processes, as the environment variables specify or else as JAX detects the cluster."""
    options = _read_cluster_options()
    # This service loses a signal that arrives before a resumed run's first step.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_SECONDS, **options)
    except ValueError as error:
        raise UserError(f"--distributed found no cluster ({error}): set {', '.join(_CLUSTER_VARIABLES)}") from None


def _read_cluster_options() -> dict[str, Any]:
    """Return the arguments of `jax.distributed.initialize` that the environment specifies, if any."""
    address, process_count, process_id = (os.environ.get(name, "") for name in _CLUSTER_VARIABLES)
    if not process_count and not process_id:
        return {}
    has_valid_id = process_count.isdecimal() and process_id.isdecimal() and int(process_id) < int(process_count)
    if ":" not in address or not has_valid_id:
        raise UserError(
            f"--distributed: {', '.join(_CLUSTER_VARIABLES)} must be HOST:PORT, N and one of 0 to N - 1, "
            f"got {address!r}, {process_count!r} and {process_id!r}"
        )
    options: dict[str, Any] = {
        "num_processes": int(process_count),
        "process_id": int(process_id),
        "cluster_detection_method": "deactivate",
    }
    if address.startswith(("127.", "localhost:")):
        options["coordinator_bind_address"] = address  # by default, JAX listens on every interface
    return options


def silence_gloo() -> None:
    """Hide the line that Gloo prints for each connection between CPU processes, which has no option to disable it.

    File descriptor 1 is redirected to the null device, and `sys.stdout` writes to a duplicate of the original.
    """
    if jax.default_backend() == "cpu":
        sys.stdout.flush()
        sys.stdout = os.fdopen(os.dup(1), "w", buffering=1, encoding=sys.stdout.encoding, errors=sys.stdout.errors)
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


@contextlib.contextmanager
def exit_immediately_on_failure() -> Iterator[None]:
    """Terminate the process without running exit handlers if the block fails.

    JAX's exit handler waits for the other processes, which deadlocks if they are waiting for this one's next step.
    """
    try:
        yield
    except (Exception, SystemExit) as error:
        exit_code = error.code if isinstance(error, SystemExit) else RETRYABLE_EXIT_CODE
        if not jax.distributed.is_initialized() or exit_code == PREEMPTED_EXIT_CODE:
            raise
        sys.stdout.flush()
        if isinstance(exit_code, str):  # the message of a `UserError`
            print(exit_code, file=sys.stderr)
            _shut_down_with_timeout()
        elif not isinstance(error, SystemExit):
            traceback.print_exc()
        os._exit(exit_code if isinstance(exit_code, int) else 1)


def _shut_down_with_timeout() -> None:
    """Give slower processes time to report the same error. JAX aborts any process that outlives the primary one."""
    shutdown_thread = threading.Thread(target=jax.distributed.shutdown, daemon=True)
    shutdown_thread.start()
    shutdown_thread.join(SHUTDOWN_TIMEOUT_SECONDS)


def is_primary() -> bool:
    """Return whether this is process 0, which writes the logs, models and reports."""
    return jax.process_index() == 0


def log_on_primary(text: str) -> None:
    """Print `text` on the primary process only, without corrupting a progress bar."""
    if is_primary():
        tqdm.write(text)
        sys.stdout.flush()


def all_gather_object[T](value: T) -> list[T]:
    """Return every process's picklable `value`, ordered by process index. All processes must call this."""
    if jax.process_count() == 1:
        return [value]
    local_bytes = np.frombuffer(pickle.dumps(value), np.uint8)
    max_length = int(multihost_utils.process_allgather(np.array(len(local_bytes))).max())
    padded_bytes = np.pad(local_bytes, (0, round_up_to_power_of_two(max_length, 4096) - len(local_bytes)))
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded_bytes)]


def run_on_primary[T](function: Callable[[], T]) -> T:
    """Call `function` on the primary process, and return its result on all. All processes must call this.

    A `UserError`, `StorageUnavailableError` or `OSError` from `function` is raised on all processes.
    """
    outcome: Any = None
    if is_primary():
        try:
            outcome = function()
        except _BROADCAST_ERROR_TYPES as error:
            base_type = next(error_type for error_type in _BROADCAST_ERROR_TYPES if isinstance(error, error_type))
            outcome = base_type(str(error))  # a subclass might not be picklable
    outcome = all_gather_object(outcome)[0]
    if isinstance(outcome, _BROADCAST_ERROR_TYPES):
        raise outcome
    return outcome
