"""The memory use of whole processes."""

import json
import platform
import subprocess
import sys

import pytest
from helpers.label_files import write_file
from helpers.tiny_models import PCAN, POLYFORMER, make_untrained_model
from PIL import Image

from refseg_jax.models.bundle import save_model

IMAGE_SIZES = {"large": (8660, 5774), "pixel": (1, 1), "strip": (10_000, 50)}

MEMORY_LIMITED_SCRIPT = """
import resource
resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9,) * 2)
import numpy as np
from refseg_jax import cli, open_dataset
from refseg_jax.data.loader import BatchLoader
from refseg_jax.data.sampler import Sampler
from refseg_jax.data_prep import cli as prep_cli
from refseg_jax.main import main
from refseg_jax.models.bundle import read_model
from refseg_jax.models.registry import build_processor

prep_cli.main(["labelme", "images", "data", "--val-fraction=0"])
prep_cli.main(["boxes", "data", "--from-annotations"])
for name in ("polyformer", "pcan"):
    cli.main(["predict", name, "images", "red", f"--out=out/{name}"])
    model, datasets = read_model(name), [open_dataset("data")]
    sampler = Sampler(datasets, [np.ones(3, bool)], 1, seed=0)
    BatchLoader(datasets, sampler, build_processor(model.config), model.tokenizer, images=3)(0)
main(["--mode=eval", "--model=polyformer", "--config.data.eval=data:train", "--workdir=scores"])
"""

ALLOCATOR_SCRIPT = """
import psutil
from refseg_jax.runtime.process import set_up_process
set_up_process()
for megabytes in (600, 30):
    initial_rss = psutil.Process().memory_info().rss
    len(b"x" * (megabytes << 20))
    print((psutil.Process().memory_info().rss - initial_rss) >> 20)
"""


@pytest.mark.slow
def test_extreme_image_sizes_work_within_4_gb(tmp_path):
    for name, size in IMAGE_SIZES.items():
        shape = {"label": "red", "shape_type": "rectangle", "points": [[0, 0], size]}
        write_file(tmp_path / "images" / f"{name}.json", {"shapes": [shape], "imagePath": f"{name}.jpg"})
        Image.new("RGB", size, "red").save(tmp_path / "images" / f"{name}.jpg")
    for config in (POLYFORMER, PCAN):
        save_model(make_untrained_model(config), tmp_path / config.name)

    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "warning" not in process.stderr.lower()
    for model_name in ("polyformer", "pcan"):
        for name, size in IMAGE_SIZES.items():
            assert Image.open(tmp_path / "out" / model_name / f"{name}_red.mask.png").size == size
    assert json.loads((tmp_path / "scores/eval/data_train/metrics.json").read_text())["count"] == 3


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="configures glibc's allocator")
def test_allocator_retains_freed_blocks_unless_they_are_huge():
    output = subprocess.check_output([sys.executable, "-c", ALLOCATOR_SCRIPT])
    megabytes_retained_of_600, megabytes_retained_of_30 = map(int, output.split())
    assert megabytes_retained_of_600 < 5
    assert megabytes_retained_of_30 > 25
