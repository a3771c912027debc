"""Evaluations of predictions that are derived from the ground truth, without a model."""

import numpy as np

from refseg_jax.evaluation.metrics.summary import summarize_scores
from refseg_jax.evaluation.results import Evaluation, score_example
from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Instance, Prediction


def make_evaluation(examples, predictions, protocol="native", **extra_metrics):
    """Return the `Evaluation` of one prediction for each of `examples`."""
    pairs = zip(predictions, examples, strict=True)
    scores = [score_example(prediction, example, protocol) for prediction, example in pairs]
    metrics = summarize_scores(scores, protocol) | extra_metrics
    return Evaluation(metrics, [example.id for example in examples], predictions, scores)


def evaluate_shifted_targets(dataset, shifts=(0,), protocol="native", **extra_metrics):
    """Evaluate the ground truth of `dataset`, shifted to the right by each of `shifts` in turn, in pixels."""
    examples, predictions = list(dataset), []
    for index, example in enumerate(examples):
        offset = np.array([shifts[index % len(shifts)], 0])
        rings = [ring + offset for ring in example.polygons]
        rle = masks.rasterize_polygons(rings, example.record.height, example.record.width)
        predictions.append(Prediction(example.box + np.tile(offset, 2), rle, 1.0))
    return make_evaluation(examples, predictions, protocol, **extra_metrics)


def predict_targets(example, found=True, presence=None):
    """Return each target of `example` as an instance. If it has none, the image's first object is the best guess."""
    targets = example.targets or example.record.objects[:1]
    instances = [Instance(target.box, target.rle, 1 / number) for number, target in enumerate(targets, 1)]
    return Prediction.from_instances(
        instances, example.record.height, example.record.width, found=found, presence=presence
    )
