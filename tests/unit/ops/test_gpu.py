"""The GPU's fast paths: their self-check, fallback and lowering on any machine, and their accuracy on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from refseg_jax.ops import gpu
from refseg_jax.ops.attention import KeyValues, compute_attention, make_mask_bias
from refseg_jax.ops.compilation import jit_with_backend_options
from refseg_jax.ops.flops import count_matmul_flops
from refseg_jax.ops.platform import use_target_platform


def differentiate_attention(bias, cotangent, queries, keys, values):
    def attend(queries, keys, values, bias):
        return compute_attention(queries, KeyValues(keys, values), bias)

    output, pullback = jax.vjp(attend, queries, keys, values, bias)
    return output, *pullback(cotangent)[: 4 if bias.ndim else 3]


def trace_for_gpu():
    x = jnp.ones((2, 3, 4, 8), jnp.bfloat16)
    with use_target_platform("gpu"):
        return jax.make_jaxpr(lambda *inputs: differentiate_attention(*inputs))(jnp.ones((3, 4, 4)), x, x, x, x)


@pytest.mark.parametrize("fault", [None, "compile_error", "zero_bias_gradient", "nan"])
def test_a_faulty_kernel_fails_the_self_check_and_is_not_used(fault, monkeypatch, recwarn):
    attend_with_xla = jax.nn.dot_product_attention

    def fake_attention(queries, keys, values, bias=None, *, scale, implementation):
        active_fault = fault if implementation == "cudnn" else None
        if active_fault == "compile_error":
            raise NotImplementedError("unsupported GPU")
        if active_fault == "zero_bias_gradient":
            bias = jax.lax.stop_gradient(bias)
        output = attend_with_xla(queries, keys, values, bias, scale=scale)
        return output * jnp.nan if active_fault == "nan" else jax.jit(jnp.positive)(output)

    monkeypatch.setattr(jax.nn, "dot_product_attention", fake_attention)
    monkeypatch.setattr(gpu, "_is_compile_only", lambda: False)
    monkeypatch.setattr(gpu, "run_self_check", gpu.run_self_check.__wrapped__)

    uses_fused_kernel = "name=positive" in str(trace_for_gpu())

    assert uses_fused_kernel == (fault is None)
    assert any("failed its self-check" in str(warning.message) for warning in recwarn) == (fault is not None)


def trace_window_attention(monkeypatch):
    """Trace Swin's attention as a process with a Hopper GPU does."""
    monkeypatch.setattr(gpu, "_has_hopper_gpu", lambda: True)
    x, bias = jax.ShapeDtypeStruct((2, 3, 144, 32), jnp.bfloat16), jax.ShapeDtypeStruct((3, 144, 144), jnp.float32)
    return jit_with_backend_options(differentiate_attention, "gpu").trace(bias, x, x, x, x)


@pytest.mark.slow
def test_pallas_kernels_lower_for_a_gpu_and_their_flops_are_counted(monkeypatch):
    monkeypatch.setattr(gpu, "run_self_check", lambda _: True)
    traced = trace_window_attention(monkeypatch)
    assert count_matmul_flops(traced.jaxpr) == (2 + 5) * 2 * (2 * 3) * 144 * 144 * 32
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @mosaic_gpu") == 3


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() == "gpu", reason="the kernels must fail to compile")
def test_pallas_kernels_that_cannot_run_fall_back_to_cudnn(monkeypatch):
    monkeypatch.setattr(gpu, "run_self_check", gpu.run_self_check.__wrapped__)
    with pytest.warns(UserWarning, match="pallas attention failed its self-check"):
        traced = trace_window_attention(monkeypatch)
    assert gpu.FORWARD_PRIMITIVE in str(traced.jaxpr)


def test_flop_count_includes_fused_attention():
    product_flops = 2 * (2 * 3) * 4 * 4 * 8
    assert count_matmul_flops(trace_for_gpu().jaxpr) == (2 + 5) * product_flops


@pytest.mark.parametrize(
    ("batch_size", "head_count", "query_count", "key_count", "bias_shape"),
    [
        (8, 4, 144, 144, (4, 144, 144)),
        pytest.param(1, 9, 144, 144, (9, 144, 144), marks=pytest.mark.slow),
        pytest.param(3, 1, 144, 144, (1, 144, 144), marks=pytest.mark.slow),
        pytest.param(8, 4, 210, 288, (8, 4, 210, 288), marks=pytest.mark.slow),
        pytest.param(8, 4, 50, 16, (8, 1, 1, 16), marks=pytest.mark.slow),
        pytest.param(8, 1, 576, 576, (), marks=pytest.mark.slow),
    ],
)
def test_bfloat16_attention_is_close_to_float32_on_this_backend(
    batch_size, head_count, query_count, key_count, bias_shape
):
    rng = np.random.default_rng(0)
    lengths = query_count, query_count, key_count, key_count
    arrays = [rng.standard_normal((batch_size, head_count, length, 32)).astype(jnp.bfloat16) for length in lengths]
    bias = np.asarray(rng.standard_normal(bias_shape), np.float32)
    if bias_shape:
        bias = bias + make_mask_bias(np.arange(key_count) < key_count - 3)

    actual_arrays = jit_with_backend_options(differentiate_attention, jax.default_backend())(bias, *arrays)

    expected_arrays = jax.jit(differentiate_attention)(bias, *(x.astype(np.float32) for x in arrays))
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        assert np.linalg.norm(np.asarray(actual, np.float32) - expected) < 0.02 * np.linalg.norm(expected)


def test_fused_gelu_and_its_gradient_are_close_to_the_exact_ones():
    x = np.linspace(-8, 8, 257)  # multiples of 1/16, which bfloat16 represents exactly
    expected_output, expected_gradient = x * stats.norm.cdf(x), stats.norm.cdf(x) + x * stats.norm.pdf(x)

    output, pullback = jax.vjp(gpu.apply_fused_gelu, jnp.asarray(x, jnp.float32))
    np.testing.assert_allclose(output, expected_output, atol=5e-4)
    np.testing.assert_allclose(pullback(jnp.ones(len(x)))[0], expected_gradient, atol=1e-3)

    [gradient] = jax.vjp(gpu.apply_fused_gelu, jnp.asarray(x, jnp.bfloat16))[1](jnp.ones(len(x), jnp.bfloat16))
    np.testing.assert_allclose(np.float32(gradient), expected_gradient, atol=1e-3, rtol=2**-8)
