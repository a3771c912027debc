"""`--mode=plan`, and the abstract training step on which it is based."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.tiny_models import POLYFORMER, make_run_config, make_untrained_model

from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.models.modules import trace_parameter_shapes
from refseg_jax.models.registry import build_module
from refseg_jax.ops.flops import count_matmul_flops
from refseg_jax.ops.platform import use_target_platform
from refseg_jax.ops.precision import cast_kernels
from refseg_jax.runtime.sharding import get_replicated_sharding, make_abstract_mesh, make_abstract_tree
from refseg_jax.training.config import MeshConfig, load_config
from refseg_jax.training.planning import make_abstract_step, print_plan


def count_flops(function, *inputs):
    return count_matmul_flops(jax.make_jaxpr(function)(*inputs).jaxpr)


def test_flop_count_includes_loops_gradients_and_recomputation():
    x, kernel = jnp.ones((4, 8)), jnp.ones((8, 8))
    assert count_flops(lambda: jax.lax.scan(lambda x, _: (x @ kernel, None), x, length=5)) == 5 * 512
    assert count_flops(jax.grad(jax.remat(lambda x, k: jnp.sin(x @ k).sum()), (0, 1)), x, kernel) == 4 * 512

    def sum_convolution(image, kernel):
        return jax.lax.conv(image, kernel, (2, 2), "VALID").sum()

    image, kernel = jnp.ones((1, 3, 8, 8)), jnp.ones((5, 3, 2, 2))
    assert count_flops(jax.grad(sum_convolution, (0, 1)), image, kernel) == 3 * 2 * 16 * 5 * 12


@pytest.mark.slow
def test_plan_matches_an_initialized_model(capsys):
    config = dataclasses.replace(make_run_config(POLYFORMER, batch_size=32), mesh=MeshConfig(fsdp=2))
    print_plan(config, 8)
    output = capsys.readouterr()
    assert "can take minutes" in output.err
    plan = dict(re.split(r"\s\s+", line) for line in output.out.splitlines())
    assert plan["Devices"] == "8 (FSDP: 4 data-parallel replicas, each with its weights sharded across 2 devices)"
    assert plan["Micro-batches"] == "1 per step (images per device in each: 2)"

    arrays = jax.tree.leaves(make_untrained_model(POLYFORMER).params)
    assert plan["Parameters"].startswith(f"{sum(array.size for array in arrays):,}")
    parameters_per_device = 0
    for array in arrays:
        is_sharded = array.ndim > 1 and np.any(np.array(array.shape) % 2 == 0)
        parameters_per_device += array.size / 2 if is_sharded else array.size
    expected_gib = 3 * 4 * parameters_per_device / 2**30  # the weights and Adam's two moments, in float32
    assert float(plan["State per device"].split()[0]) == pytest.approx(expected_gib, rel=0.01)
    assert plan["Steps per epoch"].startswith("25,000.0 (600,000 expressions)")  # 400,000 groups, 16 per step
    assert float(plan["Activations per device"].split()[0]) > 0


# The presets read these sizes from the Hub. The defaults are those of ResNet-50, Swin-B and BERT-base.
@pytest.mark.slow
@pytest.mark.parametrize(
    "preset", ["polyformer_b", "pcan_r50", "pcan_swin_b", pytest.param("polyformer_l", marks=pytest.mark.large)]
)
@pytest.mark.parametrize(("platform", "lowering_platform"), [("tpu", "tpu"), ("gpu", "cuda")])
def test_full_size_model_lowers_for_256_accelerators(preset, platform, lowering_platform):
    config = load_config(preset, {"train.batch_size": "256", "train.micro_batches": "1"})
    assert not isinstance(config.model.vision, SwinConfig) or config.model.vision.depths == (2, 2, 18, 2)
    mesh, module = make_abstract_mesh(256, fsdp=16), build_module(config.model)
    train_step, state, batch = make_abstract_step(config, config.model, mesh, platform=platform)

    def predict(params, images, tokens, token_mask):
        variables = {"params": cast_kernels(params, jnp.bfloat16, module.float32_modules)}
        features = module.apply(variables, {name: array[0] for name, array in images.items()}, method="encode_image")
        return module.apply(
            variables, features, tokens[0, :, 0], token_mask[0, :, 0], None, method="ground_expressions"
        )

    params = make_abstract_tree(trace_parameter_shapes(module), get_replicated_sharding(mesh))
    with use_target_platform(platform):
        traced_prediction = jax.jit(predict).trace(params, batch.images, batch.tokens, batch.token_mask)
    for traced_function in (train_step.trace(state, batch, jax.random.key(0)), traced_prediction):
        text = traced_function.lower(lowering_platforms=(lowering_platform,)).as_text()
        assert "mhlo.num_partitions = 256" in text
        assert not re.findall(r"callback|stablehlo\.(?:send|recv|infeed|outfeed)", text)
