"""Decoding of mask images."""

import io

import numpy as np
import pytest
from helpers.label_files import HEIGHT, WIDTH
from PIL import Image, ImageDraw, ImageFilter
from refseg_jax.data_prep.annotations.mask_files import read_mask

from refseg_jax import UserError

MASK = np.zeros((HEIGHT, WIDTH), bool)
MASK[4:16, 6:18] = True


def encode_image(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def paint_mask(foreground, background):
    return Image.fromarray(np.where(MASK[..., None], foreground, background).astype(np.uint8).squeeze())


def set_palette(image, colors):
    image.putpalette(colors)
    return image


def make_mask_with_ignore_label():
    label_map = np.where(MASK, 3, 255 * np.roll(MASK, 2, 1)).astype(np.uint8)
    return set_palette(Image.fromarray(label_map), [0] * 9 + [99] * 759)


@pytest.mark.parametrize(
    "file",
    [
        encode_image(paint_mask([1], [0])),
        encode_image(paint_mask([0, 0, 128], [0, 0, 0])),
        encode_image(paint_mask([255] * 4, [0, 0, 0, 255])),
        encode_image(paint_mask([0, 0, 0, 255], [255, 255, 255, 0])),
        encode_image(paint_mask([255, 0, 0, 100], [0, 0, 0, 0])),
        encode_image(set_palette(paint_mask([1], [0]), [0] * 6)),
        encode_image(set_palette(paint_mask([1], [0]), [68, 1, 84, 253, 231, 36])),
        encode_image(set_palette(paint_mask([0], [1]), [255, 255, 255, 0, 0, 0])),
        encode_image(set_palette(paint_mask([0], [1]), [0, 0, 0, 255, 255, 255]), transparency=1),
        encode_image(make_mask_with_ignore_label()),
        encode_image(paint_mask([255] * 4, [0, 0, 0, 255]).crop((0, 0, WIDTH - 1, HEIGHT)).crop((0, 0, WIDTH, HEIGHT))),
        encode_image(Image.fromarray(MASK * np.uint16(256))),
        encode_image(Image.fromarray(np.where(MASK, 0.9, 0.1).astype(np.float32)), "TIFF"),
        encode_image(paint_mask([255], [0]), "JPEG", quality=50),
        encode_image(Image.open(io.BytesIO(encode_image(paint_mask([255], [0]), "JPEG")))),
        encode_image(paint_mask([255] * 3, [0] * 3), "WEBP"),
        encode_image(paint_mask([255], [0]).filter(ImageFilter.SMOOTH)),
    ],
    ids=lambda _: "",
)
def test_mask_encodings_decode_to_same_mask(file):
    assert np.array_equal(read_mask(file, "m", one_object=True), MASK)


def test_jpeg_with_low_values_is_rejected():
    with pytest.raises(UserError, match="save the mask as a PNG"):
        read_mask(encode_image(paint_mask([1], [0]), "JPEG"), "m")


def test_mask_without_background_is_rejected():
    with pytest.raises(UserError, match="no black or transparent background"):
        read_mask(encode_image(paint_mask([255, 0, 0], [255, 255, 255])), "m")


def make_id_grid(side, gap, dtype=np.uint8):
    """Return 200 square objects with shuffled ids, `side` pixels wide and `gap` pixels apart."""
    ids = np.random.default_rng(0).permutation(200).reshape(10, 20) + 1
    return np.pad(np.kron(ids, np.pad(np.ones((side, side), int), (0, gap))), 2).astype(dtype)


@pytest.mark.parametrize(("side", "gap"), [(1, 1), (2, 0), (4, 1), (9, 0)])
@pytest.mark.parametrize("encoding", ["gray", "16 bits", "colors", "palette"])
def test_all_instance_ids_are_foreground(side, gap, encoding):
    ids = make_id_grid(side, gap)
    colors = np.random.default_rng(1).integers(1, 256, (256, 3), np.uint8) * (np.arange(256) > 0)[:, None]
    image = {
        "gray": Image.fromarray(ids),
        "16 bits": Image.fromarray(ids * np.uint16(300)),
        "colors": Image.fromarray(colors[ids]),
        "palette": set_palette(Image.fromarray(ids), colors.tobytes()),
    }[encoding]
    assert np.array_equal(read_mask(encode_image(image), "m"), ids > 0)
    with pytest.raises(UserError, match="several objects"):
        read_mask(encode_image(image), "m", one_object=True)


def test_small_objects_on_a_large_object_are_foreground():
    ids = np.pad(np.pad(make_id_grid(2, 2), 40), 5)
    ids[5:-5, 5:-5][ids[5:-5, 5:-5] == 0] = 201
    assert np.array_equal(read_mask(encode_image(Image.fromarray(ids)), "m"), ids > 0)


def draw_ellipse(fill=255):
    image = Image.new("L", (640, 480))
    ImageDraw.Draw(image).ellipse((120, 100, 500, 400), fill)
    return image


@pytest.mark.parametrize(
    "image",
    [
        Image.fromarray(np.where(MASK, 255, np.arange(MASK.size).reshape(MASK.shape) % 7 == 0).astype(np.uint8)),
        draw_ellipse().reduce(4),
        draw_ellipse(100).reduce(4),
        draw_ellipse().resize((160, 120), Image.Resampling.LANCZOS),
        draw_ellipse().reduce(8).resize((320, 240), Image.Resampling.NEAREST),
        *(draw_ellipse().filter(ImageFilter.GaussianBlur(radius)) for radius in (1, 5, 40)),
        *(Image.open(io.BytesIO(encode_image(draw_ellipse(), "JPEG", quality=quality))) for quality in (20, 75, 100)),
        Image.open(io.BytesIO(encode_image(draw_ellipse(), "WEBP"))).convert("L"),
    ],
    ids=lambda _: "",
)
def test_soft_edges_are_thresholded_at_half_intensity(image):
    values = np.asarray(image)
    assert np.array_equal(read_mask(encode_image(image), "m", one_object=True), values > values.max() / 2)


@pytest.mark.parametrize(
    ("gray_level", "image_format", "message"), [(80, "JPEG", "several gray levels"), (127, "PNG", "ignore label")]
)
def test_gray_object_next_to_a_white_one_is_not_lost(gray_level, image_format, message):
    image = draw_ellipse()
    image.paste(gray_level, (0, 0, 110, 300))
    with pytest.raises(UserError, match=message):
        read_mask(encode_image(image, image_format), "m")


@pytest.mark.parametrize("object_shape", [(1, 1), (1, 8), (8, 1)])
@pytest.mark.parametrize("grid_shape", [(10, 20), (200, 1)])
def test_thin_touching_objects_with_consecutive_ids_are_foreground(object_shape, grid_shape):
    ids = np.pad(np.kron(np.arange(1, 201).reshape(grid_shape), np.ones(object_shape)), 2).astype(np.uint8)
    assert np.array_equal(read_mask(encode_image(Image.fromarray(ids)), "m"), ids > 0)


def test_blurred_object_without_a_plateau_is_thresholded():
    image = draw_ellipse().filter(ImageFilter.GaussianBlur(100))
    values = np.asarray(image)
    assert np.array_equal(read_mask(encode_image(image), "m"), values > values.max() / 2)
