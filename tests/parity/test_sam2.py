"""SAM 2 against transformers' `Sam2Model`."""

import dataclasses
import functools
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import skimage.data
import skimage.transform
from helpers.assertions import assert_close
from helpers.checkpoints import SAM2_CONFIG
from PIL import Image

from refseg_jax.errors import UserError
from refseg_jax.io.downloads import SAM2_TINY, fetch_pinned_repositories
from refseg_jax.io.images import resize_to_square
from refseg_jax.io.safetensors_file import read_safetensors
from refseg_jax.models.sam2.config import MaskDecoderConfig, Sam2Config
from refseg_jax.models.sam2.convert import convert_sam2
from refseg_jax.models.sam2.mask_decoder import select_mask
from refseg_jax.models.sam2.model import Sam2
from refseg_jax.ops.compilation import jit_with_backend_options
from refseg_jax.ops.precision import cast_kernels

BOXES = np.array(
    [[0.04, 0.03, 0.72, 1], [0.54, 0.67, 0.99, 1], [0.69, 0, 0.92, 0.56], [0.1, 0.4, 0.9, 0.5]], np.float32
)


def build_oracle(config_json, image_size):
    import transformers

    keys = ("vision_config", "prompt_encoder_config", "mask_decoder_config")
    sections = json.loads(json.dumps({key: config_json[key] for key in keys}))
    sections["prompt_encoder_config"]["image_size"] = image_size
    sections["vision_config"]["backbone_feature_sizes"] = [[image_size // stride] * 2 for stride in (4, 8, 16)]
    return transformers.Sam2Model(transformers.Sam2Config(**sections)).eval()


def check_parity(oracle, config, params, pixels):
    """Compare both models on every box of `BOXES` in each image of `pixels` [n, s, s, 3]."""
    import torch

    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    boxes = np.tile(BOXES, (len(pixels), 1, 1))
    with torch.no_grad():
        expected = oracle(
            pixel_values=((torch.tensor(pixels) / 255 - mean) / std).permute(0, 3, 1, 2),
            input_boxes=torch.tensor(boxes * config.image_size),
            multimask_output=False,
        )
        stride4, stride8, stride16 = (level.permute(0, 2, 3, 1) for level in expected.image_embeddings)
        tokens = stride16.flatten(1, 2) + oracle.prompt_encoder.no_mask_embed.weight

    model, variables = Sam2(config), {"params": params}
    platform = jax.default_backend()
    encode_image = jit_with_backend_options(functools.partial(model.apply, method="encode_image"), platform)
    decode_masks = jit_with_backend_options(functools.partial(model.apply, method="decode_masks"), platform)
    features = encode_image(variables, pixels)
    repeated_features = jax.tree.map(lambda leaf: np.repeat(leaf, len(BOXES), 0), jax.device_get(features))
    actual = decode_masks(variables, repeated_features, boxes.reshape(-1, 4))

    assert_close(features.stride4, stride4.numpy(), "stride4")
    assert_close(features.stride8, stride8.numpy(), "stride8")
    assert_close(features.tokens, tokens.numpy(), "tokens")
    assert_close(actual["mask_logits"], expected.pred_masks.flatten(0, 2).numpy(), "mask_logits")
    assert_close(actual["predicted_iou"], expected.iou_scores.flatten().numpy(), "predicted_iou")


@pytest.fixture(scope="module")
def tiny_oracle():
    import torch

    torch.manual_seed(0)
    oracle = build_oracle(SAM2_CONFIG, 96)
    with torch.no_grad():  # the default initialization has zero biases and zero position embeddings
        for name, tensor in oracle.state_dict().items():
            is_scale = "norm" in name and name.endswith("weight")
            tensor.normal_(float(is_scale), 0.2)
    return oracle


@pytest.fixture
def tiny_tensors(tiny_oracle):
    return {name: tensor.numpy() for name, tensor in tiny_oracle.state_dict().items()}


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.downloads
@pytest.mark.parametrize("image_size", [512, 1024])
def test_official_checkpoint_matches_transformers(image_size):
    import torch

    directory = fetch_pinned_repositories([SAM2_TINY])[SAM2_TINY]
    config_json = json.loads((directory / "config.json").read_text())
    tensors = read_safetensors(directory / "model.safetensors")
    config, params = convert_sam2(config_json, tensors, SAM2_TINY)
    assert config == Sam2Config()
    oracle = build_oracle(config_json, image_size)
    oracle.load_state_dict({name: torch.tensor(tensors[name]) for name in oracle.state_dict()})
    pixels = resize_to_square(Image.fromarray(skimage.data.astronaut()), image_size, Image.Resampling.BILINEAR)
    check_parity(oracle, dataclasses.replace(config, image_size=image_size), params, pixels[None])


@pytest.mark.slow
@pytest.mark.torch
def test_tiny_model_matches_transformers(tiny_oracle, tiny_tensors):
    pixels = np.random.default_rng(0).integers(0, 256, (2, 96, 96, 3), np.uint8)
    check_parity(tiny_oracle, *convert_sam2(SAM2_CONFIG, tiny_tensors, "tiny"), pixels)


@pytest.mark.slow
@pytest.mark.torch
@pytest.mark.parametrize("threshold", [0.0, 0.98])
def test_mask_selection_matches_transformers(tiny_oracle, monkeypatch, threshold):
    import torch

    rng = np.random.default_rng(0)
    logits, ious = rng.normal(size=(3, 4, 8, 8)).astype(np.float32), rng.random((3, 4), np.float32)
    logits[0, 0], logits[1, 0], logits[2, 0] = 1.0, 0.01, -1.0  # stable, unstable and empty
    monkeypatch.setattr(tiny_oracle.mask_decoder, "dynamic_multimask_stability_thresh", threshold)
    expected = tiny_oracle.mask_decoder._dynamic_multimask_via_stability(
        torch.tensor(logits[None]), torch.tensor(ious[None])
    )
    config = MaskDecoderConfig(stability_threshold=threshold)
    actual_logits, actual_ious = jax.jit(select_mask, static_argnums=2)(logits, ious, config)
    np.testing.assert_array_equal(actual_logits, expected[0][0, :, 0])
    np.testing.assert_array_equal(actual_ious, expected[1][0, :, 0])
    assert (actual_ious == ious[:, 0]).tolist() == [True, threshold == 0, True]


@pytest.mark.slow
@pytest.mark.torch
def test_converted_shapes_equal_initialized_shapes(tiny_tensors):
    config, params = convert_sam2(SAM2_CONFIG, tiny_tensors, "tiny")
    expected = jax.eval_shape(Sam2(config).init, jax.random.key(0))["params"]
    assert jax.tree.map(np.shape, params) == jax.tree.map(np.shape, expected)


@pytest.mark.slow
@pytest.mark.torch
def test_bfloat16_kernels_give_float32_outputs(tiny_tensors):
    config, params = convert_sam2(SAM2_CONFIG, tiny_tensors, "tiny")
    outputs = jax.eval_shape(Sam2(config).apply, {"params": cast_kernels(params, jnp.bfloat16, Sam2.float32_modules)})
    assert {name: (output.shape, output.dtype) for name, output in outputs.items()} == {
        "mask_logits": ((1, 24, 24), np.float32),
        "predicted_iou": ((1,), np.float32),
    }


@pytest.mark.slow
@pytest.mark.torch
def test_converter_rejects_missing_and_misshapen_tensors(tiny_tensors):
    name = "vision_encoder.backbone.blocks.1.attn.qkv.weight"
    with pytest.raises(UserError, match=f"tiny: expected shape .* for {name}"):
        convert_sam2(SAM2_CONFIG, tiny_tensors | {name: tiny_tensors[name].T}, "tiny")
    del tiny_tensors[name]
    with pytest.raises(UserError, match=name):
        convert_sam2(SAM2_CONFIG, tiny_tensors, "tiny")
