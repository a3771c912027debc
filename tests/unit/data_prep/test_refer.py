"""The reader for the layout of the refer toolkit."""

import json
import pickle
import shutil

import numpy as np
import pytest
from helpers.goldens import SHARED
from helpers.label_files import prepare_examples
from helpers.refer_files import HEIGHT, IMAGE_DIRECTORY, WIDTH, make_dataset, prepare_refer, write_refer
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask
from refseg_jax.data_prep.writer import split_writer

import refseg_jax
from refseg_jax import UserError
from refseg_jax.data.storage import schema


@pytest.mark.shared
@pytest.mark.parametrize(
    ("name", "split_by", "count"), [("refcoco", "unc", 415), ("refcoco+", "unc", 393), ("refcocog", "umd", 32)]
)
def test_real_sample_is_stored_unchanged(tmp_path, name, split_by, count):
    source = SHARED / "data" / "refer"
    out = prepare_refer(source, tmp_path / "out", "--name", name)
    refs = pickle.loads((source / name / f"refs({split_by}).p").read_bytes())
    instances = json.loads((source / name / "instances.json").read_text())
    annotations, entries = ({item["id"]: item for item in instances[key]} for key in ("annotations", "images"))
    splits = {ref["split"] for ref in refs}
    stored = {example.id: (split, example) for split in splits for example in refseg_jax.open_dataset(out, split)}
    assert len(stored) == count
    for ref in refs:
        annotation, entry = annotations[ref["ann_id"]], entries[ref["image_id"]]
        mask = coco_mask.decode(
            coco_mask.merge(coco_mask.frPyObjects(annotation["segmentation"], entry["height"], entry["width"]))
        )
        x, y, width, height = annotation["bbox"]
        for sentence in ref["sentences"]:
            split, example = stored[f"{name}:{sentence['sent_id']}"]
            assert (split, example.expression) == (ref["split"], sentence["sent"])
            assert np.array_equal(example.mask, mask)
            assert example.box.tolist() == [x, y, x + width, y + height]
            assert [part.ravel().tolist() for part in example.polygons] == annotation["segmentation"]
            assert example.record.encoded_image == (source / IMAGE_DIRECTORY / entry["file_name"]).read_bytes()


@pytest.mark.shared
def test_python_2_byte_strings_are_decoded(tmp_path):
    [example] = refseg_jax.open_dataset(
        prepare_refer(SHARED / "cases" / "refer-python2-bytes", tmp_path / "out"), "train"
    )
    assert (example.expression, example.mask.sum()) == ("café cup", 64)


@pytest.mark.parametrize(("name", "expected"), [("refcoco", "refcoco"), ("refcoco+", "refcoco+"), ("custom", "")])
def test_manifest_names_only_a_published_source(tmp_path, name, expected):
    directory = prepare_refer(write_refer(tmp_path / "in", name=name), tmp_path / "out", "--name", name)
    assert json.loads((directory / schema.MANIFEST_NAME).read_text())["source_name"] == expected
    assert refseg_jax.open_dataset(directory, "val").source_name == expected


@pytest.mark.parametrize(("split_by", "expected"), [("umd", False), ("google", True)])
def test_only_google_partition_shares_images(tmp_path, split_by, expected):
    source = write_refer(tmp_path / "in", name="refcocog", edit=lambda _, refs: refs[0].update(split="val"))
    (source / "refcocog" / "refs(unc).p").rename(source / "refcocog" / f"refs({split_by}).p")
    splits = prepare_examples("refer", source, tmp_path / "out", "--name", "refcocog", "--split-by", split_by)
    assert [splits[name][0].record.source_id for name in ("train", "val")] == ["coco:1", "coco:1"]
    assert json.loads((tmp_path / "out" / schema.MANIFEST_NAME).read_text())["splits_share_images"] is expected


def test_dataset_is_a_sequence_over_several_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(split_writer, "RECORDS_PER_SHARD", 4)
    dataset = refseg_jax.open_dataset(make_dataset(tmp_path / "d"), "train")
    ids = [
        f"refcoco:{100 * image_id + 10 * object_index + number}"
        for image_id in range(1, 7)
        for object_index in range(2)
        for number in range(1 + image_id % 3)
    ]
    assert [example.id for example in dataset] == [dataset[index].id for index in range(len(dataset))] == ids
    assert [example.id for example in dataset[-3:]] == ids[-3:]
    with pytest.raises(IndexError):
        dataset[len(ids)]
    first = dataset[0]
    assert (first.expression, first.mask.sum(), first.prior_boxes) == ("the left cup", 256, None)
    assert np.array_equal(first.image, Image.open(tmp_path / "d_source" / IMAGE_DIRECTORY / "1.jpg"))
    assert (first.label, dataset.get_image_size(5)) == ("thing", (WIDTH, HEIGHT))
    assert dataset.get_summary(0) == ("the left cup", 1, 4, 64.0)

    source = schema.import_tfds().builder_from_directory(tmp_path / "d").as_data_source(split="train")
    assert [record["source_id"] for record in source] == [b"coco:%d" % image_id for image_id in range(1, 7)]


def make_ring_rle():
    mask = np.zeros((HEIGHT, WIDTH), np.uint8, order="F")
    mask[2:10, 2:10] = 1
    mask[4:8, 4:8] = 0
    return {"size": [HEIGHT, WIDTH], "counts": coco_mask.encode(mask)["counts"].decode()}


