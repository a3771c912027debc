"""The submodules that each model keeps in float32 under mixed precision."""

import dataclasses
import fnmatch
import functools

import jax
import jax.numpy as jnp
import pytest
from flax import traverse_util
from helpers.tiny_models import SIGLIP_PCAN, SIGLIP_POLYFORMER, TEXT

from refseg_jax.backbones.hiera.config import HieraConfig
from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.backbones.vit.config import TextTransformerConfig, VitConfig
from refseg_jax.models.cascade.config import CascadeConfig
from refseg_jax.models.glip.config import GlipConfig
from refseg_jax.models.glip.model import Glip
from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.owlvit.config import OwlVitConfig
from refseg_jax.models.owlvit.model import OwlVit
from refseg_jax.models.registry import build_module
from refseg_jax.models.sam2.config import Sam2Config
from refseg_jax.models.sam2.model import Sam2
from refseg_jax.models.siglip.config import SiglipConfig
from refseg_jax.models.siglip.model import Siglip
from refseg_jax.ops.precision import cast_kernels

VISION_TRANSFORMER, TEXT_TRANSFORMER = VitConfig(layers=1), TextTransformerConfig(layers=1)
MODULES = {
    "polyformer": build_module(dataclasses.replace(SIGLIP_POLYFORMER, presence_head=True)),
    "pcan": build_module(dataclasses.replace(SIGLIP_PCAN, presence_head=True)),
    "cascade": build_module(CascadeConfig(members=1, layers=1, verifiers=1, adapter_width=4)),
    "glip": Glip(GlipConfig(SwinConfig(width=8, depths=(1, 1, 1, 1), heads=(1, 1, 1, 1), window=2), TEXT, blocks=1)),
    "owlvit": OwlVit(OwlVitConfig(dataclasses.replace(VISION_TRANSFORMER, clip_stem=True), TEXT_TRANSFORMER)),
    "siglip": Siglip(SiglipConfig(VISION_TRANSFORMER, TEXT_TRANSFORMER)),
    "sam2": Sam2(Sam2Config(64, HieraConfig(depths=(1, 1, 1, 1), global_blocks=()))),
}


@functools.cache
def get_shapes(name):
    module = MODULES[name]
    return module.trace_parameter_shapes() if isinstance(module, Glip) else trace_parameter_shapes(module)


@pytest.mark.parametrize("name", MODULES)
def test_each_pattern_matches_a_kernel(name):
    parameter_names = traverse_util.flatten_dict(get_shapes(name), sep=".")
    assert MODULES[name].float32_modules
    for pattern in MODULES[name].float32_modules:
        assert fnmatch.filter(parameter_names, f"{pattern}.*kernel"), pattern


@pytest.mark.parametrize(
    ("name", "output_names"), [("polyformer", ["points", "logits"]), ("pcan", ["box", "mask", "score"])]
)
def test_coordinates_and_logits_are_float32_with_bfloat16_kernels(name, output_names):
    def ground_dummy_inputs(module):
        features = module.encode_image(module.make_dummy_images())
        return module.ground_expressions(features, jnp.zeros((1, 8), int), jnp.ones((1, 8), bool), None)

    def predict(params):
        params = cast_kernels(params, jnp.bfloat16, MODULES[name].float32_modules)
        assert any(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(params))
        return MODULES[name].apply({"params": params}, method=ground_dummy_inputs)

    outputs = jax.eval_shape(predict, get_shapes(name))
    assert {outputs[output_name].dtype for output_name in output_names} == {jnp.dtype("float32")}
