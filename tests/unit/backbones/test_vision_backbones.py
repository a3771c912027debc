"""The contract between the vision backbones and the models that use them."""

import dataclasses
import json

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers.tiny_models import PCAN, POLYFORMER, VIT

from refseg_jax import UserError
from refseg_jax.backbones.configs import VISION_CONFIG_TYPES, BertConfig, ResNetConfig, SwinConfig
from refseg_jax.backbones.registry import build_backbone, load_pretrained_config
from refseg_jax.backbones.vision import VisionBackbone
from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.registry import build_module

BACKBONE_CONFIGS = {
    "swin": SwinConfig(width=8, depths=(1, 1), heads=(1, 2), window=4),
    "resnet": ResNetConfig(stem_width=4, widths=(8, 12), depths=(1, 1)),
    "vit": dataclasses.replace(VIT, width=16, patch_size=7, image_size=21, class_token=True, layer_scale=True),
}
MODEL_CONFIGS = {"polyformer": POLYFORMER, "pcan": PCAN}
IMAGENET_WHITE = (1 - np.array([0.485, 0.456, 0.406])) / [0.229, 0.224, 0.225]


@pytest.mark.parametrize("backbone_name", VISION_CONFIG_TYPES)
def test_feature_maps_have_the_declared_strides_and_channels(backbone_name):
    config, pixels = BACKBONE_CONFIGS[backbone_name], np.zeros((2, 32, 48, 3), np.float32)
    feature_maps, _ = jax.eval_shape(build_backbone(config).init_with_output, jax.random.key(0), pixels)
    stages = zip(config.strides, config.channels, strict=True)
    assert [x.shape for x in feature_maps] == [(2, 32 // stride, 48 // stride, width) for stride, width in stages]


@pytest.mark.parametrize("backbone_name", VISION_CONFIG_TYPES)
@pytest.mark.parametrize(
    ("model_name", "projection_path"), [("polyformer", ["image_projection"]), ("pcan", ["neck", "coarsest"])]
)
def test_each_model_builds_with_each_backbone(model_name, projection_path, backbone_name):
    config = dataclasses.replace(MODEL_CONFIGS[model_name], vision=BACKBONE_CONFIGS[backbone_name])
    shapes = trace_parameter_shapes(build_module(config))
    for name in projection_path:
        shapes = shapes[name]
    assert shapes["kernel"].shape[:2] == (config.width, config.vision.channels[-1])


@pytest.mark.parametrize(
    ("model_name", "backbone_name", "expected"),
    [
        ("polyformer", "swin", np.ones(3)),
        ("polyformer", "resnet", IMAGENET_WHITE),
        ("pcan", "swin", IMAGENET_WHITE),
        ("pcan", "resnet", IMAGENET_WHITE),
    ],
)
def test_backbone_receives_normalized_pixels(model_name, backbone_name, expected):
    module = build_module(dataclasses.replace(MODEL_CONFIGS[model_name], vision=BACKBONE_CONFIGS[backbone_name]))
    backbone_inputs = []

    def record_backbone_input(call_method, args, kwargs, context):
        if isinstance(context.module, VisionBackbone) and context.method_name == "__call__":
            backbone_inputs.append(args[0])
        return call_method(*args, **kwargs)

    @jax.jit  # only the backbone's input is returned, so the compiler removes the network
    def get_backbone_input(images):
        with nn.intercept_methods(record_backbone_input):
            module.init(jax.random.key(0), images, method="encode_image")
        return backbone_inputs[0]

    images = module.make_dummy_images()
    actual = get_backbone_input(images | {"pixels": np.full(images["pixels"].shape, 255, np.uint8)})
    np.testing.assert_allclose(actual[0, 0, 0], expected, rtol=1e-5)


def test_pretrained_backbone_of_another_type_or_size_is_rejected(tmp_path):
    hub_config = {
        "model_type": "bert",
        "hidden_act": "gelu",
        "vocab_size": 100,
        "hidden_size": 8,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 16,
        "max_position_embeddings": 32,
        "type_vocab_size": 2,
    }
    (tmp_path / "config.json").write_text(json.dumps(hub_config))
    assert load_pretrained_config(BertConfig(pretrained=str(tmp_path))).layers == 2
    with pytest.raises(UserError, match="is a bert model, not swin"):
        load_pretrained_config(SwinConfig(pretrained=str(tmp_path)))
    with pytest.raises(UserError, match="contradicts"):
        load_pretrained_config(BertConfig(pretrained=str(tmp_path), layers=3))
