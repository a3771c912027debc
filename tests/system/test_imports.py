"""What importing the package does to a new process."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers.goldens import FORMAT_1

REPOSITORY = Path(__file__).parents[2]

# The first pass loads the third-party libraries, so that any change during the second is the package's own.
PROCESS_STATE_SCRIPT = """
import importlib, sys, warnings
from PIL import Image

def import_package():
    for name in [name for name in sys.modules if name.partition(".")[0] == "refseg_jax"]:
        del sys.modules[name]
    for name in sys.argv[1:]:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:  # an optional dependency may be missing
            if error.name.startswith("refseg_jax"):
                raise

import_package()
warnings.resetwarnings()
Image.MAX_IMAGE_PIXELS = 12345
format_warning = warnings.formatwarning = lambda *_: ""
import_package()
assert {"refseg_jax.io.images", "refseg_jax.data_prep.cli", "refseg_jax.training.trainer"} <= sys.modules.keys()
assert Image.MAX_IMAGE_PIXELS == 12345
assert not warnings.filters, warnings.filters
assert warnings.formatwarning is format_warning
"""

THREADED_READ_SCRIPT = """
import concurrent.futures, sys, refseg_jax
from refseg_jax.data.storage import schema
dataset = refseg_jax.open_dataset(sys.argv[1])
ids = list(concurrent.futures.ThreadPoolExecutor(8).map(lambda index: dataset[index % 2].id, range(8)))
print(len(set(ids)), schema.import_tfds.cache_info().misses)
"""


def list_module_names():
    names = []
    for directory, package in [("refseg_jax", "refseg_jax"), ("data_prep", "refseg_jax.data_prep")]:
        for path in sorted((REPOSITORY / directory).rglob("*.py")):
            if path.stem != "__main__":
                parts = path.relative_to(REPOSITORY / directory).with_suffix("").parts
                names.append(".".join([package, *parts]).removesuffix(".__init__"))
    return names


@pytest.mark.slow
def test_imports_change_neither_pillow_limit_nor_warning_filters():
    command = [sys.executable, "-c", PROCESS_STATE_SCRIPT, *list_module_names()]
    subprocess.run(command, check=True, timeout=300)


def test_commands_and_configs_import_without_jax():
    modules = "refseg_jax.main, refseg_jax.cli, refseg_jax.data_prep.cli, refseg_jax.training.config"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'jax' not in sys.modules"], check=True)


def test_only_one_reader_thread_imports_tfds():
    """Concurrent imports of TFDS can deadlock, and an evaluation reads records in one thread per device."""
    output = subprocess.check_output([sys.executable, "-c", THREADED_READ_SCRIPT, FORMAT_1 / "dataset"], timeout=300)
    assert output.split() == [b"2", b"1"]
