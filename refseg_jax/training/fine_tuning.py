"""Fine-tuning without a config: one run of the trainer for each of the model's stages, compared with the start."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from ..errors import UserError
from ..evaluation.validation_log import iterate_validations
from ..io import files
from ..io.manifests import is_manifest
from ..models.bundle import read_model
from ..models.registered_models import DEFAULT_MODEL
from ..runtime.counts import format_count
from ..runtime.durations import format_duration
from ..runtime.multihost import PREEMPTED_EXIT_CODE, log_on_primary
from ..runtime.process import wrap_out_of_memory_errors
from .config import RunConfig, load_config
from .fine_tuning_data import Splits, choose_splits, open_training_split
from .fine_tuning_schedule import plan_schedule, restore_schedule, shorten_schedule
from .fine_tuning_selection import select_final_model
from .metric_log import read_metric_log
from .progress import Rates
from .run_directory import check_no_reserved_names
from .train_step import OUT_OF_MEMORY_REMEDY
from .trainer import train

STAGES_DIRECTORY_NAME = "stages"  # holds the runs of all stages but the last, whose run directory is `workdir`
ARGUMENT_KEYS = ("data.train", "data.eval", "train.init_from")  # `dataset` and `model` determine these
SCHEDULE_KEYS = ("train.steps", "train.epochs", "train.eval_every")  # a schedule that the caller sets is not shortened
FINAL_STAGE_KEYS = ("train.loss",)
MIN_RECALL_GAIN = 0.05


def fine_tune(
    dataset: str | os.PathLike,
    *,
    model: str | os.PathLike = DEFAULT_MODEL,
    workdir: str | os.PathLike | None = None,
    max_minutes: float = 60.0,
    overrides: Mapping[str, str] | None = None,
) -> Path:
    """Fine-tune `model` on `dataset`, or resume doing so, and print the held-out scores before and after.

    Args:
        dataset: A directory that `refseg-prep` wrote, optionally with the training split as DIRECTORY:SPLIT.
        model: The starting model.
        workdir: The run directory. The default is runs/<the name of `dataset`>.
        max_minutes: The schedule is shortened if its steps would take longer. Caching and validation do not count.
        overrides: Settings of every stage, as command-line text by dotted key. `train.loss` applies only to the last.

    Returns:
        `workdir`/model_best, which holds the starting model unless another scored higher on the held-out images.

    Raises:
        UserError: If an argument is invalid, or `workdir` holds another run.
        SystemExit: If SIGTERM stopped the run, after it saved a checkpoint.
    """
    overrides, model = dict(overrides or {}), os.fspath(model)
    if jax.process_count() > 1:
        raise UserError("fine-tuning without a config runs in one process: on several hosts, use --config=finetune")
    if not max_minutes > 0:
        raise UserError(f"max_minutes must be positive, got {max_minutes}")
    if keys := [key for key in ARGUMENT_KEYS if key in overrides]:
        raise UserError(f"{keys[0]} cannot be overridden, because the dataset and the model determine it")
    training_split = open_training_split(dataset)
    directory = files.parse_path(workdir) if workdir else _get_default_workdir(training_split.name)
    stages = read_model(model, weights=False).config.get_fine_tuning_stages()
    *stage_directories, _ = (directory / STAGES_DIRECTORY_NAME / name for name in stages)
    _check_workdir(directory, model, stage_directories)
    splits = choose_splits(training_split, directory)
    log_on_primary(
        f"Fine-tuning {model} on {splits.train.name} ({format_count(splits.train.record_count, 'image')}), "
        f"and validating on {splits.held_out.name} ({format_count(splits.held_out.record_count, 'image')})"
    )

    source = model
    for number, (name, stage_directory) in enumerate(zip(stages, [*stage_directories, directory], strict=True), 1):
        if len(stages) > 1:
            log_on_primary(f"\nStage {number} of {len(stages)}: {name}")
        excluded_keys = FINAL_STAGE_KEYS if number < len(stages) else ()
        stage_overrides = {key: value for key, value in overrides.items() if key not in excluded_keys}
        config = _load_stage_config(source, splits, stages[name], stage_overrides)
        max_seconds = 60 * max_minutes / len(stages) if overrides.keys().isdisjoint(SCHEDULE_KEYS) else None
        _run_stage(config, stage_directory, max_seconds)
        if number < len(stages):
            source = _choose_stage_result(stage_directory)
    select_final_model(model, splits.held_out, config.eval, directory, overrides)
    return directory / "model_best"


def _get_default_workdir(split_name: str) -> Path:
    """Return runs/<directory name> for a split that is named DIRECTORY:SPLIT."""
    return Path("runs") / Path(split_name.rpartition(":")[0]).resolve().name


def _check_workdir(workdir: Path, model: str, stage_directories: list[Path]) -> None:
    """Reject a `workdir` before the first stage, if the last stage would reject it or overwrite `model`."""
    if files.parse_path(model).exists() and files.parse_path(model).resolve().is_relative_to(workdir.resolve()):
        raise UserError(f"the starting model {model} is inside {workdir}: choose another --workdir")
    if not is_manifest(workdir / "config.json", "run"):
        check_no_reserved_names(workdir)
    elif not all(is_manifest(directory / "config.json", "run") for directory in stage_directories):
        raise UserError(f"{workdir} contains a run that did not start from {model}: choose another --workdir")


def _load_stage_config(
    source: str, splits: Splits, settings: Mapping[str, Any], overrides: Mapping[str, str]
) -> RunConfig:
    """Return the `finetune` preset for the model `source`, with a stage's `settings` and the caller's `overrides`."""
    arguments = dict(zip(ARGUMENT_KEYS, (splits.train.name, splits.held_out.name, source), strict=True))
    if not overrides.keys().isdisjoint(("train.steps", "train.epochs")):
        settings = {key: value for key, value in settings.items() if key not in ("train.epochs", "train.min_steps")}
    values = {"eval.cache_features": "True"} | {key: str(value) for key, value in settings.items()}
    config = load_config("finetune", values | dict(overrides) | arguments)
    schedule = plan_schedule(config.train, splits.train, jax.device_count(), {*settings, *overrides})
    return dataclasses.replace(config, train=schedule)


def _run_stage(config: RunConfig, workdir: Path, max_seconds: float | None) -> None:
    """Train to the end of `config`, with fewer steps if they would exceed `max_seconds`. None never shortens it."""
    initial_schedule = schedule = config.train if max_seconds is None else restore_schedule(config.train, workdir)

    def should_pause(rates: Rates) -> bool:
        nonlocal schedule
        schedule = shorten_schedule(initial_schedule, rates, max_seconds) if max_seconds else initial_schedule
        if schedule != initial_schedule:
            duration = format_duration(initial_schedule.steps * rates.step_seconds)
            log_on_primary(
                f"{initial_schedule.steps:,} steps would take {duration}, so the run ends at step {schedule.steps:,}. "
                "For a longer run, raise --max-minutes and choose another --workdir"
            )
        return schedule != initial_schedule

    with wrap_out_of_memory_errors(OUT_OF_MEMORY_REMEDY):
        is_finished = train(dataclasses.replace(config, train=schedule), workdir, should_pause)
        if schedule != initial_schedule:
            is_finished = train(dataclasses.replace(config, train=schedule), workdir)
    if not is_finished:
        raise SystemExit(PREEMPTED_EXIT_CODE)


def _choose_stage_result(workdir: Path) -> str:
    """Return the model that the stage after the finished run in `workdir` starts from.

    That is the best model, unless the last one has a much higher candidate recall. The later stages can correct its
    other scores, but cannot select an object that is not a candidate.
    """
    best_metrics = files.read_json(workdir / "model_best" / "best.json")
    *_, last = iterate_validations(read_metric_log(workdir))
    if last.metrics.get("candidate_recall", 0) >= best_metrics.get("candidate_recall", 0) + MIN_RECALL_GAIN:
        return str(workdir / "model")
    if not best_metrics["step"]:
        log_on_primary("This stage did not improve the held-out score, so its training is discarded")
    return str(workdir / "model_best")
