"""Non-maximum suppression."""

import numpy as np

from .boxes import compute_iou


def apply_nms(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, max_iou: float, limit: int) -> np.ndarray:
    """Return the indices of the boxes that are not suppressed, best first.

    Args:
        boxes: [n, 4] as x0, y0, x1, y1.
        scores: [n].
        labels: [n]. A box suppresses only boxes with the same label.
        max_iou: A box is suppressed if its IoU with a better box exceeds this.
        limit: The maximum number of indices. Boxes that tie with the last one are returned too.
    """
    remaining = np.argsort(-scores, kind="stable")
    selected: list[int] = []
    while len(remaining):
        best, others = remaining[0], remaining[1:]
        if len(selected) >= limit and scores[best] != scores[selected[-1]]:
            break
        selected.append(best)
        remaining = others[(labels[others] != labels[best]) | (compute_iou(boxes[others], boxes[best]) <= max_iou)]
    return np.array(selected, int)
