"""Decoding the color matrices of H.273, against the forward equations of the standards."""

import av
import numpy as np
import pytest
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc

from refseg_jax.io.video_files import open_clip

COLORS = np.array([(200, 60, 50), (70, 190, 80), (60, 70, 210), (230, 220, 90), (16, 16, 16), (250, 250, 250)]) / 255
RGB_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096


def encode_ycgco(red, green, blue):
    return green / 2 + (red + blue) / 4, green / 2 - (red + blue) / 4, (red - blue) / 2


def encode_bt2020(red, green, blue):
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    return luma, (blue - luma) / 1.8814, (red - luma) / 1.4746


def encode_constant_luminance(red, green, blue):
    linear = [value / 4.5 if value < 0.081 else ((value + 0.099) / 1.099) ** (1 / 0.45) for value in (red, green, blue)]
    luminance = np.dot([0.2627, 0.678, 0.0593], linear)
    luma = 4.5 * luminance if luminance < 0.018 else 1.099 * luminance**0.45 - 0.099
    return (
        luma,
        (blue - luma) / (1.9404 if blue <= luma else 1.5816),
        (red - luma) / (1.7184 if red <= luma else 0.9936),
    )


def encode_ydzdx(x, y, z):
    return y, (0.986566 * z - y) / 2, (x - 0.991902 * y) / 2


def encode_pq_ictcp(*rgb):
    root = np.array(rgb) ** (1 / 78.84375)
    power = (RGB_TO_LMS @ ((root - 0.8359375) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578)) ** 0.1593017578
    lms = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    return np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) @ lms / 4096


def encode_hlg_ictcp(*rgb):
    a, b, c = 0.17883277, 0.28466892, 0.55991073
    linear = RGB_TO_LMS @ [value**2 / 3 if value <= 0.5 else (np.exp((value - c) / a) + b) / 12 for value in rgb]
    lms = [np.sqrt(3 * value) if value <= 1 / 12 else a * np.log(12 * value - b) + c for value in linear]
    return np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) @ lms / 4096


def write_tagged_frame(path, planes, bits, **tags):
    """Write `planes` [3, height, width] losslessly as 4:2:0 video, with the color `tags` of a codec context."""
    pixel_format, dtype = ("yuv420p", np.uint8) if bits == 8 else (f"yuv420p{bits}le", np.uint16)
    frame = av.VideoFrame(planes.shape[2], planes.shape[1], pixel_format)
    for plane, values in zip(frame.planes, [planes[0], *planes[1:, ::2, ::2]], strict=True):
        padding = plane.line_size // np.dtype(dtype).itemsize - plane.width
        plane.update(np.pad(values.round().astype(dtype), [(0, 0), (0, padding)]))
    with av.open(str(path), "w") as container:
        stream = container.add_stream("ffv1", 25, width=frame.width, height=frame.height, pix_fmt=pixel_format)
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("color_range", [ColorRange.MPEG, ColorRange.JPEG])
@pytest.mark.parametrize(
    ("matrix", "encode", "transfer", "bits"),
    [
        (8, encode_ycgco, ColorTrc.BT709, 8),
        (8, encode_ycgco, ColorTrc.BT709, 10),
        (9, encode_bt2020, ColorTrc.BT2020_10, 10),
        (10, encode_constant_luminance, ColorTrc.BT2020_10, 10),
        (11, encode_ydzdx, ColorTrc.BT709, 10),
        (12, encode_bt2020, ColorTrc.BT2020_10, 10),
        (13, encode_constant_luminance, ColorTrc.BT2020_10, 10),
        (14, encode_pq_ictcp, ColorTrc.SMPTE2084, 16),
        (14, encode_hlg_ictcp, ColorTrc.ARIB_STD_B67, 16),
    ],
)
def test_tagged_colors_are_decoded(tmp_path, matrix, encode, transfer, bits, color_range):
    colors = 0.4 + 0.3 * COLORS if encode is encode_pq_ictcp else COLORS  # PQ spans six orders of magnitude
    black, luma_span, chroma_span = (16, 219, 219 if matrix == 8 else 224)
    if color_range == ColorRange.JPEG:
        black, luma_span, chroma_span = 0, 255, 255
    codes = np.array([encode(*color) for color in colors]) * (luma_span, chroma_span, chroma_span) + (black, 128, 128)
    planes = codes.T[:, None].repeat(16, 1).repeat(18, 2) * 2 ** (bits - 8)
    tags = {"color_range": color_range, "color_trc": transfer, "color_primaries": ColorPrimaries.BT2020}
    [frame] = open_clip(write_tagged_frame(tmp_path / "a.mkv", planes, bits, colorspace=matrix, **tags)).frames
    np.testing.assert_allclose(np.asarray(frame.image)[8, 9::18], 255 * colors, atol=3)
