"""The training inputs of the proposal head. This module does not import JAX."""

import numpy as np

from ...data.loader import Arrays
from ...data.records import Example
from ...structures.boxes import compute_area

MAX_OBJECTS = 24  # per image; the largest are used


def make_object_arrays(example: Example) -> Arrays:
    """Return "objects" [MAX_OBJECTS, 4]: the annotated boxes of the image, in fractions of it, padded with zeros."""
    record = example.record
    boxes = np.array([annotation.box for annotation in record.objects]).reshape(-1, 4)
    boxes = boxes[np.argsort(-compute_area(boxes), kind="stable")[:MAX_OBJECTS]]
    objects = np.zeros((MAX_OBJECTS, 4), np.float32)
    objects[: len(boxes)] = boxes / ((record.width, record.height) * 2)
    return {"objects": objects.clip(0, 1)}
