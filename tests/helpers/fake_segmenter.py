"""A `Segmenter` without a network, for tests whose subject is the code around a model."""

import numpy as np

from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Prediction
from refseg_jax.structures.requests import Capabilities, Response

CAPABILITIES = Capabilities("fake", accepts_boxes=True)


def make_box_prediction(box, image, score=0.9):
    """Return a prediction whose mask and single ring are the rectangle `box` [4], in pixels of `image`."""
    x0, y0, x1, y1 = box = np.asarray(box, np.float64)
    ring = np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)])
    return Prediction(box, masks.rasterize_polygons([ring], image.height, image.width), score, rings=[ring])


def make_plural_prediction(boxes, scores, image, **fields):
    """Return a prediction with one rectangular instance for each of `boxes` [n, 4] and `scores` [n]."""
    instances = [make_box_prediction(box, image, score) for box, score in zip(boxes, scores, strict=True)]
    return Prediction.from_instances(instances, image.height, image.width, **fields)


def predict_center(image, expression):
    """Return the central quarter of `image`, whatever the expression."""
    return make_box_prediction(np.array([0.25, 0.25, 0.75, 0.75]) * (image.size * 2), image)


class FakeSegmenter:
    """Returns `predict(image, expression)`, or the given boxes of a request, and records it and its options."""

    def __init__(self, predict=predict_center, capabilities=CAPABILITIES, max_words=80):
        self.predict, self.capabilities, self.max_words = predict, capabilities, max_words
        self.requests, self.options = [], None

    def segment(self, requests, options):
        self.options = options
        for request in requests:
            self.requests.append(request)
            if request.boxes is None:
                predictions = [self.predict(request.image, expression) for expression in request.expressions]
            else:
                predictions = [make_box_prediction(box, request.image) for box in request.boxes]
            yield Response(predictions, request.metadata)

    def fits_token_limit(self, expression):
        return len(expression.split()) <= self.max_words

    def find_unknown_words(self, expression):
        return []

    def to_device(self, device):
        return self
