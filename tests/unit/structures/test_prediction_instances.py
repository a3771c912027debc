"""A prediction's instances, and how `found=False` clears it."""

import dataclasses
import pickle

import numpy as np
import pytest

from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Instance, Prediction

HEIGHT, WIDTH = 9, 14


def make_instances(seed, instance_count):
    rng = np.random.default_rng(seed)
    return [
        Instance(
            np.sort(rng.uniform(0, HEIGHT, (2, 2)), axis=0).ravel(),
            masks.encode(rng.random((HEIGHT, WIDTH)) < 0.2),
            rng.random(),
        )
        for _ in range(instance_count)
    ]


@pytest.mark.parametrize("instance_count", [1, 2, 5, 70])
def test_prediction_is_the_union_of_its_instances_best_first(instance_count):
    instances = make_instances(instance_count, instance_count)
    prediction = Prediction.from_instances(instances, HEIGHT, WIDTH, presence=0.8)
    scores = sorted((instance.score for instance in instances), reverse=True)
    boxes = np.array([instance.box for instance in instances])
    assert [instance.score for instance in prediction.instances] == scores
    assert (prediction.found, prediction.presence, prediction.score) == (True, 0.8, scores[0])
    assert prediction.box.tolist() == [*boxes[:, :2].min(0), *boxes[:, 2:].max(0)]
    np.testing.assert_array_equal(prediction.mask, np.any([instance.mask for instance in instances], axis=0))
    assert masks.rasterize_polygons(prediction.polygons, HEIGHT, WIDTH, holes=prediction.holes) == prediction.rle


def test_prediction_of_one_object_is_its_own_instance():
    [instance] = make_instances(0, 1)
    prediction = Prediction(instance.box, instance.rle, 0.5)
    assert (prediction.found, prediction.presence, prediction.best_guess) == (True, None, None)
    assert [item is prediction for item in prediction.instances] == [True]


def test_prediction_without_instances_is_not_found():
    prediction = Prediction.from_instances([], HEIGHT, WIDTH, presence=0.9, found=True)
    assert (prediction.found, prediction.instances, prediction.mask.shape) == (False, [], (HEIGHT, WIDTH))


@pytest.mark.parametrize("instance_count", [1, 3])
def test_rejection_clears_the_prediction_and_retains_the_best_guess(instance_count):
    accepted = Prediction.from_instances(make_instances(0, instance_count), HEIGHT, WIDTH, presence=0.1)
    rejected = dataclasses.replace(accepted, found=np.False_)
    rejected = pickle.loads(pickle.dumps(dataclasses.replace(rejected, truncated=True)))
    assert rejected.found is False
    assert (rejected.instances, rejected.polygons, rejected.box.tolist()) == ([], [], [0, 0, 0, 0])
    assert (rejected.mask.any(), rejected.presence) == (False, 0.1)
    assert (rejected.best_guess.rle, len(rejected.best_guess.instances)) == (accepted.rle, instance_count)
