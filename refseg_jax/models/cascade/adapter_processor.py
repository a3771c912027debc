"""The adapter's training inputs and targets. Data workers run this module, so it does not import JAX."""

import dataclasses
from typing import override

import numpy as np
from PIL import Image

from ...data.loader import Arrays
from ...data.records import Example
from ...structures.boxes import compute_area
from .cache_keys import hash_image, hash_values
from .processor import CascadeProcessor, list_distinct_queries

MAX_TARGETS = 32  # of one expression; only the largest ones are trained on


@dataclasses.dataclass(frozen=True)
class AdapterProcessor(CascadeProcessor):
    """Builds training batches from `cache`, which is that of a `CachingDetector`."""

    reads_images: bool = True  # to compute their keys

    @override
    def preprocess_image(self, image: Image.Image, *, training: bool = False) -> Arrays:
        """Return the frozen detector's proposals [P, ...] for `image`, by the names of their fields."""
        assert self.cache is not None
        return {name: values[0] for name, values in self.cache.read(hash_image(image)).items()}

    @override
    def make_targets(self, example: Example, length: int, rng: np.random.Generator) -> Arrays:
        """Return the "queries" [2, width] of the complete expression and of its subject, and the padded targets."""
        assert self.cache is not None
        texts, indices = list_distinct_queries(example.expression, self.config)
        boxes = np.reshape([target.box for target in example.targets], (-1, 4))
        boxes = boxes[np.argsort(-compute_area(boxes), kind="stable")[:MAX_TARGETS]]
        padded_boxes = np.zeros((MAX_TARGETS, 4), np.float32)
        padded_boxes[: len(boxes)] = boxes / ((example.record.width, example.record.height) * 2)
        return {
            "queries": self.cache.read(hash_values(*texts))["queries"][indices[[0, -1]]],
            "target_boxes": padded_boxes,
            "target_mask": np.arange(MAX_TARGETS) < len(boxes),
        }
