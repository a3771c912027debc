"""Converts decoded video frames to RGB, including the color matrices of ITU-T H.273 that FFmpeg's scaler rejects."""

from collections.abc import Callable

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, ColorTrc

from ..errors import UserError

# The values of `MatrixCoefficients` in H.273.
_BT709, _UNSPECIFIED, _BT601, _YCGCO, _BT2020, _BT2020_CONSTANT_LUMINANCE = 1, 2, 6, 8, 9, 10
_YDZDX, _DERIVED, _DERIVED_CONSTANT_LUMINANCE, _ICTCP, _IPT_C2, _YCGCO_RE, _YCGCO_RO = range(11, 18)
_SCALER_MATRICES = (0, _BT709, _UNSPECIFIED, 4, 5, _BT601, 7, _BT2020)
_MATRIX_BY_PRIMARIES = {
    ColorPrimaries.BT2020: _BT2020,
    ColorPrimaries.BT470M: _BT601,
    ColorPrimaries.BT470BG: _BT601,
    ColorPrimaries.SMPTE170M: _BT601,
}

# From BT.2100.
_RGB_TO_LMS = np.float32([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_LMS_TO_ICTCP = np.float32([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096
_LMS_TO_HLG_ICTCP = np.float32([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096
_HLG_A, _HLG_B, _HLG_C = 0.17883277, 0.28466892, 0.55991073
_PQ_M1, _PQ_M2, _PQ_C1, _PQ_C2, _PQ_C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128


def convert_frame_to_rgb(frame: av.VideoFrame, width: int) -> np.ndarray:
    """Return `frame`, stretched to `width`, as uint8 [height, width, 3]. This may change the frame's color tag."""
    matrix = _resolve_matrix(frame)
    if matrix not in _CONVERTERS:
        frame.colorspace = matrix
        return frame.to_ndarray(format="rgb24", width=width, height=frame.height)
    frame.colorspace = _UNSPECIFIED  # so that the scaler only resamples the planes
    color_range = ColorRange.JPEG if frame.color_range == ColorRange.JPEG else ColorRange.MPEG
    resampled = frame.reformat(
        width, frame.height, "yuv444p16le", src_color_range=color_range, dst_color_range=color_range
    )
    planes = np.stack(
        [np.frombuffer(plane, "<u2").reshape(frame.height, -1)[:, :width] for plane in resampled.planes]
    ) / np.float32(256)
    black, luma_span, chroma_span = (0, 255, 255) if color_range == ColorRange.JPEG else (16, 219, 224)
    if matrix in (_YCGCO, _YCGCO_RE, _YCGCO_RO):  # these are applied to RGB values that are already quantized
        chroma_span = luma_span
    is_hlg_ictcp = matrix == _ICTCP and frame.color_trc == ColorTrc.ARIB_STD_B67
    convert = _convert_hlg_ictcp if is_hlg_ictcp else _CONVERTERS[matrix]
    channels = convert((planes[0] - black) / luma_span, *(planes[1:] - 128) / chroma_span)
    return (np.stack(channels, axis=-1).clip(0, 1) * 255).round().astype(np.uint8)


def _resolve_matrix(frame: av.VideoFrame) -> int:
    """Return the key of `_CONVERTERS`, or the member of `_SCALER_MATRICES`, with which to convert `frame`."""
    matrix = frame.colorspace
    if matrix in _SCALER_MATRICES:
        return matrix
    if frame.format.is_rgb or len(frame.format.components) < 3:  # there is no chroma for the tag to apply to
        return _UNSPECIFIED
    if matrix == _IPT_C2:
        raise UserError("its colors are in IPT-C2, which needs Dolby Vision's metadata: convert it to BT.709")
    if matrix == _DERIVED_CONSTANT_LUMINANCE and frame.color_primaries == ColorPrimaries.BT2020:
        return _BT2020_CONSTANT_LUMINANCE
    if matrix in (_DERIVED, _DERIVED_CONSTANT_LUMINANCE):
        return _MATRIX_BY_PRIMARIES.get(frame.color_primaries, _BT709)  # type: ignore[call-overload]
    return matrix if matrix in _CONVERTERS else _UNSPECIFIED  # a reserved value


def _convert_ycgco(luma: np.ndarray, green: np.ndarray, orange: np.ndarray) -> list[np.ndarray]:
    return [luma - green + orange, luma + green, luma - green - orange]


def _convert_constant_luminance(luma: np.ndarray, cb: np.ndarray, cr: np.ndarray) -> list[np.ndarray]:
    """Invert table 4 of BT.2020, in which the luma encodes a weighted sum of linear light."""

    def to_linear_light(signal: np.ndarray) -> np.ndarray:
        return np.where(signal < 0.081, signal / 4.5, ((signal.clip(0) + 0.099) / 1.099) ** (1 / 0.45))

    red = luma + np.where(cr <= 0, 1.7184 * cr, 0.9936 * cr)
    blue = luma + np.where(cb <= 0, 1.9404 * cb, 1.5816 * cb)
    green = ((to_linear_light(luma) - 0.2627 * to_linear_light(red) - 0.0593 * to_linear_light(blue)) / 0.678).clip(0)
    return [red, np.where(green < 0.018, 4.5 * green, 1.099 * green**0.45 - 0.099), blue]


def _convert_ictcp(*planes: np.ndarray) -> list[np.ndarray]:
    """Return RGB with the same PQ transfer function as the `planes` I, Ct and Cp."""
    root = np.tensordot(np.linalg.inv(_LMS_TO_ICTCP), np.stack(planes), 1).clip(0, 1) ** (1 / _PQ_M2)
    lms = ((root - _PQ_C1).clip(0) / (_PQ_C2 - _PQ_C3 * root)) ** (1 / _PQ_M1)
    power = np.tensordot(np.linalg.inv(_RGB_TO_LMS), lms, 1).clip(0) ** _PQ_M1
    return list(((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2)


def _convert_hlg_ictcp(*planes: np.ndarray) -> list[np.ndarray]:
    """Return RGB with the same HLG transfer function as the `planes` I, Ct and Cp."""
    signal = np.tensordot(np.linalg.inv(_LMS_TO_HLG_ICTCP), np.stack(planes), 1).clip(0, 1)
    lms = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12)
    rgb = np.tensordot(np.linalg.inv(_RGB_TO_LMS), lms, 1).clip(0)
    return list(np.where(rgb <= 1 / 12, np.sqrt(3 * rgb), _HLG_A * np.log((12 * rgb).clip(1) - _HLG_B) + _HLG_C))


# Each maps the luma in [0, 1] and two chroma planes in [-0.5, 0.5], all [height, width], to red, green and blue.
_CONVERTERS: dict[int, Callable[..., list[np.ndarray]]] = {
    _YCGCO: _convert_ycgco,
    _YCGCO_RE: lambda luma, green, orange: _convert_ycgco(4 * luma, 2 * green, 2 * orange),  # RGB has 2 bits fewer
    _YCGCO_RO: lambda luma, green, orange: _convert_ycgco(2 * luma, green, orange),  # RGB has 1 bit fewer
    _BT2020_CONSTANT_LUMINANCE: _convert_constant_luminance,
    _YDZDX: lambda luma, dz, dx: [2 * dx + 0.991902 * luma, luma, (2 * dz + luma) / 0.986566],
    _ICTCP: _convert_ictcp,
}
