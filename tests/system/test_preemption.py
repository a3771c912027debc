"""A run that is killed, terminated or out of disk space resumes to the same weights as an uninterrupted one."""

import os
import random
import signal
import time
from pathlib import Path

import pytest
from helpers.processes import TrainingRun, list_saved_steps, read_log, read_losses, read_weights
from helpers.refer_files import make_dataset
from helpers.run_configs import disable_evaluation
from helpers.tiny_models import POLYFORMER, make_run_config

import refseg_jax
from refseg_jax import UserError
from refseg_jax.training.trainer import train

resource = pytest.importorskip("resource")
requires_linux = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
pytestmark = pytest.mark.slow

KILL_COUNT = 6


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    """The recipe includes dropout and augmentation, so a resumed run must restore their random streams."""
    dataset_directory = make_dataset(tmp_path_factory.mktemp("data") / "shapes")
    return disable_evaluation(make_run_config(POLYFORMER, dataset_directory, steps=100, checkpoint_every=10))


@pytest.fixture(scope="module")
def reference_workdir(config, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("reference")
    train(config, workdir)
    return workdir


def assert_resumes_to_reference(config, workdir, reference_workdir):
    assert train(config, workdir)
    actual, expected = (
        {name: array.tobytes() for name, array in read_weights(directory).items()}
        for directory in (workdir, reference_workdir)
    )
    assert actual == expected
    assert read_losses(workdir) == read_losses(reference_workdir)
    assert {path.name for path in (workdir / "checkpoints").iterdir()} == {"90", "100"}


def list_child_pids(process):
    paths = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for path in paths for pid in path.read_text().split()]


def is_process_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_kills_at_random_steps_and_during_saves_do_not_change_the_result(config, reference_workdir, tmp_path):
    rng, workdir = random.Random(0), tmp_path / "run"

    def has_incomplete_checkpoint():
        return any(workdir.glob("checkpoints/*tmp*"))

    interrupted_save_count = 0
    for kill_index in range(KILL_COUNT):
        step = 13 * kill_index + rng.randint(1, 12)
        with TrainingRun(config, workdir) as run:
            # The progress bar appears after the previous process's extra log entries are removed.
            run.wait_until(lambda step=step: "step/s" in run.output and len(read_log(workdir)) >= step)
            if kill_index % 2:
                run.wait_until(has_incomplete_checkpoint)
            time.sleep(rng.uniform(0, 0.05))
        interrupted_save_count += has_incomplete_checkpoint()
    assert interrupted_save_count >= 1
    assert_resumes_to_reference(config, workdir, reference_workdir)


@requires_linux
def test_sigterm_saves_a_checkpoint_and_no_data_worker_survives(config, reference_workdir, tmp_path):
    workdir = tmp_path / "run"
    with TrainingRun(config, workdir, "--config.data.workers=1") as run:
        run.wait_until(lambda: len(read_log(workdir)) > 12)
        run.processes[0].send_signal(signal.SIGSTOP)
        with pytest.raises(UserError, match="another process is training"):
            train(config, workdir)
        os.killpg(run.processes[0].pid, signal.SIGTERM)  # Slurm signals the data worker too
        run.processes[0].send_signal(signal.SIGCONT)
        run.wait_for_exit(143)
    stopped_step = list_saved_steps(workdir)[-1]
    assert stopped_step == read_log(workdir)[-1]["step"]

    with TrainingRun(config, workdir, "--config.data.workers=1") as run:
        run.wait_until(lambda: len(read_log(workdir)) > stopped_step)
        worker_pids = list_child_pids(run.processes[0])
    assert worker_pids
    assert_resumes_to_reference(config, workdir, reference_workdir)
    assert not any(map(is_process_alive, worker_pids))


@requires_linux
def test_full_disk_leaves_the_last_checkpoint_intact(config, reference_workdir, tmp_path):
    workdir = tmp_path / "run"
    with TrainingRun(config, workdir) as run:
        run.wait_until((workdir / "model").exists)
        resource.prlimit(run.processes[0].pid, resource.RLIMIT_FSIZE, (30_000, 30_000))  # the logs still fit
        run.wait_for_exit(1)
    assert "File too large" in run.output
    assert "Traceback" not in run.output
    refseg_jax.load(workdir)
    assert_resumes_to_reference(config, workdir, reference_workdir)
