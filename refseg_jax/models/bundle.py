"""A model's config, parameters and tokenizer: reading them from any source, and writing a model directory."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic
import safetensors.numpy
from flax import traverse_util
from tokenizers import Tokenizer

from ..config import settings
from ..data.leakage import UNRECORDED_IMAGES
from ..errors import UserError, wrap_corruption_errors
from ..io import files, hub
from ..io.manifests import is_manifest, read_manifest, write_manifest
from ..io.safetensors_file import read_safetensors, write_safetensors
from ..io.tensors import fill_parameters
from . import official_checkpoints
from .base import ModelConfig
from .custom_code import has_custom_network
from .model_card import (
    CARD_FILENAME,
    ModelCard,
    format_public_name,
    is_card_replaceable,
    parse_card,
    render_card,
    write_card,
)
from .modules import trace_parameter_shapes
from .registered_models import REGISTERED_MODELS
from .registry import AnyModelConfig, build_module, read_official_checkpoint
from .shapes import get_parameter_shapes

CONFIG_FILENAME = "config.json"
WEIGHTS_FILENAME = "model.safetensors"
TOKENIZER_FILENAME = "tokenizer.json"
IMAGE_HASHES_FILENAME = "trained_on.safetensors"
OFFICIAL_ARCHITECTURE = "polyformer"  # the architecture that an official checkpoint file is read as


class ModelBundle(NamedTuple):
    """The content of a model directory."""

    config: ModelConfig
    params: Any  # a tree of float32 arrays
    tokenizer: Tokenizer | None  # None if the model has no text backbone of its own
    trained_on: np.ndarray = UNRECORDED_IMAGES  # the sorted hashes of its training images
    card: ModelCard = ModelCard()  # its origin, training data and metrics

    def get_tokenizer(self) -> Tokenizer:
        """Return the tokenizer of a model that has a text backbone."""
        assert self.tokenizer is not None
        return self.tokenizer

    def compute_fingerprint(self) -> str:
        """Return a hash of the config, the tokenizer and the weights, which does not depend on the model's path."""
        tensors = dict(sorted(traverse_util.flatten_dict(self.params, sep=".").items()))
        description = {
            # Defaults are excluded, so that a new config key does not change the fingerprint of a stored model.
            "config": pydantic.TypeAdapter(type(self.config)).dump_python(self.config, exclude_defaults=True),
            "tokenizer": None if self.tokenizer is None else json.loads(self.tokenizer.to_str()),
            "shapes": {name: tensor.shape for name, tensor in tensors.items()},
        }
        digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode())
        for tensor in tensors.values():
            digest.update(np.ascontiguousarray(tensor, "<f4").data)
        return digest.hexdigest()[:16]


def save_model(model: ModelBundle, directory: Path, extra_json_files: dict[str, Any] | None = None) -> None:
    """Write `model` to `directory` atomically, with a model card unless the user wrote or edited the one there.

    Any other files there are retained. `extra_json_files` maps more file names to their content.
    """
    filenames = {CONFIG_FILENAME, WEIGHTS_FILENAME, IMAGE_HASHES_FILENAME, *(extra_json_files or {})}
    if model.tokenizer is not None:
        filenames.add(TOKENIZER_FILENAME)

    def is_owned(filename: str) -> bool:
        return is_card_replaceable(directory) if filename == CARD_FILENAME else filename in filenames

    with files.write_atomically(directory, is_owned=is_owned) as staging_directory:
        staging_directory.mkdir()
        manifest = {
            "model": dataclasses.asdict(model.config),
            "trained_on": True,
            "card": dataclasses.asdict(model.card),
        }
        write_manifest(staging_directory / CONFIG_FILENAME, "model", manifest)
        write_safetensors(traverse_util.flatten_dict(model.params, sep="."), staging_directory / WEIGHTS_FILENAME)
        # `safetensors.numpy.save_file` would make the file readable only by its owner.
        (staging_directory / IMAGE_HASHES_FILENAME).write_bytes(safetensors.numpy.save({"hashes": model.trained_on}))
        if model.tokenizer is not None:
            model.tokenizer.save(str(staging_directory / TOKENIZER_FILENAME))
        for filename, content in (extra_json_files or {}).items():
            files.write_json(staging_directory / filename, content)
        if is_card_replaceable(directory):
            (staging_directory / CARD_FILENAME).write_bytes(render_card(model.config, model.card))


