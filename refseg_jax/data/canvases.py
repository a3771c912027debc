"""Canvases are the few padded sizes of a model that preserves the aspect ratio. All images of a step share one."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeGuard, runtime_checkable

import numpy as np

from .dataset import Dataset

type CanvasSize = tuple[int, int]  # height, width


@runtime_checkable
class CanvasProcessor(Protocol):
    """A processor whose `preprocess_image` and `make_targets` accept a `canvas_size` that contains the image's own."""

    @property
    def canvas_sizes(self) -> Sequence[CanvasSize]:
        """Every canvas, by increasing area. The last one contains all others."""

    def get_canvas_size(self, width: int, height: int) -> CanvasSize:
        """Return the smallest canvas for an image of `width` by `height` pixels."""


def has_several_canvases(processor: object) -> TypeGuard[CanvasProcessor]:
    """Return whether the shapes of the arrays of `processor` depend on the image."""
    return isinstance(processor, CanvasProcessor) and len(processor.canvas_sizes) > 1


def choose_common_canvas(processor: CanvasProcessor, image_sizes: Iterable[tuple[int, int]]) -> CanvasSize:
    """Return the smallest canvas that contains the canvas of each of `image_sizes`, given as (width, height)."""
    heights, widths = zip(*(processor.get_canvas_size(*size) for size in set(image_sizes)), strict=True)
    return next(size for size in processor.canvas_sizes if size[0] >= max(heights) and size[1] >= max(widths))


def compute_canvas_indices(processor: CanvasProcessor, datasets: Sequence[Dataset]) -> np.ndarray:
    """Return the index [records of all `datasets`] of each image's canvas, among the canvases sorted by aspect ratio.

    In that order, adjacent canvases have a small common canvas.
    """
    canvas_sizes = sorted(processor.canvas_sizes, key=lambda size: size[0] / size[1])
    image_sizes = np.concatenate([dataset.get_image_sizes() for dataset in datasets]).astype(np.int64)
    size_codes, inverse_indices = np.unique(image_sizes[:, 0] << 32 | image_sizes[:, 1], return_inverse=True)
    indices = [canvas_sizes.index(processor.get_canvas_size(*divmod(code, 2**32))) for code in size_codes.tolist()]
    return np.array(indices, np.int16)[inverse_indices]
