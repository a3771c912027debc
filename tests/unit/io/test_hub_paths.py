"""Hugging Face Hub paths and the offline cache."""

import huggingface_hub.constants
import pytest
from helpers.label_files import write_file

from refseg_jax import UserError
from refseg_jax.io import hub
from refseg_jax.models.bundle import read_model


@pytest.mark.slow
@pytest.mark.downloads
def test_hub_path_and_repository_id_resolve_to_the_same_file():
    name = "google-bert/bert-base-uncased"
    assert hub.find_file(f"hf://{name}@main", "tokenizer.json") == hub.find_file(name, "tokenizer.json")
    with pytest.raises(UserError, match=r"no_such\.pt"):
        read_model(f"hf://{name}/no_such.pt")


@pytest.mark.parametrize("model", ["me/b", "hf://me/b"])
def test_offline_file_is_missing_only_if_the_cache_records_that(model, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    commit = "a" * 40
    write_file(tmp_path / "models--me--b" / "refs" / "main", commit)
    write_file(tmp_path / "models--me--b" / ".no_exist" / commit / "model.safetensors", "")
    assert hub.find_file(model, "model.safetensors") is None
    with pytest.raises(UserError, match="did not supply"):
        hub.find_file(model, "config.json")


def test_malformed_hub_path_is_named():
    with pytest.raises(UserError, match=r"hf://a\.pt"):
        read_model("hf://a.pt")
