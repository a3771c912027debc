"""The launch scripts, run against the fake commands of helpers/fake_cluster.py."""

import contextlib
import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
from helpers import fake_cluster, fake_gcs

from refseg_jax import main
from refseg_jax.io import files
from refseg_jax.io.manifests import is_manifest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the workers' script needs Linux")

ROOT = Path(__file__).parents[2]
TPU_ARGUMENTS = ["pod", "--zone=z", "--accelerator-type=v5litepod-16", "--runtime-version=r", "--spot"]
LAUNCHERS = {
    "local": ["local.sh", "--cpu-devices=1"],
    "slurm": ["slurm.sh", "--nodes=2", "--comment", "two words"],
    "tpu": ["tpu.sh", "run", *TPU_ARGUMENTS],
}
WORKDIR_ARGUMENT = "--workdir=gs://bucket/run"
SPECIAL_ARGUMENTS = [
    "two  words",
    "it's",
    '"a"',
    "$(touch executed)",
    "`touch executed`",
    "a;b&c",
    "*",
    "",
    "back\\slash",
    "a\nb",
    "é~",
]

# Replaces the Python interpreter. On its nth start, it records its arguments and performs the nth action in $ACTIONS:
# train (until a signal), finish, preempt, crash, user_error, or hang (process 1 crashes while process 0 keeps running).
FAKE_TRAINER = """
import json, os, signal, sys, time
from pathlib import Path
if sys.argv[1] == "-c":
    sys.exit(exec(sys.argv[2]))
root, process_id = Path(os.environ["FAKE_CLUSTER"]), os.environ["JAX_PROCESS_ID"]
def save_and_exit(*_):
    time.sleep(0.3)
    (root / f"saved{process_id}").touch()
    sys.exit(143)
signal.signal(signal.SIGTERM, save_and_exit)
attempt = len(list(root.glob(f"start-{process_id}-*")))
action = os.environ["ACTIONS"].split()[attempt]
start = {"argv": sys.argv[1:], "pid": os.getpid(), "jax": {k: v for k, v in os.environ.items() if k[:4] == "JAX_"}}
start["requires_accelerator"] = os.environ.get("REFSEG_REQUIRE_ACCELERATOR") == "1"
(root / f"new{process_id}").write_text(json.dumps(start))
(root / f"new{process_id}").rename(root / f"start-{process_id}-{time.time_ns()}")
if (action, process_id) == ("user_error", "1"):
    print("50%\\r   \\rerror: no such dataset", file=sys.stderr)
(root / f"ready-{attempt}-{process_id}").touch()
while len(list(root.glob(f"ready-{attempt}-*"))) < 2:
    time.sleep(0.01)
if action == "train" or (action, process_id) == ("hang", "0"):
    time.sleep(60)
sys.exit({"finish": 0, "preempt": 143}.get(action, 1))
"""


