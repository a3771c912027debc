"""Writes models with random weights. Their speed is that of trained weights, given the lengths that they emit."""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

from refseg_jax.models.base import ModelConfig
from refseg_jax.models.bundle import ModelBundle, save_model
from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.models.polyformer.sequence import END, POINT
from refseg_jax.models.registry import build_module

from .fixtures import make_tokenizer


def sample_tensor(rng: np.random.Generator, shape: tuple[int, ...], *, is_scale: bool, is_kernel: bool) -> np.ndarray:
    """Return uniform values near 1 for a scale, and else near 0. A kernel [out, ...] preserves its input's variance."""
    deviation = math.prod(shape[1:]) ** -0.5 if is_kernel else 0.05
    return np.asarray(is_scale + deviation * 12**0.5 * (rng.random(shape, np.float32) - 0.5), np.float32)


def make_random_parameters(shapes: Any) -> Any:
    """Return random parameters for the tree `shapes`."""
    rng = np.random.default_rng(0)

    def sample_parameter(path: Any, spec: jax.ShapeDtypeStruct) -> np.ndarray:
        name = path[-1].key
        return sample_tensor(rng, spec.shape, is_scale=name.endswith(("scale", "_var")), is_kernel=name == "kernel")

    return jax.tree.map_with_path(sample_parameter, shapes)


def make_random_model(config: ModelConfig) -> ModelBundle:
    """Return a PolyFormer or a PCAN with random weights. A PolyFormer emits one ring, as short as it is allowed to."""
    params = make_random_parameters(trace_parameter_shapes(build_module(config)))
    if isinstance(config, PolyFormerConfig):
        # Unrelated embeddings of neighboring points would amplify a rounding error with each decoded token.
        codebook = params["decoder"]["codebook"]
        codebook[:] = codebook[0] + 0.05 * codebook
        # The normalized states have a mean of 0, so a bias of 1 makes a constant row of the head a constant logit.
        params["decoder"]["norm"]["bias"][:] = 1
        class_kernel = params["decoder"]["class_head"]["kernel"]
        class_kernel[:] = 0
        class_kernel[[POINT, END]] = np.array([[2], [4]]) / config.width
    return ModelBundle(config, params, make_tokenizer())


def write_random_model(config: ModelConfig, directory: Path) -> None:
    """Write the result of `make_random_model` to `directory`."""
    save_model(make_random_model(config), directory)
