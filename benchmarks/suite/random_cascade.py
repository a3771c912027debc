"""Writes a cascade with random weights, including its frozen networks in the layout that transformers writes."""

import dataclasses
import json
import string
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors.numpy
import sentencepiece
from flax import traverse_util
from tokenizers import pre_tokenizers

from refseg_jax.io.tensors import TensorReader, get_source_name
from refseg_jax.models.bundle import ModelBundle, save_model
from refseg_jax.models.cascade.nouns import COMMON_NOUNS
from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.owlvit import convert as owlvit
from refseg_jax.models.owlvit.processor import END_TOKEN, START_TOKEN
from refseg_jax.models.registry import build_module
from refseg_jax.models.sam2.convert import convert_sam2
from refseg_jax.models.siglip import convert as siglip
from refseg_jax.training.config import load_config

from .random_models import make_random_parameters, sample_tensor
from .workload import EXPRESSION, IMAGE_EXPRESSIONS

type Shapes = dict[str, tuple[int, ...]]

# An option that a config omits has its value in the networks of cascade-base.
TINY_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
TINY_ENCODERS = {"vision_config": TINY_SIZES | {"image_size": 96, "patch_size": 8}, "text_config": TINY_SIZES}
TINY_SAM2 = {"vision_config": {"backbone_config": {"blocks_per_stage": [1, 1, 1, 1], "global_attention_blocks": []}}}
TINY_CASCADE = {"detector_width": 16, "region_width": 16, "mask_image_size": 128, "members": 1, "layers": 1}


def write_random_cascade(is_tiny: bool, directory: Path) -> None:
    """Write the model of the preset `cascade_base` to `directory`, and its networks beside it. It finds any object."""
    detector, region_encoder, mask_decoder = (
        directory.with_name(f"{directory.name}_{name}") for name in ("owlvit", "siglip", "sam2")
    )
    _write_owlvit(detector, {"model_type": "owlvit", **(TINY_ENCODERS if is_tiny else {})})
    _write_siglip(region_encoder, {"model_type": "siglip", **(TINY_ENCODERS if is_tiny else {})})
    _write_sam2(mask_decoder, {"model_type": "sam2", **(TINY_SAM2 if is_tiny else {})})
    config: Any = load_config("cascade_base").model
    sources = {"detector": str(detector), "region_encoder": str(region_encoder), "mask_decoder": str(mask_decoder)}
    config = dataclasses.replace(config, presence_threshold=0.0, **sources, **(TINY_CASCADE if is_tiny else {}))
    params = make_random_parameters(trace_parameter_shapes(build_module(config)))
    save_model(ModelBundle(config, params, None), directory)


def _write_checkpoint(directory: Path, config_json: dict[str, Any], shapes: Shapes) -> None:
    rng, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        is_weight = name.endswith("weight")
        is_scale, is_kernel = is_weight and len(shape) == 1, is_weight and len(shape) > 1
        tensors[name] = sample_tensor(rng, shape, is_scale=is_scale, is_kernel=is_kernel)
    directory.mkdir(exist_ok=True)
    (directory / "config.json").write_text(json.dumps(config_json))
    safetensors.numpy.save_file(tensors, directory / "model.safetensors")


def _list_shapes(module: Any, converter: Any, config_json: dict[str, Any], token_count: int) -> Shapes:
    """Return the shapes of the tensors that `converter`, a function in `module`, reads. Tables have fewer rows."""
    with (
        mock.patch.object(module, "fill_parameters", lambda shapes, *_: shapes),
        mock.patch.object(siglip, "require_tensor", return_value=np.zeros(3)),
    ):
        config, tree = converter(config_json, {}, "random")
    named_specs = traverse_util.flatten_dict(tree, sep=".")
    shapes = {get_source_name(name, module.RENAMES): spec.shape for name, spec in named_specs.items()}
    return shapes | {module.TOKEN_TABLE: (token_count, config.text.width)}


def _write_owlvit(directory: Path, config_json: dict[str, Any]) -> None:
    """Write OWL-ViT with a tokenizer that merges the letters of each word, since its time depends on the tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = " ".join([EXPRESSION, *IMAGE_EXPRESSIONS, *COMMON_NOUNS]).split()
    # Each merge prepends a letter to a suffix of a word.
    merges = sorted({(word[start], f"{word[start + 1 :]}</w>") for word in words for start in range(len(word) - 1)})
    tokens = [*alphabet, *(f"{letter}</w>" for letter in alphabet), *map("".join, merges), START_TOKEN, END_TOKEN]
    _write_checkpoint(directory, config_json, _list_shapes(owlvit, owlvit.convert_owlvit, config_json, len(tokens)))
    (directory / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    (directory / "merges.txt").write_text("".join(f"{line}\n" for line in ["#version: 0.2", *map(" ".join, merges)]))


def _write_siglip(directory: Path, config_json: dict[str, Any]) -> None:
    """Write SigLIP with one token per letter. It pads every text to the same length."""
    shapes = _list_shapes(siglip, siglip.convert_siglip, config_json, token_count=64)
    (width,) = shapes[f"{siglip.POOLING_ATTENTION}.out_proj.bias"]
    shapes[f"{siglip.POOLING_ATTENTION}.in_proj_weight"] = 3 * width, width
    shapes[f"{siglip.POOLING_ATTENTION}.in_proj_bias"] = (3 * width,)
    _write_checkpoint(directory, config_json, shapes)
    options: dict[str, Any] = {
        "model_type": "char",
        "minloglevel": 2,
        "pad_id": 0,
        "eos_id": 1,
        "bos_id": 2,
        "unk_id": 3,
    }
    with (directory / "tokenizer.model").open("wb") as file:
        sentences = iter([string.ascii_lowercase])
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=sentences, model_writer=file, **options)


def _write_sam2(directory: Path, config_json: dict[str, Any]) -> None:
    shapes = {}

    def record_shape(reader: TensorReader, name: str, *shape: int) -> np.ndarray:
        shapes[reader.prefix + name] = shape
        return np.zeros(shape, np.float32)

    with mock.patch.object(TensorReader, "read_tensor", record_shape):
        convert_sam2(config_json, {}, "random")
    _write_checkpoint(directory, config_json, shapes)
