"""Selecting an expression's candidates among the detector's proposals, and describing them, in NumPy.

Boxes are corners in fractions of the image. P counts proposals, K candidates and Q queries.
"""

import functools

import numpy as np
from PIL import Image

from ...structures.boxes import compute_area, compute_iou, compute_overlap, xyxy_to_cxcywh

MAX_CANDIDATE_IOU = 0.7
SALIENT_AREA = 0.06  # the objectness of a smaller proposal is discounted
MIN_LOGIT = -10.0  # the score of a query in a region that has no proposal
# Gaussian windows over a box, in fractions of its size: the centre's y, and the standard deviations along x and y.
BOX_WINDOWS = np.array([(0.5, 0.2, 0.25), (0.22, 0.25, 0.17), (0.75, 0.25, 0.17)])
HUES = np.array([0, 25, 55, 110, 185, 220, 275, 325])  # in degrees: red, orange, yellow, green, ..., pink
GREY_LEVELS = np.array([0.08, 0.35, 0.62, 0.9])
COLOR_CHANNELS, COLOR_GRID_SIZE = len(HUES) + len(GREY_LEVELS) + 1, 48


def select_candidates(boxes: np.ndarray, objectness: np.ndarray, query_logits: np.ndarray, count: int) -> np.ndarray:
    """Return the indices [count] of distinct proposals, from boxes [P, 4] and the logits [P] and [P, Q].

    A quarter are the best matches of the whole expression, which is query 0, whatever their size. An eighth are the
    best matches of any query. The rest are the image's most salient objects, which a description may not name.
    """
    size_penalty = np.log((compute_area(boxes) / SALIENT_AREA).clip(1e-6, 1))
    priorities = [query_logits[:, 0]] * (count // 4) + [query_logits.max(1) + size_penalty / 2] * (count // 8)
    priorities += [-np.logaddexp(0, -objectness) + 2 * size_penalty] * (count - len(priorities))
    selected, suppressed = [], np.zeros(len(boxes), bool)
    for priority in priorities:
        selected.append(np.where(suppressed, -np.inf, priority).argmax())
        suppressed |= compute_iou(boxes, boxes[selected[-1]]) > MAX_CANDIDATE_IOU
        suppressed[selected[-1]] = True
    return np.array(selected)


def pool_query_logits(boxes: np.ndarray, query_logits: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return each query's best logit [K, Q, 3] on each candidate, inside it, and around it.

    The second finds parts ("the man with a hat"), and the third finds neighbours ("the cup by the laptop").
    """
    candidates = boxes[indices, None]
    intersection, union = compute_overlap(candidates, boxes)
    is_same = (intersection > MAX_CANDIDATE_IOU * union) | (indices[:, None] == np.arange(len(boxes)))
    is_inside = intersection > 0.8 * compute_area(boxes)
    is_near = compute_overlap(candidates + np.float32([-0.03, -0.03, 0.03, 0.03]), boxes)[0] > 0
    regions = np.stack([is_same, is_inside & ~is_same, is_near & ~is_inside & ~is_same], axis=1)
    penalties = np.where(regions, np.float32(0), np.float32(-np.inf))  # a sum is faster than a selection per query
    return (penalties[:, None] + np.ascontiguousarray(query_logits.T)[:, None]).max(-1).clip(MIN_LOGIT)


def compute_window_weights(boxes: np.ndarray, grid_size: int) -> np.ndarray:
    """Return the weights [K, windows, grid_size²] of the patches of a grid over the image, in each of `BOX_WINDOWS`."""
    edges = np.linspace(0, 1, grid_size + 1)
    centres = (edges[:-1] + edges[1:]) / 2
    x0, y0, x1, y1 = boxes.T[:, :, None, None]
    x, _, width, height = xyxy_to_cxcywh(boxes).T[:, :, None, None]
    centre_y, spread_x, spread_y = BOX_WINDOWS.T[:, :, None]

    def weigh_axis(low: np.ndarray, high: np.ndarray, mean: np.ndarray, spread: np.ndarray) -> np.ndarray:
        coverage = (np.minimum(high, edges[1:]) - np.maximum(low, edges[:-1])).clip(1e-9)
        weights = coverage * np.exp(-0.5 * ((centres - mean) / (spread + 0.3 / grid_size)) ** 2)
        return (weights / weights.sum(-1, keepdims=True)).astype(np.float32)

    columns = weigh_axis(x0, x1, x, width * spread_x)
    rows = weigh_axis(y0, y1, y0 + height * centre_y, height * spread_y)
    weights = (rows[..., None] * columns[..., None, :]).reshape(len(boxes), len(BOX_WINDOWS), -1)
    return weights * (weights > 1e-10)  # denormal numbers would slow the matrix products down


def compute_color_map(image: Image.Image) -> np.ndarray:
    """Return [COLOR_GRID_SIZE², COLOR_CHANNELS]: each patch's soft histogram of hues and greys, and its sharpness."""
    size = 2 * COLOR_GRID_SIZE
    thumbnail = image.resize((size, size), Image.Resampling.BOX).convert("HSV")
    hue_levels, saturation_levels, value_levels = np.moveaxis(np.asarray(thumbnail), -1, 0)
    saturation, value = saturation_levels / np.float32(255), value_levels / np.float32(255)
    colorfulness = (saturation * value / 0.25).clip(0, 1) ** 2
    hue_table, grey_table = _make_histogram_tables()
    channels = np.concatenate(
        [
            colorfulness * hue_table.take(hue_levels, axis=1),
            (1 - colorfulness) * grey_table.take(value_levels, axis=1),
            4 * np.hypot(*np.gradient(value))[None],
        ]
    )
    rows = channels[:, ::2] + channels[:, 1::2]
    return ((rows[..., ::2] + rows[..., 1::2]) / 4).reshape(COLOR_CHANNELS, -1).T


@functools.cache
def _make_histogram_tables() -> list[np.ndarray]:
    """Return the weights [bins, 256] of `HUES` for each 8-bit hue, and of `GREY_LEVELS` for each 8-bit value."""
    levels = np.arange(256) / 255
    distances = ((360 * levels - HUES[:, None] + 180) % 360 - 180) / 18, (levels - GREY_LEVELS[:, None]) / 0.12
    weights = [np.exp(-0.5 * distance**2) for distance in distances]
    # Negligible weights are zero, because products of them would be denormal numbers.
    return [np.where(table > 1e-10, table / table.sum(0), 0).astype(np.float32) for table in weights]
