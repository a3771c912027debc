"""SAM 2.1's masks for annotated boxes, cached by content."""

import functools
import hashlib
from collections.abc import Sequence

import numpy as np

from refseg_jax.data.feature_cache import FeatureCache
from refseg_jax.data.records import Record
from refseg_jax.models.cascade.config import CascadeConfig
from refseg_jax.models.model_card import format_public_name
from refseg_jax.models.pretrained import Checkpoint
from refseg_jax.models.sam2.runner import BoxPrompt, Sam2Runner
from refseg_jax.structures.masks import Rle


class MaskSource:
    """Segments boxes. Datasets that share an image and a box, as the RefCOCO datasets do, compute its mask once.

    Attributes:
        name: The model and its input size, as stored with the masks.
        fingerprint: A hash that is equal for sources that return the same masks.
    """

    def __init__(self, model: str, image_size: int, dtype: str) -> None:
        """`model` is a Hub repository or a directory of SAM 2, and `image_size` the side of its input in pixels."""
        self._model, self._image_size, self._dtype = model, image_size, dtype
        self._logit_bias = CascadeConfig.mask_logit_bias if image_size <= CascadeConfig.mask_image_size else 0.0
        self.name = f"{format_public_name(model)} at {image_size} pixels"
        identity = Checkpoint(model).compute_fingerprint(), image_size, self._dtype, self._logit_bias
        self.fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self._cache = FeatureCache.open(f"masks-{self.fingerprint}")

    @functools.cached_property
    def _runner(self) -> Sam2Runner:
        return Sam2Runner(self._model, self._dtype, self._image_size)

    def segment_boxes(self, record: Record, boxes: Sequence[np.ndarray]) -> list[Rle]:
        """Return the mask for each of `boxes`, each [4] in pixels of the image of `record`."""
        if not boxes:
            return []
        image_key = record.content_hash.hex()
        box_keys = [np.asarray(box, "<f8").tobytes().hex() for box in boxes]
        counts = self._cache.read(image_key) if self._cache.has_entry(image_key) else {}
        if missing_boxes := {key: box for key, box in zip(box_keys, boxes, strict=True) if key not in counts}:
            image = record.open_image()
            prompts = [BoxPrompt(0, box, image.size) for box in missing_boxes.values()]
            outputs = self._runner.segment_boxes(self._runner.encode_image(image), prompts, self._logit_bias)
            for key, (rle, _) in zip(missing_boxes, outputs, strict=True):
                counts[key] = np.frombuffer(rle["counts"].encode(), np.uint8)
            self._cache.write(image_key, counts)
        return [Rle(size=[record.height, record.width], counts=counts[key].tobytes().decode()) for key in box_keys]
