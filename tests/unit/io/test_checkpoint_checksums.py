"""The checkpoint readers detect corrupt tensor data."""

import numpy as np
import pytest
from helpers.goldens import save_like_torch
from helpers.mutations import flip_bit

from refseg_jax import UserError
from refseg_jax.io.safetensors_file import read_safetensors, write_safetensors
from refseg_jax.io.torch_file import read_torch_file

WEIGHTS = {"a": np.float32([1.25, 2]), "b": np.float32([7.75, 3])}


def test_flipped_bit_in_safetensors_file_is_detected(tmp_path):
    path = tmp_path / "a.safetensors"
    write_safetensors(WEIGHTS, path)
    assert np.array_equal(read_safetensors(path)["b"], WEIGHTS["b"])
    flip_bit(path, WEIGHTS["b"].tobytes())
    with pytest.raises(UserError, match=r"a\.safetensors is corrupt"):
        read_safetensors(path)


def test_flipped_bit_in_torch_file_is_detected(tmp_path):
    path = tmp_path / "a.pt"
    save_like_torch(path, {"model": WEIGHTS})
    assert np.array_equal(read_torch_file(path)["model"]["b"], WEIGHTS["b"])
    flip_bit(path, WEIGHTS["b"].tobytes())
    with pytest.raises(UserError, match=r"a\.pt is corrupt"):
        read_torch_file(path)
