"""The evaluation report in a headless browser."""

import dataclasses

import pytest
from helpers import davis_files
from helpers.browser import HOSTILE_EXPRESSIONS, open_page, save_screenshot
from helpers.evaluations import evaluate_shifted_targets, make_evaluation, predict_targets
from helpers.refer_files import make_dataset

import refseg_jax
from refseg_jax.evaluation.report import curves
from refseg_jax.evaluation.results import save_evaluation

pytestmark = pytest.mark.slow


def get_table_rows(page, selector):
    """Return the texts of each row of the table in `selector`, without the header."""
    return [row.locator("td").all_text_contents() for row in page.locator(f"{selector} tr").all()[1:]]


def test_report_renders_standalone_and_escapes_user_text(tmp_path):
    def replace_expressions(_, refs):
        for ref, text in zip(refs, HOSTILE_EXPRESSIONS, strict=True):
            ref["sentences"] = [ref["sentences"][0] | {"sent": text}]

    dataset_directory = make_dataset(tmp_path / "dataset", splits={"testA": [1, 2]}, edit=replace_expressions)
    dataset = refseg_jax.open_dataset(dataset_directory, "testA")
    # The squares, 16 pixels wide, are shifted by 4 and by 8, which gives IoUs of 12/20 and 8/24. The triangles are not.
    evaluation = evaluate_shifted_targets(
        dataset, [4, 0, 8, 0], model="<i>m</i>", trained_on_images=2, note="A <note>."
    )
    log = [{"step": step, "loss": 1 / step} for step in range(1, 2001)] + [{"step": 7, "event": "resumed"}]
    for step, miou in {0: 0.1, 1000: 0.8, 2000: 0.7}.items():
        log.append({"step": step, "<a>/miou": miou, "<a>/box_precision@0.5": 0, "<a>/trained_on_images": "unknown"})
    report_path = save_evaluation(evaluation, dataset, tmp_path / "out", log) / "report.html"

    with open_page(report_path.rename(tmp_path / "standalone.html").as_uri()) as page:
        save_screenshot(page, "report")
        assert page.locator("#sampled figcaption p").all_text_contents() == HOSTILE_EXPRESSIONS
        worst_expressions = [HOSTILE_EXPRESSIONS[2], HOSTILE_EXPRESSIONS[0]]
        assert page.locator("#worst figcaption p").all_text_contents() == worst_expressions
        assert page.locator("#best small b").all_text_contents() == ["IoU 1.00"] * 2
        assert page.locator("#summary b").first.inner_text() == f"{100 * (0.6 + 1 / 3 + 2) / 4:.1f}%"
        assert [row[:3] for row in get_table_rows(page, "#length")] == [
            ["1–2", "1", "100.0"],
            ["3", "1", "60.0"],
            ["4–5", "1", "100.0"],
            ["6 or more", "1", "33.3"],
        ]
        assert get_table_rows(page, "#papers")[2] == ["PCAN, Swin-B", "5,657", "76.26"]
        assert get_table_rows(page, "#validation") == [["<a>", "10.0", "80.0", "1,000", "70.0"]]
        assert page.locator("#loss polyline").evaluate("line => line.points.length") == curves.MAX_POINTS
        body_text = page.inner_text("body")
        for expected_text in ("<i>m</i>", "A <note>.", "trained on 2 of these images", "not the full split"):
            assert expected_text in body_text
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [320] * 8
        assert page.locator("script").count() == 0
        page.set_viewport_size({"width": 380, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_video_report_has_a_row_for_each_annotator(tmp_path):
    dataset = davis_files.prepare_davis(davis_files.write_davis(tmp_path / "source"), tmp_path / "dataset")

    def predict(example):
        return davis_files.make_mask_prediction(example.mask)

    video_metrics = davis_files.score_video_predictions(dataset, predict)
    evaluation = make_evaluation(dataset, [predict(example) for example in dataset], **video_metrics)
    with open_page((save_evaluation(evaluation, dataset, tmp_path / "out") / "report.html").as_uri()) as page:
        save_screenshot(page, "report_video")
        expected_rows = [[name, "100.0", "100.0", "100.0"] for name in [*davis_files.ANNOTATORS, "Mean"]]
        assert get_table_rows(page, "#video") == expected_rows


def test_report_with_no_target_examples_has_their_metrics_and_a_table_by_label(tmp_path):
    dataset = refseg_jax.open_dataset("general_scenes", "val")
    # An example's label is determined by its number of targets, and only those with two targets are wrongly rejected.
    examples = [dataclasses.replace(item, label=HOSTILE_EXPRESSIONS[len(item.targets)]) for item in dataset]
    predictions = [predict_targets(example, found=len(example.targets) != 2) for example in examples]
    report_path = save_evaluation(make_evaluation(examples, predictions), dataset, tmp_path / "out") / "report.html"
    counts = [str((dataset.target_counts == target_count).sum()) for target_count in range(4)]

    with open_page(report_path.as_uri()) as page:
        save_screenshot(page, "report_no_target")
        assert {row[0]: row[1:-1] for row in get_table_rows(page, "#label")} == {
            HOSTILE_EXPRESSIONS[0]: [counts[0], counts[0], "–", "–", "0.0", "–"],
            HOSTILE_EXPRESSIONS[1]: [counts[1], "0", "100.0", "100.0", "–", "100.0"],
            HOSTILE_EXPRESSIONS[2]: [counts[2], "0", "0.0", "0.0", "–", "0.0"],
            HOSTILE_EXPRESSIONS[3]: [counts[3], "0", "100.0", "100.0", "–", "100.0"],
        }
        assert page.locator("#summary section").first.inner_text().startswith("gIoU")
        assert set(page.locator("#worst small b").all_text_contents()) == {"Wrongly rejected"}
        assert page.locator("#accepted small b").all_text_contents() == ["Wrongly accepted"] * 8
        assert page.locator("#legend dt").all_text_contents()[:2] == ["Prediction", "Ground truth"]
        page.set_viewport_size({"width": 380, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380
