"""Creates the model that a run starts from: a stored model, pretrained backbones, or random weights."""

import dataclasses
from collections.abc import Collection, Iterator, Sequence

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from tokenizers import Tokenizer

from ..backbones import registry
from ..data.dataset import Dataset
from ..data.leakage import UNRECORDED_IMAGES
from ..data.tokenization import build_word_tokenizer, is_word_level
from ..errors import UserError
from ..io import hub
from ..io.tensors import fill_parameters
from ..models.base import ModelConfig
from ..models.best_model import report_better_model
from ..models.bundle import ModelBundle, read_model
from ..models.modules import trace_parameter_shapes
from ..models.registry import build_module, build_processor, can_inherit_weights
from ..runtime.multihost import is_primary
from ..runtime.sharding import get_state_shardings
from .config import RunConfig
from .optimizer import FlatParameters, is_in_modules


def initialize_model(config: RunConfig, datasets: Sequence[Dataset], mesh: Mesh) -> ModelBundle:
    """Return the model at step 0. Random weights are created on the devices, and loaded ones stay on the host.

    Args:
        config: The run's settings.
        datasets: The training datasets, whose words are the vocabulary of a text backbone that is not pretrained.
        mesh: The devices over which random weights are sharded.
    """
    model = resolve_model(config, datasets)
    if config.train.init_from:
        return model
    return model._replace(params=_initialize_parameters(model.config, config.seed, mesh))


def resolve_model(config: RunConfig, datasets: Sequence[Dataset]) -> ModelBundle:
    """Return the model with its final config and tokenizer. It has weights only if `train.init_from` supplies them."""
    if config.train.init_from:
        return _load_source_model(config, datasets)
    pretrained_configs = {
        name: registry.load_pretrained_config(getattr(config.model, name))
        for name in _list_pretrained_backbones(config.model)
    }
    model_config: ModelConfig = dataclasses.replace(config.model, **pretrained_configs)
    if "text" not in model_config.backbones:
        tokenizer = None
    elif model_config.text.pretrained:
        tokenizer = hub.load_tokenizer(model_config.text.pretrained)
    else:
        tokenizer = build_word_tokenizer(_iterate_prompts(model_config, datasets))
        if datasets:
            model_config = _replace_vocab_size(model_config, tokenizer)
    return ModelBundle(model_config, None, tokenizer, trained_on=UNRECORDED_IMAGES[:0])


def _load_source_model(config: RunConfig, datasets: Sequence[Dataset]) -> ModelBundle:
    """Load `train.init_from`, and adapt it to the run's model config and to the words of `datasets`."""
    context = f"train.init_from: {config.train.init_from}"
    source = read_model(config.train.init_from)
    if is_primary():
        report_better_model(config.train.init_from)
    if not can_inherit_weights(config.model, source.config):
        raise UserError(f"{context} is a {source.config.name} model, not {config.model.name}")
    model_config: ModelConfig = config.model.inherit_from(source.config, config.train.keep)  # type: ignore[arg-type]
    shapes = trace_parameter_shapes(build_module(model_config))
    expected_names = traverse_util.flatten_dict(shapes, sep=".").keys()
    tensors = traverse_util.flatten_dict(source.params, sep=".")

    new_modules = model_config.get_new_modules(source.config)
    new_names = [name for name in expected_names if is_in_modules(name, new_modules)]
    if new_names:
        tensors |= jax.device_get(_sample_parameters(model_config, config.seed, new_names))
    params = fill_parameters(shapes, tensors, context)
    unexpected_names = tensors.keys() - expected_names
    if unexpected_names:
        raise UserError(f"{context} has {min(unexpected_names)}, which is not a parameter of the config's model")

    model = source._replace(config=model_config, params=params)
    if model.tokenizer is not None and is_word_level(model.tokenizer):
        return _extend_vocabulary(model, _iterate_prompts(model_config, datasets), config.seed)
    return model


def _list_pretrained_backbones(model_config: ModelConfig) -> list[str]:
    return [name for name in model_config.backbones if getattr(model_config, name).pretrained]


def _iterate_prompts(model_config: ModelConfig, datasets: Sequence[Dataset]) -> Iterator[str]:
    processor = build_processor(model_config)
    for dataset in datasets:
        yield from map(processor.format_prompt, dataset.get_corpus())


def _extend_vocabulary(model: ModelBundle, prompts: Iterator[str], seed: int) -> ModelBundle:
    """Add the unknown words of `prompts` to the model's word-level tokenizer, with random embeddings."""
    tokenizer = build_word_tokenizer(prompts, model.get_tokenizer().get_vocab())
    embeddings = model.params["text"]["words"]
    new_word_count = tokenizer.get_vocab_size() - len(embeddings)
    new_embeddings = np.random.default_rng(seed).normal(0, embeddings.std(), (new_word_count, embeddings.shape[1]))
    text_params = model.params["text"] | {"words": np.concatenate([embeddings, new_embeddings], dtype=np.float32)}
    return model._replace(
        config=_replace_vocab_size(model.config, tokenizer),
        params=model.params | {"text": text_params},
        tokenizer=tokenizer,
    )


def _replace_vocab_size(model_config: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
    text_config = dataclasses.replace(model_config.text, vocab_size=tokenizer.get_vocab_size())
    return dataclasses.replace(model_config, text=text_config)


def _initialize_parameters(model_config: ModelConfig, seed: int, mesh: Mesh) -> dict:
    """Return the pretrained backbones' weights, and random values for all other parameters."""
    shapes = trace_parameter_shapes(build_module(model_config))
    pretrained_backbones = _list_pretrained_backbones(model_config)
    pretrained_params = {
        name: registry.load_pretrained_parameters(getattr(model_config, name), shapes[name])
        for name in pretrained_backbones
    }
    remaining_shapes = {
        name: shape
        for name, shape in traverse_util.flatten_dict(shapes, sep=".").items()
        if not is_in_modules(name, pretrained_backbones)
    }
    shardings = get_state_shardings(remaining_shapes, mesh)
    random_params = _sample_parameters(model_config, seed, remaining_shapes.keys(), shardings)
    return traverse_util.unflatten_dict(random_params, sep=".") | pretrained_params


def _sample_parameters(
    model_config: ModelConfig, seed: int, names: Collection[str], shardings: FlatParameters | None = None
) -> FlatParameters:
    """Return the random initial values of the parameters with the dotted `names`."""

    def initialize_selected(key: jax.Array) -> FlatParameters:
        flat_params = traverse_util.flatten_dict(build_module(model_config).init(key)["params"], sep=".")
        return {name: flat_params[name] for name in names}

    # The rbg generator compiles many times faster than the default one, and initialization runs only once.
    return jax.jit(initialize_selected, out_shardings=shardings)(jax.random.key(seed, impl="rbg"))
