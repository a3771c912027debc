"""Exported annotations, read back by `refseg-prep` and by pycocotools."""

import base64
import collections
import dataclasses
import io
import json

import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from refseg_jax.data_prep import cli as prep_cli
from skimage.draw import polygon2mask
from skimage.segmentation import find_boundaries

import refseg_jax
from refseg_jax.inference.annotation_writers import WRITERS, open_annotation_writer
from refseg_jax.inference.result import Result
from refseg_jax.io.images import open_image
from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Prediction

HEIGHT, WIDTH = 61, 83
Y, X = np.indices((HEIGHT, WIDTH))
RADIUS = np.hypot(X - 40, Y - 28)


def make_mask_prediction(mask):
    rle = masks.encode(mask)
    return Prediction(masks.compute_bounding_box(rle), rle, 0.75)


def make_polygon_prediction(*rings):
    rings = [np.array(ring) + 0.137 for ring in rings]
    rle = masks.rasterize_polygons([ring for ring in rings if len(ring) >= 3], HEIGHT, WIDTH)
    return Prediction(masks.compute_bounding_box(rle), rle, 0.5, rings=rings)


PREDICTIONS = {
    "a ring, and a dot in its hole": make_mask_prediction((abs(RADIUS - 20) < 5) | (RADIUS < 4)),
    "=two parts, at the edge": make_mask_prediction((RADIUS < 9) | (X + Y < 15) | (X - Y > 70)),
    "noise": make_mask_prediction(np.random.default_rng(0).random((HEIGHT, WIDTH)) < 0.5),
    "<b>три/угол</b>: 'no' # \"1\"": make_polygon_prediction([(5, 5), (70, 12), (30, 50)]),
    "parts that overlap": make_polygon_prediction(
        [(5, 5), (40, 5), (20, 40)], [(1, 1)], [(15, 10), (70, 20), (60, 55)]
    ),
    "a box that misses its mask": dataclasses.replace(make_mask_prediction(RADIUS < 6), box=np.array([1.0, 2, 20, 9])),
    "a spike that covers no pixel": make_polygon_prediction([(5, 5), (12, 5), (80, 5), (12, 5.01), (12, 12), (5, 12)]),
    "a part that covers no pixel": make_polygon_prediction(
        [(5, 5), (70, 5), (9, 50)], [(60, 40), (60.1, 40), (60, 40.1)]
    ),
    "a polygon beyond the border": make_polygon_prediction([(5, 5), (86, 12), (30, 63)]),
}
EMPTY_PREDICTIONS = {"nothing": make_mask_prediction(RADIUS < 0)}
SCORES = {expression: prediction.score for expression, prediction in PREDICTIONS.items()}


@pytest.fixture(scope="module")
def image_paths(tmp_path_factory):
    """Three images whose stems differ only in case: a TIFF, a JPEG with EXIF rotation, and a plain PNG."""
    directory = tmp_path_factory.mktemp("images")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    images = [Image.fromarray(np.dstack([X * 3, Y * 4, X * 0 + blue]).astype(np.uint8)) for blue in (0, 100, 200)]
    images[0].save(directory / "a.png")
    images[1].transpose(Image.Transpose.ROTATE_90).save(directory / "a.jpg", exif=exif)
    images[2].save(directory / "A.tiff")
    return sorted(directory.iterdir())


def export_annotations(format_name, image_paths, output_directory):
    """Annotate each image with all the predictions, and return the closed writer."""
    predictions = EMPTY_PREDICTIONS | PREDICTIONS
    with open_annotation_writer(format_name, output_directory, list(predictions)) as writer:
        for path in image_paths:
            image = open_image(path)
            results = [Result.from_prediction(prediction, text, image) for text, prediction in predictions.items()]
            writer.add_image(path, results)
    return writer


