"""`evaluate`, with a fake segmenter."""

import copy
import dataclasses
import time

import jax
import numpy as np
import pytest
from helpers.fake_segmenter import FakeSegmenter, make_box_prediction
from helpers.refer_files import make_dataset

import refseg_jax
from refseg_jax.errors import UserError
from refseg_jax.evaluation import runner
from refseg_jax.evaluation.protocols import PROTOCOLS
from refseg_jax.evaluation.runner import evaluate
from refseg_jax.structures.requests import Capabilities


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return refseg_jax.open_dataset(make_dataset(tmp_path_factory.mktemp("runner") / "dataset"))


def predict_left_square(image, expression):
    """Return a prediction without polygons that equals the target of "the left cup" in every image."""
    prediction = make_box_prediction([4, 4, 20, 20], image)
    return dataclasses.replace(prediction, rings=None)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_each_prediction_is_scored_against_its_own_target(dataset, protocol):
    evaluation = evaluate(FakeSegmenter(predict_left_square), dataset, protocol)
    assert evaluation.ids == [example.id for example in dataset]
    assert [score.iou for score in evaluation.scores] == ["left" in example.expression for example in dataset]
    assert (evaluation.metrics["miou"], evaluation.metrics["protocol"]) == (0.5, protocol)


def test_record_without_expressions_is_skipped(dataset):
    padded_dataset = copy.copy(dataset)
    padded_dataset.record_offsets = np.concatenate([[0], dataset.record_offsets])
    padded_dataset.read_examples = lambda index: dataset.read_examples(index - 1) if index else []
    evaluation = evaluate(FakeSegmenter(predict_left_square), padded_dataset)
    assert evaluation.ids == [example.id for example in dataset]


def test_box_only_segmenter_gets_only_box_metrics(dataset):
    segmenter = FakeSegmenter(predict_left_square, Capabilities("fake", emits_masks=False))
    metrics = evaluate(segmenter, dataset).metrics
    assert metrics["box_precision@0.5"] == 0.5
    assert "miou" not in metrics


def test_error_on_a_later_device_stops_the_first_device(dataset, monkeypatch):
    remaining_records = iter(range(500))

    def score_records(segmenter, dataset, record_indices, protocol):
        if 0 not in record_indices:
            raise UserError("corrupt record")
        for _ in remaining_records:
            time.sleep(0.01)
            yield []

    devices = jax.local_devices()[:1] * 2
    monkeypatch.setattr(jax, "local_devices", lambda: devices)
    monkeypatch.setattr(runner, "_score_records", score_records)
    with pytest.raises(UserError, match="corrupt record"):
        evaluate(FakeSegmenter(predict_left_square), dataset)
    assert list(remaining_records)
