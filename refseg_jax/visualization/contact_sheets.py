"""Arranges captioned images in a grid."""

import math
from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw

from .overlays import Color

COLUMN_COUNT = 4
COLUMN_GAP = 4  # in pixels
CAPTION_HEIGHT = 24  # in pixels
FONT_SIZE = 14  # in pixels
MAX_CAPTION_LENGTH = 80  # in characters


def draw_contact_sheet(
    images: Sequence[Image.Image], captions: Sequence[str], tile_size: int, legend: Mapping[str, Color] | None = None
) -> Image.Image:
    """Return a grid of `images` in row-major order, each below its one-line entry of `captions`.

    Each image gets a square of `tile_size` pixels. Images and captions that exceed it are cropped. A last line shows
    the colors of `legend` with their names.
    """
    column_width = tile_size + COLUMN_GAP
    row_height = tile_size + CAPTION_HEIGHT
    row_count = math.ceil(len(images) / COLUMN_COUNT)
    legend_height = CAPTION_HEIGHT if legend else 0
    sheet = Image.new("RGB", (COLUMN_COUNT * column_width, row_count * row_height + legend_height), "white")
    for index, (image, caption) in enumerate(zip(images, captions, strict=True)):
        tile = Image.new("RGB", (tile_size, row_height), "white")
        tile.paste(image, (0, CAPTION_HEIGHT))
        ImageDraw.Draw(tile).text((2, 5), caption[:MAX_CAPTION_LENGTH], "black", font_size=FONT_SIZE)
        row, column = divmod(index, COLUMN_COUNT)
        sheet.paste(tile, (column * column_width, row * row_height))
    if legend:
        _draw_legend(ImageDraw.Draw(sheet), legend, row_count * row_height)
    return sheet


def _draw_legend(draw: ImageDraw.ImageDraw, legend: Mapping[str, Color], top: int) -> None:
    left = 2.0
    for name, color in legend.items():
        draw.rectangle((left, top + 6, left + FONT_SIZE, top + 6 + FONT_SIZE), color)
        draw.text((left + 1.5 * FONT_SIZE, top + 5), name, "black", font_size=FONT_SIZE)
        left += draw.textlength(name, font_size=FONT_SIZE) + 3 * FONT_SIZE
