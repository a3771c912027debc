"""The content of the evaluation report. tests/system/test_report_page.py checks it in a browser."""

import dataclasses
import re
from unittest import mock

import pytest
from helpers.evaluations import evaluate_shifted_targets, make_evaluation, predict_targets
from helpers.goldens import SHARED
from helpers.refer_files import make_dataset, prepare_refer, write_refer

import refseg_jax
from refseg_jax.evaluation.report import curves, published
from refseg_jax.evaluation.results import save_evaluation


def test_report_escapes_expressions_and_has_every_section(tmp_path):
    def inject_script(_, refs):
        refs[0]["sentences"][0]["sent"] = "<script>left</script>"

    dataset_directory = make_dataset(tmp_path / "dataset", splits={"testA": [1, 2]}, edit=inject_script)
    dataset = refseg_jax.open_dataset(dataset_directory, "testA")
    log = [{"step": step, "loss": 1.0, "val/miou": 0.5, "val/box_precision@0.5": 0.5} for step in (0, 10)]
    directory = save_evaluation(evaluate_shifted_targets(dataset), dataset, tmp_path / "out", log)
    html = (directory / "report.html").read_text("utf-8")
    assert "&lt;script&gt;left" in html
    assert "<script>" not in html
    assert f"<h1>{dataset.name}</h1>" in html
    expected_sections = "summary papers histogram precision length size label loss validation legend worst best sampled"
    assert re.findall(r' id="(\w+)"', html) == expected_sections.split()


def test_report_reads_only_the_records_that_it_shows(tmp_path):
    dataset = refseg_jax.open_dataset("scenes", "val")
    evaluation = evaluate_shifted_targets(dataset, shifts=range(9))
    with mock.patch.object(dataset, "read_record", wraps=dataset.read_record) as read_record:
        html = (save_evaluation(evaluation, dataset, tmp_path / "out") / "report.html").read_text("utf-8")
    assert read_record.call_count == html.count("<figure>") == 28
    assert 'id="papers"' not in html
    assert "<svg" not in html


def test_report_of_a_split_without_any_target_has_only_the_metrics_that_apply(tmp_path):
    dataset = refseg_jax.open_dataset(make_dataset(tmp_path / "dataset"), "val")
    examples = [dataclasses.replace(example, targets=()) for example in dataset]
    evaluation = make_evaluation(examples, [predict_targets(example, found=False) for example in examples])
    log = [{"step": 1} | {f"out/{key}": value for key, value in evaluation.metrics.items()}]
    html = (save_evaluation(evaluation, dataset, tmp_path / "out", log) / "report.html").read_text("utf-8")
    assert re.findall(r"([\w-]{1,8})<b>([\d.]+)<span>", html) == [
        ("gIoU", "100.0"),
        ("cIoU", "0.0"),
        ("N-acc", "100.0"),
    ]
    assert "out (gIoU)" in html
    assert 'id="histogram"' not in html


def test_chart_matches_hand_computed_coordinates():
    log = [{"step": 0, "a/box_precision@0.5": 0.0}, {"step": 50, "a/box_precision@0.5": 0.25}]
    nan_entry = {"step": 60, "a/box_precision@0.5": float("nan")}
    chart = curves.make_chart(curves.get_validation_series([*log, nan_entry]))
    assert chart.lines == {"a (box P@0.5)": [[0, 0], [1, 1]]}
    assert list(chart.x_ticks) == [0, 10, 20, 30, 40, 50]
    assert curves.make_chart(curves.get_validation_series(log[:1])).lines == {"a (box P@0.5)": [[0, 0]]}
    assert curves.make_chart({"loss": {}}) is None


@pytest.mark.parametrize(
    ("name", "splits", "protocol", "expected_oiou"),
    [
        ("refcoco", ["val", "testA"], "polyformer", 0.7596),
        ("refcoco", ["val", "test"], "native", None),  # Google's partition, which neither paper uses
        ("refcocog", ["val", "train", "test"], "native", 0.6443),
        ("refcocog", ["val", "train"], "native", 0.6276),
        ("refcocog", ["val", "train"], "polyformer", None),
        ("refcoco+", ["val"], "native", 0.6401),
        ("refcoco+", ["train", "val"], "native", None),
    ],
)
def test_published_results_require_the_same_benchmark_split_and_protocol(
    tmp_path, name, splits, protocol, expected_oiou
):
    source = write_refer(tmp_path / "source", {split: [image_id] for image_id, split in enumerate(splits)}, name)
    dataset_directory = prepare_refer(source, tmp_path / "dataset", "--name", name, "--split-by", "unc")
    results = published.find_published_results(refseg_jax.open_dataset(dataset_directory, splits[0]), protocol)
    if expected_oiou is None:
        assert results is None
    else:
        assert list(results.metrics_by_model.values())[-1]["oiou"] == pytest.approx(expected_oiou)


def test_published_video_results_require_the_complete_benchmark():
    metrics = {f"j&f/annot{index}": 1.0 for index in range(4)}
    assert published.find_published_video_results(metrics | {"videos": 2}) == {}
    assert published.find_published_video_results({"j&f/annot1": 1.0, "videos": 30}) == {}
    assert published.find_published_video_results(metrics | {"videos": 30})["PolyFormer-L"][0] == 61.5


def read_paper_rows(filename, model_pattern, column_count):
    """Return the first `column_count` percentages of each of the paper's table rows that starts with the model."""
    rows = []
    for line in (SHARED / "papers" / filename).read_text("utf-8").splitlines():
        values = re.findall(r"\d\d\.\d\d", line)
        if re.match(rf"\s*(<b>)?{model_pattern}\S*\t", line) and len(values) >= column_count:
            rows.append([float(value) for value in values[:column_count]])
    return rows


@pytest.mark.shared
def test_published_percentages_match_the_papers():
    for model_name, rows in published.PERCENTAGES["polyformer"].items():
        expected_rows = read_paper_rows("polyformer.md", model_name, 8)
        assert [rows["oiou"], rows["miou"], rows["box_precision@0.5"]] == expected_rows
    assert [rows["oiou"] for rows in published.PERCENTAGES["native"].values()] == read_paper_rows("pcan.md", "PCAN", 9)


def test_validation_curve_has_only_results_on_the_same_content():
    def make_entry(step, name, **fingerprint):
        metrics = {"miou": step / 10, "box_precision@0.5": 0.0, **fingerprint}
        return {"step": step} | {f"{name}/{key}": value for key, value in metrics.items()}

    log = [make_entry(0, "val"), make_entry(1, "val", dataset_fingerprint="a")]
    log += [make_entry(2, "val", dataset_fingerprint="b"), make_entry(3, "moved", dataset_fingerprint="b")]
    unrecorded_series = {"val (content not recorded)": {0: 0.0}}
    assert curves.get_validation_series(log) == unrecorded_series | {"moved": {2: 0.2, 3: 0.3}}
    assert curves.get_validation_series(log[:3], {"val": {"dataset_fingerprint": "c"}}) == unrecorded_series
    assert curves.get_validation_series(log[2:3], {"after": {"dataset_fingerprint": "b"}}) == {"val": {2: 0.2}}
