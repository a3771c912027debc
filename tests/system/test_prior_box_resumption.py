"""Resumption of `refseg-prep boxes` after its process is killed."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers.refer_files import make_dataset

import refseg_jax

# Runs the command with a fake detector, whose box depends on the image and the caption. It prints a line per image,
# and kills its process at the image whose number is the first argument.
SCRIPT = """
import os, signal, sys, types
import numpy as np
from refseg_jax.data_prep import cli
from refseg_jax.inference import detectors

class FakeDetector:
    name, threshold, image_count = "fake", 0.5, 0

    def compute_fingerprint(self):
        return "fake"

    def detect_queries(self, image, queries):
        self.image_count += 1
        if self.image_count == int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)
        print("detected", flush=True)
        boxes = [np.array([[0, 0, np.mean(image), len(caption)]]) for caption, _ in queries]
        return [types.SimpleNamespace(boxes=box, scores=np.ones(1)) for box in boxes]

detectors.load_detector = lambda *_: FakeDetector()
cli.main(sys.argv[2:])
"""


def run_shard(directory, shard, kill_at_image=0):
    """Run one shard in a subprocess, and return the number of images that it processed."""
    arguments = ["boxes", directory, "--detector", "fake", "--shard", shard]
    command = [sys.executable, "-c", SCRIPT, str(kill_at_image), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (-signal.SIGKILL if kill_at_image else 0), result.stderr
    return result.stdout.count("detected")


@pytest.mark.slow
def test_killed_shard_resumes_and_all_boxes_are_stored(tmp_path):
    directory = make_dataset(tmp_path / "d", splits={"train": range(1, 19)})
    record_files = {path: path.read_bytes() for path in directory.glob("*array_record*")}

    assert run_shard(directory, "0/2", kill_at_image=7) == 6
    assert run_shard(directory, "1/2") == 8
    assert refseg_jax.open_dataset(directory)[0].prior_boxes is None
    assert run_shard(directory, "0/2") == 10 - 4  # its first chunk is not recomputed

    for example in refseg_jax.open_dataset(directory):
        expected = np.float32([[0, 0, example.image.mean(), len(example.expression)]])
        np.testing.assert_array_equal(example.prior_boxes, expected)
    assert [path.name for path in (directory / "boxes").iterdir() if path.is_dir()] == ["train"]
    assert all(path.read_bytes() == content for path, content in record_files.items())
