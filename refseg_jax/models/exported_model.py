"""Reading the directory that `refseg export` writes. This module does not import JAX."""

import dataclasses
import hashlib
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from ..config.settings import Settings, parse_settings
from ..errors import UserError, wrap_corruption_errors
from ..io import files, hub
from ..io.manifests import get_verified_copy, is_manifest, read_manifest
from ..io.safetensors_file import read_safetensors
from .base import ModelConfig
from .networks.base import Network
from .networks.exported import MANIFEST_FILENAME, Filename, GraphFormat, open_exported_network
from .registry import AnyModelConfig

CONFIG_FILENAME = "config.json"
TOKENIZER_FILENAME = "tokenizer.json"
IMAGE_HASHES_FILENAME = "trained_on.safetensors"
TRAINED_NETWORK_NAME = "model"  # the subdirectory of the network that has the model's own parameters


@dataclasses.dataclass(frozen=True)
class ExportManifest(Settings):
    """The content of an export's `CONFIG_FILENAME`."""

    graph_format: GraphFormat
    model: dict[str, Any]  # the source's config
    pretrained_networks: tuple[Filename, ...]  # each is a subdirectory, and the field of `model` that names its source
    source_fingerprint: str
    checksums: dict[Filename, int]  # the CRC-32 of each other file at the top of the directory


class ExportedModel(NamedTuple):
    """An export, with the attributes of a `ModelBundle` that prediction and evaluation use."""

    config: ModelConfig  # its pretrained networks are the export's subdirectories
    params: Network | None  # the weights together with their graphs
    tokenizer: Tokenizer | None
    trained_on: np.ndarray
    graph_format: GraphFormat
    source_fingerprint: str

    def get_tokenizer(self) -> Tokenizer:
        """Return the tokenizer of a model that has a text backbone."""
        assert self.tokenizer is not None
        return self.tokenizer

    def compute_fingerprint(self) -> str:
        """Return a hash of the source model and the graph format."""
        return hashlib.sha256(f"{self.source_fingerprint} {self.graph_format}".encode()).hexdigest()[:16]


def find_export(source: str | os.PathLike) -> Path | None:
    """Return the directory of the export that `source` names, or None if `source` is anything else."""
    path = files.parse_path(source)
    directory = path.parent if path.name == CONFIG_FILENAME else path
    if not is_manifest(directory / CONFIG_FILENAME, "export"):
        return None
    return directory if files.is_remote(directory) else directory.absolute()


def read_export(directory: Path, *, weights: bool = True) -> ExportedModel:
    """Read and verify the export in `directory`. Without `weights`, no network is opened and `params` is None."""
    config_path = directory / CONFIG_FILENAME
    content = read_manifest(config_path, "export")
    manifest = parse_settings(ExportManifest, content, str(config_path))
    network_directories = {name: directory / name for name in manifest.pretrained_networks}
    required_paths = [path / MANIFEST_FILENAME for path in network_directories.values()]
    for path in [*required_paths, *(directory / name for name in manifest.checksums)]:
        if not path.is_file():
            raise UserError(f"{directory} is incomplete: {path} is missing")
    sources = {name: str(path) for name, path in network_directories.items()}
    config = parse_settings(AnyModelConfig, manifest.model | sources, str(config_path))
    paths = {name: get_verified_copy(directory, name, content) for name in manifest.checksums}
    with wrap_corruption_errors(directory):
        trained_on = read_safetensors(paths[IMAGE_HASHES_FILENAME])["hashes"]
    tokenizer = hub.load_tokenizer(str(directory)) if config.has_text_backbone else None
    network = open_exported_network(directory / TRAINED_NETWORK_NAME) if weights else None
    return ExportedModel(config, network, tokenizer, trained_on, manifest.graph_format, manifest.source_fingerprint)
