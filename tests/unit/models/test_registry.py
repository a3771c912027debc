"""Registered model names. The official checkpoints come from a fake Google Drive."""

import shutil

import gdown
import jax
import numpy as np
import pytest
from helpers.goldens import save_like_torch
from helpers.polyformer_files import make_official_content
from helpers.tiny_models import POLYFORMER, make_untrained_model

import refseg_jax
from refseg_jax import UserError, cli
from refseg_jax.data.tokenization import build_word_tokenizer
from refseg_jax.io import hub
from refseg_jax.models.bundle import read_model, save_model
from refseg_jax.models.polyformer.convert import read_official_checkpoint
from refseg_jax.models.registered_models import DEFAULT_MODEL, REGISTERED_MODELS
from refseg_jax.training.config import load_config


@pytest.fixture(scope="module")
def tiny_model():
    return make_untrained_model(POLYFORMER)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch, tiny_model):
    tiny_model.tokenizer.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(hub, "OFFICIAL_TOKENIZER", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "refseg-jax" / "models"


def test_models_command_lists_every_name(capsys):
    cli.main(["models"])
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line}
    assert rows.keys() >= REGISTERED_MODELS.keys()
    assert "2.3 GB" in rows["cascade-base"]
    assert "download untested" in rows["polyformer-l-refcocog"]


@pytest.mark.parametrize("name", ["cascade", "cascade_base", "polyformer_b", "missing.pt"])
def test_unknown_name_gets_the_list(name):
    with pytest.raises(UserError, match=f"{name}: no such file.* cascade-base, polyformer-b-refcoco, "):
        refseg_jax.load(name)


def test_local_path_wins_over_registered_name(tmp_path, monkeypatch, tiny_model):
    monkeypatch.chdir(tmp_path)
    save_model(tiny_model, tmp_path / DEFAULT_MODEL)
    assert refseg_jax.load().capabilities.model_name == "polyformer"


def test_packaged_ranker_is_small_and_matches_its_preset():
    model = read_model(DEFAULT_MODEL)
    assert model.config == load_config("cascade_base").model
    assert sum(path.stat().st_size for path in REGISTERED_MODELS[DEFAULT_MODEL].directory.iterdir()) < 4_500_000


def test_official_checkpoint_is_downloaded_and_converted_once(tmp_path, cache_directory, monkeypatch):
    checkpoint, file_ids = save_like_torch(tmp_path / "official.pt", make_official_content("mini")), []

    def fake_download(*, id, output, **options):
        assert options["quiet"]  # stderr is not a terminal
        file_ids.append(id)
        shutil.copy(checkpoint, output)

    monkeypatch.setattr(gdown, "download", fake_download)
    config, params = read_official_checkpoint(checkpoint)
    for _ in range(2):
        model = read_model("polyformer-b-refcoco+")
        assert model.config == config
        assert jax.tree.all(jax.tree.map(np.array_equal, model.params, params))
    assert file_ids == ["12_ylFhsbqGySxDqgeEByn8nKoJtT2n2w"]
    assert [path.name for path in cache_directory.iterdir()] == ["polyformer-b-refcoco+"]


def test_failed_download_names_the_link_and_leaves_nothing(cache_directory, monkeypatch):
    def fake_download(**options):
        raise gdown.exceptions.FileURLRetrievalError("Too many users\nhave downloaded this file")

    monkeypatch.setattr(gdown, "download", fake_download)
    with pytest.raises(UserError, match=r"Too many users have .*\nSave https://drive\.google\.com/file/d/1K0y"):
        read_model("polyformer-b-refcoco")
    assert list(cache_directory.iterdir()) == []


@pytest.mark.parametrize(("task", "emits_masks"), [("refcoco", True), ("refcoco_pretrain", False)])
def test_pretraining_checkpoint_emits_no_masks(tmp_path, task, emits_masks):
    content = make_official_content("mini")
    content["cfg"]["task"] = {"_name": task}
    config, _ = read_official_checkpoint(save_like_torch(tmp_path / "official.pt", content))
    assert config.emits_masks == emits_masks
    (tmp_path / "bert-base-uncased").mkdir()
    build_word_tokenizer(["a"]).save(str(tmp_path / "bert-base-uncased" / "tokenizer.json"))
    save_model(read_model(tmp_path / "official.pt"), tmp_path / "converted")
    assert read_model(tmp_path / "converted").config.emits_masks == emits_masks
