"""A run's `metrics.jsonl` and TensorBoard files."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from ..errors import wrap_corruption_errors
from ..io import files

METRICS_FILE_NAME = "metrics.jsonl"
TENSORBOARD_DIRECTORY_NAME = "tensorboard"


def read_metric_log(run_directory: Path) -> list[dict[str, Any]]:
    """Return the entries of the metrics.jsonl in `run_directory`, without a last line that a kill has truncated."""
    path = run_directory / METRICS_FILE_NAME
    if not path.exists():
        return []
    complete_lines = path.read_bytes().split(b"\n")[:-1]
    with wrap_corruption_errors(path):
        entries = [json.loads(line) for line in complete_lines]
        return [{"step": int(entry["step"])} | entry for entry in entries]  # `int` rejects a malformed step


class MetricLog:
    """Appends entries to metrics.jsonl, and their numeric values to TensorBoard.

    An object in a bucket cannot be appended to, so a remote run's files are written to a temporary directory and
    copied by `upload_files`.
    """

    def __init__(self, run_directory: Path, resume_step: int, *, will_revalidate: bool = True) -> None:
        """Open the log in `run_directory`, and drop the entries that a run resumed at `resume_step` writes again.

        These are the entries of later steps and, with `will_revalidate`, the validation at `resume_step`.
        """
        import tensorboardX  # it imports PyTorch if that is installed, and only the primary process needs it

        self.entries = [
            entry for entry in read_metric_log(run_directory) if not _is_repeated(entry, resume_step, will_revalidate)
        ]
        self._run_directory = run_directory
        self._is_remote = files.is_remote(run_directory)
        self._local_directory = Path(tempfile.mkdtemp()) if self._is_remote else run_directory
        self._uploaded_sizes: dict[Path, int] = {}
        with files.write_atomically(self._local_directory / METRICS_FILE_NAME) as temporary_path:
            temporary_path.write_text("".join(json.dumps(entry) + "\n" for entry in self.entries), "utf-8")
        self.tensorboard_directory = self._local_directory / TENSORBOARD_DIRECTORY_NAME
        self._summary_writer = tensorboardX.SummaryWriter(str(self.tensorboard_directory), purge_step=resume_step + 1)

    def append_entry(self, step: int, metrics: dict[str, Any]) -> None:
        """Log the `metrics` of `step`."""
        entry = {"step": step, **metrics}
        self.entries.append(entry)
        with (self._local_directory / METRICS_FILE_NAME).open("a", encoding="utf-8") as file:
            print(json.dumps(entry), file=file)
        for name, value in metrics.items():
            if isinstance(value, int | float):
                tag = name.replace("@", "_at_").replace("+", "plus").replace("&", "_and_")
                self._summary_writer.add_scalar(tag, value, step)

    def upload_files(self) -> None:
        """Copy the files whose size has changed to the bucket. This does nothing for a local run."""
        if not self._is_remote:
            return
        self._summary_writer.flush()
        for path in filter(Path.is_file, self._local_directory.rglob("*")):
            size = path.stat().st_size
            if self._uploaded_sizes.get(path) != size:
                remote_path = self._run_directory / str(path.relative_to(self._local_directory))
                with files.write_atomically(remote_path) as temporary_path:
                    shutil.copyfile(path, temporary_path)
                self._uploaded_sizes[path] = size

    def close(self) -> None:
        """Upload and close the files."""
        self.upload_files()
        self._summary_writer.close()
        if self._is_remote:
            shutil.rmtree(self._local_directory)


def _is_repeated(entry: dict[str, Any], resume_step: int, will_revalidate: bool) -> bool:
    is_validation = any("/" in key for key in entry)
    return entry["step"] > resume_step or (entry["step"] == resume_step and is_validation and will_revalidate)