def update_model_card(directory: Path, **changes: Any) -> None:
    """Apply `changes` to the `ModelCard` of the model in `directory`, without rewriting its weights."""
    path = directory / CONFIG_FILENAME
    manifest = read_manifest(path, "model")
    card = dataclasses.replace(parse_card(manifest.get("card")), **changes)
    write_manifest(path, "model", manifest | {"card": dataclasses.asdict(card)})
    write_card(directory, settings.parse_settings(AnyModelConfig, manifest.get("model"), str(path)), card)


def read_model(source: str | os.PathLike, *, weights: bool = True) -> ModelBundle:
    """Read a model.

    Args:
        source: A registered name, a run or model directory, an official PolyFormer checkpoint, a Hub id or an hf://
            path. A local path takes precedence over a registered name.
        weights: If false, the weights of a model directory are not fetched, and `params` is None.
    """
    path = files.parse_path(source)
    is_bare_name = Path(source).name == os.fspath(source)
    if is_bare_name and not path.exists():
        model = read_model(_fetch_registered_model(path.name), weights=weights)
        return model._replace(card=REGISTERED_MODELS[path.name].make_card(path.name))
    if path.name in (CONFIG_FILENAME, WEIGHTS_FILENAME) and path.is_file():
        return read_model(path.parent, weights=weights)
    if checkpoint_path := hub.find_checkpoint(os.fspath(source)):
        config, params = read_official_checkpoint(OFFICIAL_ARCHITECTURE, checkpoint_path)
        tokenizer = hub.load_official_tokenizer(path if path.is_file() else checkpoint_path)
        return ModelBundle(config, params, tokenizer, card=ModelCard(origin=format_public_name(os.fspath(source))))
    if is_manifest(path / CONFIG_FILENAME, "run"):
        read_manifest(path / CONFIG_FILENAME, "run")  # rejects a newer format version
        if not (path / "model").is_dir():
            raise UserError(f"the run {path} has not saved a model yet")
        path /= "model"
    return _read_model_directory(str(path) if path.is_dir() else os.fspath(source), weights)


def _read_model_directory(source: str, weights: bool) -> ModelBundle:
    """Read a model directory, which is local or on the Hub."""
    config_path = hub.fetch_file(source, CONFIG_FILENAME)
    manifest = read_manifest(config_path, "model")
    config = settings.parse_settings(AnyModelConfig, manifest.get("model"), str(config_path))
    params = _read_parameters(source, config) if weights else None
    trained_on = _read_image_hashes(source) if manifest.get("trained_on") else UNRECORDED_IMAGES
    tokenizer = _read_tokenizer(source, config.text.vocab_size) if config.has_text_backbone else None
    return ModelBundle(config, params, tokenizer, trained_on, parse_card(manifest.get("card")))


def _read_parameters(source: str, config: ModelConfig) -> Any:
    path = hub.fetch_file(source, WEIGHTS_FILENAME)
    # The cache of shapes is keyed by this package's source code, so it cannot detect a change of the user's.
    get_shapes = trace_parameter_shapes if has_custom_network(config) else get_parameter_shapes
    return fill_parameters(get_shapes(build_module(config)), read_safetensors(path), path)


def _read_image_hashes(source: str) -> np.ndarray:
    path = hub.find_file(source, IMAGE_HASHES_FILENAME)
    if path is None:
        return UNRECORDED_IMAGES
    with wrap_corruption_errors(path):
        return read_safetensors(path)["hashes"]


def _read_tokenizer(source: str, vocab_size: int) -> Tokenizer:
    tokenizer = hub.load_tokenizer(source)
    max_token_id = max(tokenizer.get_vocab().values(), default=0)
    if max_token_id >= vocab_size:
        raise UserError(
            f"{source} is corrupt: its tokenizer has more words than its text encoder "
            f"(token id {max_token_id}, vocab_size {vocab_size})"
        )
    return tokenizer


def _fetch_registered_model(name: str) -> Path:
    """Return the model directory of a registered name, after downloading and converting the model if necessary."""
    registered = REGISTERED_MODELS.get(name)
    if registered is None:
        raise UserError(
            f"{name}: no such file or directory, and no model has that name (a training preset has no weights). "
            f"The registered models are {', '.join(REGISTERED_MODELS)}"
        )
    directory = registered.directory or official_checkpoints.get_converted_directory(name)
    if registered.drive_file_id and not directory.exists():
        tokenizer = hub.load_tokenizer(hub.OFFICIAL_TOKENIZER)  # first, so that its failure wastes no long download
        with official_checkpoints.download_checkpoint(name, registered.drive_file_id) as checkpoint_path:
            config, params = read_official_checkpoint(OFFICIAL_ARCHITECTURE, checkpoint_path)
            save_model(ModelBundle(config, params, tokenizer, card=registered.make_card(name)), directory)
    return directory
