"""The inputs and outputs of a `Segmenter`."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from PIL import Image

from .prediction import Prediction


@dataclasses.dataclass(frozen=True)
class Request[Metadata]:
    """One image and its expressions. The caller's `metadata` is returned in the response."""

    image: Image.Image  # RGB
    expressions: Sequence[str]
    metadata: Metadata
    boxes: np.ndarray | None = None  # [expressions, 4] in pixels, inside the image: segment these boxes

    def wrap_as_metadata(self) -> Request[Request[Metadata]]:
        """Return the same request with this one as its metadata, for a caller that needs the image afterwards."""
        return Request(self.image, self.expressions, self, self.boxes)

    def apply_boxes(self, predictions: Sequence[Prediction]) -> list[Prediction]:
        """Return `predictions` with exactly the given `boxes`, if there are any.

        A given box states that the object is present, so it overrides a model's `found=False`.
        """
        if self.boxes is None:
            return list(predictions)
        pairs = zip(predictions, self.boxes, strict=True)
        return [dataclasses.replace(prediction.best_guess or prediction, box=box) for prediction, box in pairs]


@dataclasses.dataclass(frozen=True)
class Response[Metadata]:
    """The predictions for one request, and that request's `metadata`."""

    predictions: list[Prediction]  # one for each expression of the request
    metadata: Metadata


@dataclasses.dataclass(frozen=True)
class SegmentOptions:
    """Settings for a whole stream of requests. A model ignores those that do not apply to it."""

    max_tokens: int | None = None  # caps the output of a model that emits a sequence
    max_batch_size: int | None = None  # caps the expressions in a batch, and so the requests that are in flight
    with_attention: bool = False  # whether to compute `Prediction.attention`
    needs_masks: bool = True  # False if the caller replaces the masks, so that a model may leave them empty
    track: bool = False  # the requests are consecutive video frames: follow one object for each expression


@dataclasses.dataclass(frozen=True)
class Capabilities:
    """The inputs and outputs that a `Segmenter` supports."""

    model_name: str  # the name of the architecture, for error messages
    emits_masks: bool = True  # False for a model that was trained on boxes alone
    emits_attention: bool = False  # whether it sets `Prediction.attention`
    accepts_boxes: bool = False  # whether it segments `Request.boxes`
    tracks_objects: bool = False  # whether it supports `SegmentOptions.track`
    uses_accelerator: bool = False  # whether it runs on a GPU or TPU, which gains from more images in flight
