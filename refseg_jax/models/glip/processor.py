"""GLIP's preprocessing and postprocessing. This module does not import JAX."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from ...data.phrases import Span
from ...structures.nms import apply_nms
from .config import STRIDES

SHORT_SIDE, LONG_SIDE = 800, 1333  # the target length of an image's short side, and the limit of its long side
MIN_PROBABILITY = 0.05  # the minimum probability of a candidate's phrase
CANDIDATES_PER_LEVEL = 1000
MAX_IOU = 0.6  # for non-maximum suppression
MAX_DETECTIONS = 100
ANCHOR_SCALE = 8  # the side of an anchor, in units of its level's stride
CENTER_DELTA_SCALE, SIZE_DELTA_SCALE = 10, 5  # the divisors of the regression outputs
MAX_LOG_SCALE = np.log(1000 / 16)  # the maximum log ratio of a box's size to its anchor's


class Detections(NamedTuple):
    """The boxes that a detector finds for the phrases of one caption."""

    boxes: np.ndarray  # xyxy [n, 4], in pixels
    scores: np.ndarray  # [n]
    labels: np.ndarray  # [n]: the 1-based index of each box's phrase

    def take(self, indices: np.ndarray) -> Detections:
        """Return the detections at `indices`, which may also be a bool mask."""
        return Detections(self.boxes[indices], self.scores[indices], self.labels[indices])


def compute_resized_shape(height: int, width: int) -> tuple[int, int]:
    """Return the height and the width that GLIP's evaluation resizes an image of `height` × `width` to."""
    short_side, long_side = sorted((height, width))
    if long_side / short_side * SHORT_SIDE <= LONG_SIDE:
        resized_short = SHORT_SIDE
    else:
        resized_short = max(1, round(LONG_SIDE * short_side / long_side))
    # GLIP's rounding can exceed `LONG_SIDE`. The bound keeps that excess small for extreme aspect ratios.
    resized_long = min(int(resized_short * long_side / short_side), LONG_SIDE + 11)
    return (resized_short, resized_long) if height <= width else (resized_long, resized_short)


def make_phrase_token_mask(token_spans: Sequence[Span], phrase_spans: Sequence[Span]) -> np.ndarray:
    """Return bool [phrases, tokens], true where a non-empty token's character span overlaps a phrase's."""
    token_starts, token_ends = np.array(token_spans).T
    phrase_starts, phrase_ends = np.array(phrase_spans).reshape(-1, 2).T[..., None]
    return (token_starts < phrase_ends) & (token_ends > phrase_starts) & (token_ends > token_starts)


def make_anchor(stride: int) -> np.ndarray:
    """Return the top-left anchor [4] of the level of `stride`, as inclusive xyxy pixel indices."""
    return (stride - 1) / 2 + np.array([-1, -1, 1, 1]) * (ANCHOR_SCALE * stride - 1) / 2


def decode_candidates(
    outputs: Sequence[np.ndarray],
    phrase_mask: np.ndarray,
    level_shapes: Sequence[Sequence[int]],
    height: int,
    width: int,
) -> Detections:
    """Return each level's highest-scoring pairs of an anchor and a phrase, before non-maximum suppression.

    Args:
        outputs: The network's `Outputs`.
        phrase_mask: bool [phrases, tokens], true at each phrase's tokens.
        level_shapes: The rows and the columns of each level.
        height: The height of the resized image, which the boxes are clipped to.
        width: Its width.
    """
    regression, centerness, token_logits = outputs
    token_weights = (phrase_mask.T / phrase_mask.sum(1).clip(1)).astype(np.float32)
    probabilities = expit(token_logits[:, : phrase_mask.shape[1]]) @ token_weights  # the mean over a phrase's tokens
    boxes, scores, labels = [], [], []
    level_start = 0
    for stride, (row_count, column_count) in zip(STRIDES, level_shapes, strict=True):
        level = slice(level_start, level_start + row_count * column_count)
        anchor_indices, phrase_indices = np.nonzero(probabilities[level] > MIN_PROBABILITY)
        centerness_scores = expit(centerness[level][anchor_indices])
        level_scores = np.sqrt(probabilities[level][anchor_indices, phrase_indices] * centerness_scores)
        best = np.argsort(-level_scores, kind="stable")[:CANDIDATES_PER_LEVEL]
        rows, columns = np.divmod(anchor_indices[best], column_count)
        boxes.append(_decode_boxes(regression[level][anchor_indices[best]], rows, columns, stride))
        scores.append(level_scores[best])
        labels.append(phrase_indices[best] + 1)
        level_start = level.stop
    clipped_boxes = np.concatenate(boxes).clip(0, [width - 1, height - 1] * 2)
    return Detections(clipped_boxes, np.concatenate(scores), np.concatenate(labels))


def _decode_boxes(deltas: np.ndarray, rows: np.ndarray, columns: np.ndarray, stride: int) -> np.ndarray:
    """Apply the regression `deltas` [n, 4] to the anchors at `rows` and `columns`, and return xyxy boxes [n, 4]."""
    anchor_size = ANCHOR_SCALE * stride
    centers = np.stack([columns, rows], 1) * stride + (stride - 1) / 2
    centers += anchor_size * deltas[:, :2] / CENTER_DELTA_SCALE
    half_sizes = (anchor_size * np.exp(np.minimum(deltas[:, 2:] / SIZE_DELTA_SCALE, MAX_LOG_SCALE)) - 1) / 2
    return np.concatenate([centers - half_sizes, centers + half_sizes], 1)


def select_detections(detections: Detections, limit: int = MAX_DETECTIONS) -> np.ndarray:
    """Return the indices of up to `limit` `detections` that non-maximum suppression keeps, highest score first."""
    exclusive_boxes = detections.boxes + np.array([0, 0, 1, 1])  # GLIP's boxes include their last pixel
    return apply_nms(exclusive_boxes, detections.scores, detections.labels, MAX_IOU, limit)
