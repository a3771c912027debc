"""Files and directories at gs:// paths, against the server of helpers/fake_gcs.py."""

import contextlib
import importlib.util
import itertools
import os
import sys

import numpy as np
import pytest
from helpers import fake_gcs

from refseg_jax import UserError
from refseg_jax.errors import exit_on_user_error
from refseg_jax.io import files, gcs
from refseg_jax.io.manifests import is_manifest

# Not `importorskip`: gcsfs reads its settings on import, so the fake server must start first.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("gcsfs"), reason="needs gcsfs: pip install '.[gcs]'")

MANIFEST = b'{\n  "format": "refseg-model",\n  "version": 1\n}'
MODEL_FILES = {"config.json": MANIFEST, "model.safetensors": b"1", "tokenizer.json": b"{}", "best.json": b"1"}


@pytest.fixture
def directory(bucket):
    return files.parse_path(bucket.create_directory())


def write_directory(directory, contents):
    with files.write_atomically(directory) as temporary_path:
        temporary_path.mkdir()
        for name, content in contents.items():
            (temporary_path / name).write_bytes(content)


def read_directory(bucket, directory):
    return {name: bucket.read(directory / name) for name in bucket.list_names(directory)}


def iterate_interrupted_states(bucket, old_contents, new_contents):
    """Yield a directory's contents after 0, 1, 2, ... writes of a replacement. A retry must complete each one."""
    for write_count in itertools.count():
        directory = files.parse_path(bucket.create_directory())
        for name, content in old_contents.items():
            bucket.write(directory / name, content)
        with bucket.fail_after_writes(write_count), contextlib.suppress(UserError):
            write_directory(directory, new_contents)
        state = read_directory(bucket, directory)
        if state == new_contents:
            return
        yield state
        write_directory(directory, new_contents)
        assert read_directory(bucket, directory) == new_contents


def test_model_stays_loadable_while_its_weights_are_replaced(bucket):
    new_files = MODEL_FILES | {"model.safetensors": b"2", "best.json": b"2"}
    states = list(iterate_interrupted_states(bucket, MODEL_FILES, new_files))
    assert states == [MODEL_FILES, MODEL_FILES | {"model.safetensors": b"2"}]


@pytest.mark.parametrize("manifest_name", ["config.json", "metrics.json"])
@pytest.mark.parametrize("is_replacement", [False, True])
def test_partially_uploaded_directory_has_no_manifest(bucket, manifest_name, is_replacement):
    old_contents = {manifest_name: MANIFEST, "a": b"1", "stale": b"1", "z": b"1"} if is_replacement else {}
    new_contents = {manifest_name: MANIFEST, "a": b"2", "z": b"2"}
    initial_state, *partial_states = iterate_interrupted_states(bucket, old_contents, new_contents)
    assert initial_state == old_contents
    assert len(partial_states) > 3
    assert not any(manifest_name in state for state in partial_states)


def test_upload_does_not_modify_a_sibling_with_the_same_prefix(bucket, directory):
    bucket.write(directory / "model_best" / "config.json", b"1")
    write_directory(directory / "model", MODEL_FILES)
    assert bucket.read(directory / "model_best" / "config.json") == b"1"


def test_writes_of_other_processes_are_visible(bucket, directory):
    files.write_json(directory / "a.json", 1)
    assert [path.name for path in directory.iterdir()] == ["a.json"]
    assert not is_manifest(directory / "config.json", "model")
    bucket.write(directory / "config.json", MANIFEST)
    bucket.write(directory / "a.json", b"[2, 3]")
    assert is_manifest(directory / "config.json", "model")
    assert files.read_json(directory / "a.json") == [2, 3]
    bucket.delete(directory / "a.json")
    with pytest.raises(UserError, match=r"(?i)a\.json: no such file"):
        files.read_json(directory / "a.json")


def test_file_is_downloaded_once_per_generation(bucket, directory, tmp_path):
    assert files.get_local_copy(tmp_path) == tmp_path
    path = directory / "weights.pt"
    bucket.write(path, b"old")
    old_copy = files.get_local_copy(path)
    assert files.get_local_copy(path) == old_copy
    assert (old_copy.name, old_copy.read_bytes(), bucket.count_downloads(path)) == (path.name, b"old", 1)

    large_content = np.random.default_rng(0).bytes(6 << 20)  # large enough for a resumable upload
    with files.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(large_content)
    assert files.get_local_copy(path).read_bytes() == large_content
    assert old_copy.exists()
    os.utime(old_copy.parent, (0, 0))
    assert files.get_local_copy(path).exists()
    assert not old_copy.exists()
    with pytest.raises(UserError, match="absent: no such file"):
        files.get_local_copy(directory / "absent")


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("gs://", "needs a bucket"),
        ("gs://mistyped/run", "gs://mistyped: no such bucket"),
        (f"gs://{fake_gcs.PRIVATE_BUCKET}/run", "access denied.*gcloud auth application-default login"),
    ],
)
def test_inaccessible_bucket_is_reported(bucket, url, message, caplog):
    with pytest.raises(UserError, match=message):
        files.parse_path(url)
    assert not caplog.records  # by default, gcsfs logs a traceback


def test_missing_gcsfs_names_the_extra(bucket, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    monkeypatch.setattr(gcs, "_get_filesystem", gcs._get_filesystem.__wrapped__)  # bypasses the cached client
    with pytest.raises(UserError, match=r"pip install .*\[gcs\]"):
        files.parse_path("gs://unchecked/run")


def test_outage_exits_with_the_retryable_code(directory, monkeypatch, capsys):
    def raise_connection_error(*_):
        raise ConnectionResetError("connection lost")

    monkeypatch.setattr(gcs._get_filesystem(), "put_file", raise_connection_error)
    with pytest.raises(SystemExit) as exit_info, exit_on_user_error():
        files.write_json(directory / "a.json", {})
    assert exit_info.value.code == 70
    assert capsys.readouterr().err.startswith("interrupted: gs://")


@pytest.mark.parametrize("changed_names", [["a"], ["a", "b"]])
def test_replacement_retains_files_that_are_not_owned(bucket, directory, changed_names):
    user_contents = {"README.md": b"card", "figures/a": b"figure"}
    for name, content in (user_contents | {"a": b"1"}).items():
        bucket.write(directory / name, content)
    with files.write_atomically(directory, is_owned={"a", "b"}.__contains__) as temporary_path:
        for name in changed_names:
            files.write_json(temporary_path / name, 2)
    assert read_directory(bucket, directory) == user_contents | dict.fromkeys(changed_names, b"2\n")
