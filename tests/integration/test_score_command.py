"""`refseg score`, in process."""

import importlib.util
import json
import shutil

import numpy as np
import pytest
from helpers import davis_files, fake_gcs
from helpers.evaluations import make_evaluation, predict_targets
from helpers.refer_files import HEIGHT, SQUARE, WIDTH, make_dataset

import refseg_jax
from refseg_jax import cli, main
from refseg_jax.evaluation.results import save_evaluation
from refseg_jax.evaluation.scoring import score_file
from refseg_jax.io import files
from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Prediction

# The dataset has four expressions: these two for a square that spans 4 to 20, and two for a triangle.
FIRST_ID, SECOND_ID = "refcoco:100", "refcoco:101"
HALF_SQUARE_MASK = np.zeros((HEIGHT, WIDTH), bool)
HALF_SQUARE_MASK[4:20, 4:12] = True
HALF_SQUARE_RLE = masks.encode(HALF_SQUARE_MASK)
HALF_SQUARE_RUNS = [4 * HEIGHT + 4, *[16, HEIGHT - 16] * 7, 16, 12 + (WIDTH - 12) * HEIGHT]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory = make_dataset(tmp_path_factory.mktemp("score") / "dataset", splits={"val": [1]})
    return refseg_jax.open_dataset(directory, "val")


@pytest.fixture(scope="module")
def video_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("davis")
    return davis_files.prepare_davis(davis_files.write_davis(directory / "source"), directory / "dataset")


def run_score(dataset, output_directory, results, *options, encoding="utf-8"):
    """Run `refseg score` on a file of `results`, and return the metrics that it saved."""
    results_path = output_directory / "results.json"
    results_path.write_text(json.dumps(results), encoding)
    shutil.rmtree(output_directory / "dataset_val", ignore_errors=True)
    cli.main(["score", dataset.name, str(results_path), "--out", str(output_directory), *options])
    assert f"{len(dataset)} expressions" in (output_directory / "dataset_val" / "report.html").read_text("utf-8")
    return json.loads((output_directory / "dataset_val" / "metrics.json").read_text())


@pytest.mark.parametrize(
    "segmentation",
    [
        pytest.param(HALF_SQUARE_RLE, id="compressed_rle"),
        pytest.param({"size": [HEIGHT, WIDTH], "counts": HALF_SQUARE_RUNS}, id="uncompressed_rle"),
        pytest.param([[4, 4, 12, 4, 12, 20, 4, 20]], id="polygon_list"),
        pytest.param([4, 4, 12, 4, 12, 20, 4, 20], id="flat_polygon"),
        pytest.param([[4, 4], [12, 4], [12, 20], [4, 20]], id="vertex_pairs"),
    ],
)
def test_every_mask_format_is_scored_and_missing_ids_count_as_misses(dataset, tmp_path, segmentation):
    results = [{"id": SECOND_ID, "segmentation": SQUARE}, {"id": FIRST_ID, "segmentation": segmentation}]
    metrics = run_score(dataset, tmp_path, results, encoding="utf-8-sig")
    triangle_area = dataset[2].mask.sum()
    assert (metrics["count"], metrics["missing"], metrics["miou"]) == (4, 2, 1.5 / 4)
    assert metrics["oiou"] == (128 + 256) / (2 * 256 + 2 * triangle_area)
    assert (metrics["precision@0.6"], metrics["box_precision@0.5"]) == (1 / 4, 2 / 4)


def test_mask_metrics_are_omitted_only_if_every_result_is_box_only(dataset, tmp_path):
    box_result = {"id": FIRST_ID, "bbox": [4, 4, 16, 16]}
    metrics = run_score(dataset, tmp_path, [box_result])
    assert metrics["box_precision@0.5"] == 1 / 4
    assert "miou" not in metrics
    assert run_score(dataset, tmp_path, [box_result, {"id": SECOND_ID, "segmentation": SQUARE}])["miou"] == 1 / 4
    assert run_score(dataset, tmp_path, [])["miou"] == 0


