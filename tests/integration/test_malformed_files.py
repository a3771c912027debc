"""Corrupt or malicious input files cause an error message. `helpers/fuzzing.py` found many of these cases."""

import json

import numpy as np
import pytest
from helpers import fuzzing
from helpers.goldens import save_like_torch
from helpers.label_files import SQUARE, prepare_examples, write_coco, write_file, write_image
from helpers.polyformer_files import make_official_content
from helpers.refer_files import make_dataset

from refseg_jax import UserError, cli
from refseg_jax.models.polyformer.convert import read_official_checkpoint
from refseg_jax.training.metric_log import read_metric_log

DEEP_JSON = "[" * 200_000 + "]" * 200_000
DEEP_YAML = "".join(f"{' ' * depth}a:\n" for depth in range(600))
YAML_ALIASES = "".join(f"a{level + 1}: &a{level + 1} [*a{level}, *a{level}]\n" for level in range(60))
EXPONENTIAL_YAML = f"a0: &a0 [x]\n{YAML_ALIASES}names: *a60"
SLOW_READERS = ("checkpoints", "directories")  # these trace models


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "reader_name",
    [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_READERS else name for name in fuzzing.SAMPLE_WRITERS],
)
def test_randomly_mutated_files_are_read_or_rejected(reader_name, tmp_path):
    fuzzer = fuzzing.Fuzzer(reader_name, tmp_path)
    rejections = [fuzzer.run_case(seed) for seed in range(12)]
    assert any(rejections)


@pytest.mark.parametrize(
    ("label_format", "file_name", "text", "message"),
    [
        ("coco", "a.json", DEEP_JSON, "nested too deeply"),
        ("labelme", "a.json", DEEP_JSON, "nested too deeply"),
        ("table", "a.jsonl", f'{{"image": {DEEP_JSON}}}', "nested too deeply"),
        ("yolo", "data.yaml", DEEP_YAML, "nested too deeply"),
        ("yolo", "data.yaml", EXPONENTIAL_YAML, "repeats its own content"),
        ("visual-genome", "image_data.json", DEEP_JSON, "the limit is 100 levels"),
        ("seqtr", "a.json", f'{{"\\"{"]" * 200_000}": {DEEP_JSON}}}', "the limit is 100 levels"),
        ("seqtr", "a.json", json.dumps({"train": [{"data_source": "coco", "image_id": 1e30}]}), "18 digits"),
    ],
    ids=["coco", "labelme", "table", "deep_yolo", "exponential_yolo", "visual_genome", "deep_seqtr", "seqtr_id"],
)
def test_label_file_over_a_parser_limit_is_rejected(tmp_path, label_format, file_name, text, message):
    with pytest.raises(SystemExit, match=message):
        prepare_examples(label_format, write_file(tmp_path / file_name, text), tmp_path / "out")


def test_brackets_in_streamed_json_strings_do_not_count_as_nesting(tmp_path):
    fuzzing.write_visual_genome_sample(tmp_path)
    phrase, path = '\\"[' * 3000, tmp_path / "region_descriptions.json"
    region = json.loads(path.read_text())[0]["regions"][0]
    write_file(path, [{"id": 1, "regions": [region | {"region_id": index, "phrase": phrase} for index in range(300)]}])
    examples = prepare_examples("visual-genome", tmp_path, tmp_path / "out")["train"]
    assert [example.expression for example in examples] == [phrase] * 300


