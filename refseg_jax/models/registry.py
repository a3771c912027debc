"""Maps an architecture's name to its config type and its implementation.

The implementations are imported on first use, so parsing a config or building a processor does not import JAX.
"""

import pkgutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic

from ..config.custom_types import make_custom_validator
from ..data.loader import ExampleProcessor
from ..data.records import Example
from .base import ModelConfig, TokenCounter
from .cascade.config import CascadeConfig
from .pcan.config import PcanConfig
from .polyformer.config import PolyFormerConfig


class Architecture(NamedTuple):
    """An architecture's config type and entry points.

    Each entry point is "module:name", relative to this package, or the class itself for a custom architecture. All but
    `checkpoint_reader` take the config as their first argument.
    """

    config_type: type[ModelConfig]
    processor: str | type
    module: str | type  # a `TrainableModule`
    checkpoint_reader: str | None = None  # takes an official checkpoint's path, and returns its config and parameters
    # The others are for a model whose Flax module is not a `GroundingModule` with its own backbones.
    segmenter: str | None = None  # also takes the parameters and a dtype
    caching_segmenter: str | None = None  # reuses the frozen networks' outputs; also takes the parameters
    training_processor: str | None = None  # takes the arguments of `build_training_processor`
    tokenizer_loader: str | None = None


ARCHITECTURES = {
    "polyformer": Architecture(
        PolyFormerConfig,
        "polyformer.processor:PolyFormerProcessor",
        "polyformer.model:PolyFormer",
        checkpoint_reader="polyformer.convert:read_official_checkpoint",
    ),
    "pcan": Architecture(PcanConfig, "pcan.processor:PcanProcessor", "pcan.model:Pcan"),
    "cascade": Architecture(
        CascadeConfig,
        "cascade.processor:CascadeProcessor",
        "cascade.model:Cascade",
        segmenter="cascade.segmenter:CascadeSegmenter",
        caching_segmenter="cascade.caching:make_caching_segmenter",
        training_processor="cascade.caching:cache_features",
        tokenizer_loader="cascade.features:load_text_tokenizer",
    ),
}


def _get_config_types() -> dict[str, type]:
    return {name: architecture.config_type for name, architecture in ARCHITECTURES.items()}


_BuiltinModelConfig = PolyFormerConfig | PcanConfig | CascadeConfig
_VALIDATOR = make_custom_validator(_BuiltinModelConfig, _get_config_types, "model")
# The type that a stored or configured `model` is parsed as.
AnyModelConfig = Annotated[_BuiltinModelConfig, pydantic.Field(discriminator="name"), _VALIDATOR]


def import_entry_point(entry_point: str | type) -> Any:
    """Return the class or function that a field of `Architecture` refers to."""
    return pkgutil.resolve_name(f"{__package__}.{entry_point}") if isinstance(entry_point, str) else entry_point


def can_inherit_weights(config: ModelConfig, source: ModelConfig) -> bool:
    """Return whether `config` is of the same architecture as `source`, or of a custom one that extends it."""
    return config.name == source.name or isinstance(config, type(source))


def build_processor(config: ModelConfig) -> Any:
    """Return the model's `ExampleProcessor`, which is a `Processor` if its module is a `GroundingModule`."""
    return import_entry_point(ARCHITECTURES[config.name].processor)(config)


def build_module(config: ModelConfig, *, remat: bool = False) -> Any:
    """Return the model's `TrainableModule`. With `remat`, the backward pass recomputes each block's activations."""
    return import_entry_point(ARCHITECTURES[config.name].module)(config, remat)


def build_training_processor(
    config: ModelConfig,
    examples_by_image: Iterable[list[Example]],
    image_count: int,
    get_params: Callable[[], Any] | None = None,
) -> ExampleProcessor:
    """Return the processor for training, after any pass over `examples_by_image` that the model needs first.

    `get_params` returns the model's weights, for a pass that depends on them.
    """
    if entry_point := ARCHITECTURES[config.name].training_processor:
        return import_entry_point(entry_point)(config, examples_by_image, image_count, get_params)
    return build_processor(config)


def build_custom_segmenter(config: ModelConfig, params: Any, dtype: str | None) -> Any:
    """Return the architecture's own `Segmenter`, or None if its Flax module is the complete model."""
    entry_point = ARCHITECTURES[config.name].segmenter
    return import_entry_point(entry_point)(config, params, dtype) if entry_point else None


def build_caching_segmenter(config: ModelConfig, params: Any) -> Any:
    """Return a `Segmenter` that stores its frozen networks' outputs on disk, or None if the architecture has none."""
    entry_point = ARCHITECTURES[config.name].caching_segmenter
    return import_entry_point(entry_point)(config, params) if entry_point else None


def read_official_checkpoint(architecture_name: str, path: Path) -> tuple[ModelConfig, Any]:
    """Return the config and the parameters of the architecture's official checkpoint at `path`."""
    entry_point = ARCHITECTURES[architecture_name].checkpoint_reader
    if entry_point is None:
        raise TypeError(f"the {architecture_name} architecture has no official checkpoints")
    return import_entry_point(entry_point)(path)


def load_external_tokenizer(config: ModelConfig) -> TokenCounter:
    """Return the tokenizer that limits the expressions of a model that stores no tokenizer of its own."""
    entry_point = ARCHITECTURES[config.name].tokenizer_loader
    if entry_point is None:
        raise TypeError(f"a {config.name} model stores its own tokenizer")
    return import_entry_point(entry_point)(config)
