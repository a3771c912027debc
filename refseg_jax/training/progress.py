"""Shows a run's progress: as a bar on a terminal, and as occasional plain lines in a pipe or a file."""

import contextlib
import math
import time
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from ..runtime.durations import format_duration
from ..runtime.multihost import is_primary, log_on_primary

LINE_INTERVAL_SECONDS = 30.0  # the minimum time between two plain lines
TIMED_STEP_COUNT = 7  # the first steps, whose median duration ignores the few that compile


class Rates(NamedTuple):
    """The measured speed of a run."""

    step: int  # the last step that was timed
    step_seconds: float
    validation_seconds: float  # 0 if this process has not validated yet


def describe_devices() -> str:
    """Return the number and the kind of all hosts' devices, such as "8 gpu devices (NVIDIA H100)"."""
    device, count = jax.devices()[0], jax.device_count()
    kind = "" if device.device_kind == device.platform else f" ({device.device_kind})"
    return f"{count} {device.platform} device{'s' if count > 1 else ''}{kind}"


class TrainingProgress(contextlib.ExitStack):
    """A context that reports the steps after `resume_step`, on the primary process."""

    def __init__(self, resume_step: int, total_steps: int) -> None:
        """Open the progress bar if stderr is a terminal."""
        super().__init__()
        self._resume_step, self._total_steps = resume_step, total_steps
        self._step_times = [time.perf_counter()]
        self._last_line_time = -math.inf
        disable = None if is_primary() else True
        self._bar = self.enter_context(
            tqdm(initial=resume_step, total=total_steps, unit="step", mininterval=1, leave=False, disable=disable)
        )

    def add_step(self) -> None:
        """Count one step. Dispatch is asynchronous, so a step's duration is the complete interval between two calls."""
        self._bar.update()
        if len(self._step_times) <= TIMED_STEP_COUNT:
            self._step_times.append(time.perf_counter())

    def get_rates(self, step: int, validation_seconds: float) -> Rates | None:
        """Return the rates if `step` is the last of the timed steps and more follow, and otherwise None."""
        if step != self._resume_step + TIMED_STEP_COUNT or step == self._total_steps:
            return None
        return Rates(step, float(np.median(np.diff(self._step_times))), validation_seconds)

    def show_estimate(self, rates: Rates, validation_count: int) -> None:
        """Print how long the remaining steps take, and the remaining `validation_count` validations."""
        step_count = self._total_steps - rates.step
        text = f"The remaining {step_count:,} steps take about {format_duration(step_count * rates.step_seconds)}"
        if rates.validation_seconds:
            duration = format_duration(validation_count * rates.validation_seconds)
            text += f", and {validation_count} validation{'s' if validation_count > 1 else ''} up to {duration}"
        log_on_primary(text)

    def show_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Show the loss in the logged `metrics` of `step`."""
        loss = f"{metrics.get('loss', math.nan):.4f}"
        if not self._bar.disable:
            self._bar.set_postfix(loss=loss, refresh=False)
        elif step == self._total_steps or time.monotonic() - self._last_line_time >= LINE_INTERVAL_SECONDS:
            self._last_line_time = time.monotonic()
            steps_per_second = 1 / metrics.get("seconds_per_step", math.nan)
            log_on_primary(f"Step {step:,} of {self._total_steps:,}: loss {loss}, {steps_per_second:.3g} step/s")
