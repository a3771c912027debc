"""Deciding which boxes answer an expression, from the trained networks' probabilities, in NumPy."""

from typing import NamedTuple

import numpy as np

from ...data.loader import Arrays
from ...structures.boxes import compute_iou
from ...structures.prediction import Candidates
from .config import CascadeConfig
from .grammar import Number, Subject
from .instances import MATCH_IOU, suppress_overlaps

MAX_INSTANCE_IOU = 0.5  # of two instances that overlap more, the less probable is a duplicate
MIN_SEVERAL_PROBABILITY = 0.3  # for an expression whose grammar allows one object or several to give several
MIN_SUPPORT = 0.02  # the verifiers' probability for the rankers' box, below which they replace it in a label's answer
MIN_VOTE = 0.05  # lets a box that the rankers did not score, such as that of a part, be the first instance


class Answer(NamedTuple):
    """The boxes that answer an expression, in fractions of the image. If `found` is False, it has the best guess."""

    boxes: np.ndarray  # [n, 4], with n >= 1
    scores: np.ndarray  # [n]
    candidates: Candidates
    presence: float | None = None
    found: bool = True


def choose_candidate(candidates: Candidates) -> tuple[np.ndarray, float]:
    """Return the box [4] that is most likely to match the target, and the probability that it does.

    Boxes on one object split that object's probability, so each gets the votes of the boxes that overlap it.
    """
    ious = compute_iou(candidates.boxes[:, None], candidates.boxes)
    np.fill_diagonal(ious, 1)
    votes = np.where(ious >= MATCH_IOU, candidates.scores, 0)
    best = (votes * ious).sum(1).argmax()
    return candidates.boxes[best], min(float(votes[best].sum()), 1.0)


def choose_answer(features: Arrays, probabilities: Arrays, subject: Subject, config: CascadeConfig) -> Answer:
    """Return the answer to one expression, from its `features` and the outputs of `Cascade.score_candidates`."""
    scores = probabilities["candidates"].astype(np.float64)
    order = np.argsort(-scores[:-1], kind="stable")
    candidates = Candidates(features["boxes"][order].astype(np.float64), scores[order], float(scores[-1]))
    box, score = choose_candidate(candidates)
    answer = Answer(box[None], np.array([score]), candidates)
    if not config.verifiers:
        return answer

    _, one, several = probabilities["counts"].tolist()
    presence = min(one + several, 1.0)
    answer = answer._replace(presence=presence, found=presence >= config.presence_threshold)
    allows_several = subject.number != Number.SINGULAR or subject.may_be_label
    has_several = subject.number == Number.PLURAL or (allows_several and several >= MIN_SEVERAL_PROBABILITY * presence)
    if not has_several and subject.number != Number.LABEL:
        return answer
    boxes, scores = features["instance_boxes"].astype(np.float64), probabilities["instances"].astype(np.float64)
    indices = _choose_instances(boxes, scores, candidates, config.instance_threshold)
    indices = indices[: subject.object_count if has_several and answer.found else 1]
    if len(indices) == 1 and scores[compute_iou(boxes, box) >= MATCH_IOU].sum() >= MIN_SUPPORT:
        return answer  # the rankers are better at choosing one object
    return answer._replace(boxes=boxes[indices], scores=scores[indices])


def _choose_instances(boxes: np.ndarray, scores: np.ndarray, candidates: Candidates, threshold: float) -> np.ndarray:
    """Return indices into `boxes` [M, 4]: the best by both networks, then those whose score reaches `threshold`."""
    votes = (compute_iou(boxes[:, None], candidates.boxes) >= MATCH_IOU) @ candidates.scores
    first = (scores * (votes + MIN_VOTE)).argmax()
    others = [index for index in np.argsort(-scores, kind="stable") if scores[index] >= threshold and index != first]
    indices = np.array([first, *others])
    return indices[suppress_overlaps(boxes[indices], MAX_INSTANCE_IOU)]
