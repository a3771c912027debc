"""Runs ONNX graphs with onnxruntime on a CPU. This module does not import JAX."""

import os
import threading
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, override

import numpy as np

from ...errors import UserError
from .exported import ExportedNetwork, GraphSpec, NetworkManifest

MISSING_EXTRA_MESSAGE = (
    "ONNX needs the `onnx` extra: run pip install -e '.[onnx]' in your clone of refseg-jax. "
    "To only run an export, pip install onnxruntime"
)
ERROR_SEVERITY = 3  # onnxruntime's level that hides its warnings


def import_onnxruntime() -> ModuleType:
    """Return onnxruntime with its telemetry, which is on by default, disabled."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, when the library initializes
    try:
        import onnxruntime
    except ImportError:
        raise UserError(MISSING_EXTRA_MESSAGE) from None
    onnxruntime.disable_telemetry_events()
    return onnxruntime


class OnnxNetwork(ExportedNetwork):
    """Creates each graph's session on first use, because a session holds a packed copy of its weights."""

    def __init__(self, directory: Path, manifest: NetworkManifest) -> None:
        self._runtime = import_onnxruntime()
        super().__init__(directory, manifest)
        self._weights_path = self._weights_path.absolute()
        self._weights_version = self._get_weights_version()
        self._sessions: dict[str, Any] = {}
        self._session_lock = threading.Lock()

    @override
    def run_graph(self, graph: GraphSpec, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        with self._session_lock:
            if graph.filename not in self._sessions:
                self._sessions[graph.filename] = self._create_session(graph)
        feeds = {spec.name: array for spec, array in zip(graph.inputs, inputs, strict=True)}
        self._check_not_overwritten()
        outputs = self._sessions[graph.filename].run([spec.name for spec in graph.outputs], feeds)
        self._check_not_overwritten()
        return outputs

    def _check_not_overwritten(self) -> None:
        """Raise `UserError` if the weights file was modified in place, because the sessions map it into memory."""
        version, loaded_version = self._get_weights_version(), self._weights_version
        if version and loaded_version and version[0] == loaded_version[0] and version != loaded_version:
            raise UserError(f"{self._weights_path} was overwritten while it was in use: load the model again")

    def _create_session(self, graph: GraphSpec) -> Any:
        if self._get_weights_version() != self._weights_version:
            raise UserError(f"{self._weights_path} was replaced or deleted while it was in use: load the model again")
        options = self._runtime.SessionOptions()
        options.log_severity_level = ERROR_SEVERITY
        options.intra_op_num_threads = os.process_cpu_count() or 1  # the default ignores the process's CPU affinity
        # Sessions run in turn, so the spinning threads of one would take the cores from the next.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        weights_directory = str(self._weights_path.parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", weights_directory)
        try:
            content = self._serialized_graphs[graph.filename]
            return self._runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # the library's errors have no common base class
            raise UserError(f"onnxruntime cannot load {self.directory / graph.filename}: {error}") from None

    def _get_weights_version(self) -> tuple[int, int] | None:
        """Return the inode and the modification time of the weights file, or None if it was deleted."""
        status = self._weights_path.stat() if self._weights_path.exists() else None
        return status and (status.st_ino, status.st_mtime_ns)
