"""The dataset writer: serialization, the automatic split, the summary and overwriting."""

import json

import numpy as np
import pytest
from helpers.label_files import HEIGHT, WIDTH, get_mask_areas, prepare_examples, write_coco, write_file, write_image
from refseg_jax.data_prep import cli

import refseg_jax
from refseg_jax.data.records import AnnotatedObject, Expression, Record
from refseg_jax.data.storage import schema
from refseg_jax.structures import masks

NAMES = [f"{number}.png" for number in range(20)]


def write_source(directory, names, seeds=None, **options):
    for name, seed in zip(names, seeds or [None] * len(names), strict=True):
        write_image(directory / name, seed)
    return write_coco(directory / "c.json", names=names, **options)


def get_ids(splits):
    return {split: sorted(example.id for example in examples) for split, examples in splits.items()}


def test_serialized_record_equals_tfds_serialization():
    ring = np.array([[0.0, 0], [2, 0], [2, 2]])
    rle = masks.encode(np.eye(300, dtype=bool))
    objects = AnnotatedObject(np.arange(4.0)), AnnotatedObject(np.ones(4), rle, (ring,), (ring / 2,))
    expressions = Expression("i", "é", (1, 0), "cup"), Expression("j", "", ())
    record = Record("s", bytes(range(256)) * 99, 300, 300, objects, expressions, upright=False)
    fields = {
        "source_id": "s",
        "image": record.encoded_image,
        "height": 300,
        "width": 300,
        "upright": False,
        "boxes": np.array([target.box for target in objects]),
        "rles": ["", rle["counts"]],
        "rings": np.int32([[1, 3, 0], [1, 3, 1]]),
        "vertices": np.concatenate([ring, ring / 2]),
        "ids": ["i", "j"],
        "texts": ["é", ""],
        "labels": ["cup", ""],
        "target_counts": np.int32([2, 0]),
        "targets": np.int32([1, 0]),
    }
    parse_example = schema.import_tfds().proto.tf_example_pb2.Example.FromString
    expected = parse_example(schema.get_features().serialize_example(fields))
    assert parse_example(schema.serialize_record(record)) == expected
    assert schema.deserialize_record(schema.get_features().serialize_example(fields)).expressions == expressions


def test_tfds_reads_a_record_without_objects():
    record = Record("s", b"image", 3, 4, (), (Expression("i", "cup", ()),))
    fields = schema.get_features().deserialize_example_np(schema.serialize_record(record))
    assert (fields["boxes"].shape, len(fields["rles"]), fields["target_counts"].tolist()) == ((0, 4), 0, [0])


@pytest.mark.parametrize("format_name", ["coco", "templates"])
def test_own_data_has_no_source_name_whatever_its_ids(tmp_path, format_name):
    prepare_examples(format_name, write_source(tmp_path, ["refcoco:1.png"]), tmp_path / "out")
    manifest = json.loads((tmp_path / "out" / schema.MANIFEST_NAME).read_text())
    assert (manifest["source_name"], manifest["version"]) == ("", 2)
    dataset = refseg_jax.open_dataset(tmp_path / "out", "train")
    assert dataset[0].id.startswith("refcoco:")
    assert dataset.source_name == ""


def test_automatic_split_is_independent_of_order_and_path(tmp_path):
    first = prepare_examples("coco", write_source(tmp_path / "a", NAMES), tmp_path / "first")
    second = prepare_examples("coco", write_source(tmp_path / "b", NAMES[::-1]), tmp_path / "second")
    assert get_ids(first) == get_ids(second)
    assert (len(first["train"]), len(first["val"])) == (18, 2)
    assert json.loads((tmp_path / "first" / schema.MANIFEST_NAME).read_text())["splits_share_images"] is False


@pytest.mark.parametrize("fraction", [0.01, 0.99])
def test_identical_images_share_a_split_and_no_split_is_empty(tmp_path, fraction):
    splits = prepare_examples(
        "coco", write_source(tmp_path, NAMES[:6], [1, 2] * 3), tmp_path / "out", "--val-fraction", fraction
    )
    assert [
        (len(examples), len({example.record.source_id for example in examples})) for examples in splits.values()
    ] == [(3, 1), (3, 1)]


