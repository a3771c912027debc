"""The base classes of the detectors."""

import abc
import hashlib
import warnings
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

from ...data.phrases import Span, find_noun_phrases
from ...data.tokenization import check_expression
from ...errors import UserError
from ...io.images import ImageSource, open_image
from ...models.glip.processor import MAX_DETECTIONS, MAX_IOU, Detections
from ...structures.nms import apply_nms

Query = tuple[str, Sequence[Span]]  # a caption, and the character ranges of its phrases


def warn_truncated_text(text: str, detector_name: str) -> None:
    """Warn that `text` exceeds the token limit of the detector `detector_name`."""
    warnings.warn(f"{text[:40]!r}... is too long for {detector_name}, and is truncated", stacklevel=2)


class Detector(abc.ABC):
    """An open-vocabulary detector, which returns boxes for the phrases of a caption. `load_detector` returns one.

    Example:
        detector = refseg_jax.load_detector("google/owlvit-base-patch32")
        boxes, scores, labels = detector.detect("image.jpg", "a dog and a ball", threshold=detector.threshold)

    Attributes:
        name: The checkpoint's file name, directory or Hub id.
        threshold: The recommended score threshold for this detector's boxes as training priors.
    """

    name: str
    threshold: float

    def detect(
        self,
        image: ImageSource,
        caption: str,
        spans: Sequence[Span] | None = None,
        resize: bool = True,
        threshold: float = 0.0,
    ) -> Detections:
        """Detect the phrases of `caption` in `image`.

        Args:
            image: A path, the bytes of an image file, a PIL image or a uint8 array [height, width, 3].
            caption: The text that contains the phrases.
            spans: The phrases, as (start, end) character ranges of `caption`. The default is its noun phrases.
            resize: If False, GLIP runs at the image's own resolution. Other detectors require True.
            threshold: Only the boxes with a higher score are returned.

        Returns:
            The detections after non-maximum suppression, by descending score: `boxes` [n, 4], as x0, y0, x1, y1 in
            pixels of the image as displayed; `scores` [n]; and `labels` [n], which are 1-based indices into `spans`.

        Raises:
            UserError: If the image cannot be read, or `caption` or `spans` is invalid.
        """
        check_expression(caption)
        spans = find_noun_phrases(caption) if spans is None else spans
        for span in spans:
            if np.shape(span) != (2,) or not 0 <= span[0] < span[1] <= len(caption):
                raise UserError(f"the span {span} is not (start, end) within the caption's {len(caption)} characters")
        if not len(spans):
            raise UserError("spans is empty: omit it to use the caption's noun phrases")
        [detections] = self.detect_queries(open_image(image), [(caption, spans)], resize)
        return detections.take(detections.scores > threshold)

    @abc.abstractmethod
    def detect_queries(self, image: Image.Image, queries: Sequence[Query], resize: bool = True) -> list[Detections]:
        """Return the detections of each of `queries` in one RGB `image`, which is encoded once if the model allows it.

        Unlike `detect`, this method does not validate the queries or apply a threshold. `resize` is as for `detect`.
        """

    @abc.abstractmethod
    def get_weights(self) -> Iterable[np.ndarray]:
        """Return the model's weight tensors, in a deterministic order."""

    def compute_fingerprint(self) -> str:
        """Return a hash of the weights, as 16 hex digits. It depends on neither the machine nor the file's path."""
        digest = hashlib.sha256()
        for weight in self.get_weights():
            digest.update(weight.tobytes())
        return digest.hexdigest()[:16]


class PhraseDetector(Detector):
    """A detector that scores each phrase independently of the rest of its caption."""

    @abc.abstractmethod
    def score_phrases(self, image: Image.Image, phrases: list[str]) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Return, for each of `phrases`, its boxes [n, 4] in pixels of `image` and their scores [n]."""

    def detect_queries(self, image: Image.Image, queries: Sequence[Query], resize: bool = True) -> list[Detections]:
        """Return the detections of each of `queries` in `image`. A phrase that several queries share is scored once."""
        if not resize:
            raise UserError(f"{self.name} always resizes its images: resize=False applies only to GLIP")
        query_phrases = [_extract_phrases(caption, spans) for caption, spans in queries]
        distinct_phrases = sorted({phrase for phrases in query_phrases for phrase in phrases})
        phrase_outputs = dict(zip(distinct_phrases, self.score_phrases(image, distinct_phrases), strict=True))
        results = []
        for phrases in query_phrases:
            phrase_boxes, phrase_scores = zip(*(phrase_outputs[phrase] for phrase in phrases), strict=True)
            boxes = np.concatenate(phrase_boxes).clip(0, image.size * 2)
            scores = np.concatenate(phrase_scores)
            labels = np.arange(1, len(phrases) + 1).repeat([len(values) for values in phrase_scores])
            indices = apply_nms(boxes, scores, labels, MAX_IOU, MAX_DETECTIONS)
            results.append(Detections(boxes, scores, labels).take(indices))
        return results


def _extract_phrases(caption: str, spans: Sequence[Span]) -> list[str]:
    """Return the text of each span in lower case and without periods, which Grounding DINO reads as separators."""
    return [caption[start:end].lower().replace(".", " ") for start, end in spans]
