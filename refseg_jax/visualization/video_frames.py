"""Draws the predictions of several expressions on one video frame, each in its own color."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from ..structures.label_maps import MAX_LABELS, make_label_map
from ..structures.prediction import Prediction
from .overlays import GROUND_TRUTH_COLOR, PREDICTION_COLOR, Color, draw_instances, format_label

MAX_LONG_SIDE = 1920  # the size limit of a drawn frame, in pixels; label maps keep the size of the input
EXPRESSION_COLORS = [
    PREDICTION_COLOR,
    GROUND_TRUTH_COLOR,
    (255, 60, 200),
    (130, 255, 50),
    (255, 235, 0),
    (160, 130, 255),
]
_LABEL_PALETTE = [0, 0, 0, *np.resize(EXPRESSION_COLORS, 3 * MAX_LABELS).tolist()]  # label 0 is the background


class FrameAnnotation(NamedTuple):
    """The prediction for one expression in one frame."""

    expression: str
    prediction: Prediction  # if it is not found, it appears only in the legend


def draw_video_frame(image: Image.Image, annotations: Sequence[FrameAnnotation]) -> Image.Image:
    """Return a copy of `image`, at most `MAX_LONG_SIDE` pixels long, with `annotations` and a numbered legend.

    Where annotations overlap, the one with the highest score is on top.
    """
    order = sorted(range(len(annotations)), key=lambda index: annotations[index].prediction.score, reverse=True)
    instances = [instance for index in order for instance in annotations[index].prediction.instances]
    colors = [_get_color(index) for index in order for _ in annotations[index].prediction.instances]
    frame = draw_instances(image, instances, colors, min(max(image.size), MAX_LONG_SIDE))
    _draw_legend(frame, annotations)
    return frame


def draw_label_map(predictions: Sequence[Prediction]) -> Image.Image:
    """Return a palette image in DAVIS's format: a pixel is the 1-based index of one of `predictions`, or 0."""
    rles = [prediction.rle for prediction in predictions]
    scores = [prediction.score for prediction in predictions]
    label_image = Image.fromarray(make_label_map(rles, scores))
    label_image.putpalette(_LABEL_PALETTE)
    return label_image


def _get_color(index: int) -> Color:
    return EXPRESSION_COLORS[index % len(EXPRESSION_COLORS)]


def _draw_legend(frame: Image.Image, annotations: Sequence[FrameAnnotation]) -> None:
    draw = ImageDraw.Draw(frame)
    font_size = max(10, max(frame.size) // 50)
    border_width = max(1, font_size // 10)
    for index, (expression, prediction) in enumerate(annotations):
        label = format_label(expression, prediction.score if prediction.found else None)
        text = f"{index + 1}  {label}" if prediction.found else f"{index + 1}  {label}  not found"
        position = font_size / 2, font_size * (0.4 + 1.3 * index)
        draw.text(
            position, text, _get_color(index), font_size=font_size, stroke_width=border_width, stroke_fill="black"
        )
