"""Sizes a fine-tuning run: its batch to the devices, its length to the data, and both to the measured speed."""

import dataclasses
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ..data.dataset import Dataset
from ..errors import wrap_corruption_errors
from ..io.manifests import is_manifest, read_manifest
from .config import TrainConfig
from .progress import Rates
from .run_directory import RunDirectory

VALIDATION_COUNT = 5  # in a complete run, after the one at step 0
EARLY_STOPPING = 3


def plan_schedule(
    config: TrainConfig, dataset: Dataset, device_count: int, fixed_keys: Collection[str] = ()
) -> TrainConfig:
    """Return `config` with a batch that the devices can share, a number of steps, and its validations.

    Args:
        config: The model's fine-tuning settings.
        dataset: The training split.
        device_count: The number of devices.
        fixed_keys: The dotted keys, such as "train.eval_every", whose values in `config` must not change.
    """
    if "train.batch_size" not in fixed_keys:
        divisor = config.expressions_per_image * max(config.micro_batches, 1) * device_count
        config = dataclasses.replace(config, batch_size=math.ceil(config.batch_size / divisor) * divisor)
    group_count = np.ceil(np.diff(dataset.record_offsets) / config.expressions_per_image).sum()
    steps = config.steps or max(config.min_steps, math.ceil(config.epochs * group_count / config.images_per_step))
    defaults = {"eval_every": math.ceil(steps / VALIDATION_COUNT), "early_stopping": EARLY_STOPPING}
    changes: dict[str, Any] = {name: value for name, value in defaults.items() if f"train.{name}" not in fixed_keys}
    return dataclasses.replace(config, steps=steps, **changes)


def restore_schedule(config: TrainConfig, workdir: Path) -> TrainConfig:
    """Return `config` with the length and the validation interval of the run in `workdir`, if that has begun."""
    path = workdir / "config.json"
    if not (RunDirectory.has_exported_model(workdir) and is_manifest(path, "run")):
        return config
    with wrap_corruption_errors(path):
        stored = read_manifest(path, "run")["train"]
        return dataclasses.replace(config, steps=stored["steps"] or config.steps, eval_every=stored["eval_every"])


def shorten_schedule(config: TrainConfig, rates: Rates, max_seconds: float) -> TrainConfig:
    """Return `config` unchanged if its remaining steps take at most `max_seconds` at `rates`, or else with fewer steps.

    The shorter run validates as often as the complete one, unless its validations would take longer than its steps.
    """
    if (config.steps - rates.step) * rates.step_seconds <= max_seconds:
        return config
    steps = rates.step + max(int(max_seconds / rates.step_seconds), 1)
    if not config.eval_every:
        return dataclasses.replace(config, steps=steps)
    validation_count = math.ceil(config.steps / config.eval_every)
    if rates.validation_seconds:
        validation_count = min(validation_count, max(int(max_seconds / rates.validation_seconds), 1))
    return dataclasses.replace(config, steps=steps, eval_every=math.ceil(steps / validation_count))
