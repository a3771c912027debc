"""Atomic writes to local files and directories."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from refseg_jax import UserError
from refseg_jax.io import files

KILLED_WRITER_SCRIPT = """
import os, pathlib, signal, sys
from refseg_jax.io import files
setattr(pathlib.Path, sys.argv[2], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
with files.write_atomically(pathlib.Path(sys.argv[1])) as directory:
    directory.mkdir()
    (directory / "a.json").write_text("2")
"""


@pytest.mark.parametrize(
    ("fatal_method", "writer_count"), [("rename", 2), ("replace", 1)], ids=["before_renames", "between_renames"]
)
def test_next_writer_cleans_up_after_killed_writers(tmp_path, fatal_method, writer_count):
    directory = tmp_path / "output"
    files.write_json(directory / "a.json", 1)
    for _ in range(writer_count):
        process = subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, directory, fatal_method])
        assert process.returncode == -signal.SIGKILL
    assert len(list(tmp_path.glob(".*"))) == 2  # one scratch directory and its lock file

    with pytest.raises(KeyboardInterrupt), files.write_atomically(directory):
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [directory]
    assert files.read_json(directory / "a.json") == 1


def test_concurrent_writers_leave_one_complete_file(tmp_path):
    path = tmp_path / "a.json"
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda value: files.write_json(path, [value] * 100), range(100)))
    assert len(set(files.read_json(path))) == 1
    assert list(tmp_path.iterdir()) == [path]


def test_deeply_nested_json_is_rejected(tmp_path):
    (tmp_path / "a.json").write_text("[" * 200_000)
    with pytest.raises(UserError, match=r"a\.json is nested too deeply"):
        files.read_json(tmp_path / "a.json")


def test_replacement_retains_files_that_are_not_owned(tmp_path):
    directory = tmp_path / "output"
    for name in ("a.json", "stale.json", "notes/a.json"):
        files.write_json(directory / name, 1)
    (directory / "link").symlink_to("notes")
    with files.write_atomically(directory, is_owned={"a.json", "stale.json"}.__contains__) as temporary_path:
        files.write_json(temporary_path / "a.json", 2)
    assert files.list_files(directory) == ["a.json", "link", "notes/a.json"]
    assert [files.read_json(directory / name) for name in ("a.json", "link/a.json")] == [2, 1]

    with (
        pytest.raises(UserError, match="did not write"),
        files.write_atomically(directory, is_owned=str.isdigit) as path,
    ):
        files.write_json(path / "a.json", 3)
    assert files.read_json(directory / "a.json") == 2