class FakeCluster:
    """Runs the launch scripts with the fake commands and the fake trainer on their PATH."""

    def __init__(self, root):
        self.root, self.processes = root, []
        (root / "bin").mkdir()
        python = shlex.join([sys.executable, "-IS"])
        scripts = {name: f"{python} {shlex.quote(fake_cluster.__file__)} {name}" for name in fake_cluster.COMMANDS}
        scripts["trainer"] = f"{python} -c {shlex.quote(FAKE_TRAINER)}"
        scripts["sleep"] = f"{shutil.which('sleep')} ${{SLEEP_SECONDS}} #"  # ignores the requested duration
        for name, command in scripts.items():
            (root / "bin" / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (root / "bin" / name).chmod(0o755)
        port = next(port for port in range(20000 + os.getpid() % 9000, 30000) if self._is_port_free(port))
        self.environment = {
            "PATH": f"{root / 'bin'}:{os.environ['PATH']}",
            "PYTHON": str(root / "bin" / "trainer"),
            "SLEEP_SECONDS": "0.1",
            "FAKE_CLUSTER": str(root),
            "FAKE_PORT": str(port),
            "FAKE_JOB_ID": str(port - 20000),
        }

    @staticmethod
    def _is_port_free(port):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return True

    def start_launcher(self, script, *arguments, actions="finish"):
        environment = os.environ | self.environment | {"ACTIONS": actions}
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = [ROOT / "launch" / script, *arguments]
        self.processes.append(subprocess.Popen(command, cwd=self.root, env=environment, **output))
        return self.processes[-1]

    def run_launcher(self, *arguments, **options):
        return wait_for_exit(self.start_launcher(*arguments, **options))

    def read_starts(self, process_id=1):
        return [json.loads(path.read_text()) for path in sorted(self.root.glob(f"start-{process_id}-*"))]

    def wait_for_training(self):
        deadline = time.monotonic() + 60
        while len(list(self.root.glob("ready-0-*"))) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def signal_trainers(self, signal_number):
        for process_id in (0, 1):
            os.kill(self.read_starts(process_id)[-1]["pid"], signal_number)

    def list_save_markers(self):
        return sorted(path.name for path in self.root.glob("saved*"))


def wait_for_exit(process):
    output = process.communicate(timeout=600)[0]
    return process.returncode, output


@pytest.fixture
def cluster(tmp_path):
    cluster = FakeCluster(tmp_path)
    yield cluster
    for process in cluster.processes:
        process.terminate()
    for worker in tmp_path.glob("worker*"):  # these trainers outlive the script that started them
        subprocess.run(["bash", "tpu_worker.sh", "terminate"], cwd=worker)


def test_scripts_pass_shellcheck():
    shellcheck = Path(sys.executable).with_name("shellcheck")
    assert subprocess.run([shellcheck, "-x", *ROOT.glob("launch/*.sh")], cwd=ROOT).returncode == 0


def test_tpu_upload_includes_the_files_that_the_build_needs():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    uploaded_paths = re.search(r"UPLOADED_PATHS=\((.*)\)", (ROOT / "launch" / "tpu.sh").read_text())[1].split()
    assert {project["readme"], *project["license-files"]} <= set(uploaded_paths)


@pytest.mark.parametrize("launcher_name", LAUNCHERS)
def test_trainer_receives_its_arguments_unchanged(cluster, launcher_name):
    exit_code, output = cluster.run_launcher(*LAUNCHERS[launcher_name], "--", WORKDIR_ARGUMENT, *SPECIAL_ARGUMENTS)
    assert exit_code == 0, output
    [first], [second] = cluster.read_starts(0), cluster.read_starts(1)
    assert (
        first["argv"]
        == second["argv"]
        == ["-m", "refseg_jax.main", "--distributed", WORKDIR_ARGUMENT, *SPECIAL_ARGUMENTS]
    )
    assert first["jax"] | {"JAX_PROCESS_ID": "1"} == second["jax"]
    assert first["jax"]["JAX_NUM_PROCESSES"] == "2"
    assert not list(cluster.root.rglob("executed"))


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["local.sh"], True),
        (LAUNCHERS["local"], False),
        ([*LAUNCHERS["slurm"], "--gpus-per-node=8"], True),
        (LAUNCHERS["slurm"], False),
        (LAUNCHERS["tpu"], True),
    ],
)
def test_launcher_requires_the_accelerators_that_it_requests(cluster, command, expected):
    cluster.environment.pop("JAX_PLATFORMS", None)
    exit_code, output = cluster.run_launcher(*command, "--", WORKDIR_ARGUMENT)
    assert exit_code == 0, output
    assert [start["requires_accelerator"] for index in (0, 1) for start in cluster.read_starts(index)] == [expected] * 2


def test_trainer_stops_without_a_required_accelerator(monkeypatch, tmp_path):
    monkeypatch.setenv("REFSEG_REQUIRE_ACCELERATOR", "1")
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    with pytest.raises(SystemExit, match=r"^error: .*only the CPU.*cuda"):
        main.main(["--config=quickstart", f"--workdir={tmp_path / 'run'}"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("launcher_name", LAUNCHERS)
def test_dry_run_prints_the_commands(cluster, launcher_name):
    exit_code, output = cluster.run_launcher(
        *LAUNCHERS[launcher_name], "--dry-run", "--", WORKDIR_ARGUMENT, *SPECIAL_ARGUMENTS
    )
    assert exit_code == 0, output
    assert [path.name for path in cluster.root.iterdir()] == ["bin"]
    arguments = shlex.split(output)
    if launcher_name == "tpu":
        arguments = shlex.split(arguments[-2].removeprefix("--command="))
    assert arguments[arguments.index(WORKDIR_ARGUMENT) + 1 :][: len(SPECIAL_ARGUMENTS)] == SPECIAL_ARGUMENTS


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["local.sh", "--processes=two", "--", "x"], "--processes=two: expected an integer"),
        (["local.sh", "--config=quickstart"], "put the trainer's arguments after --"),
        (["slurm.sh", "--nodes=2"], "pass the trainer's arguments after --"),
        (["tpu.sh", "run", "pod"], "--zone=ZONE is required"),
        (["tpu.sh", "run", *TPU_ARGUMENTS, "--", "--workdir", "runs/a"], "--workdir=gs://"),
        (
            ["tpu.sh", "run", *TPU_ARGUMENTS, "--", WORKDIR_ARGUMENT, "--config", "custom.py"],
            "put the file in configs/",
        ),
    ],
)
def test_invalid_arguments_start_nothing(cluster, arguments, message):
    exit_code, output = cluster.run_launcher(*arguments)
    assert (exit_code, output.count("\n")) == (1, 1)
    assert message in output
    assert [path.name for path in cluster.root.iterdir()] == ["bin"]


