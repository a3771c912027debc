"""Each platform's path through an operation gives the values and the gradients of an independent formulation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from refseg_jax.ops import cpu, gpu
from refseg_jax.ops.attention import KeyValues, compute_attention
from refseg_jax.ops.compilation import jit_with_backend_options
from refseg_jax.ops.convolution import apply_convolution
from refseg_jax.ops.linear import apply_linear
from refseg_jax.ops.normalization import apply_layer_norm
from refseg_jax.ops.platform import use_target_platform
from refseg_jax.ops.relative_positions import expand_grid_offsets
from refseg_jax.ops.sampling import sample_bilinear, sample_levels
from refseg_jax.ops.windows import ShiftedWindows

with_each_platform = pytest.mark.parametrize("platform", [None, "cpu", "gpu"], ids=["plain", "cpu", "gpu"])


def make_inputs(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_same_values_and_gradients(function, reference, platform, *shapes):
    *inputs, cotangent = make_inputs(*shapes, jax.eval_shape(reference, *make_inputs(*shapes)).shape)

    def compute_value_and_gradients(f):
        return jax.jit(lambda *x: (f(*x), *jax.vjp(f, *x)[1](cotangent)))(*inputs)

    with jax.default_matmul_precision("highest"), use_target_platform(platform):
        for actual, expected in zip(
            compute_value_and_gradients(function), compute_value_and_gradients(reference), strict=True
        ):
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


def compute_reference_attention(queries, keys, values, bias):
    return jax.nn.softmax(queries @ keys.swapaxes(-1, -2) / queries.shape[-1] ** 0.5 + bias) @ values


@with_each_platform
@pytest.mark.parametrize("row_count", [1, 5, 100])
def test_linear_matches_matmul(row_count, platform):
    shapes = (row_count, 7), (3, 7), (3,)
    assert_same_values_and_gradients(apply_linear, lambda x, kernel, bias: x @ kernel.T + bias, platform, *shapes)


@with_each_platform
@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (7, 2, 3), (2, 2, 0)])
def test_convolution_matches_lax(size, stride, padding, platform):
    def convolve_with_fast_path(x, kernel):
        return apply_convolution(x, kernel, None, stride, padding)

    def convolve_with_lax(x, kernel):
        y = jax.lax.conv_with_general_padding(
            x.transpose(0, 3, 1, 2), kernel, (stride, stride), [(padding, padding)] * 2, None, None
        )
        return y.transpose(0, 2, 3, 1)

    height = 9 if padding else 10
    assert_same_values_and_gradients(
        convolve_with_fast_path, convolve_with_lax, platform, (2, height, 8, 3), (4, 3, size, size)
    )


@pytest.mark.parametrize("kernel_shape", [(3, 7), (7, 3)])
def test_large_cpu_linear_matches_matmul(kernel_shape, monkeypatch):
    monkeypatch.setattr(cpu, "MIN_LARGE_KERNEL_SIZE", 1)
    shapes = (cpu.MIN_LARGE_ROW_COUNT, kernel_shape[1]), kernel_shape
    assert_same_values_and_gradients(apply_linear, lambda x, kernel: x @ kernel.T, "cpu", *shapes)


@pytest.mark.parametrize(
    ("map_shape", "stride"), [((2, 7, 9), 1), ((1, 5, 6), 1), ((2, 7, 9), 2)], ids=["winograd", "patches", "strided"]
)
def test_wide_cpu_convolution_matches_lax(map_shape, stride):
    def convolve_with_fast_path(x, kernel):
        return apply_convolution(x, kernel / 24, None, stride, 1)

    def convolve_with_lax(x, kernel):
        layouts = "NHWC", "OIHW", "NHWC"
        return jax.lax.conv_general_dilated(x, kernel / 24, (stride, stride), [(1, 1)] * 2, dimension_numbers=layouts)

    assert_same_values_and_gradients(
        convolve_with_fast_path, convolve_with_lax, "cpu", (*map_shape, 64), (65, 64, 3, 3)
    )


@with_each_platform
@pytest.mark.parametrize("query_count", [2, 20], ids=["separate corners", "stacked corners"])
def test_sampling_of_levels_and_heads_matches_interpolation_matrices(query_count, platform):
    level_shapes = (3, 4), (1, 2)

    def sample_with_matrices(values, x, y, weights):
        total = 0
        for level, (flat_map, (height, width)) in enumerate(zip(jnp.split(values, [12], 1), level_shapes, strict=True)):
            row_weights, column_weights = (
                jax.nn.relu(1 - jnp.abs(2 * position[..., level, None] - np.arange(size)))
                for position, size in [(y, height), (x, width)]
            )
            level_map = flat_map.reshape(2, height, width, 3, 5)
            total += jnp.einsum(
                "bnh,bnhy,bnhx,byxhc->bnhc", weights[..., level], row_weights, column_weights, level_map
            )
        return total

    def sample_with_fast_path(values, x, y, weights):
        return sample_levels(values, level_shapes, 2 * x, 2 * y, weights)

    shapes = (2, 14, 3, 5), *[(2, query_count, 3, 2)] * 3
    assert_same_values_and_gradients(sample_with_fast_path, sample_with_matrices, platform, *shapes)


@with_each_platform
def test_bilinear_sampling_matches_map_coordinates(platform):
    def sample_channel(channel, x, y):
        return jax.scipy.ndimage.map_coordinates(channel, [y, x], order=1)

    def sample_with_scipy(values, x, y, weights):
        samples = jax.vmap(jax.vmap(sample_channel, (2, None, None), -1))(values, x, y)
        return (samples * weights[..., None]).sum(-2)

    assert_same_values_and_gradients(sample_bilinear, sample_with_scipy, platform, (2, 3, 2, 4), *[(2, 5, 3)] * 3)


@pytest.mark.parametrize("bias_shape", [(), (3, 4, 6), (2, 3, 4, 6), (2, 1, 1, 6), (1, 3, 4, 6)])
@pytest.mark.parametrize("batch_shape", [(2,), (5, 2)])
def test_attention_and_its_cudnn_layout_match_the_formula(batch_shape, bias_shape):
    def attention_function(queries, keys, values, bias):
        return compute_attention(queries, KeyValues(keys, values), bias)

    shapes = [*((*batch_shape, 3, length, 8) for length in (4, 6, 6)), bias_shape]
    assert_same_values_and_gradients(attention_function, compute_reference_attention, None, *shapes)
    as_for_cudnn = functools.partial(gpu.compute_fused_attention, scale=8**-0.5, implementation="xla")
    assert_same_values_and_gradients(as_for_cudnn, compute_reference_attention, None, *shapes)


@with_each_platform
def test_layer_norm_matches_standardize(platform):
    def normalize_with_jax(x, scale, bias):
        return jax.nn.standardize(x, epsilon=1e-3, algorithm="stable") * scale + bias

    normalize = functools.partial(apply_layer_norm, epsilon=1e-3)
    assert_same_values_and_gradients(normalize, normalize_with_jax, platform, (2, 3, 7), (7,), (7,))


def test_single_pass_bfloat16_layer_norm_is_accurate_with_a_large_mean():
    x = jnp.asarray(30 + make_inputs((4, 512))[0], jnp.bfloat16)
    with use_target_platform("tpu"):
        actual, _ = jax.vjp(lambda x: apply_layer_norm(x, jnp.ones(512), jnp.zeros(512), 0.0), x)
    x = np.asarray(x, np.float64)
    np.testing.assert_allclose(actual, (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True), atol=2e-3)


def test_bias_gradient_of_bfloat16_linear_is_summed_in_float32():
    x, kernel = jnp.ones((1001, 3)), jnp.ones((2, 3), jnp.bfloat16)
    with use_target_platform("tpu"):
        gradient = jax.grad(lambda bias: apply_linear(x, kernel, bias).sum(dtype=jnp.float32))(jnp.zeros(2))
    np.testing.assert_array_equal(gradient, [1001, 1001])  # bfloat16 cannot represent 1001


@pytest.mark.parametrize(("row_count", "column_count", "max_side"), [(1, 1, 1), (3, 3, 3), (2, 4, 5), (4, 1, 4)])
def test_grid_offsets_match_indexing(row_count, column_count, max_side):
    rows, columns = np.divmod(np.arange(row_count * column_count), column_count)
    side = 2 * max_side - 1
    indices = (rows[:, None] - rows + max_side - 1) * side + columns[:, None] - columns + max_side - 1
    expand = functools.partial(expand_grid_offsets, row_count=row_count, column_count=column_count)
    assert_same_values_and_gradients(expand, lambda table: table.T[:, indices], None, (side**2, 2))


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize("shift", [0, 1])
def test_window_projections_match_padding_before_projecting(shift, platform):
    windows = ShiftedWindows(height=4, width=5, window=3, shift=shift)
    rows, columns = (np.indices((6, 6)) - shift) % 6 // 3
    window_ids = (2 * rows + columns).ravel()

    def mix_in_windows(x, kernel, bias, out_kernel, out_bias):
        queries, keys, values = windows.project_and_partition(x, kernel, bias)
        return windows.project_and_merge(queries * (keys * values).sum(1, keepdims=True), out_kernel, out_bias)

    def mix_with_mask(x, kernel, bias, out_kernel, out_bias):
        padded = jnp.pad(x, [(0, 0), (0, 2), (0, 1), (0, 0)]).reshape(2, 36, 2)
        queries, keys, values = jnp.split(padded @ kernel.T, 3, axis=-1)
        mixed = (queries + bias) * ((window_ids[:, None] == window_ids).astype(np.float32) @ (keys * values))
        return mixed.reshape(2, 6, 6, 2)[:, :4, :5] @ out_kernel.T + out_bias

    assert_same_values_and_gradients(mix_in_windows, mix_with_mask, platform, (2, 4, 5, 2), (6, 2), (2,), (2, 2), (2,))


def test_nested_jit_is_traced_again_for_each_target_platform():
    nested = jax.jit(apply_linear)
    x, kernel = (jnp.ones((2, 2), jnp.bfloat16) for _ in range(2))
    for platform, expected in [("cpu", jnp.float32), ("tpu", jnp.bfloat16), ("cpu", jnp.float32)]:
        assert jit_with_backend_options(nested, platform).eval_shape(x, kernel).dtype == expected
