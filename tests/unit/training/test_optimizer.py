import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refseg_jax import UserError
from refseg_jax.training.config import OptimizerConfig
from refseg_jax.training.optimizer import make_optimizer, make_schedule, merge_parameters, split_frozen

BACKBONES = ("vision", "text")


def test_schedule_warms_up_and_decays_linearly():
    schedule = make_schedule(OptimizerConfig(learning_rate=1.0, warmup=0.1), 100)
    assert [float(schedule(index)) for index in (0, 9, 55, 99)] == pytest.approx([0.1, 1, 0.5, 1 / 90])


def test_schedule_drops_by_a_factor_of_ten():
    schedule = make_schedule(OptimizerConfig(learning_rate=1.0, warmup=0.0, hold=1.0, drops=(16 / 24, 22 / 24)), 24)
    assert [float(schedule(index)) for index in range(24)] == pytest.approx([1] * 16 + [0.1] * 6 + [0.01] * 2)


def test_backbone_factor_scales_only_the_backbone_updates():
    config = OptimizerConfig(learning_rate=0.1, backbone_factor=0.1, warmup=0.0, weight_decay=0.5)
    optimizer = make_optimizer(config, 10, BACKBONES)
    params = dict.fromkeys(["vision.w", "text.w", "vision_norm.w"], jnp.array(2.0))
    updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    expected = {"vision.w": -0.02, "text.w": -0.02, "vision_norm.w": -0.2}
    assert jax.tree.map(float, updates) == pytest.approx(expected, rel=1e-4)


def test_muon_orthogonalizes_matrix_updates():
    config = OptimizerConfig(name="muon", learning_rate=1.0, muon_factor=1.0, warmup=0.0)
    optimizer = make_optimizer(config, 10, BACKBONES)
    params = {"a.kernel": jnp.zeros((6, 6)), "a.bias": jnp.zeros(6)}
    gradients = {"a.kernel": jnp.diag(jnp.array([1.0, 2, 4, 8, 16, 32])), "a.bias": jnp.arange(1.0, 7)}
    updates, _ = jax.jit(optimizer.update)(gradients, optimizer.init(params), params)
    assert np.allclose(updates["a.kernel"], -np.eye(6), atol=0.35)
    assert np.allclose(updates["a.bias"], -1, atol=1e-4)


def test_split_frozen_selects_modules_and_patterns():
    params = {"text": {"w": 1}, "text_norm": {"w": 2}, "vision": {"w": 3, "fixed_mean": 4}}
    trained, frozen = split_frozen(params, ["text"], ["vision.fixed_*"])
    assert frozen == {"text.w": 1, "vision.fixed_mean": 4}
    assert trained == {"text_norm.w": 2, "vision.w": 3}
    assert merge_parameters(trained, frozen) == params
    with pytest.raises(UserError, match="nothing to train"):
        split_frozen(params, list(params))
