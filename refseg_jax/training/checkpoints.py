"""Orbax checkpoints of the training state, which all processes write together in the background."""

import contextlib
import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint.utils
from orbax.checkpoint import v1 as ocp

from ..errors import UserError
from ..io.files import get_storage_error_type, is_remote
from .train_state import TrainState

MAX_CAUSE_LENGTH = 400  # characters of a storage error's message that are shown


def list_checkpoint_steps(directory: Path) -> list[int]:
    """Return the steps of the complete checkpoints in `directory`."""
    return list(orbax.checkpoint.utils.checkpoint_steps(directory)) if directory.exists() else []


class CheckpointManager:
    """Saves and restores checkpoints, and deletes all but the latest `max_to_keep` and the one of `best_step`."""

    def __init__(self, directory: Path, max_to_keep: int) -> None:
        """Open `directory`, and delete the incomplete checkpoints in it."""
        self.directory = directory
        self.max_to_keep = max_to_keep
        self.best_step = 0
        _silence_duplicate_errors()
        self._checkpointer = ocp.training.Checkpointer(
            directory.resolve(), preservation_policy=self, cleanup_tmp_directories=_is_cleanup_safe(directory)
        )

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        """Return whether to keep each of `checkpoints`. This implements Orbax's `PreservationPolicy`."""
        latest_steps = sorted(checkpoint.step for checkpoint in checkpoints)[-self.max_to_keep :]
        return [checkpoint.step in latest_steps or checkpoint.step == self.best_step for checkpoint in checkpoints]

    def save_async(self, step: int, state: TrainState, metadata: dict[str, int]) -> Callable[[], None]:
        """Start saving `state` and `metadata` as the checkpoint of `step`.

        Returns:
            A function that waits until the files are written. `state` may be modified without calling it first.
        """
        failure_message = f"checkpoint {step} could not be saved in {self.directory}; the earlier ones are intact"
        metadata = metadata | {"checksum": _compute_checksum(state)}
        with self._wrap_storage_errors(failure_message):
            pending_save = self._checkpointer.save_checkpointables_async(
                step, {"state": state._asdict()}, force=True, custom_metadata=metadata
            )

        def wait_for_save() -> None:
            with self._wrap_storage_errors(failure_message):
                pending_save.result()

        return wait_for_save

    def restore_state(self, step: int, abstract_state: TrainState) -> TrainState:
        """Return the state of `step` with the shardings of `abstract_state`, which may differ from the saved ones."""
        path, remedy = self.directory / str(step), "remove it to resume from an earlier one"
        with self._wrap_storage_errors(f"{path} cannot be read; if it is corrupt, {remedy}"):
            content = self._checkpointer.load_checkpointables(step, {"state": abstract_state._asdict()})
            metadata: Any = self._checkpointer.checkpointables_metadata(step).custom_metadata or {}
        state = TrainState(**content["state"])
        if metadata.get("checksum") not in (None, _compute_checksum(state)):
            raise UserError(f"{path} is corrupt, since its checksum differs: {remedy}")
        return state

    def close(self) -> None:
        """Wait for any pending save, and release Orbax's resources."""
        failure_message = f"a checkpoint could not be saved in {self.directory}; the earlier ones are intact"
        with self._wrap_storage_errors(failure_message):
            self._checkpointer.close()

    @contextlib.contextmanager
    def _wrap_storage_errors(self, failure_message: str) -> Iterator[None]:
        """Report storage errors with `failure_message`. Other errors, such as that of a lost host, propagate."""
        try:
            yield
        except Exception as error:
            cause = self._find_storage_error_message(error)
            if not cause:
                raise
            error_type = UserError if "PERMISSION_DENIED" in cause else get_storage_error_type(self.directory)
            raise error_type(f"{failure_message}: {cause[:MAX_CAUSE_LENGTH]}") from None

    def _find_storage_error_message(self, error: BaseException) -> str:
        """Return the message of the first storage error among `error` and its causes, or "" if there is none.

        TensorStore raises storage errors as `ValueError`s, and Orbax wraps them in errors of its own.
        """
        message = str(error).partition(" [source locations")[0]
        mentions_directory = isinstance(error, OSError | ValueError) and self.directory.name in message
        is_decoding_error = isinstance(error, json.JSONDecodeError | UnicodeError)
        if mentions_directory or is_decoding_error or getattr(error, "errno", None):
            return message
        return self._find_storage_error_message(error.__cause__) if error.__cause__ else ""


def _is_cleanup_safe(directory: Path) -> bool:
    """In a bucket, Orbax takes every subdirectory without a commit file for an incomplete checkpoint, a user's too."""
    return not (is_remote(directory) and directory.exists()) or all(path.name.isdigit() for path in directory.iterdir())


def _compute_checksum(state: TrainState) -> int:
    """Return the sum of the state's 32-bit words, which is independent of the mesh. Orbax stores no array checksum.

    The arrays are summed one at a time, because a single compiled function would copy them all.
    """
    return sum(int(_sum_as_uint32(array)) for array in jax.tree.leaves(state)) % 2**32


@jax.jit
def _sum_as_uint32(array: jax.Array) -> jax.Array:
    return array.view(jnp.uint32).sum()


def _silence_duplicate_errors() -> None:
    """Hide the repeated reports of a storage error, which is raised anyway."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs each failure several times, with its traceback
    logging.getLogger("asyncio").addFilter(_is_not_failed_read)
    sys.unraisablehook = _ignore_closed_event_loop
    warnings.filterwarnings("ignore", r"coroutine 'Store\..* was never awaited")  # reads abandoned after a failure


def _is_not_failed_read(record: logging.LogRecord) -> bool:
    """After one read fails, asyncio logs each of the others."""
    return "async_deserialize" not in record.getMessage()


def _ignore_closed_event_loop(unraisable: sys.UnraisableHookArgs) -> None:
    """After one write fails, TensorStore reports each of the others to an event loop that Orbax has closed."""
    if str(unraisable.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(unraisable)
