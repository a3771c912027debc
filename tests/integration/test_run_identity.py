"""A run identifies its inputs by their content when it resumes."""

import dataclasses
import json
import shutil

import pytest
from helpers.processes import read_log
from helpers.refer_files import make_dataset
from helpers.run_configs import make_short_run_config, replace_section
from helpers.tiny_models import PCAN, POLYFORMER, make_run_config, make_untrained_model, perturb_parameters
from refseg_jax.data_prep.cli import main as run_data_prep

from refseg_jax import UserError, main, open_dataset
from refseg_jax.models.bundle import read_model, save_model
from refseg_jax.training import validation
from refseg_jax.training.initialization import resolve_model
from refseg_jax.training.run_identity import fingerprint_inputs, list_differences
from refseg_jax.training.trainer import train


def swap_words(_, refs):
    for sentence in (sentence for ref in refs for sentence in ref["sentences"]):
        sentence["sent"] = sentence["sent"].replace("cup", "#").replace("dog", "cup").replace("#", "dog")


def move_polygons(instances, _):
    for annotation in instances["annotations"]:
        annotation["segmentation"] = [[value + 1 for value in ring] for ring in annotation["segmentation"]]


def make_manifest(config, dataset_directory):
    fingerprints = fingerprint_inputs(config, [open_dataset(dataset_directory)], is_resumed=False)
    return dataclasses.asdict(config) | {"fingerprints": fingerprints}


@pytest.mark.parametrize("has_fingerprints", [True, False])
@pytest.mark.parametrize("edit", [None, swap_words, move_polygons])
def test_training_data_is_compared_by_content(tmp_path, edit, has_fingerprints):
    first, second = make_dataset(tmp_path / "first"), make_dataset(tmp_path / "second", edit=edit)
    stored_manifest = make_manifest(make_short_run_config(first), first)
    if not has_fingerprints:
        del stored_manifest["fingerprints"]
        dataset_manifest = json.loads((first / "refseg.json").read_text())
        del dataset_manifest["fingerprints"]
        (first / "refseg.json").write_text(json.dumps(dataset_manifest))
    config = make_short_run_config(second)
    differences = list_differences(stored_manifest, make_manifest(config, second), config)
    assert ["other examples" in difference for difference in differences] == ([True] if edit else [])


@pytest.mark.parametrize("is_moved", [False, True])
def test_run_without_fingerprints_rejects_a_dataset_that_was_prepared_later(tmp_path, is_moved):
    directory = make_dataset(tmp_path / "shapes", edit=swap_words)
    config = make_short_run_config(directory)
    stored_manifest = dataclasses.asdict(make_short_run_config(tmp_path / "deleted") if is_moved else config)
    differences = list_differences(stored_manifest, make_manifest(config, directory), config)
    assert "set train.init_from to this run and use a new --workdir" in differences[-1]


def test_run_without_fingerprints_resumes_on_generated_scenes():
    config = make_short_run_config("scenes")
    assert not list_differences(dataclasses.asdict(config), make_manifest(config, "scenes"), config)


@pytest.mark.parametrize(("model_config", "uses_priors"), [(PCAN, True), (POLYFORMER, False)])
def test_prior_boxes_count_only_if_the_model_uses_them(tmp_path, model_config, uses_priors):
    directory = make_dataset(tmp_path / "shapes")
    config = make_run_config(model_config, directory)
    stored_manifest = make_manifest(config, directory)
    run_data_prep(["boxes", str(directory), "--from-annotations"])
    assert bool(list_differences(stored_manifest, make_manifest(config, directory), config)) == uses_priors


@pytest.mark.slow
def test_resumed_run_compares_its_source_model_by_content(tmp_path):
    model = make_untrained_model(POLYFORMER)
    save_model(model, tmp_path / "source")
    config = make_short_run_config("scenes", init_from=str(tmp_path / "source"))
    config = replace_section(config, "data", eval="")
    train(config, tmp_path / "run")
    (tmp_path / "source").rename(tmp_path / "moved")
    assert train(config, tmp_path / "run")  # the source may be deleted
    save_model(model._replace(params=perturb_parameters(model.params)), tmp_path / "source")
    with pytest.raises(UserError, match=r"other weights than those of train\.init_from"):
        train(config, tmp_path / "run")
    assert train(replace_section(config, "train", init_from=str(tmp_path / "moved")), tmp_path / "run")


@pytest.mark.slow
def test_validations_are_compared_only_on_the_same_content(tmp_path, monkeypatch, capsys):
    scores, evaluate = [], validation.evaluate

    def evaluate_with_next_score(*arguments):
        evaluation = evaluate(*arguments)
        evaluation.metrics["miou"] = scores.pop(0)
        return evaluation

    def run_with_scores(config, *next_scores):
        """Return the best model's step and mIoU, and the output."""
        scores.extend(next_scores)
        train(config, workdir)
        assert not scores
        best_metrics = json.loads((workdir / "model_best" / "best.json").read_text())
        return (best_metrics["step"], best_metrics["miou"]), capsys.readouterr()

    monkeypatch.setattr(validation, "evaluate", evaluate_with_next_score)
    monkeypatch.chdir(tmp_path)
    workdir, directory = tmp_path / "run", make_dataset(tmp_path / "shapes")
    make_dataset(tmp_path / "held_out", splits={"val": [20, 21]})
    config = replace_section(make_short_run_config(directory, eval_at_start=True), "data", eval="held_out:val")
    best, output = run_with_scores(config, 0.8, 0.4)
    best_fingerprint = read_model(workdir / "model_best").compute_fingerprint()
    assert best == (0, 0.8)
    assert "cpu device" in output.out
    assert "Step 5 of 5: loss" in output.out
    assert "\r" not in output.out + output.err
    resolve_model(replace_section(config, "train", init_from=str(workdir)), [])
    assert "model_best has 0.800" in capsys.readouterr().err
    scores.append(0.4)
    validation.evaluate_model(config, str(workdir), tmp_path / "results")
    assert "model_best has 0.800" in capsys.readouterr().err

    (workdir / "checkpoints" / "5_backup").mkdir()
    (workdir / "checkpoints" / "5_backup" / "notes.txt").write_text("user notes")
    best, output = run_with_scores(replace_section(config, "data", eval=f"{tmp_path}/held_out:val"), 0.4)
    assert best == (0, 0.8)
    assert "before training 0.800, after 0.400" in output.out
    assert (workdir / "checkpoints" / "5_backup" / "notes.txt").exists()

    shutil.rmtree(tmp_path / "held_out")
    make_dataset(tmp_path / "other", splits={"val": [22, 23]}).rename(tmp_path / "held_out")
    best, output = run_with_scores(config, 0.3, 0.6)  # the last model, and then the best one
    assert best == (0, 0.6)
    assert read_model(workdir / "model_best").compute_fingerprint() == best_fingerprint
    assert "before training" not in output.out
    assert "Before training" not in (workdir / "eval" / "held_out_val_2" / "report.html").read_text("utf-8")


@pytest.mark.slow
def test_extended_run_replaces_its_own_results_and_keeps_their_log_entry(tmp_path):
    workdir, directory = tmp_path / "run", make_dataset(tmp_path / "shapes")
    train(make_run_config(POLYFORMER, directory), workdir)
    train(make_short_run_config(directory), workdir)
    assert [entry["step"] for entry in read_log(workdir) if "shapes_val/miou" in entry] == [4, 5]
    main.main(["--config=finetune", "--mode=eval", f"--workdir={workdir}", f"--config.data.eval={directory}:val"])
    assert [path.name for path in (workdir / "eval").iterdir()] == ["shapes_val"]
