"""Fakes of gcloud, uv and Slurm's commands, for a cluster whose two hosts are processes on this machine.

Usage: fake_cluster.py COMMAND [ARGUMENTS]. Each command accepts only the documented options that the launch scripts
use, and keeps its state in the directory $FAKE_CLUSTER.
"""

import argparse
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HOST_COUNT = 2
LOCATION_OPTIONS = ["--zone", "--project"]


def parse_arguments(arguments, *positional_names, flags=(), options=(), has_remainder=False):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for name in (*positional_names, *options):
        parser.add_argument(name)
    for name in flags:
        parser.add_argument(name, action="store_true")
    if has_remainder:
        parser.add_argument("remainder", nargs=argparse.REMAINDER)
    return parser.parse_args(arguments)


def run_gcloud(root, arguments):
    assert arguments[:2] == ["compute", "tpus"]
    command, arguments = " ".join(arguments[2:4]), arguments[4:]
    state_path = root / "tpu_state"
    home_directories = [root / f"worker{index}" for index in range(HOST_COUNT)]
    with (root / "calls").open("a") as call_log:
        print(command, file=call_log)
    if command == "queued-resources list":
        args = parse_arguments(arguments, options=[*LOCATION_OPTIONS, "--format"])
        assert args.format == "value(name.basename(),state.state)"
        print("pod-2\tFAILED", f"pod\t{state_path.read_text()}" if state_path.exists() else "", sep="\n")
    elif command == "queued-resources create":
        options = [*LOCATION_OPTIONS, "--node-id", "--accelerator-type", "--runtime-version"]
        assert parse_arguments(arguments, "name", flags=["--spot"], options=options).runtime_version
        for home_directory in home_directories:
            home_directory.mkdir()
        state_path.write_text("ACTIVE")
    elif command == "queued-resources delete":
        parse_arguments(arguments, "name", flags=["--force", "--quiet"], options=LOCATION_OPTIONS)
        for home_directory in home_directories:
            shutil.rmtree(home_directory)
        state_path.unlink()
    elif not state_path.exists() or state_path.read_text() != "ACTIVE":
        return 1
    elif command == "tpu-vm scp":
        copy_to_workers(home_directories, arguments)
    else:
        assert command == "tpu-vm ssh"
        return run_on_workers(home_directories, arguments)
    return 0


def copy_to_workers(home_directories, arguments):
    args = parse_arguments(arguments, "script", "archive", "target", options=[*LOCATION_OPTIONS, "--worker"])
    assert (args.target, args.worker) == ("pod:", "all")
    for home_directory in home_directories:
        shutil.copy(args.script, home_directory)
        shutil.copy(args.archive, home_directory)


def run_on_workers(home_directories, arguments):
    args = parse_arguments(arguments, "name", options=[*LOCATION_OPTIONS, "--worker", "--ssh-flag", "--command"])
    assert args.worker == "all"

    def run_on_worker(index):
        # A real pod needs none of these variables. They prevent JAX from querying a metadata server.
        environment = os.environ | {
            "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{os.environ['FAKE_PORT']}",
            "JAX_NUM_PROCESSES": str(HOST_COUNT),
            "JAX_PROCESS_ID": str(index),
        }
        return subprocess.call(["sh", "-c", args.command], cwd=home_directories[index], env=environment)

    return max(ThreadPoolExecutor().map(run_on_worker, range(HOST_COUNT)))


def run_python3(root, arguments):
    """Act as a worker's system Python, whose pip installs the fake uv."""
    assert arguments == ["-m", "pip", "install", "--quiet", "--target", "tools", "uv"]
    Path("tools/bin").mkdir(parents=True)
    shutil.copy(root / "bin" / "uv", "tools/bin")


def run_uv(root, arguments):
    """Install nothing. The new environment's interpreter executes $PYTHON."""
    if arguments[0] == "venv":
        assert arguments[arguments.index("--python") + 1] == f"{sys.version_info.major}.{sys.version_info.minor}"
        Path("venv/bin").mkdir(parents=True, exist_ok="--clear" in arguments)
        Path("venv/bin/python").write_text('#!/bin/sh\nexec "$PYTHON" "$@"\n')
        Path("venv/bin/python").chmod(0o755)
    else:
        assert Path(arguments[arguments.index("--constraint") + 1]).is_file()


def run_sbatch(root, arguments):
    """Run the job until it is no longer requeued. The real sbatch returns as soon as it is submitted."""
    flags = ["--exclusive", "--requeue"]
    options = ["--nodes", "--gpus-per-node", "--time", "--comment", "--job-name", "--ntasks-per-node", "--mem"]
    options += ["--open-mode", "--signal"]
    script, *script_arguments = parse_arguments(arguments, flags=flags, options=options, has_remainder=True).remainder
    directives = [line.split()[1] for line in Path(script).read_text().splitlines() if line.startswith("#SBATCH")]
    parse_arguments(directives, flags=flags, options=options)
    spooled_script, requeue_marker = shutil.copy(script, root / "slurm_script"), root / "requeued"
    environment = os.environ | {
        "SLURM_JOB_ID": os.environ["FAKE_JOB_ID"],
        "SLURM_JOB_NODELIST": "n[1-2]",
        "SLURM_JOB_NUM_NODES": str(HOST_COUNT),
    }
    while True:
        with subprocess.Popen([spooled_script, *script_arguments], env=environment) as process:
            (root / "batch_pid").write_text(str(process.pid))
        if not requeue_marker.exists():
            return process.returncode
        requeue_marker.unlink()
        environment["SLURM_RESTART_COUNT"] = str(int(environment.get("SLURM_RESTART_COUNT", 0)) + 1)


def run_scontrol(root, arguments):
    if arguments == ["show", "hostnames", "n[1-2]"]:
        print("127.0.0.1\n127.0.0.2")
    else:
        assert arguments == ["requeue", os.environ["SLURM_JOB_ID"]]
        (root / "requeued").touch()


def run_srun(root, arguments):
    options = ["--ntasks", "--ntasks-per-node", "--export", "--kill-on-bad-exit", "--wait"]
    args = parse_arguments(arguments, flags=["--label"], options=options, has_remainder=True)

    def run_task(index):
        environment = os.environ | {"SLURM_PROCID": str(index)}
        label = f"{index}: ".encode() if args.label else b""
        with subprocess.Popen(
            args.remainder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as task:
            for line in task.stdout:
                os.write(1, label + line)
        return task.returncode if task.returncode >= 0 else 128 - task.returncode

    return max(ThreadPoolExecutor().map(run_task, range(int(args.ntasks))))


COMMANDS = {
    "gcloud": run_gcloud,
    "python3": run_python3,
    "uv": run_uv,
    "sbatch": run_sbatch,
    "scontrol": run_scontrol,
    "srun": run_srun,
}

if __name__ == "__main__":
    sys.exit(COMMANDS[sys.argv[1]](Path(os.environ["FAKE_CLUSTER"]), sys.argv[2:]))
