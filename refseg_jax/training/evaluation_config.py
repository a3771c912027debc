"""Loads the config of `--mode=eval`, and rejects the settings that misdescribe the evaluated model."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.overrides import flatten_settings
from ..errors import UserError
from ..inference.loading import read_model_or_export
from ..io.files import parse_path
from ..io.manifests import is_manifest, read_manifest
from ..runtime.multihost import log_on_primary
from .config import RunConfig, read_run_config
from .run_identity import MUTABLE_SETTING_PREFIXES

EVALUATION_SETTING_PREFIXES = ("data.eval", "data.workers", "eval.")  # `data.workers` cannot change a result
DECODING_KEYS = ("model.max_tokens", "model.min_tokens")
MODEL_REMEDY = "edit config.json in a copy of the model directory"


def load_evaluation_config(name: str | None, overrides: Mapping[str, str], model_path: str, workdir: Path) -> RunConfig:
    """Load the config for evaluating `model_path`. The command that trained the run in `workdir` is valid for that run.

    Args:
        name: A preset's name or a config file's path. None gives the defaults.
        overrides: Values as command-line text by dotted key.
        model_path: The model to evaluate.
        workdir: The directory of the results, which may be the evaluated run.
    """
    config, file_keys = read_run_config(name, overrides, source=model_path)
    values = _flatten_as_json(dataclasses.asdict(config))
    manifest_path = workdir / "config.json"
    is_own_run = is_manifest(manifest_path, "run") and parse_path(model_path).resolve() == workdir.resolve()
    stored_values = flatten_settings(read_manifest(manifest_path, "run")) if is_own_run else {}
    accepted_prefixes = EVALUATION_SETTING_PREFIXES + (MUTABLE_SETTING_PREFIXES if is_own_run else ())

    for key in overrides:
        if not key.startswith(accepted_prefixes) and stored_values.get(key) != values[key]:
            reason = f"the run has {stored_values[key]!r}" if key in stored_values else "it reads data.eval and eval.*"
            remedy = MODEL_REMEDY if key.startswith("model.") else "remove it"
            raise UserError(f"--config.{key} has no effect with --mode=eval, because {reason}: {remedy}")

    model_keys = [key for key in file_keys if key.startswith("model.") and not key.startswith("model.recipe.")]
    changed_keys = [key for key in model_keys if key in values and stored_values.get(key) != values[key]]
    if changed_keys:
        model_config = read_model_or_export(model_path, weights=False).config
        model_values = _flatten_as_json({"model": dataclasses.asdict(model_config)})
        for key in changed_keys:
            if model_values.get(key, values[key]) == values[key]:
                continue
            message = (
                f"{name}: {key}={values[key]!r} has no effect with --mode=eval, "
                f"because {model_path} has {model_values[key]!r}"
            )
            if is_own_run and key in DECODING_KEYS:
                raise UserError(f"{message}: remove it, or {MODEL_REMEDY}")
            log_on_primary(f"note: {message}")  # the file may have trained another model, so it remains valid
    return config


def _flatten_as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the leaves of `values` by dotted key, with tuples as lists, as in a manifest."""
    return flatten_settings(json.loads(json.dumps(values)))
