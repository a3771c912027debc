import pytest

from refseg_jax import UserError
from refseg_jax.training.metric_accumulator import MetricAccumulator


def accumulate_steps(step_count, non_finite_steps, log):
    """Return the summary of steps whose loss is their number. The skipped ones are appended to `log`."""
    accumulator = MetricAccumulator(lambda step: [f"example{step}"], lambda *entry: log.append(entry))
    for step in range(1, step_count + 1):
        accumulator.add_step(step, {"loss": step, "expressions": 8, "finite": step not in non_finite_steps}, 100)
    return accumulator.compute_summary()


def test_means_exclude_skipped_steps():
    log = []
    summary = accumulate_steps(3, {3}, log)
    assert summary["loss"] == 1.5
    assert summary["expressions_per_second"] / summary["flops_per_second"] == pytest.approx(16 / 300)
    assert log == [(3, {"skipped_examples": ["example3"]})]


def test_only_five_consecutive_skipped_steps_count_as_divergence():
    with pytest.raises(UserError, match="the 5 steps up to 10 "):
        accumulate_steps(20, {1, 2, 3, 4, 6, 7, 8, 9, 10, 11}, [])
