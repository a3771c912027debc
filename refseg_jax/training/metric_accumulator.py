"""Averages the training steps' metrics between two log entries, measures their speed, and detects divergence."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from ..data.loader import Arrays
from ..errors import UserError
from ..runtime.multihost import log_on_primary

MAX_CONSECUTIVE_SKIPPED_STEPS = 5


class MetricAccumulator:
    """Collects the metrics of the steps since the last `reset`. A step that is not finite is reported as skipped."""

    def __init__(
        self, get_example_ids: Callable[[int], list[str]], log_metrics: Callable[[int, dict[str, Any]], None]
    ) -> None:
        """`get_example_ids(step)` and `log_metrics(step, values)` serve to log the examples of a skipped step."""
        self._get_example_ids = get_example_ids
        self._log_metrics = log_metrics
        self._consecutive_skipped_count = 0
        self._pending_step: tuple[int, Arrays] | None = None  # its metrics are still on the devices
        self.reset()

    def reset(self) -> None:
        """Start the interval that the next summary covers."""
        self._start_time = time.perf_counter()
        self._input_wait_seconds = 0.0
        self._flop_count = 0
        self._step_metrics: list[Arrays] = []

    @contextlib.contextmanager
    def measure_input_wait(self) -> Iterator[None]:
        """Count the duration of the block as time spent waiting for a batch."""
        start_time = time.perf_counter()
        yield
        self._input_wait_seconds += time.perf_counter() - start_time

    def add_step(self, step: int, metrics: Arrays, flop_count: int) -> None:
        """Add a dispatched step. Only the previous step's metrics are fetched, so the devices never become idle."""
        self._fetch_pending_step()
        self._pending_step = step, metrics
        self._flop_count += flop_count

    def compute_summary(self) -> dict[str, float]:
        """Return the interval's speed, and the mean of each metric over its steps that were not skipped."""
        self._fetch_pending_step()
        elapsed_seconds = time.perf_counter() - self._start_time
        step_count = len(self._step_metrics)
        finite_steps = [metrics for metrics in self._step_metrics if metrics["finite"]]
        means = {}
        for name in finite_steps[0] if finite_steps else ():
            if name not in ("finite", "expressions"):
                means[name] = float(np.mean([metrics[name] for metrics in finite_steps]))
        expression_count = sum(int(metrics["expressions"]) for metrics in finite_steps)
        return means | {
            "expressions_per_second": expression_count / elapsed_seconds,
            "flops_per_second": self._flop_count / elapsed_seconds,
            "seconds_per_step": elapsed_seconds / step_count,
            "input_wait_per_step": self._input_wait_seconds / step_count,
        }

    def _fetch_pending_step(self) -> None:
        if self._pending_step is None:
            return
        step, device_metrics = self._pending_step
        self._pending_step = None
        metrics = jax.device_get(device_metrics)
        self._step_metrics.append(metrics)
        if metrics["finite"]:
            self._consecutive_skipped_count = 0
        else:
            self._report_skipped_step(step)

    def _report_skipped_step(self, step: int) -> None:
        self._log_metrics(step, {"skipped_examples": self._get_example_ids(step)})
        log_on_primary(f"Step {step} is skipped: its loss or gradient is not finite. metrics.jsonl lists its examples")
        self._consecutive_skipped_count += 1
        if self._consecutive_skipped_count == MAX_CONSECUTIVE_SKIPPED_STEPS:
            raise UserError(
                f"training diverged: the {MAX_CONSECUTIVE_SKIPPED_STEPS} steps up to {step} had no finite loss or "
                "gradient. Lower optimizer.learning_rate, or inspect the examples that metrics.jsonl lists"
            )
