"""Frozen networks, from the files that transformers writes or from an export. This module does not import JAX."""

import abc
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from ..config.settings import Settings, parse_settings
from ..errors import UserError, add_error_context
from ..io import files, hub
from ..io.downloads import compute_sha256, fetch_pinned_repositories
from ..io.safetensors_file import SafetensorsFile
from .networks import exported
from .networks.base import Network, flatten_arrays, map_arrays, pad_rows
from .resized_images import InputFormat, ResizedImages

Converter = Callable[[dict[str, Any], Any, object], tuple[Any, Any]]

# An accelerator pads each batch to one of these sizes, so a method has few compiled shapes. A CPU gains little from
# batches, and computes one row at a time.
ACCELERATOR_IMAGE_BATCH_SIZES = (1, 8)
ACCELERATOR_ROW_BATCH_SIZES = (1, 8, 32)


def resolve_source(source: str) -> str:
    """Return the verified local directory of a pinned repository, and any other source unchanged."""
    return str(fetch_pinned_repositories([source]).get(source, source))


class FrozenNetwork:
    """Runs a `network` on batches that are padded to a few sizes."""

    def __init__(self, network: Network) -> None:
        self.network = network

    @property
    def image_batch_sizes(self) -> tuple[int, ...]:
        """The batch sizes of an image encoder, in ascending order."""
        return ACCELERATOR_IMAGE_BATCH_SIZES if self.network.prefers_large_batches else (1,)

    @property
    def row_batch_sizes(self) -> tuple[int, ...]:
        """The batch sizes of a method that takes texts or boxes, in ascending order."""
        return ACCELERATOR_ROW_BATCH_SIZES if self.network.prefers_large_batches else (1,)

    def apply(self, method: str, *inputs: Any) -> Any:
        """Start `method` of the network, and return its outputs without waiting for them."""
        return self.network.apply(method, *inputs)

    def apply_rows(self, method: str, *inputs: Any, image_features: Any = None) -> Any:
        """Run `method` on any number of rows in padded batches, and return its outputs [rows, ...] as NumPy arrays.

        Args:
            method: The name of a method of the network that treats each row independently.
            *inputs: Trees of NumPy arrays [rows, ...].
            image_features: A tree of device arrays [images, ...]. If it is given, the first of `inputs` is each row's
                index into it, and the method receives those images' features in place of the indices.
        """
        batch_sizes, row_count = self.row_batch_sizes, len(next(iter(flatten_arrays(inputs).values())))

        def start_batch(start: int) -> Any:
            indices = pad_rows(range(row_count)[start : start + batch_sizes[-1]], batch_sizes)
            batch = map_arrays(lambda x: x[indices], inputs)
            if image_features is None:
                return self.network.apply(method, *batch)
            return self.network.apply_to_images(method, image_features, *batch)

        outputs = self.network.fetch([start_batch(start) for start in range(0, row_count, batch_sizes[-1])])
        return map_arrays(lambda *batches: np.concatenate(batches)[:row_count], *outputs)

    def to_device(self, device: Any) -> Self:
        """Return a copy whose parameters are on the JAX `device`."""
        replica = copy.copy(self)
        replica.network = self.network.to_device(device)
        return replica


class ConvertedCheckpoint(NamedTuple):
    """A checkpoint as a Flax module and its parameters."""

    module: Any
    params: Any
    token_table_name: str = ""  # the tensor of the text encoder's input embeddings, which stays on disk


class PretrainedNetwork(FrozenNetwork, abc.ABC):
    """The network of `source`, which is a Hub repository, a checkpoint directory or a directory of an export."""

    config_type: ClassVar[type[Settings]]
    tokenizer_filenames: ClassVar[tuple[str, ...]] = ()  # empty for a network without a text encoder

    def __init__(self, source: str, dtype: str | None = None) -> None:
        self.checkpoint = Checkpoint(source)
        directory = files.parse_path(self.checkpoint.source)
        if (directory / exported.MANIFEST_FILENAME).is_file():
            network = exported.open_exported_network(directory)
            super().__init__(network)
            self.config = parse_settings(self.config_type, network.manifest.config, source)
            self.token_table_name = exported.TOKEN_TABLE_NAME
        else:
            from .networks.flax_network import FlaxNetwork

            module, params, self.token_table_name = self._convert_checkpoint()
            super().__init__(FlaxNetwork(module, params, dtype))
            self.config = module.config
        if self.tokenizer_filenames:
            self._read_token_embeddings = self.checkpoint.open_table(self.token_table_name)

    @abc.abstractmethod
    def _convert_checkpoint(self) -> ConvertedCheckpoint:
        """Convert `self.checkpoint`. Only this method imports the Flax module, and so JAX."""

    @property
    @abc.abstractmethod
    def input_format(self) -> InputFormat:
        """How an image is resized for the image encoder."""

    def make_pixel_batch(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return RGB `images` as uint8 [batch, size, size, 3], padded to one of `image_batch_sizes`.

        If they are `ResizedImages`, their formats must include `input_format`.
        """
        resized = images if isinstance(images, ResizedImages) else ResizedImages(images, [self.input_format])
        return np.stack(pad_rows(resized.get_pixels(self.input_format), self.image_batch_sizes))


class Checkpoint:
    """The `config.json` and `model.safetensors` of a Hub repository or a directory."""

    def __init__(self, source: str) -> None:
        self.source = resolve_source(source)
        self._weights_path = self.get_path("model.safetensors")
        self._weights = SafetensorsFile(self._weights_path)

    def get_path(self, filename: str) -> Path:
        """Return the local path of the checkpoint's file `filename`, after downloading it if necessary."""
        return hub.fetch_file(self.source, filename)

    def read_tensor(self, name: str) -> np.ndarray:
        """Return the tensor `name`."""
        return self._weights.read_tensor(name)

    def iterate_tensors(self) -> Iterator[np.ndarray]:
        """Read the tensors one at a time, sorted by name."""
        return map(self._weights.read_tensor, sorted(self._weights.shapes))

    def convert(self, converter: Converter, *model_types: str, skipped_names: Collection[str] = ()) -> tuple[Any, Any]:
        """Return the config and the parameters that `converter` makes of a checkpoint of one of `model_types`.

        The tensors `skipped_names` are not loaded.
        """
        config_json = files.read_json(self.get_path("config.json"))
        actual = config_json.get("model_type") if isinstance(config_json, dict) else None
        if actual not in model_types:
            raise UserError(f"{self.source}: expected model_type {model_types[0]!r} in config.json, got {actual!r:.80}")
        with add_error_context(self.source):
            return converter(config_json, self._weights.read_tensors(skipped_names), "the checkpoint")

    def open_table(self, name: str) -> Callable[[ArrayLike], np.ndarray]:
        """Return a function from indices [...] to those rows [..., width] of the tensor `name`, which stays on disk.

        The function raises `UserError` if the file has been overwritten in place.
        """
        shape = self._weights.shapes.get(name)
        if shape is None:
            raise UserError(f"{self.source} lacks the parameter {name}")
        if len(shape) != 2 or 0 in shape:
            raise UserError(f"{self.source}: expected 2 nonempty axes for {name}, got shape {tuple(shape)}")
        return functools.partial(self._weights.read_rows, name)

    def compute_fingerprint(self) -> str:
        """Return a hash of the weights, which is the same wherever the files lie."""
        return compute_sha256(self._weights_path)[:16]
