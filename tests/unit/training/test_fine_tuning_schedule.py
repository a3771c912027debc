"""Sizing a fine-tuning run to the data, the devices and the measured speed."""

import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refseg_jax.training.config import TrainConfig
from refseg_jax.training.fine_tuning_schedule import plan_schedule, shorten_schedule
from refseg_jax.training.progress import Rates

PRESET = TrainConfig(epochs=20, min_steps=300, batch_size=16, expressions_per_image=2)


def make_dataset(image_count):
    """Return a fake dataset whose images have three expressions, which are two groups."""
    return types.SimpleNamespace(record_offsets=3 * np.arange(image_count + 1))


@pytest.mark.parametrize(
    ("image_count", "device_count", "expected"),
    [(10, 1, (16, 300, 60)), (1000, 1, (16, 5000, 1000)), (1000, 32, (64, 1250, 250)), (900, 3, (18, 4000, 800))],
)
def test_schedule_follows_the_data_and_the_devices(image_count, device_count, expected):
    config = plan_schedule(PRESET, make_dataset(image_count), device_count)
    config.check_batch_size(device_count)
    assert (config.batch_size, config.steps, config.eval_every) == expected


def test_fixed_settings_are_retained():
    config = plan_schedule(PRESET, make_dataset(10), 32, ["train.batch_size", "train.eval_every"])
    assert (config.batch_size, config.eval_every) == (16, PRESET.eval_every)


@given(st.floats(0.01, 100), st.floats(0, 1000), st.floats(1, 10_000))
def test_shortened_schedule_fits_the_time_limit(step_seconds, validation_seconds, max_seconds):
    config = TrainConfig(steps=1000, eval_every=200)
    actual = shorten_schedule(config, Rates(7, step_seconds, validation_seconds), max_seconds)
    if 993 * step_seconds <= max_seconds:
        assert actual == config
    else:
        assert 7 < actual.steps <= config.steps
        assert (actual.steps - 7) * step_seconds == pytest.approx(max_seconds, abs=step_seconds)
        validation_count = -(-actual.steps // actual.eval_every)
        assert validation_count == 1 or validation_count * validation_seconds <= max_seconds * (1 + 1e-9)
