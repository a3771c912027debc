"""`RefiningSegmenter`, with a fake refiner whose mask is the left half of its box."""

import numpy as np
from helpers.fake_segmenter import FakeSegmenter, make_plural_prediction
from PIL import Image

from refseg_jax.inference.predictor import Predictor
from refseg_jax.inference.refinement import RefiningSegmenter
from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Prediction

IMAGE = Image.new("RGB", (60, 40))
BOXES = [[2, 2, 10, 12], [30, 20, 50, 30]]


class FakeRefiner:
    def __init__(self):
        self.encoded_image_count = 0

    def encode_image(self, image):
        self.encoded_image_count += 1

    def segment_box(self, features, box, image_size):
        x0, y0, x1, y1 = box.astype(int)
        mask = np.zeros(image_size[::-1], bool)
        mask[y0:y1, x0 : (x0 + x1) // 2] = True
        return masks.encode(mask), 0.1


def make_predictor(refiner):
    def predict(image, expression):
        found = expression != "unicorn"
        return make_plural_prediction(BOXES, [0.6, 0.9], image, found=found, presence=0.75 if found else 0.25)

    return Predictor(RefiningSegmenter(FakeSegmenter(predict), refiner))


def test_each_instance_is_refined_from_its_own_box():
    dogs, unicorn = make_predictor(FakeRefiner()).predict(IMAGE, ["dogs", "unicorn"])
    actual = [(instance.box.tolist(), instance.score, instance.mask.sum()) for instance in dogs.instances]
    assert actual == [(BOXES[1], 0.9, 10 * 10), (BOXES[0], 0.6, 4 * 10)]
    assert (dogs.mask.sum(), dogs.box.tolist(), dogs.presence) == (140, [2, 2, 50, 30], 0.75)
    assert (unicorn.found, unicorn.instances, unicorn.mask.any(), unicorn.presence) == (False, [], False, 0.25)


def test_best_guess_of_a_rejected_expression_is_refined():
    best_guess = make_predictor(FakeRefiner()).predict(IMAGE, "unicorn").best_guess
    assert [instance.mask.sum() for instance in best_guess.instances] == [10 * 10, 4 * 10]


def test_image_is_not_encoded_without_a_box():
    refiner = FakeRefiner()
    segmenter = FakeSegmenter(lambda image, _: Prediction.from_instances([], image.height, image.width))
    assert not Predictor(RefiningSegmenter(segmenter, refiner)).predict(IMAGE, "unicorn").found
    assert refiner.encoded_image_count == 0
