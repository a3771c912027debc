"""Draws boxes, masks, polygons and text labels on images."""

import base64
import io
import itertools
import unicodedata
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from ..structures.prediction import Instance

Color = tuple[int, int, int]  # RGB

PREDICTION_COLOR = (255, 120, 0)
GROUND_TRUTH_COLOR = (0, 220, 255)
# The colors of one prediction's instances, best first. Each is light enough for black text.
INSTANCE_COLORS = (PREDICTION_COLOR, (255, 90, 210), (130, 255, 50), (255, 235, 0), (170, 140, 255), (70, 255, 200))
MASK_ALPHA = 110  # out of 255
MAX_LABEL_LENGTH = 60
MIN_FONT_SIZE = 8
# ASCII transliterations of the common letters and punctuation that Unicode does not decompose.
ASCII_SPELLINGS = str.maketrans("\u2018\u2019“”„–—øØłŁđĐ", '\'\'"""--oOlLdD') | str.maketrans(
    {"ß": "ss", "æ": "ae", "œ": "oe"}
)


def compute_scaled_size(image: Image.Image, scale: float) -> tuple[int, int]:
    """Return the width and height of `image` multiplied by `scale`, each at least 1 pixel."""
    return max(1, round(image.width * scale)), max(1, round(image.height * scale))


def draw_overlay(
    image: Image.Image,
    box: np.ndarray | None,
    mask: np.ndarray | None,
    rings: Sequence[np.ndarray],
    color: Color = PREDICTION_COLOR,
    long_side: int | None = None,
) -> Image.Image:
    """Return a copy of `image` with one object drawn on it.

    Args:
        image: An RGB image.
        box: [4], as x0, y0, x1, y1 in pixels of `image`, or None to draw no box.
        mask: bool [height, width], or None to draw no mask. It is resized to cover the whole image.
        rings: Polygons and holes, each [vertices, 2] in pixels of `image`.
        color: The color of all three.
        long_side: The length of the result's longer side, in pixels. The default is that of `image`.
    """
    scale = long_side / max(image.size) if long_side else 1
    overlay = image.resize(compute_scaled_size(image, scale))
    _draw_object(overlay, scale, box, mask, rings, color)
    return overlay


def draw_instances(
    image: Image.Image,
    instances: Sequence[Instance],
    colors: Sequence[Color] = INSTANCE_COLORS,
    long_side: int | None = None,
) -> Image.Image:
    """Return a copy of `image` with the box, mask and polygons of each of `instances`, the first one on top.

    Args:
        image: An RGB image.
        instances: The objects, in pixels of `image`.
        colors: The color of each instance. The sequence is repeated if it is shorter than `instances`.
        long_side: The length of the result's longer side, in pixels. The default is that of `image`.
    """
    scale = long_side / max(image.size) if long_side else 1
    overlay = image.resize(compute_scaled_size(image, scale))
    for instance, color in reversed(list(zip(instances, itertools.cycle(colors), strict=False))):
        _draw_object(overlay, scale, instance.box, instance.mask, instance.polygons + instance.holes, color)
    return overlay


def _draw_object(
    overlay: Image.Image,
    scale: float,
    box: np.ndarray | None,
    mask: np.ndarray | None,
    rings: Sequence[np.ndarray],
    color: Color,
) -> None:
    """Draw one object on `overlay`, which is the object's image resized by `scale`."""
    if mask is not None:
        overlay.paste(color, mask=Image.fromarray(mask * np.uint8(MASK_ALPHA)).resize(overlay.size))
    draw = ImageDraw.Draw(overlay)
    line_width = max(1, round(max(overlay.size) / 400))
    if box is not None:
        draw.rectangle((box * scale).tolist(), outline=color, width=line_width)
    for ring in rings:
        closed_ring = np.concatenate([ring, ring[:1]])
        draw.line((closed_ring * scale).ravel().tolist(), color, 2 * line_width, joint="curve")


def format_label(expression: str, score: float | None) -> str:
    """Return the text of an overlay's label: `expression` in ASCII, and `score` unless it is None.

    Pillow's default font has only ASCII, so an expression with no ASCII spelling is omitted.
    """
    characters = unicodedata.normalize("NFKD", expression.translate(ASCII_SPELLINGS))
    text = "".join(character for character in characters if not unicodedata.combining(character))
    words = " ".join(text.split()) if text.isascii() else ""
    if len(words) > MAX_LABEL_LENGTH:
        words = f"{words[: MAX_LABEL_LENGTH - 3]}..."
    return words if score is None else f"{words}  {score:.2f}".lstrip()


def draw_label(
    image: Image.Image, text: str, anchor: tuple[float, float], color: Color = PREDICTION_COLOR, *, small: bool = False
) -> None:
    """Draw `text` on a filled rectangle just above the point `anchor`, moved and shrunk to fit inside `image`."""
    draw = ImageDraw.Draw(image)
    font_size = max(MIN_FONT_SIZE, max(image.size) // (55 if small else 30))
    fitting_size = font_size * image.width / (draw.textlength(text, font_size=font_size) + font_size)
    font_size = min(font_size, int(fitting_size))
    if font_size < MIN_FONT_SIZE or image.height < 4 * font_size:  # it would be illegible, or hide the image
        return
    width, height = draw.textlength(text, font_size=font_size) + font_size / 2, 1.4 * font_size
    left, top = min(anchor[0], image.width - width), max(anchor[1] - height, 0)
    draw.rectangle((left, top, left + width, top + height), color)
    draw.text((left + width / 2, top + height / 2), text, "black", anchor="mm", font_size=font_size)


def encode_jpeg_data_url(image: Image.Image) -> str:
    """Return `image` as a JPEG `data:` URL, for embedding in a self-contained HTML page."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"