@pytest.mark.parametrize("protocol", ["native", "polyformer"])
@pytest.mark.parametrize("with_polygons", [True, False])
def test_saved_predictions_reproduce_their_metrics(dataset, tmp_path, protocol, with_polygons):
    rng = np.random.default_rng(0)
    predictions = []
    for index, example in enumerate(dataset):
        ring = example.polygons[0] + rng.normal(size=example.polygons[0].shape)
        rings = [ring, rng.uniform(0, HEIGHT, (2, 2))] if with_polygons else None  # the second is degenerate
        rle = masks.rasterize_polygons([ring], HEIGHT, WIDTH)
        predictions.append(Prediction(example.box + 2 * index, rle, 0.5, truncated=index == 1, rings=rings))
    evaluation = make_evaluation(dataset, predictions, protocol)
    results = json.loads((save_evaluation(evaluation, dataset, tmp_path / "saved") / "predictions.json").read_text())
    metrics = run_score(dataset, tmp_path, results, "--protocol", protocol)
    assert {key: metrics[key] for key in evaluation.metrics} == evaluation.metrics


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["native", "polyformer"])
def test_saved_rejections_and_instances_reproduce_their_metrics(tmp_path, protocol):
    dataset = refseg_jax.open_dataset("general_scenes", "val")
    examples = list(dataset)
    predictions = [predict_targets(example, index % 3 > 0, 0.5) for index, example in enumerate(examples)]
    evaluation = make_evaluation(examples, predictions, protocol)
    results_path = save_evaluation(evaluation, dataset, tmp_path / "saved") / "predictions.json"
    for result, prediction in zip(files.read_json(results_path), predictions, strict=True):
        assert masks.decode(result["segmentation"]).any() == result["found"] == prediction.found
        assert len(result.get("instances", [result])) == max(1, len(prediction.instances))
    metrics = score_file(results_path, dataset, protocol).metrics
    assert {key: metrics[key] for key in evaluation.metrics} == evaluation.metrics
    assert 0 < metrics["n_acc"] < metrics["t_acc"] < 1


@pytest.mark.parametrize(
    ("fields", "is_rejection"),
    [({"found": False}, True), ({"segmentation": []}, True), ({"segmentation": [], "found": True}, False)],
)
def test_rejection_is_the_found_flag_or_else_an_empty_result(tmp_path, fields, is_rejection):
    dataset = refseg_jax.open_dataset("general_scenes", "val")
    no_target_indices, target_indices = map(np.flatnonzero, (dataset.target_counts == 0, dataset.target_counts))
    example = dataset[target_indices[0]]
    results = [
        {"id": example.id, "segmentation": example.target.rle},
        {"id": dataset[no_target_indices[0]].id} | fields,
    ]
    files.write_json(tmp_path / "results.json", results)
    metrics = score_file(tmp_path / "results.json", dataset).metrics
    # Every missing result is a miss, with or without a target.
    assert (metrics["n_acc"], metrics["t_acc"]) == (is_rejection / len(no_target_indices), 1 / len(target_indices))
    assert metrics["giou"] == (1 + is_rejection) / len(dataset)


def make_rle_results(counts, size=(HEIGHT, WIDTH)):
    return [{"id": FIRST_ID, "segmentation": {"size": size, "counts": counts}}]


@pytest.mark.parametrize(
    ("results", "expected_message"),
    [
        ({FIRST_ID: {}}, "not a list"),
        ([{"image_id": 1, "bbox": [0, 0, 1, 1]}], 'result 1 has no "id"'),
        ([{"id": FIRST_ID}] * 2, f"several results for '{FIRST_ID}'"),
        ([{"id": index} for index in range(5)], f"'2' and 2 more, which .* not contain; .* like '{FIRST_ID}'"),
        ([{"id": FIRST_ID, "mask": "a.png"}], 'neither "bbox" nor "segmentation"'),
        ([{"id": FIRST_ID, "found": "no"}], '"found" must be true or false'),
        ([{"id": FIRST_ID, "found": False, "best_guess": 3}], '"best_guess" must be an object'),
        ([{"id": FIRST_ID, "segmentation": "a.png"}], "neither polygons"),
        ([{"id": FIRST_ID, "segmentation": HALF_SQUARE_MASK.tolist()}], "is a bitmap"),
        ([{"id": FIRST_ID, "bbox": [4, 4, -1, 2]}], r"x, y, width.*\[4, 4, -1, 2\]"),
        ([{"id": FIRST_ID, "bbox": [4, 4, 1e300, 2]}], "in or near the image"),
        ([{"id": FIRST_ID, "segmentation": [[0, 0, 1e9, 0, 5, 5]]}], "far outside"),
        (make_rle_results([HEIGHT * WIDTH], (WIDTH, HEIGHT)), rf"'{FIRST_ID}': .*size \[48, 32\]"),
        (make_rle_results(HALF_SQUARE_RUNS[:-1]), "do not add up"),
        (make_rle_results(HALF_SQUARE_RLE["counts"][:-3]), "do not add up"),
        (make_rle_results(str(HALF_SQUARE_RLE["counts"].encode())), "compressed.*RLE"),
    ],
)
def test_invalid_results_are_rejected(dataset, tmp_path, results, expected_message):
    with pytest.raises(SystemExit, match=rf"results\.json.*{expected_message}"):
        run_score(dataset, tmp_path, results)
    assert not (tmp_path / "dataset_val").exists()


