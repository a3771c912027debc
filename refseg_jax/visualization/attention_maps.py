"""Draws the cross-attention of PolyFormer's decoder, as in figure 6 of its paper."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from .overlays import GROUND_TRUTH_COLOR, compute_scaled_size

MAX_PANEL_COUNT = 8
MAX_COLUMN_COUNT = 4
PANEL_LONG_SIDE = 400  # in pixels
PANEL_GAP = 4  # in pixels
# [10, 2]: a five-pointed star around the origin, whose vertices alternate between two radii, in pixels.
STAR_VERTICES = np.array(
    [
        (radius * np.sin(index * np.pi / 5), -radius * np.cos(index * np.pi / 5))
        for index, radius in enumerate([12, 5] * 5)
    ]
)


def draw_attention_maps(image: Image.Image, rings: Sequence[np.ndarray], attention: np.ndarray) -> Image.Image:
    """Return a grid of panels for up to `MAX_PANEL_COUNT` evenly spaced decoding steps.

    Each panel shows that step's attention as a heat map, the vertices decoded so far, and a star on the newest one.

    Args:
        image: An RGB image.
        rings: The decoded rings, each [vertices, 2] in pixels of `image`.
        attention: [vertices, rows, columns], for the vertices of all `rings` in order. Each panel is normalized by its
            own maximum.
    """
    scale = PANEL_LONG_SIDE / max(image.size)
    width, height = compute_scaled_size(image, scale)
    background = image.resize((width, height)).convert("L").convert("RGB")
    scaled_rings = [ring * scale for ring in rings]

    step_count = len(attention)
    steps = np.linspace(0, step_count - 1, min(MAX_PANEL_COUNT, step_count)).round().astype(int).tolist()
    row_count = math.ceil(len(steps) / MAX_COLUMN_COUNT)
    column_count = math.ceil(len(steps) / row_count)
    column_stride, row_stride = width + PANEL_GAP, height + PANEL_GAP
    grid = Image.new("RGB", (column_count * column_stride - PANEL_GAP, row_count * row_stride - PANEL_GAP), "white")
    for index, step in enumerate(steps):
        panel = _blend_heat_map(background, attention[step])
        draw = ImageDraw.Draw(panel)
        _draw_decoded_vertices(draw, scaled_rings, step + 1)
        draw.text((8, 6), f"{step + 1} / {step_count}", "white", font_size=16, stroke_width=2, stroke_fill="black")
        row, column = divmod(index, column_count)
        grid.paste(panel, (column * column_stride, row * row_stride))
    return grid


def _blend_heat_map(background: Image.Image, weights: np.ndarray) -> Image.Image:
    """Return `background` blended with `weights` [rows, columns], from dark blue at 0 to yellow at their maximum."""
    intensity = Image.fromarray((255 * weights / max(weights.max(), 1e-30)).astype(np.uint8))
    intensity = intensity.resize(background.size, Image.Resampling.BICUBIC)
    heat_map = ImageOps.colorize(intensity, "#0d0840", "#fff040", mid="#d03870")
    return Image.blend(background, heat_map, 0.6)


def _draw_decoded_vertices(draw: ImageDraw.ImageDraw, rings: Sequence[np.ndarray], vertex_count: int) -> None:
    """Connect the first `vertex_count` vertices of `rings`, and mark the last of them with a star."""
    remaining_count = vertex_count
    for ring in rings:
        vertices = ring[:remaining_count]
        remaining_count -= len(ring)
        is_closed = remaining_count > 0  # decoding has moved on to the next ring
        path = np.concatenate([vertices, vertices[:1]]) if is_closed else vertices
        draw.line(path.ravel().tolist(), GROUND_TRUTH_COLOR, 2)
        if not is_closed:
            break
    draw.polygon((vertices[-1] + STAR_VERTICES).ravel().tolist(), "white", "black")
