"""Traces a range of training steps with JAX's profiler, for TensorBoard."""

import contextlib
from pathlib import Path
from typing import Any

import jax


class StepProfiler(contextlib.ExitStack):
    """Starts and stops the trace around the configured steps. Leaving the context stops an unfinished trace."""

    def __init__(self, step_range: tuple[int, ...], output_directory: Path | None) -> None:
        """`step_range` is the first and the last step to trace. Nothing is traced if either argument is empty."""
        super().__init__()
        self._first_step: int | None = step_range[0] if step_range else None
        self._last_step: int | None = step_range[1] if step_range else None
        self._output_directory = output_directory

    def before_step(self, step: int) -> None:
        """Start the trace if `step` is the first of the range."""
        if self._output_directory and step == self._first_step:
            self.enter_context(jax.profiler.trace(self._output_directory))

    def after_step(self, step: int, outputs: Any) -> None:
        """Wait for the step's `outputs` and stop the trace, if `step` is the last of the range."""
        if step == self._last_step:
            jax.block_until_ready(outputs)
            self.close()
