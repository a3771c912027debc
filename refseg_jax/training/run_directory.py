"""The directory of a training run: its lock, config, checkpoints, logs and exported models."""

import concurrent.futures
import contextlib
import dataclasses
import json
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import UserError, wrap_corruption_errors
from ..evaluation.metrics.summary import get_selection_key
from ..io import files
from ..io.manifests import is_manifest, read_manifest, write_manifest
from ..models.bundle import ModelBundle, save_model, update_model_card
from ..runtime import multihost
from .checkpoints import CheckpointManager, list_checkpoint_steps
from .config import RunConfig
from .metric_log import METRICS_FILE_NAME, TENSORBOARD_DIRECTORY_NAME, MetricLog
from .run_identity import list_differences
from .run_lock import lock_run_directory
from .train_state import TrainState

RESERVED_NAMES = ("config.json", "checkpoints", METRICS_FILE_NAME, TENSORBOARD_DIRECTORY_NAME, "model", "model_best")


def check_no_reserved_names(path: Path) -> None:
    """Raise `UserError` if a new run in the directory `path` would replace one of its files."""
    for name in RESERVED_NAMES:
        if (path / name).exists():
            raise UserError(f"{path} is not a run directory, and already contains {name}: choose another --workdir")


class RunDirectory(contextlib.ExitStack):
    """A context that locks a run's directory, checks that the run may resume there, and writes its files.

    Only the lock is written before `open_for_writing`. All processes must call each method. They write checkpoints
    together, and the primary process writes everything else.

    Attributes:
        resume_step: The step of the latest checkpoint when the context was entered, or 0 if there was none.
        best_metrics: The content of `model_best/best.json`, which is empty before the first validation.
    """

    def __init__(self, path: Path, config: RunConfig, identity: dict[str, Any]) -> None:
        """`identity` has the manifest's hashes of the run's inputs, which must not change when the run resumes."""
        super().__init__()
        self.path = path
        self.config = config
        self._identity = identity
        self._stored_fingerprints: dict[str, str] = {}  # retained for an input that has been deleted since
        self._metric_log: MetricLog | None = None  # stays None on all processes but the primary
        self._lock_lost = threading.Event()
        self._write_executor = concurrent.futures.ThreadPoolExecutor(1)
        self._pending_writes: list[concurrent.futures.Future] = []

    @staticmethod
    def has_exported_model(path: Path) -> bool:
        """Return whether the run at `path` has written `model/`. The directory need not exist or be locked."""
        return (path / "model" / "config.json").exists()

    def __enter__(self) -> RunDirectory:
        try:
            self.resume_step, self.best_metrics = multihost.run_on_primary(self._lock_and_inspect)
        except BaseException:
            self.close()
            raise
        return self

    @property
    def log_entries(self) -> list[dict[str, Any]]:
        """The entries of metrics.jsonl on the primary process, and an empty list on the others."""
        return self._metric_log.entries if self._metric_log else []

    @property
    def best_step(self) -> int:
        """The step of the model in `model_best/`, or 0 if there is none."""
        return self.best_metrics.get("step", 0)

    @property
    def tensorboard_directory(self) -> Path | None:
        """The local directory for TensorBoard files on the primary process, and None on the others."""
        return self._metric_log.tensorboard_directory if self._metric_log else None

    def open_for_writing(self, *, will_revalidate: bool = True) -> None:
        """Write config.json, and open the checkpoints and the `MetricLog`.

        `will_revalidate` is whether `resume_step` will be validated again, so that its logged validation is dropped.
        """
        multihost.run_on_primary(lambda: self._write_config_and_open_log(will_revalidate))
        if not all(multihost.all_gather_object((self.path / "config.json").exists())):
            raise UserError(f"not every host sees {self.path}: --workdir must be on a shared disk, or begin with gs://")
        self.checkpoints = CheckpointManager(self.path / "checkpoints", self.config.train.checkpoints_kept)
        self.checkpoints.best_step = self.best_step
        self.callback(self.checkpoints.close)
        self.callback(self._write_executor.shutdown)

    def log_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Append the `metrics` of `step` to metrics.jsonl and to TensorBoard."""
        if self._metric_log:
            self._metric_log.append_entry(step, metrics)

    def save_checkpoint(self, step: int, state: TrainState, model: ModelBundle) -> None:
        """Start writing `state` as the checkpoint of `step`, and after that `model` to `model/`."""
        self.wait_for_writes()
        if self._metric_log:
            self._metric_log.upload_files()
        # These determine the examples, the augmentation and the dropout of every later step.
        metadata = {"seed": self.config.seed, "step": step, "images_drawn": step * self.config.train.images_per_step}
        wait_for_checkpoint = self.checkpoints.save_async(step, state, metadata)
        self._submit_write(wait_for_checkpoint)
        self.export_model(model)

    def export_model(self, model: ModelBundle, name: str = "model", json_files: dict[str, Any] | None = None) -> None:
        """Start writing `model` to the subdirectory `name`, with additional `json_files` by file name."""
        if multihost.is_primary():
            self._submit_write(lambda: save_model(model, self.path / name, json_files))

    def update_best_model(self, step: int, model: ModelBundle, metrics: dict[str, Any]) -> None:
        """Export `model` to `model_best/` and preserve the checkpoint of `step`, if `metrics` are the best so far.

        `best_metrics` must be empty, or be of the same dataset and protocol as `metrics`.
        """
        if not self.best_metrics or get_selection_key(metrics) > get_selection_key(self.best_metrics):
            self.best_metrics = {"step": step, **metrics}
            self.checkpoints.best_step = step
            self.export_model(model, "model_best", {"best.json": self.best_metrics})

    def replace_best_metrics(self, metrics: dict[str, Any]) -> None:
        """Record the `metrics` of the model in `model_best/` on another dataset or under another protocol."""
        self.best_metrics = content = {"step": self.best_step, **metrics}
        if multihost.is_primary():
            self._submit_write(lambda: files.write_json(self.path / "model_best" / "best.json", content))

    def update_card(self, name: str, **changes: Any) -> None:
        """Start applying `changes` to the card of the model in the subdirectory `name`."""
        if multihost.is_primary():
            self._submit_write(lambda: update_model_card(self.path / name, **changes))

    def has_stopped_improving(self, step: int) -> bool:
        """Return whether `train.early_stopping` validations, up to the one at `step`, have followed the best one."""
        interval, max_count = self.config.train.eval_every, self.config.train.early_stopping
        if not (interval and max_count and self.best_metrics):
            return False
        return step // interval - self.best_step // interval >= max_count

    def check_for_errors(self) -> None:
        """Raise an error if the lock was lost or a background write has failed."""
        if self._lock_lost.is_set():
            raise UserError(f"another process has taken over {self.path} while this one was stalled")
        while self._pending_writes and self._pending_writes[0].done():
            self._pending_writes.pop(0).result()

    def wait_for_writes(self) -> None:
        """Wait for all background writes, and raise the first one's error if any failed."""
        concurrent.futures.wait(self._pending_writes)
        self.check_for_errors()

    def _submit_write(self, write: Callable[[], None]) -> None:
        previous_write = self._pending_writes[-1] if self._pending_writes else None

        def write_unless_previous_failed() -> None:
            if previous_write is not None:
                previous_write.result()
            write()

        self._pending_writes.append(self._write_executor.submit(write_unless_previous_failed))

    def _lock_and_inspect(self) -> tuple[int, dict[str, Any]]:
        """Acquire the lock, and return the latest checkpoint's step and the content of best.json."""
        self._lock_lost = self.enter_context(lock_run_directory(self.path))
        checkpoint_steps = list_checkpoint_steps(self.path / "checkpoints")
        best_metrics_path = self.path / "model_best" / "best.json"
        if is_manifest(self.path / "config.json", "run"):
            stored_manifest = read_manifest(self.path / "config.json", "run")
            if checkpoint_steps or best_metrics_path.exists():
                self._check_same_run(stored_manifest)
        else:
            check_no_reserved_names(self.path)
        if (self.path / "model").exists() and not checkpoint_steps:
            raise UserError(
                f"{self.path} has a model but no checkpoint to resume from, and training again would replace it: "
                "choose another --workdir, or remove this one"
            )
        best_metrics = files.read_json(best_metrics_path) if best_metrics_path.exists() else {}
        if not isinstance(best_metrics, dict):
            raise UserError(f"{best_metrics_path} is corrupt: expected a JSON object of metrics")
        return max(checkpoint_steps, default=0), best_metrics

    def _check_same_run(self, stored_manifest: dict[str, Any]) -> None:
        with wrap_corruption_errors(self.path / "config.json"):
            differences = list_differences(stored_manifest, self._make_manifest(), self.config)
            self._stored_fingerprints = dict(stored_manifest.get("fingerprints", {}))
        if differences:
            listing = "".join(f"\n  {difference}" for difference in differences)
            raise UserError(
                f"{self.path} contains a run{listing}\n"
                "Resume it with the same settings and inputs, or choose another --workdir"
            )

    def _make_manifest(self) -> dict[str, Any]:
        settings = json.loads(json.dumps(dataclasses.asdict(self.config)))  # tuples become lists, as in the file
        fingerprints = self._stored_fingerprints | self._identity.get("fingerprints", {})
        return settings | self._identity | {"fingerprints": fingerprints}

    def _write_config_and_open_log(self, will_revalidate: bool) -> None:
        write_manifest(self.path / "config.json", "run", self._make_manifest())
        self._metric_log = MetricLog(self.path, self.resume_step, will_revalidate=will_revalidate)
        self.callback(self._metric_log.close)
