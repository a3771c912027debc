"""Computes the arrays that `parity_cases.py` compares, on the default backend."""

import io
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image

from refseg_jax import open_dataset
from refseg_jax.data.loader import Arrays, Batch, BatchLoader
from refseg_jax.data.sampler import Sampler
from refseg_jax.models.bundle import read_model
from refseg_jax.models.cascade.config import CascadeConfig
from refseg_jax.models.owlvit.runner import OwlVitRunner
from refseg_jax.models.registry import build_module, build_processor
from refseg_jax.models.sam2.runner import Sam2Runner
from refseg_jax.models.siglip.runner import SiglipRunner
from refseg_jax.ops.compilation import jit_with_backend_options
from refseg_jax.ops.precision import cast_kernels, choose_dtype

from .fixtures import make_jpeg
from .model_configs import make_shallow_config
from .random_models import make_random_model
from .workload import EXPRESSION

DECODED_TOKEN_COUNT = 6


def flatten_arrays(tree: Any) -> Arrays:
    """Return the leaves of `tree` as float32 NumPy arrays, by dotted name."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): np.asarray(leaf, np.float32)
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def compute_outputs_and_gradients(preset: str, is_tiny: bool, dataset_name: str, dtype: str) -> dict[str, Arrays]:
    """Return the predictions, the loss and its gradients of the shallow model of `preset`, without dropout."""
    model, dataset = make_random_model(make_shallow_config(preset, is_tiny)), open_dataset(dataset_name)
    module = build_module(model.config)
    sampler = Sampler([dataset], [np.ones(dataset.record_count, bool)], 2, seed=0)
    loader = BatchLoader([dataset], sampler, build_processor(model.config), model.tokenizer, dataset.record_count)
    batch = jax.tree.map(lambda array: array[0], loader(0))

    def apply_method(params: Any, method: str, *inputs: Any) -> Any:
        variables = {"params": cast_kernels(params, choose_dtype(dtype), module.float32_modules)}
        return module.apply(variables, *inputs, rngs={"sampling": jax.random.key(0)}, method=method)

    def predict(params: Any, batch: Batch) -> Arrays:
        features = apply_method(params, "encode_image", batch.images)
        inputs = batch.tokens[:, 0], batch.token_mask[:, 0], DECODED_TOKEN_COUNT
        return {"features": features, **apply_method(params, "ground_expressions", features, *inputs)}

    def compute_loss(params: Any, batch: Batch) -> jax.Array:
        return apply_method(params, "loss", batch)["loss"]

    outputs = jit_with_backend_options(predict, jax.default_backend())(model.params, batch)
    compute_gradients = jit_with_backend_options(jax.value_and_grad(compute_loss), jax.default_backend())
    loss, gradients = compute_gradients(model.params, batch)
    return {"outputs": flatten_arrays({"loss": loss, **outputs}), "gradients": flatten_arrays(gradients)}


def compute_cascade_outputs(model_directory: Path, dtype: str) -> dict[str, Arrays]:
    """Return the outputs of each frozen network of the cascade in `model_directory`."""
    config, image = read_model(model_directory, weights=False).config, Image.open(io.BytesIO(make_jpeg()))
    assert isinstance(config, CascadeConfig)
    detector, region_encoder = OwlVitRunner(config.detector, dtype), SiglipRunner(config.region_encoder, dtype)
    mask_decoder = Sam2Runner(config.mask_decoder, dtype, config.mask_image_size)
    outputs = {
        "owlvit": {"image": detector.compute_proposals(image), "text": detector.embed_queries([EXPRESSION])},
        "siglip": {"image": region_encoder.encode_images([image]), "text": region_encoder.embed_texts([EXPRESSION])},
        "sam2": mask_decoder.encode_images([image]),
    }
    return {"outputs": flatten_arrays(outputs)}
