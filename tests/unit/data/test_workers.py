"""The automatic number of data workers, and their shutdown."""

import multiprocessing
import os
import shutil
from types import SimpleNamespace

import grain
import numpy as np
import pytest

from refseg_jax.data import workers

GIB = 2**30
BATCH_BYTES = GIB // 8


@pytest.mark.parametrize(
    ("core_count", "accelerator_count", "memory_gib", "shared_gib", "expected"),
    [
        (1, 0, 8, 4, 1),
        (8, 0, 64, 32, 2),
        (64, 0, 256, 128, 4),
        (2, 4, 64, 32, 1),
        (16, 1, 128, 64, 6),
        (32, 8, 1024, 512, 24),
        (208, 8, 1024, 512, 48),
        (208, 8, 50, 512, 10),  # a worker needs 1.25 GiB, of a quarter of the memory
        (208, 8, 1024, 16, 16),  # a worker needs 1 GiB of shared memory
        (208, 8, 1024, 1 / 16, 48),  # the workers use pipes
    ],
)
def test_worker_count_follows_the_host(core_count, accelerator_count, memory_gib, shared_gib, expected, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: core_count)
    monkeypatch.setattr(workers, "get_memory_limit", lambda: memory_gib * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(shared_gib * GIB)))
    assert workers.choose_worker_count(accelerator_count, BATCH_BYTES) == expected


def test_memory_limit_is_the_container_limit_if_there_is_one(tmp_path, monkeypatch):
    limit_path = tmp_path / "memory.max"
    monkeypatch.setattr(workers, "_CGROUP_LIMIT_PATHS", [tmp_path / "absent", limit_path])
    limit_path.write_text("1000\n")
    assert workers.get_memory_limit() == 1000
    limit_path.write_text("max\n")
    assert workers.get_memory_limit() > GIB


def test_large_batches_through_pipes_give_a_warning(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=GIB // 16))
    with pytest.warns(UserWarning, match="--shm-size=6g"):
        workers.prefetch_in_workers(grain.MapDataset.range(1).to_iter_dataset(), 6, BATCH_BYTES)


@pytest.mark.slow
def test_workers_with_queued_batches_exit_without_being_killed():
    # A batch of 512 KiB is pickled, and exceeds the capacity of a pipe.
    source = grain.MapDataset.range(10**9).map(lambda index: np.full(2**17, index, np.int32))
    other_processes = set(multiprocessing.active_children())
    batches = iter(workers.prefetch_in_workers(source.to_iter_dataset(grain.ReadOptions(0, 0)), 2, 2**19))
    assert [next(batches)[0] for _ in range(6)] == list(range(6))
    processes = set(multiprocessing.active_children()) - other_processes

    batches.close()

    assert [process.exitcode for process in processes] == [0, 0]
