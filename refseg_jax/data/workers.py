"""Grain's worker processes: how many a host can run, and how their batches reach the training process."""

import concurrent.futures
import contextlib
import os
import shutil
import signal
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ..io.images import ignore_pillow_warnings
from .prefetch import exit_with_parent

AUTOMATIC_WORKER_COUNT = -1
WORKERS_PER_ACCELERATOR = 6  # each prepares 100 to 200 images a second
MAX_CPU_TRAINING_WORKERS = 4

_PROCESS_BYTES = 2**28  # a worker's memory without its batches
_BATCHES_PER_WORKER = 8  # twice the number that a worker's queues can hold, since batches differ in size
_MIN_SHARED_ARRAY_BYTES = 2**20  # smaller arrays are faster to pickle
_MIN_SHARED_WORKER_COUNT = 4  # fewer workers would be slower than pipes
_MAX_PIPE_BYTES_PER_STEP = 2**25  # the training process unpickles larger batches too slowly for its accelerators
_COPY_THREAD_COUNT = 8
_COPY_CHUNK_BYTES = 2**23
_SHARED_MEMORY_DIRECTORY = Path("/dev/shm")  # Linux allocates shared memory there, and Docker limits it to 64 MB
_CGROUP_LIMIT_PATHS = Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_memory_limit() -> int:
    """Return the host's memory in bytes, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMIT_PATHS:
        with contextlib.suppress(OSError, ValueError):  # the file is absent, or its content is "max"
            limits.append(int(path.read_text()))
    return min(limits)


def choose_worker_count(accelerator_count: int, batch_bytes: int) -> int:
    """Return the number of workers for a process with `accelerator_count` accelerators and batches of `batch_bytes`.

    The workers leave a core for each accelerator, or three quarters of the cores if the CPU trains. They use at most
    a quarter of the memory, and no more shared memory than is free.
    """
    core_count = os.process_cpu_count() or 1
    if accelerator_count:
        worker_count = min(WORKERS_PER_ACCELERATOR * accelerator_count, core_count - accelerator_count)
    else:
        worker_count = min(MAX_CPU_TRAINING_WORKERS, core_count // 4)
    worker_count = min(worker_count, get_memory_limit() // 4 // (_PROCESS_BYTES + _BATCHES_PER_WORKER * batch_bytes))
    if (shared_count := _count_workers_in_shared_memory(batch_bytes)) >= _MIN_SHARED_WORKER_COUNT:
        worker_count = min(worker_count, shared_count)
    return max(worker_count, 1)


def _count_workers_in_shared_memory(batch_bytes: int) -> int:
    """Return the number of workers whose queued batches of `batch_bytes` fit in the free shared memory."""
    if not _SHARED_MEMORY_DIRECTORY.is_dir():
        return sys.maxsize
    return shutil.disk_usage(_SHARED_MEMORY_DIRECTORY).free // (_BATCHES_PER_WORKER * max(batch_bytes, 1))


def prefetch_in_workers(batches: Any, worker_count: int, batch_bytes: int) -> Any:
    """Return a Grain dataset that computes `batches`, each of about `batch_bytes`, in `worker_count` processes."""
    import grain

    from .worker_shutdown import DrainingDataset

    # A worker that exhausts the shared memory dies of SIGBUS, whereas pipes have no such limit.
    fits_shared_memory = worker_count <= _count_workers_in_shared_memory(batch_bytes)
    if not fits_shared_memory and batch_bytes > _MAX_PIPE_BYTES_PER_STEP:
        required_gigabytes = -(-worker_count * _BATCHES_PER_WORKER * batch_bytes // 2**30)
        warnings.warn(
            f"{_SHARED_MEMORY_DIRECTORY} is too small for {worker_count} data workers, so they use pipes, which are "
            f"slower: enlarge it to {required_gigabytes} GiB (in Docker, --shm-size={required_gigabytes}g)",
            stacklevel=2,
        )
    options = grain.experimental.DatasetOptions(
        min_shm_size=_MIN_SHARED_ARRAY_BYTES if fits_shared_memory else sys.maxsize
    )

    def start_workers(source: Any) -> Any:
        source = grain.experimental.WithOptionsIterDataset(source, options).mp_prefetch(
            grain.MultiprocessingOptions(num_workers=worker_count, per_worker_buffer_size=1),
            worker_init_fn=_initialize_worker,
        )
        # The copy gets its own thread, so that it overlaps the transfer of the previous batch to the devices.
        copies = source.map(_copy_from_shared_memory)
        return grain.experimental.ThreadPrefetchIterDataset(copies, prefetch_buffer_size=1)

    return DrainingDataset(batches, start_workers)


def _copy_from_shared_memory(value: Any) -> Any:
    """Return a `Batch`, or a part of one, with private copies of the arrays that are in shared memory.

    Without a copy, JAX would hold the last batch's shared memory until exit, and Python would warn of a leak.
    """
    if isinstance(value, dict):
        return {name: _copy_from_shared_memory(array) for name, array in value.items()}
    if isinstance(value, tuple):
        return type(value)(*map(_copy_from_shared_memory, value))
    if value is None or type(value) is np.ndarray:
        return value
    chunk_count = min(_COPY_THREAD_COUNT, value.nbytes // _COPY_CHUNK_BYTES)
    if chunk_count < 2:
        return np.array(value)
    # One thread cannot copy the gigabytes a second that eight accelerators consume.
    copy = np.empty(value.shape, value.dtype)
    targets, sources = (np.array_split(np.asarray(array).reshape(-1), chunk_count) for array in (copy, value))
    with concurrent.futures.ThreadPoolExecutor(chunk_count) as executor:
        for future in [executor.submit(np.copyto, *pair) for pair in zip(targets, sources, strict=True)]:
            future.result()
    return copy


def _initialize_worker(worker_index: int, worker_count: int) -> None:
    ignore_pillow_warnings()
    exit_with_parent(signal.SIGINT, signal.SIGTERM)  # the trainer needs batches until it has saved a checkpoint
