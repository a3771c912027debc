"""What `refseg` imports before it runs a command."""

import subprocess
import sys

PRINT_MODULES_AFTER_HELP = """
import sys
from refseg_jax.cli import main
try:
    main(["--help"])
finally:
    print(*sys.modules, file=sys.stderr)
"""


def test_help_imports_no_slow_library():
    command = [sys.executable, "-c", PRINT_MODULES_AFTER_HELP]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "predict" in process.stdout
    assert not {"jax", "numpy", "PIL"} & set(process.stderr.split())