@pytest.mark.parametrize("launcher_name", ["slurm", pytest.param("tpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("actions", "expected_start_count", "expected_code", "message"),
    [
        ("preempt crash finish", 3, 0, ""),
        ("crash " * 9, 3, 1, "limit of 2 restarts"),
        ("user_error " * 9, 1, 1, "no such dataset"),
    ],
    ids=["resumes", "restart_limit", "user_error"],
)
def test_restart_policy(cluster, launcher_name, actions, expected_start_count, expected_code, message):
    exit_code, output = cluster.run_launcher(
        *LAUNCHERS[launcher_name], "--restarts=2", "--", WORKDIR_ARGUMENT, actions=actions
    )
    assert (len(cluster.read_starts()), exit_code) == (expected_start_count, expected_code), output
    assert message in output


def test_local_launcher_forwards_sigterm_and_waits(cluster):
    launcher = cluster.start_launcher(*LAUNCHERS["local"], "--", WORKDIR_ARGUMENT, actions="train")
    cluster.wait_for_training()
    launcher.terminate()
    assert (launcher.wait(60), cluster.list_save_markers()) == (143, ["saved0", "saved1"])


def test_canceled_slurm_job_is_not_requeued(cluster):
    launcher = cluster.start_launcher(*LAUNCHERS["slurm"], "--", WORKDIR_ARGUMENT, actions="train finish")
    cluster.wait_for_training()
    os.kill(int((cluster.root / "batch_pid").read_text()), signal.SIGTERM)
    cluster.signal_trainers(signal.SIGTERM)
    assert (wait_for_exit(launcher)[0], len(cluster.read_starts()), cluster.list_save_markers()) == (
        143,
        1,
        ["saved0", "saved1"],
    )


@pytest.mark.slow
def test_tpu_restart_terminates_the_remaining_processes_first(cluster):
    exit_code, output = cluster.run_launcher(*LAUNCHERS["tpu"], "--", WORKDIR_ARGUMENT, actions="hang finish")
    assert (exit_code, len(cluster.read_starts(0)), cluster.list_save_markers()) == (0, 2, ["saved0"]), output


@pytest.mark.slow
def test_preempted_tpu_is_replaced(cluster):
    launcher = cluster.start_launcher(*LAUNCHERS["tpu"], "--", WORKDIR_ARGUMENT, actions="train finish")
    cluster.wait_for_training()
    (cluster.root / "next_state").write_text("SUSPENDED")
    (cluster.root / "next_state").replace(cluster.root / "tpu_state")
    cluster.signal_trainers(signal.SIGKILL)
    exit_code, output = wait_for_exit(launcher)
    assert (exit_code, len(cluster.read_starts())) == (0, 2), output
    calls = (cluster.root / "calls").read_text().split()
    assert [call for call in calls if call in ("create", "delete")] == ["create", "delete", "create"]


@pytest.mark.slow
def test_tpu_training_outlives_the_launcher_until_it_is_stopped(cluster):
    first = cluster.start_launcher(*LAUNCHERS["tpu"], "--", WORKDIR_ARGUMENT, actions="train")
    assert any("training on pod" in line for line in first.stdout)
    cluster.wait_for_training()
    first.terminate()
    exit_code, output = cluster.run_launcher(*LAUNCHERS["tpu"], "--", WORKDIR_ARGUMENT, "--config.seed=1")
    assert exit_code == 1
    assert "training with other code or arguments" in output
    second = cluster.start_launcher(*LAUNCHERS["tpu"], "--", WORKDIR_ARGUMENT)
    assert any("training on pod" in line for line in second.stdout)
    assert cluster.run_launcher("tpu.sh", "stop", *TPU_ARGUMENTS[:2])[0] == 0
    assert (cluster.list_save_markers(), wait_for_exit(second)[0], len(cluster.read_starts())) == (
        ["saved0", "saved1"],
        143,
        1,
    )


@pytest.mark.slow
@pytest.mark.parametrize("launcher_name", LAUNCHERS)
def test_launcher_runs_real_training_in_two_processes(cluster, launcher_name, tmp_path):
    workdir = tmp_path / "a run"
    if launcher_name == "tpu":
        if not importlib.util.find_spec("gcsfs"):
            pytest.skip("needs gcsfs: pip install '.[gcs]'")
        workdir = files.parse_path(fake_gcs.start().create_directory())
    cluster.environment |= {
        "PYTHON": sys.executable,
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": "1",
        "SLEEP_SECONDS": "2",
    }
    # Compilation is most of the cost, so most modules are frozen and all launchers compile the same step.
    cluster.environment |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    settings = ["train.steps=2", "data.workers=0", "data.eval=", "optimizer.name=adamw"]
    settings += [
        "model.decoder_layers=1",
        "train.frozen=('vision', 'vision_norm', 'image_projection', 'text', 'encoder')",
    ]
    trainer_arguments = [
        "--config=quickstart",
        f"--workdir={workdir}",
        *(f"--config.{setting}" for setting in settings),
    ]
    launcher_options = [] if launcher_name == "local" else ["--restarts=0"]
    exit_code, output = cluster.run_launcher(*LAUNCHERS[launcher_name], *launcher_options, "--", *trainer_arguments)
    assert exit_code == 0, output
    assert json.loads((workdir / "metrics.jsonl").read_text().splitlines()[-1])["step"] == 2
    assert is_manifest(workdir / "model" / "config.json", "model")
    assert (workdir / "checkpoints" / "2" / "state" / "array_metadatas" / "process_1").exists()
