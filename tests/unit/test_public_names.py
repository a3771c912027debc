"""The names of the top-level package, which are imported on first use."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import refseg_jax
from refseg_jax import cli, main


def test_public_names_resolve_and_are_visible_to_dir_and_type_checkers():
    tree = ast.parse(Path(refseg_jax.__file__).read_text())
    static_modules = {
        alias.name: f".{node.module}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.level
        for alias in node.names
    }
    assert static_modules == refseg_jax._PUBLIC_NAME_MODULES
    assert [name for name in dir(refseg_jax) if not name.startswith("_")] == sorted(static_modules)
    assert [getattr(refseg_jax, name).__name__ for name in refseg_jax.__all__] == sorted(static_modules)
    assert "__version__" in dir(refseg_jax)


def test_import_and_dir_load_no_slow_library():
    script = "import sys, refseg_jax; dir(refseg_jax); assert not {'jax', 'numpy'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("command", [cli.main, main.main])
def test_version_is_printed(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command(["--version"])
    assert capsys.readouterr().out == f"refseg-jax {refseg_jax.__version__}\n"
