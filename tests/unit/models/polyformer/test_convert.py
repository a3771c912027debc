"""The conversion of an official PolyFormer checkpoint."""

import tracemalloc

import numpy as np
import pytest
from helpers.goldens import save_like_torch
from helpers.polyformer_files import make_official_content

from refseg_jax import UserError
from refseg_jax.models.polyformer.convert import read_official_checkpoint


@pytest.fixture(scope="module")
def content():
    return make_official_content("mini")


def test_optimizer_state_and_unused_entries_are_not_read(content, tmp_path):
    tensors = {name: x for name, x in content["model"].items() if "pooler" not in name}
    tensors |= {"encoder.token_rp_bucket": np.zeros(3), "decoder.image_pos_ln.weight": np.zeros(7)}
    state = np.zeros(25_000_000, np.float32)
    path = save_like_torch(tmp_path / "a.pt", content | {"model": tensors, "last_optimizer_state": state})
    read_official_checkpoint(path)  # so that imports are not counted
    tracemalloc.start()
    _, params = read_official_checkpoint(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < state.nbytes / 4
    assert np.array_equal(params["decoder"]["codebook"], tensors["decoder.embed_tokens.weight"])


@pytest.mark.parametrize(
    "name",
    [
        "decoder.layers.1.encoder_attn.c_attn",
        "encoder.embed_images.layers.3.blocks.1.mlp.fc2.weight",
        "encoder.bert.encoder.layer.1.output.dense.bias",
        "encoder.layers.0.fc1.weight",
    ],
)
@pytest.mark.parametrize("defect", ["missing", "misshapen"])
def test_invalid_parameter_is_named(content, tmp_path, name, defect):
    tensors = {key: x for key, x in content["model"].items() if key != name}
    if defect == "misshapen":
        tensors[name] = content["model"][name][..., :-1]
    with pytest.raises(UserError, match=name):
        read_official_checkpoint(save_like_torch(tmp_path / "a.pt", content | {"model": tensors}))
