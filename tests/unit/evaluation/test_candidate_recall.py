"""The fraction of the expressions whose target the model proposed."""

import numpy as np

from refseg_jax.evaluation.metrics.summary import ExampleScore, compute_candidate_iou, summarize_scores
from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Candidates, Prediction

EMPTY_MASK = masks.rasterize_polygons([], 10, 10)
CANDIDATES = Candidates(np.array([[0, 0, 2, 2], [4, 4, 8, 8.0]]), np.array([0.6, 0.3]), 0.1)


def test_candidates_include_the_best_guess_of_a_rejection():
    prediction = Prediction(np.array([8, 0, 10, 2.0]), EMPTY_MASK, 0.6, candidates=CANDIDATES, found=False)
    targets = [np.array([4, 4, 8, 6.0]), np.array([8, 0, 10, 2.0])]
    assert [compute_candidate_iou(prediction, targets[:count]) for count in range(3)] == [0, 0.5, 1]
    assert compute_candidate_iou(Prediction(np.zeros(4), EMPTY_MASK, 0.6), targets) is None


def test_recall_covers_the_expressions_with_a_target():
    scores = [ExampleScore(0.0, None, candidate_iou=iou) for iou in (0.49, 0.5, 0.9, 1.0)]
    absent_score = ExampleScore(0.0, None, has_target=False, candidate_iou=0.0)
    assert summarize_scores([*scores, absent_score], "native")["candidate_recall"] == 0.75
    assert "candidate_recall" not in summarize_scores([ExampleScore(1.0, None)], "native")