def edit_first_item(key, **changes):
    """Return an `edit` for `write_refer` that updates the first item of the list `key` in instances.json."""
    return lambda instances, _: instances[key][0].update(changes)


@pytest.mark.parametrize(
    ("segmentation", "area", "parts", "holes"),
    [
        ([2, 2, 10, 2, 10, 10, 2, 10], 64, 1, 0),
        ([[2, 2, 10, 2, 10, 10, 2, 10], [1, 1, 30, 30]], 64, 1, 0),
        ([[2, 2, 10, 2, 10, 10, 2, 10], [6, 6, 14, 6, 14, 14, 6, 14]], 112, 2, 0),
        (make_ring_rle(), 48, 1, 1),
        ([make_ring_rle()], 48, 1, 1),
        ({"size": [HEIGHT, WIDTH], "counts": [3, 5, HEIGHT * WIDTH - 8]}, 5, 1, 0),
        ([], None, 0, 0),
    ],
)
def test_segmentation_formats_give_expected_geometry(tmp_path, segmentation, area, parts, holes):
    directory = make_dataset(tmp_path / "d", edit=edit_first_item("annotations", segmentation=segmentation))
    example = refseg_jax.open_dataset(directory, "train")[0]
    assert (None if example.mask is None else example.mask.sum()) == area
    assert (len(example.polygons), len(example.holes)) == (parts, holes)


@pytest.mark.parametrize("stated", ["as stored", "as displayed"])
def test_stated_size_selects_image_orientation(tmp_path, stated):
    source = write_refer(tmp_path / "source")
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[4:20, 4:20] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels if stated == "as stored" else np.rot90(pixels)).save(
        source / IMAGE_DIRECTORY / "1.jpg", exif=exif
    )
    example = refseg_jax.open_dataset(prepare_refer(source, tmp_path / "out"), "train")[0]
    assert example.image[example.mask].mean() > 240


def test_quoted_numbers_are_parsed(tmp_path):
    def quote_numbers(instances, _):
        instances.update(json.loads(json.dumps(instances), parse_int=str))

    quoted = refseg_jax.open_dataset(make_dataset(tmp_path / "quoted", edit=quote_numbers))
    for actual, expected in zip(quoted, refseg_jax.open_dataset(make_dataset(tmp_path / "expected")), strict=True):
        assert (actual.id, actual.box.tolist(), actual.target.rle) == (
            expected.id,
            expected.box.tolist(),
            expected.target.rle,
        )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (edit_first_item("images", file_name="missing.jpg"), "missing.jpg"),
        (edit_first_item("images", width=99), "1.jpg is 48×32 pixels"),
        (edit_first_item("images", id=99), "lacks image 1"),
        (edit_first_item("annotations", id=99), "lacks annotation 10"),
        (edit_first_item("annotations", bbox=[1, 2, 3]), "annotation 10"),
        (edit_first_item("annotations", bbox=[1, 2, 1e300, 4]), "annotation 10: its bbox"),
        (edit_first_item("annotations", segmentation=[[0, 0, 1e9, 0, 5, 5]]), "far outside"),
        (edit_first_item("annotations", segmentation=[[0, 0, 9, 0, 5]]), "odd number"),
        (edit_first_item("annotations", segmentation={"size": [HEIGHT, WIDTH], "counts": [5, 9999]}), "do not add up"),
        (edit_first_item("annotations", segmentation={"size": [HEIGHT, WIDTH], "counts": "55"}), "do not add up"),
        (lambda instances, _: instances.pop("images"), "'images' is missing"),
        (lambda _, refs: refs[0].pop("split"), "'split' is missing"),
        (lambda _, refs: refs[0].update(split="../up"), "not a valid split name"),
        (lambda _, refs: refs.append(refs[0]), "two expressions have the id"),
        (lambda _, refs: refs.append(print), "__builtin__.print"),
        (lambda _, refs: refs.clear(), "no expressions"),
    ],
)
def test_invalid_input_is_reported_and_leaves_no_output(tmp_path, edit, message):
    with pytest.raises(SystemExit, match=message):
        make_dataset(tmp_path / "d", edit=edit)
    assert [path.name for path in tmp_path.iterdir()] == ["d_source"]


def test_truncated_image_is_rejected(tmp_path):
    path = write_refer(tmp_path / "source") / IMAGE_DIRECTORY / "3.jpg"
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(SystemExit, match=r"3\.jpg: image file is truncated"):
        prepare_refer(tmp_path / "source", tmp_path / "out")


def test_existing_directory_is_not_modified(tmp_path):
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "notes.txt").write_text("notes")
    with pytest.raises(SystemExit, match="already exists"):
        make_dataset(tmp_path / "d")
    assert (tmp_path / "d" / "notes.txt").read_text() == "notes"


def test_open_dataset_reports_cause_of_failure(tmp_path):
    directory = shutil.move(make_dataset(tmp_path / "d"), tmp_path / "moved @2")
    assert len(refseg_jax.open_dataset(directory, "val")) == 10
    with pytest.raises(UserError, match="no split 'test'; it has train, val"):
        refseg_jax.open_dataset(directory, "test")
    with pytest.raises(UserError, match="not a dataset directory"):
        refseg_jax.open_dataset(tmp_path)
    next(directory.glob("*-val.array_record*")).unlink()
    with pytest.raises(UserError, match="incomplete or corrupt"):
        refseg_jax.open_dataset(directory, "val")
    manifest = directory / schema.MANIFEST_NAME
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        refseg_jax.open_dataset(directory)
