"""Writes a model's export: the graphs and weights of each network, the tokenizers and the manifests."""

import collections
import dataclasses
import gc
import os
import shutil
import typing
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy
from flax import traverse_util
from tqdm import tqdm

from ..errors import UserError
from ..io import files
from ..io.manifests import compute_checksums, write_manifest
from ..io.safetensors_file import write_safetensors
from ..models import exported_model
from ..models.bundle import ModelBundle, read_model
from ..models.model_card import write_card
from ..models.networks import exported
from ..models.pretrained import PretrainedNetwork
from ..ops.platform import use_target_platform
from ..runtime.process import release_free_memory
from . import onnx, stablehlo
from .recording import Probe, RecordedCall, RecordingNetwork, record_model
from .tracing import trace_call
from .verification import verify_export

GRAPH_WRITERS = {"stablehlo": stablehlo.write_graph, "onnx": onnx.write_graph}


class ExportSummary(NamedTuple):
    """What `export_model` wrote and checked."""

    graph_count: int
    byte_count: int
    prediction_count: int  # the number of predictions that were compared with the source's
    max_relative_error: float  # of any output of any graph


def export_model(
    source: str | os.PathLike, output_directory: str | os.PathLike, graph_format: exported.GraphFormat
) -> ExportSummary:
    """Export a model as a self-contained directory, which `load` accepts.

    Args:
        source: Any model that `load` accepts, except an export.
        output_directory: The directory to create. It must not exist, or must be empty.
        graph_format: "stablehlo", which JAX runs, or "onnx", which onnxruntime runs without JAX.

    Raises:
        UserError: If an argument is invalid, or the export's outputs differ from the model's. Nothing is then written.
    """
    if graph_format not in GRAPH_WRITERS:
        raise UserError(f"graph_format must be {' or '.join(map(repr, GRAPH_WRITERS))}, got {graph_format!r}")
    directory = files.parse_path(output_directory)
    _check_is_unused(directory)
    if graph_format == "onnx":
        onnx.import_converter()
    with files.write_atomically(directory) as staging_directory:
        calls, probes = _write_export(read_model(source), staging_directory, graph_format)
        gc.collect()  # frees the source's weights before the export's are loaded
        release_free_memory()
        max_relative_error = verify_export(staging_directory, calls, probes)
        byte_count = sum((staging_directory / name).stat().st_size for name in files.list_files(staging_directory))
        _check_is_unused(directory)  # an export takes minutes, during which another process may have written there
    prediction_count = sum(len(probe.predictions) for probe in probes)
    return ExportSummary(sum(map(len, calls.values())), byte_count, prediction_count, max_relative_error)


def _check_is_unused(directory: Path) -> None:
    if not files.is_missing_or_empty(directory):
        raise UserError(f"{directory} exists already: specify a new directory")


def _write_export(
    model: ModelBundle, directory: Path, graph_format: exported.GraphFormat
) -> tuple[dict[str, list[RecordedCall]], list[Probe]]:
    """Write all files, and return the source's calls by network and its predictions, for `verify_export`."""
    recording = record_model(model)
    runners = recording.pretrained_networks
    networks = {name: typing.cast(RecordingNetwork, runner.network) for name, runner in runners.items()}
    networks[exported_model.TRAINED_NETWORK_NAME] = recording.trained_network
    for name, network in networks.items():
        write_network(network, runners.get(name), directory / name, graph_format)

    (directory / exported_model.IMAGE_HASHES_FILENAME).write_bytes(safetensors.numpy.save({"hashes": model.trained_on}))
    if model.tokenizer is not None:
        model.tokenizer.save(str(directory / exported_model.TOKENIZER_FILENAME))
    manifest = exported_model.ExportManifest(
        graph_format=graph_format,
        model=dataclasses.asdict(model.config) | {name: name for name in runners},
        pretrained_networks=tuple(runners),
        source_fingerprint=model.compute_fingerprint(),
        checksums=_compute_file_checksums(directory),
    )
    write_manifest(directory / exported_model.CONFIG_FILENAME, "export", dataclasses.asdict(manifest))
    write_card(directory, model.config, model.card)  # it has no checksum, so that the user can edit it
    return {name: list(network.calls.values()) for name, network in networks.items()}, recording.probes


def write_network(
    network: RecordingNetwork, runner: PretrainedNetwork | None, directory: Path, graph_format: exported.GraphFormat
) -> None:
    """Write one graph for each call of `network`, and the config and tokenizer of its `runner` if it is pretrained."""
    directory.mkdir(parents=True)
    tensors: dict[str, Any] = traverse_util.flatten_dict(network.source.params, sep=".")
    if runner and runner.tokenizer_filenames:
        tensors[exported.TOKEN_TABLE_NAME] = runner.checkpoint.read_tensor(runner.token_table_name)
        for filename in runner.tokenizer_filenames:
            shutil.copyfile(runner.checkpoint.get_path(filename), directory / filename)
    write_safetensors(tensors, directory / exported.WEIGHTS_FILENAME)
    del tensors

    specs, graph_counts = [], collections.Counter[str]()
    for call in tqdm(network.calls.values(), f"Converting {directory.name}", leave=False, unit=" graphs", disable=None):
        with use_target_platform("onnx" if graph_format == "onnx" else None):
            graph = trace_call(network.source, call, f"{call.method}.{graph_counts[call.method]}.{graph_format}")
        GRAPH_WRITERS[graph_format](graph, directory)
        graph_counts[call.method] += 1
        specs.append(graph.spec)
    config = dataclasses.asdict(runner.config) if runner else None
    manifest = exported.NetworkManifest(graph_format, config, tuple(specs), _compute_file_checksums(directory))
    write_manifest(directory / exported.MANIFEST_FILENAME, "network", dataclasses.asdict(manifest))


def _compute_file_checksums(directory: Path) -> dict[str, int]:
    return compute_checksums(directory, sorted(path for path in directory.iterdir() if path.is_file()))
