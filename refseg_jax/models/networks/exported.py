"""The `Network` of an exported directory, which has one graph for each method and set of input shapes."""

import abc
import dataclasses
import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, override

import numpy as np
import pydantic

from ...config.settings import Settings, parse_settings
from ...errors import UserError
from ...io.manifests import get_verified_copy, read_manifest
from .base import Network, flatten_arrays, split_options

MANIFEST_FILENAME = "network.json"
WEIGHTS_FILENAME = "model.safetensors"
TOKEN_TABLE_NAME = "token_embeddings"  # the tensor of a text encoder's input embeddings, which the host looks up
OUTPUT_NAME = "output"  # a graph's only output, or the prefix of the dotted names of its outputs

GraphFormat = Literal["stablehlo", "onnx"]
Filename = Annotated[str, pydantic.Field(pattern=r"^\w[\w.]*$")]


@dataclasses.dataclass(frozen=True)
class ArraySpec(Settings):
    """The name, shape and dtype of one input or output of a graph."""

    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class GraphSpec(Settings):
    """One method of a network, for fixed options and input shapes."""

    filename: Filename
    method: str
    arguments: tuple[str, ...]  # the names of the method's positional arguments
    options: dict[str, bool | int]  # the static keyword arguments
    inputs: tuple[ArraySpec, ...]  # each is named by its argument and its dotted path inside that argument
    outputs: tuple[ArraySpec, ...]
    weights: tuple[str, ...]  # the names of the tensors that the graph reads


@dataclasses.dataclass(frozen=True)
class NetworkManifest(Settings):
    """The content of `MANIFEST_FILENAME`."""

    graph_format: GraphFormat
    config: dict[str, Any] | None  # the settings of a pretrained network
    graphs: tuple[GraphSpec, ...]
    checksums: dict[Filename, int]  # the CRC-32 of each other file of the directory


class ExportedNetwork(Network):
    """Selects the graph that matches a call. A subclass runs the graphs of one format."""

    def __init__(self, directory: Path, manifest: NetworkManifest) -> None:
        self.directory = directory
        self.manifest = manifest
        names = {WEIGHTS_FILENAME, *manifest.checksums, *(graph.filename for graph in manifest.graphs)}
        if missing_names := sorted(name for name in names if not (directory / name).is_file()):
            raise UserError(f"{directory} is incomplete: it has no {missing_names[0]}")
        paths = {name: get_verified_copy(directory, name, {"checksums": manifest.checksums}) for name in names}
        self._weights_path = paths[WEIGHTS_FILENAME]
        self._serialized_graphs = {graph.filename: paths[graph.filename].read_bytes() for graph in manifest.graphs}

    @abc.abstractmethod
    def run_graph(self, graph: GraphSpec, inputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
        """Return the outputs of `graph` for `inputs`, both in the order in which `graph` lists them."""

    @override
    def apply(self, method: str, *inputs: Any, **keywords: Any) -> Any:
        options, keywords = split_options(keywords)
        graph, arrays = self._find_graph(method, options, inputs, keywords)
        outputs = self.run_graph(graph, [np.asarray(arrays[spec.name], spec.dtype) for spec in graph.inputs])
        if graph.outputs[0].name == OUTPUT_NAME:
            return outputs[0]
        return {spec.name.removeprefix(f"{OUTPUT_NAME}."): x for spec, x in zip(graph.outputs, outputs, strict=True)}

    def _find_graph(
        self, method: str, options: Mapping[str, int], inputs: Sequence[Any], keywords: dict[str, Any]
    ) -> tuple[GraphSpec, dict[str, Any]]:
        """Return the graph for a call, and the call's arrays by name."""
        shapes = {}
        for graph in (graph for graph in self.manifest.graphs if graph.method == method):
            arrays = flatten_arrays(dict(zip(graph.arguments, inputs, strict=False)) | keywords)
            shapes = {name: np.shape(array) for name, array in arrays.items()}
            if graph.options == options and shapes == {spec.name: spec.shape for spec in graph.inputs}:
                return graph, arrays
        raise UserError(
            f"{self.directory} has no graph of {method} for the options {options} and the shapes {shapes}: "
            "use the model that it was exported from"
        )


def open_exported_network(directory: Path) -> ExportedNetwork:
    """Verify the files of the exported network in `directory`, and open it with the runtime of its format."""
    path = directory / MANIFEST_FILENAME
    manifest = parse_settings(NetworkManifest, read_manifest(path, "network"), str(path))
    return _import_network_type(manifest.graph_format)(directory, manifest)


def _import_network_type(graph_format: GraphFormat) -> type[ExportedNetwork]:
    class_name = {"onnx": "OnnxNetwork", "stablehlo": "StableHloNetwork"}[graph_format]
    return pkgutil.resolve_name(f"{__package__}.{graph_format}_network:{class_name}")
