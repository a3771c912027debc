"""Ref-DAVIS17's J, F and J&F, as ReferFormer computes them. `docs/guides/ref-davis.md` states the protocol.

A record is a frame. Its objects are, in order: those that the expressions refer to, those that J and F are measured
against (the scored objects), and the void pixels. An object has the same index in every frame of a video, and an empty
mask in the frames where it is not visible.
"""

import collections
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from ...data.dataset import Dataset
from ...data.records import Expression, Record
from ...structures import masks
from ...structures.label_maps import make_label_map
from ...structures.prediction import Prediction
from .boundary import Region, compute_boundary_f_measure, compute_jaccard

_EXPRESSION_ID_PATTERN = re.compile(r"(?P<video>[^/]+)/[^/]+/\d+/(?P<annotator>annot\w+)")  # VIDEO/FRAME/OBJECT/NAME


class _SequenceKey(NamedTuple):
    """One annotator's expressions for one video, which are scored together."""

    annotator: str
    video: str


class _FrameScores(NamedTuple):
    """J and F, on the last axis, of one annotator's expressions in one frame."""

    pairwise: np.ndarray  # [max(predictions, objects), objects, 2]: each prediction against each scored object
    as_named: np.ndarray  # [predictions, 2]: each prediction against the object that its expression refers to


def compute_video_metrics(dataset: Dataset, ids: Sequence[str], predictions: Sequence[Prediction]) -> dict[str, float]:
    """Return J and F of `predictions`, which answer the expressions `ids` of `dataset`.

    Returns:
        An empty dict unless there is a prediction for every example of a video dataset. Otherwise the number of
        "videos", and these metrics in [0, 1]: "j", "f" and "j&f"; each of those by annotator, as in "j/annot1"; and
        "j&f/as_named", which is computed without matching the predictions to the objects.
    """
    if not dataset.is_video or len(ids) != len(dataset) or not all(map(_EXPRESSION_ID_PATTERN.fullmatch, ids)):
        return {}
    predictions_by_id = dict(zip(ids, predictions, strict=True))
    sequences: dict[_SequenceKey, list[_FrameScores]] = collections.defaultdict(list)
    for record_index in tqdm(range(dataset.record_count), "J and F", unit=" frames", leave=False, disable=None):
        for key, frame_scores in _score_frame(dataset.read_record(record_index), predictions_by_id):
            sequences[key].append(frame_scores)

    # By annotator: J and F [2] of each object, averaged over its video's frames.
    matched_scores: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    as_named_scores: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for key, frames in sorted(sequences.items()):
        matched_scores[key.annotator].extend(_match_predictions(np.mean([frame.pairwise for frame in frames], axis=0)))
        as_named_scores[key.annotator].extend(np.mean([frame.as_named for frame in frames], axis=0))

    annotator_means = {annotator: np.mean(scores, axis=0) for annotator, scores in matched_scores.items()}
    metrics: dict[str, float] = {"videos": len({key.video for key in sequences})}
    metrics |= _make_metrics(np.mean(list(annotator_means.values()), axis=0))
    for annotator, mean_scores in annotator_means.items():
        metrics |= _make_metrics(mean_scores, suffix=f"/{annotator}")
    metrics["j&f/as_named"] = float(np.mean([np.mean(scores) for scores in as_named_scores.values()]))
    return metrics


def get_annotators(metrics: Mapping[str, float]) -> list[str]:
    """Return the names of the annotators for which `metrics` has J and F."""
    return [key.removeprefix("j&f/") for key in metrics if key.startswith("j&f/annot")]


def format_video_metrics(metrics: Mapping[str, float]) -> str:
    """Return J and F from `metrics` as one line of text, which is empty if there are no video metrics."""
    if "j&f" not in metrics:
        return ""
    by_annotator = ", ".join(f"{annotator} {metrics[f'j&f/{annotator}']:.3f}" for annotator in get_annotators(metrics))
    return f"J&F {metrics['j&f']:.3f}, J {metrics['j']:.3f}, F {metrics['f']:.3f} (J&F of {by_annotator})"


def _make_metrics(mean_scores: np.ndarray, suffix: str = "") -> dict[str, float]:
    j, f = mean_scores.tolist()
    return {f"j&f{suffix}": (j + f) / 2, f"j{suffix}": j, f"f{suffix}": f}


def _score_frame(
    record: Record, predictions_by_id: Mapping[str, Prediction]
) -> Iterator[tuple[_SequenceKey, _FrameScores]]:
    """Yield the scores of each annotator's expressions in the frame `record`."""
    *object_rles, void_rle = (annotated.rle["counts"] for annotated in record.objects if annotated.rle)
    referred_object_count = max(expression.targets[0] for expression in record.expressions) + 1
    scored_rles = object_rles[referred_object_count:]

    def decode_transposed(counts: str) -> np.ndarray:
        # J and F are invariant to transposition, and the transpose of a decoded mask is contiguous.
        return masks.decode({"size": [record.height, record.width], "counts": counts}).T

    is_valid = ~decode_transposed(void_rle)

    @functools.cache  # a scored object usually has the same mask as one of the referred objects
    def get_target_region(counts: str) -> Region:
        return Region(decode_transposed(counts) & is_valid)

    for key, expressions in _group_by_sequence(record.expressions).items():
        predictions = [predictions_by_id[expression.id] for expression in expressions]
        label_map = make_label_map(
            [prediction.rle for prediction in predictions], [prediction.score for prediction in predictions]
        ).T
        # The padding is empty masks, which the objects without an expression are compared with.
        region_count = max(len(predictions), len(scored_rles))
        regions = [Region((label_map == label) & is_valid) for label in range(1, region_count + 1)]
        pairwise = [[_compute_j_and_f(region, get_target_region(rle)) for rle in scored_rles] for region in regions]
        as_named = [
            _compute_j_and_f(region, get_target_region(object_rles[expression.targets[0]]))
            for region, expression in zip(regions, expressions, strict=False)
        ]
        yield key, _FrameScores(np.array(pairwise), np.array(as_named))


def _group_by_sequence(expressions: Sequence[Expression]) -> dict[_SequenceKey, list[Expression]]:
    groups = collections.defaultdict(list)
    for expression in expressions:
        match = _EXPRESSION_ID_PATTERN.fullmatch(expression.id)
        assert match
        groups[_SequenceKey(match["annotator"], match["video"])].append(expression)
    return groups


def _compute_j_and_f(predicted: Region, target: Region) -> tuple[float, float]:
    return compute_jaccard(predicted, target), compute_boundary_f_measure(predicted, target)


def _match_predictions(pairwise: np.ndarray) -> np.ndarray:
    """Map `pairwise` [predictions, objects, 2] to [objects, 2] by the one-to-one assignment that maximizes J&F."""
    from scipy.optimize import linear_sum_assignment  # slow to import, and needed only for video datasets

    return pairwise[linear_sum_assignment(pairwise.sum(-1), maximize=True)]