@pytest.mark.parametrize("format_name", ["coco", "yolo"])
def test_roboflow_augmented_copies_share_a_split(tmp_path, format_name):
    names = [f"p{number}_jpg.rf.{copy * 32}.jpg" for number in range(8) for copy in "abc"]
    for name in names:
        write_file(write_image(tmp_path / "in" / "train" / name).with_suffix(".txt"), "0 .5 .5 .25 .5")
    write_file(tmp_path / "in" / "classes.txt", "cup")
    write_coco(tmp_path / "in" / "train" / "_annotations.coco.json", names=names)
    splits = prepare_examples(format_name, tmp_path / "in", tmp_path / "out", "--val-fraction", 0.5)
    train, val = ({example.id.split("_jpg")[0] for example in splits[name]} for name in ("train", "val"))
    assert (len(train), len(val), train & val) == (4, 4, set())


def test_skip_bad_lists_skipped_items(tmp_path, capsys):
    source = write_source(tmp_path, NAMES[:4], annotations=[{}, {"category_id": 2, "segmentation": [[1, 2, 3]]}])
    (tmp_path / "1.png").unlink()
    write_file(tmp_path / "2.png", (tmp_path / "2.png").read_bytes()[:900])
    write_image(tmp_path / "3.png", size=(HEIGHT, WIDTH))
    assert get_mask_areas(prepare_examples("coco", source, tmp_path / "out", "--skip-bad")["train"]) == {"cup": 64}
    output = capsys.readouterr().out
    for fragment in [
        "4 × skipped",
        "1.png is not in",
        "2.png: image file is trunc",
        "3.png is 20×40",
        "annotation 1: ",
    ]:
        assert fragment in output
        assert fragment in (tmp_path / "out" / "summary.txt").read_text()


def test_summary_counts_instances_and_recommends_pcan(tmp_path, capsys):
    hollow_square = np.zeros((HEIGHT, WIDTH), bool)
    hollow_square[:10, :10] = True
    hollow_square[1:9, 1:9] = False
    annotations = [{"segmentation": masks.encode(np.roll(hollow_square, shift, 1))} for shift in (0, 20)]
    prepare_examples("coco", write_source(tmp_path, NAMES[:1], annotations=annotations), tmp_path / "out")
    output = capsys.readouterr().out
    assert output.splitlines()[1].split() == ["train", "1", "2", "0", "1", "1", "0", "0.360"]
    assert "PCAN" in output


def test_overwrite_replaces_only_a_dataset_and_only_on_success(tmp_path):
    out = tmp_path / "out"
    source = write_source(tmp_path / "in", NAMES[:1])
    prepare_examples("coco", source, out)
    cli.main(["show", str(out)])
    with pytest.raises(SystemExit, match="--overwrite"):
        prepare_examples("coco", source, out)
    with pytest.raises(SystemExit, match="is not a dataset"):
        prepare_examples("coco", source, tmp_path / "in", "--overwrite")
    with pytest.raises(SystemExit, match=r"missing\.png"):
        prepare_examples("coco", write_coco(tmp_path / "bad.json", names=["missing.png"]), out, "--overwrite")
    user_file = write_file(out / "notes.txt", "mine")
    with pytest.raises(SystemExit, match=r"notes\.txt"):
        prepare_examples("coco", source, out, "--overwrite")
    user_file.unlink()
    assert (out / "show.html").exists()
    assert list(prepare_examples("coco", write_source(tmp_path / "in", NAMES[:2]), out, "--overwrite")) == [
        "train",
        "val",
    ]


@pytest.mark.parametrize(
    "name", ["boxes/detections.json", "boxes/train/notes.txt", "tables/notes.txt", "tables/test.npy", "show.html"]
)
def test_commands_never_delete_a_user_file(tmp_path, name):
    out, source = tmp_path / "out", write_source(tmp_path / "in", NAMES[:1])
    prepare_examples("coco", source, out)
    user_file = write_file(out / name, "mine")
    cli.main(["boxes", str(out), "--from-annotations"])
    with pytest.raises(SystemExit, match=name):
        prepare_examples("coco", source, out, "--overwrite")
    assert user_file.read_text() == "mine"
    user_file.unlink()
    prepare_examples("coco", source, out, "--overwrite")
    assert not (out / "boxes").exists()


def test_show_replaces_only_its_own_page(tmp_path):
    prepare_examples("coco", write_source(tmp_path / "in", NAMES[:1]), tmp_path / "out")
    for _ in range(2):
        cli.main(["show", f"{tmp_path / 'out'}:train"])
    page = write_file(tmp_path / "out" / "show.html", "mine")
    with pytest.raises(SystemExit, match="did not write"):
        cli.main(["show", str(tmp_path / "out")])
    assert page.read_text() == "mine"