@pytest.mark.parametrize("format_name", WRITERS)
def test_masks_and_images_round_trip_through_refseg_prep(format_name, image_paths, tmp_path, capsys):
    writer = export_annotations(format_name, image_paths, tmp_path)
    prep_cli.main([format_name, str(writer.source_path), str(tmp_path / "data"), "--val-fraction", "0"])
    output = "".join(capsys.readouterr())
    assert "repaired:" not in output
    assert "dropped:" not in output
    examples = [example for example in refseg_jax.open_dataset(tmp_path / "data", "train") if example.is_present]
    assert sorted(example.expression for example in examples) == sorted([*PREDICTIONS] * 3)
    upright_images = [np.asarray(open_image(path), float) for path in image_paths]
    for example in examples:
        np.testing.assert_array_equal(example.mask, PREDICTIONS[example.expression].mask, example.expression)
        assert min(np.abs(example.image - pixels).mean() for pixels in upright_images) < 1


# Best first. They overlap, touch, and have holes and several parts.
INSTANCES = [dataclasses.replace(item, score=0.9 - index / 20) for index, item in enumerate(PREDICTIONS.values())]
INSTANCE_PREDICTIONS = {
    "all the shapes": Prediction.from_instances(INSTANCES, HEIGHT, WIDTH, presence=0.9),
    "the ring": Prediction.from_instances(INSTANCES[:1], HEIGHT, WIDTH, presence=0.9),
    "a unicorn": Prediction.from_instances(INSTANCES[:2], HEIGHT, WIDTH, presence=0.1, found=False),
}


def export_instances(format_name, image_path, output_directory):
    image = open_image(image_path)
    results = [Result.from_prediction(prediction, text, image) for text, prediction in INSTANCE_PREDICTIONS.items()]
    with open_annotation_writer(format_name, output_directory, list(INSTANCE_PREDICTIONS)) as writer:
        writer.add_image(image_path, results)
    return writer


@pytest.mark.parametrize("format_name", WRITERS)
def test_instances_round_trip_through_refseg_prep(format_name, image_paths, tmp_path):
    writer = export_instances(format_name, image_paths[0], tmp_path)
    prep_cli.main([format_name, str(writer.source_path), str(tmp_path / "data"), "--val-fraction", "0"])
    examples = refseg_jax.open_dataset(tmp_path / "data", "train")
    actual = {example.expression: [target.rle for target in example.targets] for example in examples}
    assert actual.pop("a unicorn", []) == []
    assert actual == {"all the shapes": [instance.rle for instance in INSTANCES], "the ring": [INSTANCES[0].rle]}


def fill_polygon(vertices):
    """Return the pixels whose centers scikit-image finds inside `vertices` [n, 2]."""
    return polygon2mask((HEIGHT, WIDTH), np.asarray(vertices)[:, ::-1] - 0.5)


def read_coco_instances(writer):
    coco = COCO(writer.source_path)
    return [(coco.cats[item["category_id"]]["name"], coco.annToMask(item)) for item in coco.anns.values()]


def read_labelme_instances(writer):
    masks_by_group = collections.defaultdict(lambda: np.zeros((HEIGHT, WIDTH), bool))
    for shape in json.loads((writer.directory / "A.json").read_text())["shapes"]:
        mask = masks_by_group[shape["label"], shape["group_id"]]
        if shape["shape_type"] == "polygon":
            mask |= fill_polygon(shape["points"])
        else:
            (x0, y0), (x1, y1) = shape["points"]
            mask[y0 : y1 + 1, x0 : x1 + 1] = np.asarray(Image.open(io.BytesIO(base64.b64decode(shape["mask"]))))
    return [(label, mask) for (label, _), mask in masks_by_group.items()]


def read_yolo_instances(writer):
    names = yaml.safe_load((writer.directory / "data.yaml").read_bytes())["names"]
    rows = [np.array(line.split(), float) for line in (writer.directory / "labels/A.txt").read_text().splitlines()]
    return [(names[int(row[0])], fill_polygon(row[1:].reshape(-1, 2) * (WIDTH, HEIGHT))) for row in rows]


@pytest.mark.parametrize(
    ("format_name", "read_instances"),
    [("coco", read_coco_instances), ("labelme", read_labelme_instances), ("yolo", read_yolo_instances)],
)
def test_other_libraries_read_one_annotation_for_each_instance(format_name, read_instances, image_paths, tmp_path):
    labels, actual_masks = zip(*read_instances(export_instances(format_name, image_paths[0], tmp_path)), strict=True)
    assert labels == ("all the shapes",) * len(INSTANCES) + ("the ring",)
    for actual, instance in zip(actual_masks, [*INSTANCES, INSTANCES[0]], strict=True):
        # scikit-image and COCO round differently on a slanted edge, which affects only pixels at the boundary.
        is_boundary = find_boundaries(instance.mask, connectivity=2)
        assert not ((actual != instance.mask) & ~is_boundary).any()
        assert (actual != instance.mask).sum() <= 0.05 * instance.mask.sum()


