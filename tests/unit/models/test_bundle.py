"""Reading and writing model directories, and the cache of parameter shapes."""

import dataclasses
import json

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util
from helpers.goldens import save_like_torch
from helpers.polyformer_files import make_official_content
from helpers.tiny_models import POLYFORMER, make_untrained_model

from refseg_jax import UserError
from refseg_jax.cli import main
from refseg_jax.inference.loading import load
from refseg_jax.io import files, hub
from refseg_jax.io.manifests import write_manifest
from refseg_jax.models import shapes
from refseg_jax.models.bundle import read_model, save_model
from refseg_jax.models.polyformer.convert import read_official_checkpoint
from refseg_jax.models.registry import build_module


def test_model_directory_round_trips(tmp_path):
    model = make_untrained_model(POLYFORMER)
    save_model(model, tmp_path / "model")
    loaded = read_model(tmp_path / "model")
    assert (loaded.config, loaded.tokenizer.to_str()) == (model.config, model.tokenizer.to_str())
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded.params, model.params))
    (tmp_path / "model" / "model.safetensors").write_bytes(b"bad")
    with pytest.raises(UserError, match=r"model\.safetensors is corrupt"):
        read_model(tmp_path / "model")


def test_model_directory_has_standard_files_and_can_be_replaced_while_loaded(tmp_path):
    model, directory = make_untrained_model(POLYFORMER), tmp_path / "model"
    save_model(model, directory)
    (tmp_path / "default_mode").touch()
    assert {path.stat().st_mode for path in directory.iterdir()} == {(tmp_path / "default_mode").stat().st_mode}
    expected = traverse_util.flatten_dict(jax.device_get(model.params), sep=".")
    np.testing.assert_equal(safetensors.numpy.load_file(directory / "model.safetensors"), expected)

    loaded = jax.device_put(read_model(directory).params)
    save_model(model._replace(params=jax.tree.map(np.ones_like, model.params)), directory)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded, model.params))
    assert all((x == 1).all() for x in jax.tree.leaves(read_model(directory).params))


def test_shapes_are_traced_once_for_each_config(tmp_path, monkeypatch):
    calls, trace, original_directory = [], shapes.trace_parameter_shapes, jax.config.jax_compilation_cache_dir
    monkeypatch.setattr(shapes, "trace_parameter_shapes", lambda module: calls.append(module) or trace(module))
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    try:
        configs = POLYFORMER, POLYFORMER, dataclasses.replace(POLYFORMER, bins=5)
        shape_trees = [shapes.get_parameter_shapes(build_module(config)) for config in configs]
    finally:
        jax.config.update("jax_compilation_cache_dir", original_directory)
    assert (len(calls), shape_trees[0]) == (2, shape_trees[1])
    assert [tree["decoder"]["codebook"].shape for tree in shape_trees] == [(20, 16), (20, 16), (29, 16)]


def test_converted_checkpoint_loads_from_a_directory_and_from_the_hub(tmp_path, monkeypatch):
    content = make_official_content("mini")
    checkpoint_path, directory = save_like_torch(tmp_path / "a.pt", content), tmp_path / "model"
    tokenizer = make_untrained_model(POLYFORMER).tokenizer
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    hub_files = {
        ("space", "me/demo", "v1", "weights/a.pt"): checkpoint_path,
        ("model", hub.OFFICIAL_TOKENIZER, None, "tokenizer.json"): tmp_path / "tokenizer.json",
    }

    def fake_download(repo_id, filename, *, repo_type="model", revision=None):
        return hub_files[repo_type, repo_id, revision, filename]

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake_download)
    command = ["convert", "hf://spaces/me/demo@v1/weights/a.pt", str(directory)]
    main(command)
    with pytest.raises(SystemExit, match="exists already"):
        main(command)

    config, params = read_official_checkpoint(checkpoint_path)
    hub_files = {
        ("model", "me/b", None, prefix + path.name): path for path in directory.iterdir() for prefix in ("", "best/")
    }
    for source in (directory, "me/b", "hf://me/b", "hf://me/b/best/"):
        loaded = read_model(source)
        assert (loaded.config, loaded.tokenizer.to_str()) == (config, tokenizer.to_str())
        assert jax.tree.all(jax.tree.map(np.array_equal, loaded.params, params))


def test_interrupted_write_keeps_the_previous_directory(tmp_path):
    files.write_json(tmp_path / "directory" / "a.json", 1)
    with pytest.raises(KeyboardInterrupt), files.write_atomically(tmp_path / "directory") as staging_directory:
        files.write_json(staging_directory / "a.json", 2)
        raise KeyboardInterrupt
    assert files.read_json(tmp_path / "directory" / "a.json") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["directory"]


def test_saving_again_retains_the_files_of_the_user(tmp_path):
    model, directory = make_untrained_model(POLYFORMER), tmp_path / "model"
    save_model(model, directory, {"best.json": 1})
    (directory / "README.md").write_text("a model card")
    files.write_json(directory / "assets" / "config.json", "an example")
    save_model(model, directory, {"best.json": 2})
    assert (directory / "README.md").read_text() == "a model card"
    assert [files.read_json(directory / name) for name in ("assets/config.json", "best.json")] == ["an example", 2]


def test_fingerprint_depends_on_the_content_and_not_on_the_path(tmp_path):
    model = make_untrained_model(POLYFORMER)
    save_model(model, tmp_path / "model")
    other_tokenizer = read_model(tmp_path / "model")
    assert other_tokenizer.compute_fingerprint() == model.compute_fingerprint()
    other_tokenizer.tokenizer.add_tokens(["zebra"])
    other_weights = model._replace(params=jax.tree.map(lambda tensor: np.asarray(tensor) + 1, model.params))
    other_config = model._replace(config=dataclasses.replace(model.config, min_tokens=model.config.min_tokens + 1))
    assert len({each.compute_fingerprint() for each in (model, other_tokenizer, other_weights, other_config)}) == 4


@pytest.mark.parametrize(
    ("last_score", "best_step", "is_reported"), [(0.443, 10, True), (0.817, 10, False), (0.817, 20, False)]
)
def test_loading_a_run_reports_a_better_model(tmp_path, capsys, last_score, best_step, is_reported):
    def make_metrics(score, prefix=""):
        metrics = {"count": 5, "miou": score, "box_precision@0.5": 0.6, "protocol": "original"}
        return {prefix + key: value for key, value in metrics.items()}

    run, model = tmp_path / "run", make_untrained_model(POLYFORMER)
    save_model(model, run / "model")
    save_model(model, run / "model_best", {"best.json": {"step": best_step} | make_metrics(0.817)})
    write_manifest(run / "config.json", "run", {})
    entries = [
        {"step": 10} | make_metrics(0.817, "val/"),
        {"step": 20} | make_metrics(last_score, "val/") | make_metrics(0.1, "other/"),
        {"step": 21, "loss": 1},
    ]
    (run / "metrics.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    load(run)
    main(["convert", str(run), str(tmp_path / "converted")])
    load(run / "model_best")
    notes = capsys.readouterr().err.splitlines()
    assert len(notes) == 2 * is_reported
    assert all("mIoU 0.443 (step 20)" in note and "model_best has 0.817 (step 10)" in note for note in notes)
