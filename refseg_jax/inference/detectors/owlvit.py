"""OWL-ViT as a detector."""

from collections.abc import Iterable

import numpy as np
from PIL import Image
from scipy.special import expit

from ...models.owlvit.proposals import score_proposals
from ...models.owlvit.runner import OwlVitRunner
from ...runtime.process import enable_compilation_cache
from .base import PhraseDetector, warn_truncated_text


class OwlVitDetector(PhraseDetector):
    """OWL-ViT in JAX, loaded from the Hub id or directory `name`."""

    threshold = 0.05  # its scores are much lower than those of other detectors

    def __init__(self, name: str, dtype: str) -> None:
        enable_compilation_cache()
        self.name = name
        self._runner = OwlVitRunner(name, dtype)

    def get_weights(self) -> Iterable[np.ndarray]:
        """Return the checkpoint's floating-point tensors sorted by name, as `HuggingFaceDetector` does."""
        tensors = self._runner.checkpoint.iterate_tensors()
        return (tensor.astype(np.float32, copy=False) for tensor in tensors if tensor.dtype.kind != "i")

    def score_phrases(self, image: Image.Image, phrases: list[str]) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Return, for each of `phrases`, all proposals' boxes [n, 4] in pixels of `image` and their scores [n]."""
        for phrase in phrases:
            if self._runner.tokenizer.encode(phrase).overflowing:
                warn_truncated_text(phrase, self.name)
        proposals = self._runner.compute_proposals(image)
        boxes = proposals.boxes.astype(np.float64) * (image.size * 2)
        scores = expit(score_proposals(proposals, self._runner.embed_queries(phrases)))
        return [(boxes, phrase_scores) for phrase_scores in scores.T]