@pytest.mark.parametrize(("divisor", "expected_message"), [(1, "two corners"), (96, "fractions")])
def test_boxes_in_another_format_are_rejected(tmp_path, divisor, expected_message):
    dataset = refseg_jax.open_dataset("scenes", "val")
    results = [{"id": example.id, "bbox": (example.box / divisor).tolist()} for example in dataset[:20]]
    with pytest.raises(SystemExit, match=expected_message):
        run_score(dataset, tmp_path, results)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("gcsfs"), reason="needs gcsfs: pip install '.[gcs]'")
def test_input_and_output_paths_may_be_on_gcs(dataset):
    directory = files.parse_path(fake_gcs.start().create_directory())
    for filename, example_id in (("a.json", FIRST_ID), ("b.json", SECOND_ID), ("a.json", FIRST_ID)):
        files.write_json(directory / filename, [{"id": example_id, "segmentation": SQUARE}])
        cli.main(["score", dataset.name, str(directory / filename), "--out", str(directory / "out")])
    assert sorted(path.name for path in (directory / "out").iterdir()) == ["dataset_val", "dataset_val_2"]
    assert files.read_json(directory / "out" / "dataset_val" / "metrics.json")["miou"] == 1 / 4


def test_absent_objects_count_in_j_and_f_but_not_in_miou(video_dataset, tmp_path):
    results = [{"id": example.id, "segmentation": example.target.rle} for example in video_dataset]
    metrics = run_score(video_dataset, tmp_path, results)
    assert (metrics["j&f"], metrics["miou"], metrics["box_precision@0.5"]) == (1, 1, 1)
    assert metrics["count"] - metrics["mask_count"] == len(davis_files.ANNOTATORS)


def test_box_only_results_give_no_video_metrics(video_dataset, tmp_path):
    results = [{"id": example.id, "bbox": [0, 0, 9, 9]} for example in video_dataset]
    assert "j&f" not in run_score(video_dataset, tmp_path, results)


def test_overlapping_pixels_go_to_the_mask_with_the_higher_score(video_dataset, tmp_path):
    results = []
    for example in video_dataset:
        video, frame_index, object_id, _ = davis_files.parse_expression_id(example.id)
        covers_both_objects = (video, object_id) == ("classic-car", 1)
        mask = davis_files.make_label_map(frame_index) > 0 if covers_both_objects else example.mask
        results.append({"id": example.id, "segmentation": masks.encode(mask), "score": object_id / 10})
    metrics = run_score(video_dataset, tmp_path, results)
    assert (metrics["j&f"], metrics["videos"]) == (1, 2)


def test_video_evaluation_split_is_rejected_for_training(video_dataset, tmp_path):
    with pytest.raises(SystemExit, match=r"data\.train.*evaluation"):
        main.main(["--config=quickstart", f"--workdir={tmp_path / 'run'}", f"--config.data.train={video_dataset.name}"])


FRACTIONAL_SQUARE = (np.reshape(SQUARE, (-1, 2)) / (WIDTH, HEIGHT)).reshape(1, -1).tolist()


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("segmentation", {"segmentation": FRACTIONAL_SQUARE}),
        ("segmentation", {"segmentation": FRACTIONAL_SQUARE, "bbox": [4, 4, 16, 16]}),
        ("outline", {"segmentation": SQUARE, "outline": FRACTIONAL_SQUARE}),
        ("bbox", {"segmentation": SQUARE, "bbox": [0, 0, 0.5, 1.01]}),
    ],
)
def test_single_result_in_fractions_is_rejected(dataset, tmp_path, field, values):
    with pytest.raises(SystemExit, match=f'"{field}" seems to be in fractions'):
        run_score(dataset, tmp_path, [{"id": FIRST_ID, **values}])


def test_results_are_identified_by_the_content_of_the_predictions(dataset, tmp_path, monkeypatch):
    for directory_name, segmentation in (("a", SQUARE), ("b", HALF_SQUARE_RLE), ("c", SQUARE), ("a", [])):
        results = [{"id": FIRST_ID, "segmentation": segmentation}, {"id": SECOND_ID, "segmentation": SQUARE}]
        files.write_json(tmp_path / directory_name / "predictions.json", results)
        monkeypatch.chdir(tmp_path / directory_name)
        cli.main(["score", dataset.name, "predictions.json", "--out", str(tmp_path / "out")])
    scores = {path.parent.name: files.read_json(path)["miou"] for path in tmp_path.glob("out/*/metrics.json")}
    assert scores == {"dataset_val": 2 / 4, "dataset_val_2": 1.5 / 4, "dataset_val_3": 1 / 4}