def test_pycocotools_reads_the_coco_annotations(image_paths, tmp_path):
    coco = COCO(export_annotations("coco", image_paths, tmp_path).source_path)
    assert "model-labelled" in coco.dataset["info"]["description"]
    assert len(coco.anns) == 3 * len(PREDICTIONS)
    for annotation in coco.anns.values():
        prediction = PREDICTIONS[coco.cats[annotation["category_id"]]["name"]]
        rows, columns = np.nonzero(prediction.mask)
        x0, y0, x1, y1 = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
        assert annotation["bbox"] == [x0, y0, x1 - x0, y1 - y0]
        assert np.array_equal(coco.annToMask(annotation), prediction.mask)
        assert (annotation["score"], annotation["area"]) == (prediction.score, prediction.mask.sum())
    for entry in coco.imgs.values():  # upright whether or not a tool applies EXIF rotation
        with Image.open(tmp_path / "coco" / "images" / entry["file_name"]) as image:
            assert (image.size, image.getexif().get(ExifTags.Base.Orientation, 1)) == ((WIDTH, HEIGHT), 1)


def test_labelme_shapes_have_scores(image_paths, tmp_path):
    directory = export_annotations("labelme", image_paths[:1], tmp_path).directory
    shapes = json.loads((directory / "A.json").read_text())["shapes"]
    assert {shape["label"]: shape["score"] for shape in shapes} == SCORES


def test_yolo_scores_match_the_lines_of_the_label_file(image_paths, tmp_path):
    directory = export_annotations("yolo", image_paths[:1], tmp_path).directory
    class_names = yaml.safe_load((directory / "data.yaml").read_bytes())["names"]
    [(label_file, scores)] = json.loads((directory / "scores.json").read_text()).items()
    expressions = [class_names[int(line.split()[0])] for line in (directory / label_file).read_text().splitlines()]
    assert dict(zip(expressions, scores, strict=True)) == SCORES


def test_an_interrupt_preserves_the_annotations_already_added(image_paths, tmp_path):
    result = Result.from_prediction(PREDICTIONS["noise"], "noise", open_image(image_paths[0]))
    with pytest.raises(KeyboardInterrupt), open_annotation_writer("coco", tmp_path, ["noise"]) as writer:
        writer.add_image(image_paths[0], [result])
        raise KeyboardInterrupt
    assert len(COCO(writer.source_path).anns) == 1


@pytest.mark.parametrize("format_name", WRITERS)
@pytest.mark.parametrize(
    "source_template",
    ["WhatsApp-Image-2024-01-01-at-10-30-00-AM-warehouse-north-entrance-camera-{}_jpeg", "倉庫" * 25 + "{}_WEBP"],
)
def test_exported_roboflow_copies_share_a_split(tmp_path, format_name, source_template):
    rng = np.random.default_rng(0)
    expressions = [f"object {index}" for index in range(4)]
    with open_annotation_writer(format_name, tmp_path, expressions) as writer:
        for index in list(range(4)) * 4:
            path = tmp_path / f"{source_template.format(index)}.rf.{rng.bytes(16).hex()}.jpg"
            Image.fromarray(rng.integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)).save(path)
            rle = masks.encode(RADIUS < 9)
            box = masks.compute_bounding_box(rle)
            result = Result(box, rle, 0.5, expression=expressions[index], image=open_image(path))
            writer.add_image(path, [result])
    prep_cli.main([format_name, str(writer.source_path), str(tmp_path / "out"), "--val-fraction", "0.5"])
    train, val = (
        {example.expression for example in refseg_jax.open_dataset(tmp_path / "out", split) if example.is_present}
        for split in ("train", "val")
    )
    assert (len(train), len(val), train & val) == (2, 2, set())
