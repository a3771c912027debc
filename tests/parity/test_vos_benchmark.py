"""J and F against the `vos_benchmark` package."""

import collections

import numpy as np
import pytest
from helpers.davis_files import (
    make_mask_prediction,
    parse_expression_id,
    prepare_davis,
    score_video_predictions,
    write_davis,
)
from helpers.goldens import SHARED
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from refseg_jax.evaluation.metrics.boundary import Region, compute_boundary_f_measure, compute_jaccard
from refseg_jax.evaluation.metrics.davis import format_video_metrics


def make_reference_evaluator():
    return pytest.importorskip("vos_benchmark.evaluator").Evaluator()


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 2**32 - 1))
def test_j_and_f_match_reference_on_random_masks(height, width, seed):
    rng = np.random.default_rng(seed)
    quantiles = [0, 0.5, 0.9, 0.999, 1]
    noise = ndimage.uniform_filter(rng.random((height, width)), rng.integers(1, 40))
    target = noise >= np.quantile(noise, rng.choice(quantiles))
    predicted = np.roll(noise > np.quantile(noise, rng.choice(quantiles)), rng.integers(-4, 5, 2), (0, 1))
    reference = make_reference_evaluator()
    reference.feed_frame(predicted.astype(np.uint8), target.astype(np.uint8))
    expected_j, expected_f = (percentage_by_object[1] for percentage_by_object in reference.conclude())
    regions = Region(predicted), Region(target)
    assert 100 * compute_jaccard(*regions) == pytest.approx(expected_j, abs=1e-9)
    assert 100 * compute_boundary_f_measure(*regions) == pytest.approx(expected_f, abs=1e-9)


def make_perturbed_prediction(target_mask, rng):
    """Return `target_mask` dilated and shifted, with a random score and sometimes a false positive in a corner."""
    mask = ndimage.binary_dilation(target_mask, iterations=rng.integers(1, 6))
    mask = np.roll(mask, rng.integers(-1, 2, 2) * len(mask) // 50, (0, 1))
    mask[:6, :6] = rng.random() < 0.5
    return make_mask_prediction(mask, rng.uniform(0.1, 1))


@pytest.mark.parametrize("data", ["generated", pytest.param("real", marks=[pytest.mark.shared, pytest.mark.slow])])
def test_video_metrics_match_reference_on_perturbed_masks(data, tmp_path):
    """The reference gets its ground truth from the source's own files, and overlaps resolved by `argmax`."""
    source = SHARED / "data" / "ref-davis" if data == "real" else write_davis(tmp_path / "source")
    dataset = prepare_davis(source, tmp_path / "dataset")
    rng = np.random.default_rng(0)
    predictions = {}
    evaluators = collections.defaultdict(lambda: collections.defaultdict(make_reference_evaluator))
    for record_index in range(dataset.record_count):
        expression_ids = [expression.id for expression in dataset.read_record(record_index).expressions]
        video, frame_index, _, _ = parse_expression_id(expression_ids[0])
        label_map = np.array(Image.open(source / f"DAVIS/Annotations/480p/{video}/{frame_index:05d}.png"))
        score_maps_by_annotator = collections.defaultdict(list)
        for expression_id in expression_ids:
            _, _, object_id, annotator = parse_expression_id(expression_id)
            prediction = predictions[expression_id] = make_perturbed_prediction(label_map == object_id, rng)
            score_maps_by_annotator[annotator].append(prediction.mask * prediction.score)
        for annotator, score_maps in score_maps_by_annotator.items():
            predicted_label_map = np.argmax([np.zeros(label_map.shape), *score_maps], axis=0).astype(np.uint8)
            evaluators[annotator][video].feed_frame(predicted_label_map, label_map)

    metrics = score_video_predictions(dataset, lambda example: predictions[example.id])
    expected_means = []
    for annotator, evaluators_by_video in evaluators.items():
        results = [evaluator.conclude() for evaluator in evaluators_by_video.values()]
        expected = np.mean([(j[object_id], f[object_id]) for j, f in results for object_id in j], axis=0) / 100
        assert [metrics[f"j/{annotator}"], metrics[f"f/{annotator}"]] == pytest.approx(expected, abs=1e-12)
        expected_means.append(expected)
    assert len(expected_means) == (1 if data == "real" else 4)
    assert np.min(expected_means) > 0.3 and np.max(expected_means) < 0.97
    expected_j_and_f = np.mean(expected_means)
    assert [metrics["j"], metrics["f"]] == pytest.approx(np.mean(expected_means, axis=0), abs=1e-12)
    assert metrics["j&f"] == pytest.approx(expected_j_and_f, abs=1e-12)
    assert metrics["j&f/as_named"] == pytest.approx(metrics["j&f"])
    assert format_video_metrics(metrics).startswith(f"J&F {expected_j_and_f:.3f}, J ")
