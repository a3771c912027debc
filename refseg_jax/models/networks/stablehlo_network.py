"""Runs StableHLO graphs, as `jax.export` serializes them, on JAX's default backend."""

import copy
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, override

import jax
import numpy as np

from ...errors import UserError, wrap_corruption_errors
from ...io.safetensors_file import SafetensorsFile
from ...ops.compilation import jit_with_backend_options
from .exported import ExportedNetwork, GraphSpec, NetworkManifest

# A custom call runs a native function of this process, which may be a Python callback. XLA replaces these targets
# with its own operations.
ALLOWED_CUSTOM_CALLS = {"mhlo.erf", "mhlo.topk"}


class StableHloNetwork(ExportedNetwork):
    """Each graph takes its weights and then its inputs. XLA compiles it on first use."""

    def __init__(self, directory: Path, manifest: NetworkManifest) -> None:
        super().__init__(directory, manifest)
        weights_file = SafetensorsFile(self._weights_path)
        with wrap_corruption_errors(self._weights_path):
            names = {name for graph in manifest.graphs for name in graph.weights}
            weights = {name: weights_file.read_tensor(name) for name in names}
        self._weights = jax.device_put(weights, jax.local_devices()[0])
        self._functions = {graph.filename: self._load_function(graph) for graph in manifest.graphs}

    @override
    def run_graph(self, graph: GraphSpec, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        return jax.device_get(self._functions[graph.filename](*map(self._weights.get, graph.weights), *inputs))

    @override
    def to_device(self, device: jax.Device) -> Self:
        replica = copy.copy(self)
        replica._weights = jax.device_put(self._weights, device)
        return replica

    def _load_function(self, graph: GraphSpec) -> Any:
        path = self.directory / graph.filename
        try:
            exported = jax.export.deserialize(bytearray(self._serialized_graphs[graph.filename]))
            module_text = exported.mlir_module()
        except Exception as error:  # the library raises no narrower type
            raise UserError(f"JAX {jax.__version__} cannot load {path}: {error}") from None
        if targets := set(re.findall(r"custom_call\s*@?([^\s(]*)", module_text)) - ALLOWED_CUSTOM_CALLS:
            raise UserError(f"{path} has a custom call to {min(targets)!r:.80}, and a model must not run native code")
        return jit_with_backend_options(exported.call, jax.default_backend())
