import gc
import importlib.util
import os
from pathlib import Path

import hypothesis
import pytest
from helpers import fake_gcs
from helpers.goldens import SHARED

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Until a test starts the fake server, a gs:// path leads to a closed local port instead of Cloud Storage.
os.environ.update(STORAGE_EMULATOR_HOST="http://127.0.0.1:1", FSSPEC_GCS_TOKEN="anon")
if os.environ.get("REFSEG_TEST_DOWNLOADS") != "1":
    os.environ["HF_HUB_OFFLINE"] = "1"

# One compilation cache for all the tests and the processes that they start, apart from the user's.
COMPILATION_CACHE = Path(__file__).parents[1] / ".pytest_cache" / "compiled"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(COMPILATION_CACHE))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
# Tiny models compile for far longer than they run. This spares LLVM's passes; XLA's own still run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
gc.set_threshold(100_000)  # collections would take a sixth of the time of importing and tracing

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("seeded")

LONGEST_FILES = ("test_multihost", "test_preemption", "test_polyformer_recipes", "test_launch", "test_polyformer")
MARKER_REQUIREMENTS = {
    "torch": (importlib.util.find_spec("torch") is not None, "needs PyTorch: pip install '.[torch]'"),
    "shared": (SHARED.is_dir(), "needs the sample data and large goldens in ../shared"),
    "downloads": (os.environ.get("REFSEG_TEST_DOWNLOADS") == "1", "downloads models: set REFSEG_TEST_DOWNLOADS=1"),
    "large": (os.environ.get("REFSEG_TEST_LARGE") == "1", "needs minutes or much memory: set REFSEG_TEST_LARGE=1"),
}


def pytest_collection_modifyitems(items):
    """Run the longest files first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.stem not in LONGEST_FILES)


def pytest_runtest_setup(item):
    for marker, (available, reason) in MARKER_REQUIREMENTS.items():
        if item.get_closest_marker(marker) and not available:
            pytest.skip(reason)


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return fake_gcs.start()
