"""In a clone, `configs/` and `data_prep/` are subpackages of `refseg_jax` even without an editable install."""

import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# With -S, no .pth file installs an editable finder. The dependencies are appended to the path without those files.
SCRIPT = """
import sys

sys.path.append(sys.argv[1])
import refseg_jax.configs.quickstart
import refseg_jax.data_prep.cli

assert not [name for name in sys.modules if name.startswith("__editable__")]
print(refseg_jax.configs.__file__)
print(refseg_jax.data_prep.__file__)
"""


def test_sibling_packages_import_without_an_editable_install():
    command = [sys.executable, "-S", "-c", SCRIPT, sysconfig.get_path("purelib")]
    paths = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert [Path(path).resolve().parent for path in paths] == [ROOT / "configs", ROOT / "data_prep"]
