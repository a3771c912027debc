"""Starts training runs as real processes on the loopback interface, and reads a run directory's outputs."""

import contextlib
import dataclasses
import json
import os
import socket
import subprocess
import sys
import time

import safetensors.numpy

TIMEOUT_SECONDS = 400
POLL_INTERVAL_SECONDS = 0.01

CONFIG_FILE_TEMPLATE = """
import sys

from ml_collections import ConfigDict

if "torch" not in sys.modules:  # tensorboardX would spend seconds on importing PyTorch, which it does not need
    sys.modules["torch"] = None
    import tensorboardX
    del sys.modules["torch"]

{prelude}

def get_config():
    return ConfigDict({settings})
"""


class TrainingRun(contextlib.AbstractContextManager):
    """Runs `python -m refseg_jax.main` in `process_count` processes. Leaving the context kills them.

    Each process has `device_count` CPU devices, and executes the Python source `prelude` when it loads its config.
    """

    def __init__(self, config, workdir, *arguments, process_count=1, device_count=1, prelude=""):
        self.workdir = workdir
        config_path = workdir.with_suffix(".py")
        config_path.write_text(CONFIG_FILE_TEMPLATE.format(prelude=prelude, settings=dataclasses.asdict(config)))
        command = [sys.executable, "-m", "refseg_jax.main", f"--config={config_path}", f"--workdir={workdir}"]
        command += arguments
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
        if process_count > 1:
            environment["JAX_COORDINATOR_ADDRESS"] = f"127.0.0.1:{find_free_port()}"
            environment["JAX_NUM_PROCESSES"] = str(process_count)
            command.append("--distributed")
        self._output_paths = [workdir.with_suffix(f".{process_id}.txt") for process_id in range(process_count)]
        self.processes = []
        for process_id, output_path in enumerate(self._output_paths):
            environment["JAX_PROCESS_ID"] = str(process_id)
            with output_path.open("w") as output:
                process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, process_group=0)
            self.processes.append(process)

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    @property
    def output(self):
        """The stdout and stderr of all processes so far."""
        return "".join(path.read_text() for path in self._output_paths)

    def wait_until(self, condition):
        """Poll until `condition()` is true. Fail on a timeout, or if a process exits first."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, self.output
            assert all(process.poll() is None for process in self.processes), self.output
            time.sleep(POLL_INTERVAL_SECONDS)

    def wait_for_exit(self, expected_code):
        """Wait until all processes have exited, and assert that each did so with `expected_code`."""
        with self:
            assert {process.wait(TIMEOUT_SECONDS) for process in self.processes} == {expected_code}, self.output


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def read_weights(workdir):
    return safetensors.numpy.load_file(workdir / "model" / "model.safetensors")


def read_log(workdir):
    """Return the complete lines of metrics.jsonl, which a running process may be appending to."""
    path = workdir / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def read_losses(workdir):
    return [entry["loss"] for entry in read_log(workdir) if "loss" in entry]


def list_saved_steps(workdir):
    return sorted(int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdigit())
