"""Validation, orientation and public ids of source images."""

import numpy as np
import pytest
from helpers.label_files import HEIGHT, WIDTH, prepare_examples, write_coco, write_file, write_image
from PIL import ExifTags, Image

from refseg_jax import UserError
from refseg_jax.data.storage import schema
from refseg_jax.io.images import open_image


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "heic"])
@pytest.mark.parametrize(("orientation", "rotation_count"), [(6, 1), (3, 2), (8, 3)])
def test_annotations_follow_exif_orientation(tmp_path, prepare_source, suffix, orientation, rotation_count):
    pixels = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    pixels[:12, :12] = 255
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(pixels, rotation_count)).save(tmp_path / f"a.{suffix}", exif=exif.tobytes())
    [example] = prepare_source("coco", write_coco(tmp_path / "c.json", names=[f"a.{suffix}"]))["train"]
    assert example.image[example.mask].mean() > 240


def test_16_bit_image_is_read_and_32_bit_image_is_rejected(prepare_source, tmp_path):
    Image.new("I", (WIDTH, HEIGHT), 128).save(tmp_path / "a.tif")
    with pytest.raises(SystemExit, match=r"a\.tif.*8 or 16 bits"):
        prepare_source("coco", write_coco(tmp_path / "a.json", names=["a.tif"]))
    Image.new("I;16", (WIDTH, HEIGHT), 100 * 257).save(tmp_path / "a.pgm")
    assert (prepare_source("coco", write_coco(tmp_path / "a.json", names=["a.pgm"]))["train"][0].image == 100).all()


def test_corrupt_jpeg_is_rejected(tmp_path):
    content = write_image(tmp_path / "a.jpg").read_bytes()
    write_file(tmp_path / "a.jpg", content[:-200] + b"\xff\xc4\x00\x03\x55" + content[-195:])
    with pytest.raises(UserError):
        open_image(tmp_path / "a.jpg")
    with pytest.raises(SystemExit, match=r"cannot read the image .*a\.jpg"):
        prepare_examples("coco", write_coco(tmp_path / "c.json", names=["a.jpg"]), tmp_path / "out")


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_image_over_pixel_limit_is_rejected(tmp_path):
    Image.new("1", (16_000, 16_000)).save(tmp_path / "a.png")
    with pytest.raises(SystemExit, match=r"a\.png .*179 megapixels"):
        prepare_examples("coco", write_coco(tmp_path / "c.json"), tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "image_fields", "source_id", "alias"),
    [
        ("000000000042.jpg", {}, "sha256:", None),
        ("COCO_val2014_000000000042.jpg", {}, "coco:42", None),
        ("a.jpg", {"coco_url": "http://mscoco.org/images/42"}, "coco:42", None),
        (
            "a.jpg",
            {
                "coco_url": "http://images.cocodataset.org/val2017/000000000042.jpg",
                "flickr_url": "http://farm1.staticflickr.com/94/2416_d9e5b891ed_z.jpg",
            },
            "coco:42",
            b"flickr:2416",
        ),
    ],
)
def test_only_coco_images_get_coco_ids(tmp_path, name, image_fields, source_id, alias):
    write_image(tmp_path / name)
    source = write_coco(tmp_path / "c.json", names=[name], **image_fields)
    [example] = prepare_examples("coco", source, tmp_path / "out")["train"]
    assert example.record.source_id.startswith(source_id)
    aliases = [np.load(path).tolist() for path in tmp_path.glob("out/tables/train.aliases.npy")]
    assert aliases == ([[(0, schema.compute_short_hash(alias))]] if alias else [])


@pytest.mark.parametrize("name", ["COCO_train2014_000000000042_jpg.rf.0a1b.jpg", "8f-COCO_val2014_000000000042.PNG"])
def test_renamed_coco_image_keeps_its_id(tmp_path, name):
    write_image(tmp_path / name)
    [example] = prepare_examples("coco", write_coco(tmp_path / "c.json", names=[name]), tmp_path / "out")["train"]
    assert example.record.source_id == "coco:42"
