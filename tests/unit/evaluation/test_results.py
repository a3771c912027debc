"""The directories that evaluation results are saved to."""

import json

import pytest
from helpers.evaluations import evaluate_shifted_targets
from helpers.refer_files import HEIGHT, WIDTH, make_dataset

import refseg_jax
from refseg_jax.evaluation.results import get_directory_names, save_evaluation


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return refseg_jax.open_dataset(make_dataset(tmp_path_factory.mktemp("results") / "refcoco+"), "val")


def test_score_records_the_area_fraction_of_the_target(dataset):
    assert evaluate_shifted_targets(dataset).scores[0].area_fraction == 16 * 16 / (HEIGHT * WIDTH)


def test_datasets_with_the_same_name_get_distinct_directories(dataset, tmp_path):
    other_dataset = refseg_jax.open_dataset(make_dataset(tmp_path / "refcoco+"), "val")
    assert get_directory_names([dataset, other_dataset]) == ["refcoco+_val", "refcoco+_val_2"]


def test_only_results_of_the_same_protocol_are_replaced(dataset, tmp_path):
    directories = [
        save_evaluation(evaluate_shifted_targets(dataset, protocol=protocol), dataset, tmp_path / "out")
        for protocol in ("native", "polyformer", "native")
    ]
    assert [directory.name for directory in directories] == ["out", "out_2", "out"]


def test_directory_with_a_user_file_is_not_replaced(dataset, tmp_path):
    evaluation = evaluate_shifted_targets(dataset)
    user_file = save_evaluation(evaluation, dataset, tmp_path / "out") / "notes.txt"
    user_file.write_text("user notes")
    assert save_evaluation(evaluation, dataset, tmp_path / "out").name == "out_2"
    assert user_file.read_text() == "user notes"
    assert json.loads((tmp_path / "out_2" / "metrics.json").read_text())["miou"] == 1


@pytest.mark.parametrize("filename", [".notes", "predictions.json", "metrics.json"])
def test_user_file_with_a_hidden_or_a_result_name_is_not_replaced(dataset, tmp_path, filename):
    evaluation = evaluate_shifted_targets(dataset)
    user_file = save_evaluation(evaluation, dataset, tmp_path / "out", with_predictions=False) / filename
    user_file.write_text("user notes")
    assert save_evaluation(evaluation, dataset, tmp_path / "out", with_predictions=False).name == "out_2"
    assert user_file.read_text() == "user notes"


def test_results_are_identified_by_fingerprints_and_not_by_paths(dataset, tmp_path):
    def save(path, model_fingerprint, dataset_fingerprint, log=()):
        fingerprints = {"model_fingerprint": model_fingerprint, "dataset_fingerprint": dataset_fingerprint}
        evaluation = evaluate_shifted_targets(dataset, **fingerprints)
        evaluation.metrics.update(model=path, dataset=path)
        return save_evaluation(evaluation, dataset, tmp_path / "out", log).name

    assert [save("a", "1", "1"), save("a", "2", "1"), save("a", "1", "2")] == ["out", "out_2", "out_3"]
    assert save("b", "1", "1") == "out"
    stored_metrics = json.loads((tmp_path / "out" / "metrics.json").read_text())
    log = [{"step": 4} | {f"out/{key}": value for key, value in stored_metrics.items()}]
    assert save("b", "3", "1", log) == "out"  # a later step of the same run
