"""Label maps: several masks in one array, with one label for each pixel."""

from collections.abc import Sequence

import numpy as np

from . import masks

MAX_LABELS = 254  # 0 is the background, and 255 is DAVIS's ignore label


def make_label_map(rles: Sequence[masks.Rle], scores: Sequence[float]) -> np.ndarray:
    """Return uint8 [height, width]: the 1-based index in `rles` of the mask that covers each pixel, or 0.

    Where masks overlap, the highest of `scores` wins. A tie goes to the lowest index.
    """
    labels = np.zeros(rles[0]["size"], np.uint8, order="F")  # the memory order of decoded masks
    best_first = np.argsort(np.negative(scores), kind="stable").tolist()
    for index in reversed(best_first):
        np.copyto(labels, index + 1, where=masks.decode(rles[index]))
    return labels
