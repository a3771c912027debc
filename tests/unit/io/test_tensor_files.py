"""The readers of PyTorch and safetensors files, against the libraries that write them."""

import argparse
import os
import zipfile

import jax
import numpy as np
import pytest
import safetensors.numpy
from helpers.goldens import save_like_torch

from refseg_jax import UserError
from refseg_jax.io.safetensors_file import SafetensorsFile, read_safetensors, write_safetensors
from refseg_jax.io.torch_file import read_torch_file
from refseg_jax.models.polyformer.convert import read_official_checkpoint


@pytest.mark.slow
@pytest.mark.torch
def test_torch_save_output_is_read(tmp_path):
    import torch

    base = torch.arange(24.0).reshape(4, 6)
    views = [base.T, base[1:, ::2], base[2, 3], base.half(), base.bfloat16(), base.long(), base > 3, base[:0]]
    saved = {"views": views, "module": torch.nn.Linear(2, 3).state_dict(), "parameter": torch.nn.Parameter(base)}
    torch.save(saved | {"flags": argparse.Namespace(size=3), "best": np.float64(0.5)}, tmp_path / "a.pt")
    loaded = read_torch_file(tmp_path / "a.pt")
    assert [x.tolist() for x in loaded["views"]] == [x.tolist() for x in views]
    assert (list(loaded["module"]), loaded["flags"]) == (["weight", "bias"], {"size": 3})
    assert np.array_equal(loaded["parameter"], base)


def test_pickle_cannot_run_code(tmp_path):
    class CodeExecutionPayload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    with pytest.raises(UserError, match="mkdir"):
        read_torch_file(save_like_torch(tmp_path / "a.pt", {"model": CodeExecutionPayload()}))
    assert not (tmp_path / "created").exists()


def test_corrupt_files_are_named(tmp_path):
    path = save_like_torch(tmp_path / "a.pt", {"x": np.ones(9)})
    with pytest.raises(UserError, match="not a PolyFormer checkpoint"):
        read_official_checkpoint(path)
    with zipfile.ZipFile(path) as complete, zipfile.ZipFile(tmp_path / "truncated.pt", "w") as truncated:
        for name in complete.namelist():
            truncated.writestr(name, complete.read(name)[: 8 if "/data/" in name else None])
    with pytest.raises(UserError, match=r"truncated\.pt is corrupt"):
        read_torch_file(tmp_path / "truncated.pt")
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UserError, match=r"a\.pt is not a complete PyTorch archive"):
        read_torch_file(path)


def test_safetensors_files_agree_with_the_library(tmp_path):
    rng = np.random.default_rng(0)
    sizes = {"a": (3,), "b": (4, 8), "c": (), "d": (16,), "é": (0, 2)}
    tensors = {name: rng.random(shape, np.float32) for name, shape in sizes.items()}
    tensors["b"] = tensors["b"].T
    write_safetensors(tensors, tmp_path / "written")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "written"), tensors)
    loaded = read_safetensors(tmp_path / "written")["d"]
    assert jax.device_put(loaded, jax.devices("cpu")[0]).unsafe_buffer_pointer() == loaded.ctypes.data

    others = {"half": np.float16([1.5]), "hashes": np.uint64([2**63 + 1]), "none": np.uint64([]), "a": tensors["a"]}
    safetensors.numpy.save_file(others, tmp_path / "reference", {"format": "pt"})
    np.testing.assert_equal(read_safetensors(tmp_path / "reference"), others)


@pytest.mark.parametrize("suffix", [".safetensors", ".pt"])
def test_loaded_weights_do_not_change_with_their_file(tmp_path, suffix):
    path = tmp_path / f"weights{suffix}"
    expected = np.arange(4096, dtype=np.float32)
    if suffix == ".pt":
        weights = read_torch_file(save_like_torch(path, {"model": {"a": expected}}))["model"]
    else:
        write_safetensors({"a": expected}, path)
        weights = read_safetensors(path)
    on_device = jax.device_put(weights["a"])
    for content in (bytes(path.stat().st_size), b""):  # `cp` writes in place, after truncating
        path.write_bytes(content)
        np.testing.assert_array_equal(weights["a"], expected)
        np.testing.assert_array_equal(on_device, expected)


@pytest.mark.parametrize("is_truncated", [False, True])
def test_rows_are_read_lazily_and_an_overwritten_file_is_detected(tmp_path, is_truncated):
    path, table = tmp_path / "weights", np.arange(60, dtype=np.float16).reshape(20, 3)
    safetensors.numpy.save_file({"bias": table[0], "table": table}, path)
    os.utime(path, (0, 0))  # a file system's clock may be too coarse to separate the two writes
    file, indices = SafetensorsFile(path), [[19, 0], [4, 4]]
    assert list(file.read_tensors(skipped_names=["table"])) == ["bias"]
    path.rename(tmp_path / "moved")
    np.testing.assert_array_equal(file.read_rows("table", indices), table[indices])
    (tmp_path / "moved").write_bytes(b"" if is_truncated else bytes((tmp_path / "moved").stat().st_size))
    with pytest.raises(UserError, match="was overwritten while it was in use"):
        file.read_rows("table", indices)
