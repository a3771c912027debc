"""Allows one training process per run directory. The lock of a dead process never blocks a restart."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from ..errors import UserError
from ..io import files

LEASE_RENEWAL_SECONDS = 3.0
STALE_AFTER_MISSED_RENEWALS = 4


@contextlib.contextmanager
def lock_run_directory(directory: Path) -> Iterator[threading.Event]:
    """Hold the lock of `directory`, or raise `UserError` if a live process holds it.

    Yields:
        An event that is set if the lock is lost. A lock in a bucket can be taken over while its holder is stalled.
    """
    hold_lock = _hold_bucket_lease if files.is_remote(directory) else _hold_file_lock
    with hold_lock(directory / ".lock") as lock_lost:
        yield lock_lost


def _make_locked_error(lock_path: Path) -> UserError:
    return UserError(f"another process is training in {lock_path.parent}: stop it, or choose another --workdir")


@contextlib.contextmanager
def _hold_file_lock(path: Path) -> Iterator[threading.Event]:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        acquired_lock = filelock.FileLock(path).acquire(timeout=0)
    except filelock.Timeout:
        raise _make_locked_error(path) from None
    with acquired_lock:
        yield threading.Event()


@contextlib.contextmanager
def _hold_bucket_lease(path: Path) -> Iterator[threading.Event]:
    lease = BucketLease(path)
    if not lease.acquire_lease():
        raise _make_locked_error(path)
    stop_renewing, lock_lost = threading.Event(), threading.Event()

    def renew_periodically() -> None:
        while not stop_renewing.wait(LEASE_RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # a lasting outage makes the next checkpoint fail instead
                if not lease.renew_lease():
                    lock_lost.set()
                    return

    renewal_thread = threading.Thread(target=renew_periodically, daemon=True)
    renewal_thread.start()
    try:
        yield lock_lost
    finally:
        stop_renewing.set()
        renewal_thread.join()
        with contextlib.suppress(Exception):  # a lease that is not released becomes stale
            lease.release_lease()


class BucketLease:
    """A lock in Cloud Storage: an object that its holder keeps rewriting, and that is stale once it stops changing.

    Every write and the deletion are conditional on the object's generation. So exactly one of several simultaneous
    writers succeeds, and a stalled holder can neither overwrite nor delete the lease of its successor.
    """

    def __init__(self, path: Path) -> None:
        """`path` is the gs:// path of the lock object."""
        self._gcs = files.import_gcs()
        self._path = path
        self._holder_id = uuid.uuid4().hex.encode()
        self._generation: int = self._gcs.ABSENT_GENERATION

    def acquire_lease(self) -> bool:
        """Create the lease, or take over a stale one. Return False if another process holds it or acquires it first."""
        self._generation = self._gcs.get_generation(self._path)
        for _ in range(STALE_AFTER_MISSED_RENEWALS):
            if self._generation == self._gcs.ABSENT_GENERATION:
                break
            time.sleep(LEASE_RENEWAL_SECONDS)
            latest_generation = self._gcs.get_generation(self._path)
            if latest_generation not in (self._generation, self._gcs.ABSENT_GENERATION):
                return False
            self._generation = latest_generation
        return self.renew_lease()

    def renew_lease(self) -> bool:
        """Rewrite the lock object. Return False if another process has written or deleted it in the meantime."""
        generation = self._gcs.write_if_generation_matches(self._path, self._holder_id, self._generation)
        if generation is None:
            # If the response to an earlier attempt was lost, the conflicting write is this process's own.
            generation = self._gcs.get_generation(self._path)
            if self._gcs.read_generation(self._path, generation) != self._holder_id:
                return False
        self._generation = generation
        return True

    def release_lease(self) -> None:
        """Delete the lock object, unless another process has taken it over."""
        self._gcs.delete_if_generation_matches(self._path, self._generation)
