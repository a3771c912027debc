"""The lease that locks a run directory in a bucket, against the server of helpers/fake_gcs.py."""

import contextlib
import importlib.util
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import fake_gcs

from refseg_jax import UserError
from refseg_jax.io import files, gcs
from refseg_jax.training import run_lock
from refseg_jax.training.run_lock import BucketLease, lock_run_directory

# Not `importorskip`: gcsfs reads its settings on import, so the fake server must start first.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("gcsfs"), reason="needs gcsfs: pip install '.[gcs]'")


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(run_lock, "LEASE_RENEWAL_SECONDS", 0.01)
    return fake_gcs.start()


@pytest.fixture
def lock_path(bucket):
    return files.parse_path(bucket.create_directory()) / ".lock"


@pytest.mark.parametrize("has_stale_lease", [False, True])
def test_exactly_one_of_two_simultaneous_starters_acquires_the_lease(bucket, lock_path, has_stale_lease, monkeypatch):
    if has_stale_lease:
        bucket.write(lock_path, b"dead process")
    both_have_read, write_object = threading.Barrier(2, timeout=30), gcs.write_if_generation_matches

    def write_after_both_have_read(*arguments):
        both_have_read.wait()
        return write_object(*arguments)

    monkeypatch.setattr(gcs, "write_if_generation_matches", write_after_both_have_read)
    leases = [BucketLease(lock_path), BucketLease(lock_path)]
    with ThreadPoolExecutor(2) as executor:
        is_acquired = list(executor.map(BucketLease.acquire_lease, leases))
        assert sorted(is_acquired) == [False, True]
        assert list(executor.map(BucketLease.renew_lease, leases)) == is_acquired


def test_stalled_holder_can_neither_renew_nor_release_after_a_takeover(bucket, lock_path):
    stalled, successor = BucketLease(lock_path), BucketLease(lock_path)
    assert stalled.acquire_lease()
    assert successor.acquire_lease()
    generation = gcs.get_generation(lock_path)
    assert not stalled.renew_lease()
    stalled.release_lease()
    assert gcs.get_generation(lock_path) == generation
    successor.release_lease()
    assert bucket.list_names(lock_path.parent) == []
    assert not stalled.renew_lease()


def test_lease_survives_a_renewal_whose_response_was_lost(bucket, lock_path):
    lease = BucketLease(lock_path)
    assert lease.acquire_lease()
    bucket.write(lock_path, bucket.read(lock_path))  # the same holder, in a generation that it does not know
    assert lease.renew_lease()
    lease.release_lease()
    assert bucket.list_names(lock_path.parent) == []


def test_live_holder_rejects_a_second_run_and_detects_a_takeover(bucket, lock_path, monkeypatch):
    monkeypatch.setattr(run_lock, "STALE_AFTER_MISSED_RENEWALS", 1000)  # a busy machine must not make the lease stale
    with lock_run_directory(lock_path.parent) as lock_lost:
        with contextlib.ExitStack() as second_run, pytest.raises(UserError, match="another process is training"):
            second_run.enter_context(lock_run_directory(lock_path.parent))
        assert not lock_lost.is_set()
        bucket.write(lock_path, b"another process")
        assert lock_lost.wait(30)
    assert bucket.read(lock_path) == b"another process"
