"""PCAN's layers and losses against transformers' Deformable DETR, on shared weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import traverse_util

from refseg_jax.io.tensors import LEAF_RENAMES, fill_parameters, get_source_name
from refseg_jax.layers.deformable import (
    DeformableAttention,
    DeformableDecoderLayer,
    DeformableEncoderLayer,
    DeformableSpec,
)
from refseg_jax.models.pcan.encoder import compute_sine_embedding
from refseg_jax.models.pcan.grids import make_grid_centers
from refseg_jax.models.pcan.loss import compute_dice_loss, compute_focal_loss
from refseg_jax.models.pcan.mask_head import apply_dynamic_convolution
from refseg_jax.ops.attention import make_mask_bias
from refseg_jax.structures import boxes

pytestmark = [pytest.mark.torch, pytest.mark.slow]
WIDTH, LEVEL_SHAPES = 64, ((19, 23), (10, 12), (5, 6), (3, 3))
FEATURE_COUNT = sum(height * width for height, width in LEVEL_SHAPES)
SPEC = DeformableSpec(heads=8, points=4, mlp_width=96, level_shapes=LEVEL_SHAPES, frame_shapes=LEVEL_SHAPES)
ATTENTION_RENAMES = [("offset_head", "sampling_offsets"), (r"\bweights", "attention_weights")]
ATTENTION_RENAMES += [(r"\bvalue\b", "value_proj"), (r"\bout\b", "output_proj"), *LEAF_RENAMES]
LAYER_RENAMES = [
    (r"^self_attention\.(.)\w+", r"self_attn.\1_proj"),
    (r"^(self_)?attention_norm", "self_attn_layer_norm"),
    (r"^attention\.", "self_attn."),
    ("^cross_attention_norm", "encoder_attn_layer_norm"),
    ("^cross_attention", "encoder_attn"),
    ("^mlp_norm", "final_layer_norm"),
    ("^fc", "mlp.fc"),
    *ATTENTION_RENAMES,
]


@pytest.fixture(autouse=True)
def import_torch():
    global torch, detr, losses
    import torch
    from transformers.loss import loss_for_object_detection as losses
    from transformers.models.deformable_detr import modeling_deformable_detr as detr

    torch.manual_seed(0)


def make_oracle_config():
    sizes = {"d_model": WIDTH, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96, "attn_implementation": "eager"}
    return detr.DeformableDetrConfig(backbone_config={"model_type": "resnet"}, **sizes)


def make_level_arguments(references):
    return {
        "reference_points": references[:, :, None].expand(-1, -1, len(LEVEL_SHAPES), -1),
        "spatial_shapes": torch.tensor(LEVEL_SHAPES),
        "spatial_shapes_list": LEVEL_SHAPES,
    }


def assert_matches(module, oracle, call_oracle, renames, inputs, constants):
    """Compare the outputs, and the gradients of every parameter and of `inputs`, which `constants` follow."""
    with torch.no_grad():
        for name, parameter in oracle.eval().named_parameters():
            parameter.add_(torch.randn_like(parameter) * (2 if name.endswith("sampling_offsets.bias") else 0.05))
    expected = call_oracle(*(x.requires_grad_() for x in inputs))
    cotangent = torch.randn_like(expected) / expected[0].numel() ** 0.5
    expected.backward(cotangent)

    arrays, constants = [x.detach().numpy() for x in inputs], [np.asarray(x) for x in constants]
    shapes = jax.eval_shape(module.init, jax.random.key(0), *arrays, *constants)["params"]
    tensors = {name: tensor.numpy() for name, tensor in oracle.state_dict().items()}
    params = fill_parameters(shapes, tensors, "transformers", renames)

    def apply_module(params, arrays):
        return module.apply({"params": params}, *arrays, *constants)

    @jax.jit
    def run_with_gradients(params, arrays):
        output, pullback = jax.vjp(apply_module, params, arrays)
        return output, pullback(cotangent.numpy())

    output, (param_grads, input_grads) = run_with_gradients(params, arrays)
    np.testing.assert_allclose(output, expected.detach(), atol=1e-4, rtol=0)
    for grad, x in zip(input_grads, inputs, strict=True):
        np.testing.assert_allclose(grad, x.grad, atol=1e-4, rtol=0)
    named_grads = traverse_util.flatten_dict(param_grads, sep=".")
    assert len(named_grads) == len(list(oracle.parameters()))
    for name, grad in named_grads.items():
        expected_grad = oracle.get_parameter(get_source_name(name, renames)).grad
        np.testing.assert_allclose(grad, expected_grad, atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize("reference_size", [2, 4])
def test_deformable_attention_matches(reference_size):
    oracle = detr.DeformableDetrMultiscaleDeformableAttention(make_oracle_config(), 8, 4)
    valid_mask = torch.rand(2, FEATURE_COUNT) > 0.2

    def call_oracle(queries, references, features):
        return oracle(queries, valid_mask, features, **make_level_arguments(references))[0]

    inputs = [torch.randn(2, 9, WIDTH), torch.rand(2, 9, reference_size), torch.randn(2, FEATURE_COUNT, WIDTH)]
    assert_matches(DeformableAttention(SPEC), oracle, call_oracle, ATTENTION_RENAMES, inputs, [valid_mask])


def test_encoder_layer_matches():
    oracle = detr.DeformableDetrEncoderLayer(make_oracle_config())
    valid_mask, centers = torch.rand(2, FEATURE_COUNT) > 0.2, torch.rand(2, FEATURE_COUNT, 2)

    def call_oracle(features, positions):
        return oracle(features, valid_mask, positions, **make_level_arguments(centers))

    inputs = [torch.randn(2, FEATURE_COUNT, WIDTH), torch.randn(2, FEATURE_COUNT, WIDTH)]
    assert_matches(DeformableEncoderLayer(SPEC), oracle, call_oracle, LAYER_RENAMES, inputs, [centers, valid_mask])


def test_decoder_layer_matches():
    oracle = detr.DeformableDetrDecoderLayer(make_oracle_config())
    valid_mask, features = torch.rand(2, FEATURE_COUNT) > 0.2, torch.randn(2, FEATURE_COUNT, WIDTH)

    def call_oracle(x, positions, anchors):
        return oracle(
            x,
            positions,
            **make_level_arguments(anchors),
            encoder_hidden_states=features,
            encoder_attention_mask=valid_mask,
        )

    inputs = [torch.randn(2, 9, WIDTH), torch.randn(2, 9, WIDTH), torch.rand(2, 9, 4)]
    unmasked_bias = make_mask_bias(np.ones((2, 1, 9, 9), bool))
    assert_matches(
        DeformableDecoderLayer(SPEC), oracle, call_oracle, LAYER_RENAMES, inputs, [unmasked_bias, features, valid_mask]
    )


def test_sine_embedding_matches():
    embedding = detr.DeformableDetrSinePositionEmbedding(16, normalize=True)
    expected = embedding(torch.Size([1, 32, 7, 7]), "cpu", torch.float32, torch.ones(1, 7, 7))
    actual = compute_sine_embedding(jnp.asarray(make_grid_centers((7, 7), 7).reshape(-1, 2)[:, ::-1]), 16)
    np.testing.assert_allclose(actual, expected[0].flatten(1).T, atol=1e-4, rtol=0)


def test_generalized_iou_matches():
    boxes1, boxes2 = (torch.rand(count, 2, 2).sort(1).values.flatten(1) for count in (20, 30))
    actual = boxes.compute_giou(jnp.asarray(boxes1.numpy())[:, None], jnp.asarray(boxes2.numpy()))
    np.testing.assert_allclose(actual, losses.generalized_box_iou(boxes1, boxes2), atol=1e-4, rtol=0)


@pytest.mark.parametrize("soft_targets", [False, True])
def test_dice_and_focal_losses_skip_padding(soft_targets):
    logits, targets = 4 * torch.randn(5, 300), torch.rand(5, 300)
    targets = targets if soft_targets else targets.round()
    dice = compute_dice_loss(logits.numpy(), targets.numpy(), np.arange(300) < 200).mean()
    assert dice == pytest.approx(losses.dice_loss(logits[:, :200], targets[:, :200], 5).item(), abs=1e-4)
    focal = compute_focal_loss(logits.numpy(), targets.numpy()).mean()
    assert focal == pytest.approx(losses.sigmoid_focal_loss(logits, targets, 5).item(), abs=1e-4)


def test_dynamic_convolution_matches_grouped_convolution():
    x, kernel, bias = torch.randn(2, 3, 5, 7, 9), torch.randn(2, 3, 4, 3, 3, 5), torch.randn(2, 3, 4)
    grouped = kernel.permute(0, 1, 2, 5, 3, 4).flatten(0, 2)
    expected = torch.nn.functional.conv2d(x.reshape(1, 30, 7, 9), grouped, bias.flatten(), padding=1, groups=6)
    actual = apply_dynamic_convolution(x.numpy(), kernel.flatten(3, 4).numpy(), bias.numpy())
    np.testing.assert_allclose(actual, expected.reshape(2, 3, 4, 7, 9), atol=1e-4, rtol=0)
