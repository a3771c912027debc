"""`refseg compare`, on evaluations of predictions that are derived from the ground truth."""

import json
import re
import shutil

import numpy as np
import pytest
from helpers.evaluations import evaluate_shifted_targets
from helpers.goldens import FORMAT_1
from helpers.label_files import write_file, write_image
from refseg_jax.data_prep import cli as prep_cli

from refseg_jax import cli, open_dataset
from refseg_jax.evaluation.results import save_evaluation

MARKUP = "<b>box</b>"


def write_dataset(directory, label=MARKUP):
    """Write four images, each with one square of 10 by 10 pixels."""
    shape = {"label": label, "shape_type": "polygon", "points": [[2, 2], [12, 2], [12, 12], [2, 12]]}
    for index in range(4):
        write_image(directory / "labels" / f"{index}.png", size=(32, 24))
        write_file(directory / "labels" / f"{index}.json", {"imagePath": f"{index}.png", "shapes": [shape]})
    prep_cli.main(["labelme", str(directory / "labels"), str(directory / "dataset"), "--val-fraction=0"])
    return open_dataset(directory / "dataset")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("compare"))


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_result(directory, dataset, shifts=(0,), protocol="native", **metrics):
    metrics = {"dataset": dataset.name, "dataset_fingerprint": dataset.compute_fingerprint(), "model": "m"} | metrics
    evaluation = evaluate_shifted_targets(dataset, shifts, protocol)
    evaluation.metrics.update(metrics)
    return save_evaluation(evaluation, dataset, directory)


def test_metrics_and_changed_examples_are_printed_and_rendered(dataset, tmp_path, capsys):
    write_result(tmp_path / "a/eval/x", dataset, (5, 2, 0, 0), trained_on_images=3, model_labels="masks by sam")
    write_result(tmp_path / "b/eval/before", dataset, (9,))
    write_result(tmp_path / "b/eval/last", dataset, (9,))
    write_result(tmp_path / "b/eval/after", dataset, (0, 0, 0, 8))
    cli.main(["compare", "a", "b"])
    output = capsys.readouterr().out

    first, second = np.mean([5 / 15, 8 / 12, 1, 1]), np.mean([1, 1, 1, 2 / 18])  # IoU = (10 - shift) / (10 + shift)
    assert re.search(rf"mIoU +{first:.3f} +{second:.3f} +\+{second - first:.3f} +\[-0\.\d+, \+0\.\d+\]\n", output)
    ids = [example.id for example in dataset]
    expected = [("0.33", "1.00", ids[0]), ("0.67", "1.00", ids[1]), ("1.00", "0.11", ids[3])]
    assert re.findall(r"(\S+) -> (\S+)  (\S+)", output) == expected
    for notice in ("A was trained on 3 of these images", "model-labelled (masks by sam)", "fewer than 30 images"):
        assert notice in output
    page = (tmp_path / "runs/comparisons/after.html").read_text()
    assert (page.count("<img"), MARKUP in page, "&lt;b&gt;box" in page) == (6, False, True)


def test_other_data_or_protocol_is_rejected(dataset, tmp_path):
    write_result(tmp_path / "a", dataset)
    write_result(tmp_path / "relabelled", write_dataset(tmp_path, "square"))
    write_result(tmp_path / "square", dataset, protocol="polyformer")
    for other in ("relabelled", "square"):
        with pytest.raises(SystemExit, match="different data or protocols"):
            cli.main(["compare", "a", other])
    with pytest.raises(SystemExit, match="has other images or labels"):
        cli.main(["compare", "a", "a", "--dataset=dataset:train"])
    assert not (tmp_path / "runs").exists()


def test_missing_ambiguous_or_edited_results_are_rejected(dataset, tmp_path):
    directory = write_result(tmp_path / "a/eval/x", dataset)
    with pytest.raises(SystemExit, match="missing has no evaluation"):
        cli.main(["compare", "a", "missing"])
    copy = shutil.copytree(directory, tmp_path / "a/eval/y")
    with pytest.raises(SystemExit, match="give one of a/eval/x, a/eval/y"):
        cli.main(["compare", "a", str(directory)])
    write_file(copy / "predictions.json", json.loads((copy / "predictions.json").read_text())[1:])
    with pytest.raises(SystemExit, match=r"gives miou 0\.75"):
        cli.main(["compare", str(directory), str(copy)])


def test_scored_boxes_of_another_tool_are_compared_by_box(dataset, tmp_path, capsys):
    write_result(tmp_path / "a", dataset, (5,))
    write_file(tmp_path / "boxes.json", [{"id": example.id, "bbox": [2, 2, 10, 10]} for example in dataset])
    cli.main(["score", dataset.name, "boxes.json"])
    capsys.readouterr()
    cli.main(["compare", "a", "runs/scores"])
    output = capsys.readouterr().out
    assert re.search(r"box P@0.5 +0.000 +1.000 +\+1.000 +\[\+1.000, \+1.000\]  B is better", output)
    assert "mIoU" not in output


def test_format_1_run_is_compared_once_its_dataset_is_located(capsys):
    arguments = ["compare", str(FORMAT_1 / "run"), str(FORMAT_1 / "run")]
    with pytest.raises(SystemExit, match="--dataset"):
        cli.main(arguments)
    cli.main([*arguments, f"--dataset={FORMAT_1}/dataset:val"])
    assert "B has a higher IoU on 0 of 2 expressions" in capsys.readouterr().out
