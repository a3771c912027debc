"""The boxes that answer an expression, from given probabilities."""

import numpy as np
import pytest

from refseg_jax.models.cascade.answers import choose_answer, choose_candidate
from refseg_jax.models.cascade.config import CascadeConfig
from refseg_jax.models.cascade.grammar import parse_subject
from refseg_jax.structures.prediction import Candidates

CONFIG = CascadeConfig(verifiers=1, presence_threshold=0.3, instance_threshold=0.4)
# Three objects, a duplicate of the second, and an improbable box.
BOXES = np.array([[0, 0, 0.2, 1], [0.3, 0, 0.5, 1], [0.6, 0, 0.8, 1], [0.3, 0, 0.5, 0.9], [0.9, 0, 1, 1]])
ONE, SEVERAL, ABSENT = (0.1, 0.8, 0.1), (0.1, 0.1, 0.8), (0.8, 0.1, 0.1)


def test_boxes_on_one_object_pool_their_scores():
    boxes = np.array([[50, 50, 60, 60], [0, 0, 10, 10], [0, 0, 10, 16]], float)
    box, score = choose_candidate(Candidates(boxes, np.array([0.35, 0.3, 0.25]), none_score=0.1))
    assert (box.tolist(), score) == ([0, 0, 10, 10], pytest.approx(0.55))


@pytest.mark.parametrize(
    ("expression", "counts", "expected_indices"),
    [
        ("the dog", SEVERAL, [2]),
        ("corner shelf", ONE, [2]),
        ("corner shelf", SEVERAL, [2, 1, 0]),
        ("dog on the left", SEVERAL, [2]),
        ("brown dog", ONE, [2]),
        ("brown dog", SEVERAL, [2, 1, 0]),
        ("dog", ONE, [2]),
        ("dog", SEVERAL, [2, 1, 0]),
        ("all the dogs", SEVERAL, [2, 1, 0]),
        ("both dogs", SEVERAL, [2, 1]),
        ("all the dogs", ABSENT, [2]),
    ],
)
def test_number_of_boxes_follows_the_grammar_and_the_predicted_count(expression, counts, expected_indices):
    probabilities = {
        "candidates": np.array([0.1, 0.1, 0.7, 0.05, 0, 0.05]),
        "counts": np.array(counts),
        "instances": np.array([0.6, 0.9, 0.7, 0.8, 0.1]),
    }
    features = {"boxes": BOXES, "instance_boxes": BOXES}
    answer = choose_answer(features, probabilities, parse_subject(expression.split()), CONFIG)
    assert answer.boxes.tolist() == BOXES[expected_indices].tolist()
    assert (answer.presence, answer.found) == (pytest.approx(1 - counts[0]), counts != ABSENT)
