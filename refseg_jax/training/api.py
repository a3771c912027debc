"""`refseg_jax.train` and `refseg_jax.evaluate`: training and evaluation as calls from a script or a notebook."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from ..config.loading import list_presets
from ..config.settings import parse_settings
from ..data.dataset import Dataset
from ..data.leakage import UNRECORDED_IMAGES
from ..data.sources import SYNTHETIC_DATASETS, open_dataset, parse_dataset_name
from ..data.storage.schema import MANIFEST_NAME
from ..errors import UserError
from ..inference.loading import load, make_segmenter, read_model_or_export
from ..inference.predictor import ModelOrigin, Predictor
from ..io.files import get_storage_error_type, parse_path
from ..models.best_model import report_better_model
from ..runtime.multihost import PREEMPTED_EXIT_CODE
from ..runtime.process import wrap_out_of_memory_errors
from . import trainer
from .caller_state import skip_main_module_in_workers, use_compilation_cache
from .config import EvalConfig, RunConfig, load_config, parse_run_config
from .config_checks import check_settings_are_active
from .fine_tuning import fine_tune
from .train_step import OUT_OF_MEMORY_REMEDY
from .validation import evaluate_segmenter, save_result


def train(
    config_or_dataset: str | os.PathLike | Dataset | ConfigDict | RunConfig,
    workdir: str | os.PathLike | None = None,
    *,
    model: str | os.PathLike | Predictor | None = None,
    overrides: Mapping[str, Any] | None = None,
    max_minutes: float | None = None,
) -> Predictor:
    """Fine-tune a model on a dataset, as `refseg train` does, or run a config, and return the best model.

    Calling it again with the same `workdir` resumes the run, and a finished run is not trained again. It needs no
    `if __name__ == "__main__":` guard, and may run in any thread. In the main thread, SIGTERM saves a checkpoint
    and raises `SystemExit`.

    Args:
        config_or_dataset: A dataset, as a directory that `refseg-prep` wrote or from `open_dataset`; or a config, as
            a preset's name, the path of a `.py` file with `get_config`, a `ConfigDict` or a `RunConfig`. A local
            dataset takes precedence over a preset of the same name.
        workdir: The run directory. The default is runs/NAME, after the dataset, the config file or the architecture.
        model: The model to start from, as for `load`, or one that `load` or `train` returned, which is read from its
            directory again. The default is "cascade-base" for a dataset, and `train.init_from` for a config.
        overrides: Values by dotted config key, such as {"train.steps": 500}.
        max_minutes: For a dataset, the schedule is shortened if its steps would take longer. The default is 60.

    Returns:
        The model in `workdir`/model_best, or the last one if the config has no `data.eval`.

    Raises:
        UserError: If an argument or the data is invalid, or `workdir` contains a run with other settings.
    """
    text_overrides = {key: str(value) for key, value in (overrides or {}).items()}
    model_source = None if model is None else _get_model_source(model)
    with use_compilation_cache(), skip_main_module_in_workers():
        if not _is_config(config_or_dataset):
            options = {"model": model_source, "workdir": workdir, "max_minutes": max_minutes}
            given_options: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
            dataset_name = config_or_dataset.name if isinstance(config_or_dataset, Dataset) else config_or_dataset
            return load(fine_tune(str(dataset_name), overrides=text_overrides, **given_options))

        if max_minutes is not None:
            raise UserError("max_minutes is for a dataset: for a config, set train.steps or train.epochs in overrides")
        if model_source:
            text_overrides["train.init_from"] = model_source
        config, name = _load_run_config(config_or_dataset, text_overrides)
        run_path = parse_path(workdir or Path("runs") / name)
        run_training(config, run_path)
        return load(run_path / ("model_best" if config.data.eval else "model"))


def run_training(config: RunConfig, workdir: Path) -> None:
    """Train `config` to its last step in `workdir`, or raise `SystemExit` after SIGTERM has stopped the run."""
    with wrap_out_of_memory_errors(OUT_OF_MEMORY_REMEDY):
        try:
            is_finished = trainer.train(config, workdir)
        except OSError as error:
            raise get_storage_error_type(workdir)(str(error)) from None
    if not is_finished:
        raise SystemExit(PREEMPTED_EXIT_CODE)


def evaluate(
    model: str | os.PathLike | Predictor,
    dataset: str | os.PathLike | Dataset,
    workdir: str | os.PathLike | None = None,
    *,
    protocol: str = "native",
) -> dict[str, Any]:
    """Score a model on a dataset, print the main metrics, and return all of them.

    Args:
        model: A loaded model, or any `source` of `load`.
        dataset: "DIRECTORY:SPLIT", a directory alone for its "val" split, or the result of `open_dataset`.
        workdir: If given, its subdirectory eval/ receives the metrics, the predictions and the HTML report, which
            `refseg compare` reads. By default nothing is written.
        protocol: "native" compares masks at the image's size, and "polyformer" at 512×512 as PolyFormer's authors do.

    Returns:
        The content of metrics.json, such as "miou", "oiou", "box_precision@0.5" and "count".

    Raises:
        UserError: If the model or the dataset cannot be read, or `protocol` is invalid.
    """
    parse_settings(EvalConfig, {"protocol": protocol}, "evaluate")
    if not isinstance(dataset, Dataset):
        directory, split = parse_dataset_name(dataset)
        dataset = open_dataset(directory, split or "val")
    with use_compilation_cache(), wrap_out_of_memory_errors("free some of it, or evaluate in bfloat16"):
        if isinstance(model, Predictor):
            segmenter, fingerprint = model.segmenter, ""
            origin = model.origin or ModelOrigin(model.capabilities.model_name, UNRECORDED_IMAGES)
        else:
            stored_model = read_model_or_export(model)
            report_better_model(model)
            segmenter, fingerprint = make_segmenter(stored_model), stored_model.compute_fingerprint()
            origin = ModelOrigin(os.fspath(model), stored_model.trained_on)
        name = f"{origin.source} refined by {origin.refiner}" if origin.refiner else origin.source
        [result] = evaluate_segmenter(segmenter, name, fingerprint, origin.trained_on, [dataset], [protocol])
    metrics = result.evaluation.metrics
    if not fingerprint:  # a loaded model has no float32 weights to hash, so its results identify it
        outputs = [(prediction.box.tolist(), prediction.rle) for prediction in result.evaluation.predictions]
        metrics["model_fingerprint"] = hashlib.sha256(repr((name, outputs)).encode()).hexdigest()[:16]
    if workdir is not None:
        save_result(result, parse_path(workdir), [])
    return metrics


def _is_config(source: object) -> bool:
    """Return whether the first argument of `train` is a config, and not a dataset."""
    if isinstance(source, ConfigDict | RunConfig | Dataset):
        return not isinstance(source, Dataset)
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"config_or_dataset must be a path, a name, a dataset or a config, got {type(source).__name__}")
    directory, _ = parse_dataset_name(source)
    path = parse_path(directory)
    if directory in SYNTHETIC_DATASETS or (path / MANIFEST_NAME).exists():
        return False
    if source in list_presets() or (path.suffix == ".py" and path.is_file()):
        return True
    raise UserError(
        f"{source} is neither a dataset that refseg-prep wrote, nor a .py config file, "
        f"nor a preset ({', '.join(list_presets())})"
    )


def _get_model_source(model: str | os.PathLike | Predictor) -> str:
    if not isinstance(model, Predictor):
        return os.fspath(model)
    if model.origin is None or model.origin.refiner:
        raise UserError("model must be a name, a path, or a model that was loaded without `refine`")
    return model.origin.source


def _load_run_config(source: Any, overrides: Mapping[str, str]) -> tuple[RunConfig, str]:
    """Return the validated config of `source`, which is not modified, and the default name of its run."""
    if isinstance(source, str | os.PathLike):
        return load_config(str(parse_path(source)), overrides), Path(source).stem
    values = source.to_dict() if isinstance(source, ConfigDict) else dataclasses.asdict(source)
    config = parse_run_config(values, overrides)
    check_settings_are_active(config, overrides)
    return config, config.model.name