def test_regions_that_are_not_a_list_are_rejected(tmp_path):
    fuzzing.write_visual_genome_sample(tmp_path)
    write_file(tmp_path / "region_descriptions.json", [{"id": 1, "regions": 0.5}])
    with pytest.raises(SystemExit, match="entry 1"):
        prepare_examples("visual-genome", tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    ("annotation", "image_fields"),
    [({}, {"width": "wide"}), ({"segmentation": [], "bbox": [1, 1, 5, 5], "attributes": {"rotation": np.inf}}, {})],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_skipping_the_only_annotation_is_an_error(tmp_path, annotation, image_fields):
    write_image(tmp_path / "a.png")
    labels_path = write_coco(tmp_path / "a.json", [annotation], **image_fields)
    with pytest.raises(SystemExit, match="no usable example"):
        prepare_examples("coco", labels_path, tmp_path / "out", "--skip-bad")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_circle_whose_vertices_overflow_is_rejected(tmp_path):
    circle = {"label": "a", "shape_type": "circle", "points": [[1e308, 0], [0, 0]]}
    write_file(tmp_path / "a.json", {"shapes": [circle], "imagePath": write_image(tmp_path / "a.png").name})
    with pytest.raises(SystemExit, match="far outside"):
        prepare_examples("labelme", tmp_path, tmp_path / "out")


def test_device_file_as_image_is_rejected(tmp_path):
    with pytest.raises(SystemExit, match=r"/dev/zero: .*not an? (regular|ordinary) file"):
        make_dataset(tmp_path / "dataset", edit=lambda coco, _: coco["images"][0].update(file_name="/dev/zero"))


def test_id_with_a_lone_surrogate_is_rejected(tmp_path):
    with pytest.raises(SystemExit, match="not valid Unicode"):
        make_dataset(tmp_path / "dataset", edit=lambda _, refs: refs[0]["sentences"][0].update(sent_id="\ud800"))


def score_polygons(directory, polygons):
    """Score a result with `polygons` for one of two examples, and return the metrics."""
    [path] = fuzzing.write_results_sample(directory).paths
    write_file(path, [{"id": "a.png:0", "segmentation": [SQUARE], "outline": polygons}])
    cli.main(["score", f"{directory / 'data'}:train", str(path), f"--out={directory}", "--protocol=polyformer"])
    return json.loads((directory / "data_train" / "metrics.json").read_text())


def test_empty_polygon_in_results_is_ignored(tmp_path):
    assert score_polygons(tmp_path, [[], SQUARE])["precision@0.9"] == 0.5


@pytest.mark.parametrize(
    ("polygon", "message"), [([0, 0, 9, 399, 5, 5], "far outside"), ([0, 0, 40, 20] * 10_000, "perimeter")]
)
def test_oversized_polygon_in_results_is_rejected(tmp_path, polygon, message):
    with pytest.raises(SystemExit, match=message):
        score_polygons(tmp_path, [polygon])


@pytest.mark.parametrize(
    ("options", "tensors", "message"),
    [
        ({"encoder_layers": 10**9}, {}, "encoder_layers=1000000000"),
        ({"patch_image_size": "large"}, {}, "image_size: input should be a valid integer"),
        ({}, {"decoder.layers.999999999.fc1.bias": np.zeros(1)}, "lacks the parameter"),
        ({}, {"decoder.embed_tokens.weight": np.zeros((10**9, 0))}, "embed_tokens"),
        ({}, {"decoder.embed_tokens.weight": np.zeros((1, 1))}, "corrupt"),
        ({}, {"encoder.bert.embeddings.position_embeddings.weight": np.zeros((7, 64))}, "at least 8"),
        ({}, {3: np.zeros(1)}, "corrupt"),
    ],
)
def test_checkpoint_with_invalid_sizes_is_rejected(tmp_path, options, tensors, message):
    content = {
        "cfg": {"model": {"patch_image_size": 64} | options},
        "model": make_official_content("mini")["model"] | tensors,
    }
    with pytest.raises(UserError, match=message):
        read_official_checkpoint(save_like_torch(tmp_path / "a.pt", content))


def test_corrupt_metric_log_is_named_in_the_error(tmp_path):
    write_file(tmp_path / "metrics.jsonl", b'{"step": 1}\n\0\0\xff\n{"step": 3}\n')
    with pytest.raises(UserError, match=r"metrics\.jsonl is corrupt"):
        read_metric_log(tmp_path)
