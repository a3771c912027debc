"""Images with corrupt metadata, without an end marker, or with fewer bits than their file."""

import io
import struct
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from refseg_jax import UserError
from refseg_jax.io.images import open_image

PIXELS = np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8)
# Orientation 6, and an XResolution of type ASCII instead of RATIONAL.
MISTYPED_EXIF = b"Exif\0\0II*\0" + struct.pack("<IH HHII HHI4s I", 8, 2, 0x112, 3, 1, 6, 0x11A, 2, 4, b"abc\0", 0)

pytestmark = pytest.mark.filterwarnings("ignore:::PIL")


def encode_pixels(image_format, pixels=PIXELS, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def decode_with_pillow(content):
    return np.asarray(Image.open(io.BytesIO(content)))


def make_png_chunk(chunk_type, data):
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", zlib.crc32(chunk_type + data))


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "rotation_count"), [(MISTYPED_EXIF, -1), (b"Exif\0\0garbage", 0), (b"Exif\0\0II*\0", 0)]
)
def test_only_the_orientation_of_exif_data_matters(image_format, exif, rotation_count):
    expected = np.rot90(decode_with_pillow(encode_pixels(image_format)), rotation_count)
    image = open_image(encode_pixels(image_format, exif=exif))
    assert np.array_equal(image, expected)
    assert np.array_equal(open_image(image), expected)


@pytest.mark.parametrize("offset", [33, -12], ids=["before the pixels", "after the pixels"])
@pytest.mark.parametrize(
    "chunk",
    [
        make_png_chunk(b"iCCP", b"scanner\0\0" + zlib.compress(bytes(2**21))),
        make_png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(2**21))),
        make_png_chunk(b"pHYs", b"\0"),
        make_png_chunk(b"tEXt", b"Title\0a")[:-4] + bytes(4),
    ],
    ids=["large profile", "large text", "truncated resolution", "wrong checksum"],
)
def test_invalid_png_metadata_is_ignored(tmp_path, chunk, offset):
    content = encode_pixels("PNG")
    (tmp_path / "a.png").write_bytes(content[:offset] + chunk + content[offset:])
    assert np.array_equal(open_image(tmp_path / "a.png"), PIXELS)


@pytest.mark.parametrize("segment", [b"\xff\xe0\0\x07JFIF\0", b"\xff\xe2\0\x0eICC_PROFILE\0"])
def test_truncated_jpeg_metadata_is_ignored(segment):
    content = encode_pixels("JPEG")
    assert np.array_equal(open_image(content[:2] + segment + content[2:]), decode_with_pillow(content))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}])
@pytest.mark.parametrize("trailer", [b"", bytes(1000), b"SEFT" + bytes(range(256)) + b"\xff\x01SEFT"], ids=len)
def test_jpeg_needs_all_pixels_but_no_end_marker(options, trailer):
    content = encode_pixels("JPEG", **options)
    assert np.array_equal(open_image(content[:-2] + trailer), decode_with_pillow(content))
    with pytest.raises(UserError, match="truncated"):
        open_image(content[:-40])


def encode_16_bit_color_png(values):
    height, width, _ = values.shape
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", width, height, 16, 2, 0, 0, 0),
        b"IDAT": zlib.compress(rows),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(make_png_chunk(*item) for item in chunks.items())


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
def test_16_bit_file_is_scaled_from_the_bit_depth_of_its_data(tmp_path, bit_depth):
    values = PIXELS.astype(np.uint16) << (bit_depth - 8)
    assert np.array_equal(open_image(encode_16_bit_color_png(values)), PIXELS)
    for options in ({"byteorder": "<"}, {"byteorder": ">"}, {"compression": "zlib"}):
        tifffile.imwrite(tmp_path / "a.tif", values, **options)
        assert np.array_equal(open_image(tmp_path / "a.tif"), PIXELS)
    for image_format in ("PNG", "TIFF", "PPM"):
        assert np.array_equal(open_image(encode_pixels(image_format, values[..., 0])).getchannel(0), PIXELS[..., 0])


def test_dark_8_bit_image_in_a_16_bit_file_stays_dark():
    dark_pixels = PIXELS // 20
    assert np.array_equal(open_image(encode_16_bit_color_png(dark_pixels * np.uint16(257))), dark_pixels)
