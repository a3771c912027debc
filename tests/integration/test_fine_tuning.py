"""`refseg train` on tiny models."""

import collections
import dataclasses
import json

import jax
import numpy as np
import pytest
from helpers.checkpoints import make_cascade_config
from helpers.refer_files import make_dataset
from helpers.tiny_models import POLYFORMER, make_untrained_model, perturb_parameters

import refseg_jax
from refseg_jax import UserError, cli
from refseg_jax.evaluation.runner import evaluate
from refseg_jax.io.files import write_json
from refseg_jax.models.bundle import read_model, save_model
from refseg_jax.models.cascade.caching import make_caching_segmenter
from refseg_jax.models.owlvit.runner import OwlVitRunner
from refseg_jax.models.sam2.runner import Sam2Runner
from refseg_jax.models.siglip.runner import SiglipRunner
from refseg_jax.training import fine_tuning, fine_tuning_selection, validation
from refseg_jax.training.config import EvalConfig
from refseg_jax.training.fine_tuning import fine_tune
from refseg_jax.training.metric_log import read_metric_log


@pytest.fixture(autouse=True)
def isolate_directories(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def remove_polygons(instances, _):
    for annotation in instances["annotations"]:
        annotation["segmentation"] = []


def read_metrics(workdir, name):
    return json.loads((workdir / "eval" / name / "metrics.json").read_text())


def list_validated_steps(workdir):
    return [entry["step"] for entry in read_metric_log(workdir) if any("/" in key for key in entry)]


def replace_scores(monkeypatch, key, start, start_score, other_scores):
    """Replace the metric `key`, which is noise for tiny models: `start` gets `start_score`, others the next score."""
    evaluate_datasets, scores = validation.evaluate_datasets, iter(other_scores.tolist())

    def evaluate_with_replaced_scores(model, *arguments):
        for result in evaluate_datasets(model, *arguments):
            is_start = model.compute_fingerprint() == start.compute_fingerprint()
            result.evaluation.metrics[key] = start_score if is_start else next(scores)
            yield result

    for module in (validation, fine_tuning_selection):
        monkeypatch.setattr(module, "evaluate_datasets", evaluate_with_replaced_scores)


def count_encoded_images(monkeypatch):
    """Return a counter of the images that each frozen network encodes from now on."""
    counts = collections.Counter()
    for runner in (OwlVitRunner, SiglipRunner, Sam2Runner):

        def encode_images(self, images, runner=runner, encode=runner.encode_images):
            counts[runner] += len(images)
            return encode(self, images)

        monkeypatch.setattr(runner, "encode_images", encode_images)
    return counts


@pytest.mark.slow
def test_cascade_trains_both_stages_on_boxes_without_a_val_split(tmp_path, monkeypatch, capsys):
    model = make_untrained_model(make_cascade_config(tmp_path / "frozen"))
    save_model(model._replace(params=perturb_parameters(model.params)), tmp_path / "start")
    make_dataset(tmp_path / "boxes", splits={"train": range(1, 11)}, edit=remove_polygons)
    counts, workdir = count_encoded_images(monkeypatch), tmp_path / "runs" / "boxes"
    replace_scores(monkeypatch, "box_precision@0.5", read_model("start"), 0.0, np.linspace(0.1, 0.9, 20))

    cli.main(["train", "boxes", "--model", "start"])
    output = capsys.readouterr().out
    assert counts == {OwlVitRunner: 10, SiglipRunner: 10, Sam2Runner: 2}
    assert "2 of its 10 training images are held out" in output
    assert "steps take about" in output
    before, after = read_metrics(workdir, "before"), read_metrics(workdir, "after")
    assert f"{before['candidate_recall']:8.3f}{after['candidate_recall']:8.3f}" in output
    assert after["trained_on_images"] == 0

    # Each stage changes only its own networks.
    start, adapted, best = map(read_model, ["start", workdir / "stages/detector/model_best", workdir / "model_best"])
    jax.tree.map(np.testing.assert_array_equal, adapted.params["rankers_0"], start.params["rankers_0"])
    jax.tree.map(np.testing.assert_array_equal, best.params["adapter"], adapted.params["adapter"])
    assert best.params["adapter"]["proposal_mlp"]["layer1"]["kernel"].any()
    assert (best.params["rankers_0"]["score_head"]["kernel"] != start.params["rankers_0"]["score_head"]["kernel"]).any()

    # The cache gives the predictions of the networks.
    dataset = refseg_jax.open_dataset(after["dataset"])
    actual = evaluate(make_caching_segmenter(best.config, best.params), dataset).predictions
    assert counts == {OwlVitRunner: 10, SiglipRunner: 10, Sam2Runner: 2}
    expected = evaluate(refseg_jax.load(workdir / "model_best").segmenter, dataset).predictions
    assert [(x.rle, x.score, x.box.tolist()) for x in actual] == [(x.rle, x.score, x.box.tolist()) for x in expected]

    cli.main(["train", "boxes", "--model", "start"])
    assert "Training to step" not in capsys.readouterr().out
    assert read_model(workdir / "model_best").compute_fingerprint() == best.compute_fingerprint()


@pytest.mark.slow
def test_only_slower_settings_that_raise_the_score_are_selected(tmp_path, monkeypatch):
    start = make_untrained_model(make_cascade_config(tmp_path / "frozen"))
    save_model(start, tmp_path / "start")
    save_model(start, tmp_path / "run" / "model_best", {"best.json": {"step": 0}})
    dataset = refseg_jax.open_dataset(make_dataset(tmp_path / "shapes"), "val")
    [result] = validation.evaluate_datasets(start, "start", [dataset], EvalConfig(), ["native"])

    def score_settings(model, *_):
        config = model.config
        miou = 0.5 + 0.1 * config.search_tiles + 0.001 * config.search_crops + config.mask_image_size / 1000
        yield result._replace(evaluation=result.evaluation._replace(metrics=result.evaluation.metrics | {"miou": miou}))

    def select_config(fixed_keys):
        fine_tuning_selection.select_final_model("start", dataset, EvalConfig(), tmp_path / "run", fixed_keys)
        return read_model(tmp_path / "run" / "model_best").config

    monkeypatch.setattr(fine_tuning_selection, "evaluate_datasets", score_settings)
    assert select_config(["model.mask_image_size"]) == dataclasses.replace(start.config, search_tiles=True)
    for _ in range(2):
        assert select_config([]) == dataclasses.replace(start.config, search_tiles=True, mask_image_size=192)
    [evaluation] = read_model(tmp_path / "run" / "model_best").card.evaluations
    assert evaluation.metrics["mIoU"] == read_metrics(tmp_path / "run", "after")["miou"] == pytest.approx(0.792)


@pytest.mark.slow
def test_run_that_only_gets_worse_stops_early_and_returns_the_starting_model(tmp_path, monkeypatch, capsys):
    start, shorten_schedule = make_untrained_model(POLYFORMER), fine_tuning.shorten_schedule
    save_model(start, tmp_path / "start")
    make_dataset(tmp_path / "shapes")
    replace_scores(monkeypatch, "miou", start, 0.9, np.linspace(0.5, 0.1, 20))
    # At one second per step, the time limit leaves 43 steps after the 7 that are timed.
    monkeypatch.setattr(
        fine_tuning,
        "shorten_schedule",
        lambda config, rates, limit: shorten_schedule(config, type(rates)(rates.step, 1.0, 0.0), limit),
    )

    for _ in range(2):
        options = {"max_minutes": 43.5 / 60, "overrides": {"data.workers": "0"}}
        best_directory = fine_tune("shapes", model="start", workdir="run", **options)
        assert list_validated_steps(tmp_path / "run") == [0, 10, 20, 30]
        assert read_model(best_directory).compute_fingerprint() == start.compute_fingerprint()
    output = capsys.readouterr().out
    assert "so the run ends at step 50" in output
    assert "No model was better than start" in output
    assert read_metrics(tmp_path / "run", "after")["miou"] == 0.9

    save_model(start._replace(config=dataclasses.replace(start.config, max_tokens=11)), tmp_path / "other")
    with pytest.raises(UserError, match="contains a run"):
        fine_tune("shapes", model="other", workdir="run")


@pytest.mark.parametrize(
    ("file_name", "content", "command"),
    [
        ("annotations/instances.json", '{"images": []}', "coco"),
        ("1.json", '{"version": "5", "shapes": []}', "labelme"),
        ("data.yaml", "names: [cup]", "yolo"),
        ("labels.csv", "image,expression,mask", "table"),
        ("1.jpg", "", "FORMAT"),
    ],
)
def test_raw_annotations_name_their_preparation_command(tmp_path, file_name, content, command):
    path = tmp_path / "my labels" / file_name
    path.parent.mkdir(parents=True)
    path.write_text(content)
    with pytest.raises(UserError, match=f"Run `refseg-prep {command} 'my labels' data/mine`"):
        fine_tune("my labels")
    assert not (tmp_path / "runs").exists()


def test_invalid_arguments_are_rejected_before_training(tmp_path):
    make_dataset(tmp_path / "single", splits={"train": [1]})
    with pytest.raises(UserError, match="none can be held out"):
        fine_tune("single")
    with pytest.raises(UserError, match="max_minutes must be positive"):
        fine_tune("single", max_minutes=0)
    with pytest.raises(UserError, match=r"data\.eval cannot be overridden"):
        fine_tune("single", overrides={"data.eval": "scenes:val"})
    (tmp_path / "documents" / "model").mkdir(parents=True)
    with pytest.raises(UserError, match="already contains model"):
        fine_tune("single", workdir="documents")
    assert [path.name for path in (tmp_path / "documents").iterdir()] == ["model"]


@pytest.mark.parametrize(("last_recall", "expected"), [(0.51, "model_best"), (0.8, "model")])
def test_stage_that_raises_the_candidate_recall_is_retained(tmp_path, last_recall, expected):
    write_json(tmp_path / "model_best" / "best.json", {"step": 0, "candidate_recall": 0.5})
    (tmp_path / "metrics.jsonl").write_text(json.dumps({"step": 9, "val/candidate_recall": last_recall}) + "\n")
    assert fine_tuning._choose_stage_result(tmp_path) == str(tmp_path / expected)
