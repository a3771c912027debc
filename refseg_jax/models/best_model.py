"""Loading a run directory loads its last model. This module prints a note if `model_best/` is better."""

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

from ..io import files
from ..io.manifests import is_manifest

MIN_SELECTED_T_ACC = 0.5  # a model with a lower T-acc ranks below every other
_MANIFEST_FILENAME = "config.json"
_BOX_METRIC = "box_precision@0.5"  # every validation has it, unless no example has a target
# The first of these metrics that a result has selects the best model.
PRIMARY_METRIC_LABELS = {"giou": "gIoU", "miou": "mIoU", "box_accuracy@0.5": "box accuracy", _BOX_METRIC: "box P@0.5"}


def accepts_enough_targets(metrics: dict[str, Any]) -> bool:
    """Return whether the T-acc in `metrics` reaches `MIN_SELECTED_T_ACC`. It is omitted only if it is 1."""
    return metrics.get("t_acc", 1) >= MIN_SELECTED_T_ACC


def report_better_model(source: str | os.PathLike) -> None:
    """Print both scores to stderr if `source` is a run whose latest validation is worse than its best one."""
    path = files.parse_path(source)
    if path.name == _MANIFEST_FILENAME:
        path = path.parent
    # The model loads without these records, so a missing or malformed one is no error.
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        if is_manifest(path / _MANIFEST_FILENAME, "run") and (comparison := _compare_with_best_model(path)):
            print(f"note: {comparison}", file=sys.stderr)


def _compare_with_best_model(run_directory: Path) -> str | None:
    best = files.read_json(run_directory / "model_best" / "best.json")
    complete_lines = (run_directory / "metrics.jsonl").read_bytes().split(b"\n")[:-1]
    entry = json.loads([line for line in complete_lines if f'/{_BOX_METRIC}"'.encode() in line][-1])
    # The first dataset selects the best model.
    prefix = next(key for key in entry if key.endswith(f"/{_BOX_METRIC}")).removesuffix(_BOX_METRIC)
    latest = {key.removeprefix(prefix): value for key, value in entry.items() if key.startswith(prefix)}
    is_comparable = all(latest.get(key) == best.get(key) for key in ("protocol", "count", "dataset_fingerprint"))
    if not is_comparable or entry["step"] == best["step"]:
        return None
    if accepts_enough_targets(latest) == accepts_enough_targets(best):
        metric, label = next(item for item in PRIMARY_METRIC_LABELS.items() if item[0] in best)
    else:
        metric, label = "t_acc", "T-acc"
    score, best_score = latest.get(metric, 1), best.get(metric, 1)
    if round(score, 3) >= round(best_score, 3):
        return None
    return (
        f"using the last model of {run_directory}, whose latest validation gave {label} {score:.3f} "
        f"(step {entry['step']}). {run_directory / 'model_best'} has {best_score:.3f} (step {best['step']}): "
        "give that path to use it"
    )
