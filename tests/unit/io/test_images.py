"""Opening and resizing images."""

import io
import warnings

import numpy as np
import pillow_heif
import pytest
import skimage.data
from PIL import ExifTags, Image, PngImagePlugin

from refseg_jax import UserError
from refseg_jax.io import images
from refseg_jax.io.images import open_image, resize_with_ffmpeg


@pytest.mark.parametrize(
    ("name", "image", "expected_color"),
    [
        ("gray.jpg", Image.new("L", (8, 6), 100), (100, 100, 100)),
        ("16_bit.png", Image.new("I;16", (8, 6), 32768), (128, 128, 128)),
        ("16_bit.pgm", Image.new("I;16", (8, 6), 32768), (128, 128, 128)),
        ("cmyk.jpg", Image.new("CMYK", (8, 6), (0, 255, 255, 0)), (255, 0, 0)),
        ("transparent.png", Image.new("RGBA", (8, 6), (9, 9, 9, 0)), (255, 255, 255)),
        ("phone.heic", Image.new("RGB", (8, 6), (0, 0, 255)), (0, 0, 255)),
    ],
)
def test_image_modes_convert_to_the_displayed_color(tmp_path, name, image, expected_color):
    # Saving through Pillow would require the HEIF plugin, which `open_image` must register itself.
    (pillow_heif.from_pillow(image) if name.endswith(".heic") else image).save(tmp_path / name)
    assert np.allclose(open_image(tmp_path / name), np.full((6, 8, 3), expected_color), atol=3)


def test_exif_rotation_is_applied(tmp_path):
    upright = np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8)
    path, exif = tmp_path / "a.png", Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save(path, exif=exif)
    for source in (path, str(path), Image.open(path), upright):
        assert np.array_equal(open_image(source), upright)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("missing.jpg", r"missing\.jpg: No such file"),
        (__file__, "is not an image"),
        (np.zeros((4, 4, 3)), "must be uint8"),
        (np.zeros((3, 8, 8), np.uint8), r"\(3, 8, 8\)"),
        (Image.new("I", (8, 6), 128), "no standard range"),
        (Image.new("F", (8, 6), 0.5), "no standard range"),
        (None, "got NoneType"),
    ],
)
def test_invalid_source_is_rejected(source, message):
    with pytest.raises(UserError, match=message):
        open_image(source)


def test_postscript_is_rejected_without_running_it(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg", "EPS")
    with pytest.raises(UserError, match="it is an EPS file"):
        open_image(tmp_path / "a.jpg")


def test_memory_error_in_the_decoder_is_reported_as_corruption(tmp_path, monkeypatch):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load_end", lambda _: bytes(2**62))  # as with a wrong chunk length
    with pytest.raises(UserError, match=r"a\.png is corrupt"):
        open_image(tmp_path / "a.png")


@pytest.mark.parametrize("pillow_limit", [Image.MAX_IMAGE_PIXELS, None])
def test_pixel_limit_applies_whatever_the_pillow_limit(monkeypatch, pillow_limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillow_limit)
    with pytest.raises(UserError, match="the image huge has over 179 megapixels"):
        open_image(b"P6 14000 14000 255 ", name="huge")


def test_ignore_pillow_warnings_hides_the_warning_for_a_large_image():
    with warnings.catch_warnings(record=True, action="always") as caught:
        Image.open(io.BytesIO(b"P6 10000 10000 255 "))
        images.ignore_pillow_warnings()
        assert images.open_image_header(b"P6 10000 10001 255 ").size == (10_000, 10_001)
    assert [warning.category for warning in caught] == [Image.DecompressionBombWarning]


@pytest.mark.parametrize("size", [(640, 480), (333, 501), (16, 2048), (1, 1), (10_000, 50)])
def test_ffmpeg_resize_approximates_pillow(size):
    image = Image.fromarray(skimage.data.coffee()).resize(size)
    difference = resize_with_ffmpeg(image, 128, 130).astype(int) - image.resize((128, 130), Image.Resampling.BICUBIC)
    assert np.abs(difference).mean() < 0.6


@pytest.mark.parametrize("hot_value", [4096, 65535])
@pytest.mark.parametrize(("header", "shape"), [(b"P5", (24, 32)), (b"P6", (24, 32, 3))])
def test_hot_pixel_does_not_darken_12_bit_data(hot_value, header, shape):
    values = np.random.default_rng(0).integers(0, 4096, shape)
    values[3, 5] = hot_value
    image = open_image(header + b" 32 24 65535 " + values.astype(">u2").tobytes())
    assert (np.asarray(image) == np.atleast_3d(np.minimum(values // 16, 255))).all()
