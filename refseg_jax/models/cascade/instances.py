"""The proposals that may be instances of an expression's subject: describing and labelling them, in NumPy.

Boxes are corners in fractions of the image. P counts proposals, and M the instance candidates.
"""

import numpy as np
from scipy.special import expit

from ...structures.boxes import compute_area, compute_iou, compute_overlap

MATCH_IOU = 0.5  # a box with at least this IoU is on the object
INSTANCE_FEATURE_COUNT = 16


def describe_instances(
    boxes: np.ndarray, embeddings: np.ndarray, logits: np.ndarray, objectness: np.ndarray
) -> np.ndarray:
    """Return [M, INSTANCE_FEATURE_COUNT], each near unit scale: the detector's scores and the overlaps between boxes.

    No feature identifies a category, so what is learned from them applies to any noun.

    Args:
        boxes: [M, 4], sorted by their logit for the subject, best first.
        embeddings: The detector's unit vectors [M, width].
        logits: [M, 2], for the subject and for the complete expression.
        objectness: [M], the best logit for any common noun.
    """
    subject_logits, scores = logits[:, 0], expit(logits[:, 0]) + 1e-6
    intersection, union = compute_overlap(boxes[:, None], boxes)
    areas = compute_area(boxes) + 1e-6
    ious, inside, around = intersection / (union + 1e-6), intersection / areas[:, None], intersection / areas
    is_better, is_other = np.tri(len(boxes), k=-1), 1 - np.eye(len(boxes))
    score_ratios = scores / (scores + scores[:, None])  # [i, j] is above 0.5 if j outscores i
    prototype = scores**2 @ embeddings / (scores**2).sum()
    columns = [
        *(logits.T / 2 + 2),
        *((logits - logits.max(0)).T / 2 + 1),
        (subject_logits - objectness).clip(-6, 2) / 2,
        np.log1p(np.arange(len(boxes))) - 2,
        4 * np.vecdot(embeddings, embeddings[0]) - 3,
        4 * np.vecdot(embeddings, prototype) - 3,
        *(2 * (overlaps * is_better).max(1) for overlaps in (ious, inside, around)),
        # A duplicate, a part and a box around a group each overlap boxes that score about as high.
        *(2 * (overlaps**2 * score_ratios * is_other).max(1) for overlaps in (ious, inside, around)),
        np.log1p(((around > 0.8) * (ious < MATCH_IOU) * score_ratios).sum(1)),
        np.log1p(((ious >= MATCH_IOU) * score_ratios * is_other).sum(1)),
    ]
    return np.stack(columns, axis=-1)


def match_instances(boxes: np.ndarray, target_boxes: np.ndarray) -> np.ndarray:
    """Return bool [M]: for each of `target_boxes` [n, 4], the first of `boxes` [M, 4] that is on it and is unused."""
    is_instance = np.zeros(len(boxes), bool)
    ious = compute_iou(boxes[:, None], target_boxes)
    for index in np.flatnonzero(ious.max(1, initial=0) >= MATCH_IOU):
        target_index = ious[index].argmax()
        if ious[index, target_index] >= MATCH_IOU:
            is_instance[index], ious[:, target_index] = True, 0
    return is_instance


def suppress_overlaps(boxes: np.ndarray, max_iou: float) -> list[int]:
    """Return the indices of `boxes` [n, 4], best first, whose IoU with each earlier selection is at most `max_iou`."""
    overlaps = compute_iou(boxes[:, None], boxes) > max_iou
    selected_indices: list[int] = []
    for index in range(len(boxes)):
        if not overlaps[index, selected_indices].any():
            selected_indices.append(index)
    return selected_indices
