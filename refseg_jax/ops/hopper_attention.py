"""Pallas kernels for Hopper GPUs: attention over short sequences whose bias all examples share, as in Swin's windows.

A thread block owns 64 rows of one head's logits, keeps that part of the bias in shared memory, and loops over the
batch. A row fits in registers, so the softmax takes one pass. If the length is not a multiple of 64, the last two
blocks overlap and write the same values. Arrays are [batch, length, heads, head size], with sizes that are
multiples of `TILE_COLUMNS`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

BLOCK_ROWS = 64  # of the tensor cores' instruction
TILE_COLUMNS = 16  # of the layout in shared memory
PIPELINE_DEPTH = 2  # the number of examples in shared memory
LOG2_E = math.log2(math.e)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def compute_attention(
    queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array, scale: float
) -> jax.Array:
    """Return softmax(scale · queries·keys + bias) · values, for a float32 `bias` [heads, length, length]."""
    return _attend_in_windows(queries, keys, values, bias, scale)


@functools.partial(jax.jit, static_argnums=4)
def _attend_in_windows(
    queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array, scale: float
) -> jax.Array:
    def run_kernel(bias_ref: Any, q_ref: Any, k_ref: Any, v_ref: Any, output_ref: Any, *scratch: Any) -> None:
        bias_block = _load_bias(bias_ref, *scratch)

        def process_example(_: Any, q: Any, k: Any, v: Any, output: Any) -> None:
            weights, sums, _ = _exponentiate_rows(_compute_logits(q, k, bias_block, scale))
            result = _compute_product(weights.astype(v.dtype), v)
            output[...] = (result * _broadcast_rows(1 / sums, result)).astype(output.dtype)

        blocks = [_select_block(q_ref, head_size), *(_select_head(ref, head_size) for ref in (k_ref, v_ref))]
        _loop_over_batch(process_example, blocks, [_select_block(output_ref, head_size)])

    head_size = queries.shape[-1]
    inputs = [x.reshape(*x.shape[:2], -1) for x in (queries, keys, values)]
    return _launch_kernel(run_kernel, bias, inputs, [inputs[0]])[0].reshape(queries.shape)


@functools.partial(jax.jit, static_argnums=5)
def _differentiate_windows(
    queries: jax.Array, keys: jax.Array, values: jax.Array, bias: jax.Array, cotangent: jax.Array, scale: float
) -> tuple[jax.Array, ...]:
    batch_size, length, head_count, head_size = queries.shape
    inputs = [x.reshape(batch_size, length, -1) for x in (queries, keys, values, cotangent)]
    # For each query: the base-2 logarithm of the softmax's denominator, and the weighted mean of its weights' gradients
    statistics_type = jax.ShapeDtypeStruct((batch_size, head_count, 2, length), jnp.float32)
    query_kernel, key_kernel = (
        functools.partial(kernel, head_size, scale) for kernel in (_run_query_kernel, _run_key_kernel)
    )
    query_gradient, statistics = _launch_kernel(query_kernel, bias, inputs, [inputs[0], statistics_type])
    key_gradient, value_gradient, bias_gradient = _launch_kernel(
        key_kernel, bias.mT, [*inputs, statistics], [*inputs[1:3], bias]
    )
    gradients = (x.reshape(queries.shape) for x in (query_gradient, key_gradient, value_gradient))
    return *gradients, bias_gradient.mT


compute_attention.defvjp(
    lambda *arguments: (_attend_in_windows(*arguments), arguments[:4]),
    lambda scale, inputs, cotangent: _differentiate_windows(*inputs, cotangent, scale),
)


def _run_query_kernel(head_size: int, scale: float, *refs: Any) -> None:
    """Write the gradient and the statistics of a block of queries."""
    bias_ref, q_ref, k_ref, v_ref, cotangent_ref, gradient_ref, statistics_ref, *scratch = refs
    bias_block = _load_bias(bias_ref, *scratch)
    head, rows = jax.lax.axis_index("head"), _get_block_rows(q_ref)

    def process_example(indices: Any, q: Any, cotangent: Any, k: Any, v: Any, gradient: Any) -> None:
        weights, sums, maxima = _exponentiate_rows(_compute_logits(q, k, bias_block, scale))
        weight_gradients = _compute_product(cotangent, v.transpose((1, 0)))
        means = (weights * weight_gradients).sum(1) / sums
        logit_gradients = weights * (weight_gradients - _broadcast_rows(means, weights))
        result = _compute_product(logit_gradients.astype(k.dtype), k)
        gradient[...] = (result * _broadcast_rows(scale / sums, result)).astype(gradient.dtype)
        statistics_ref[indices[0], head, 0, rows] = maxima + jnp.log(sums) * LOG2_E
        statistics_ref[indices[0], head, 1, rows] = means

    blocks = [_select_block(ref, head_size) for ref in (q_ref, cotangent_ref)]
    blocks += [_select_head(ref, head_size) for ref in (k_ref, v_ref)]
    _loop_over_batch(process_example, blocks, [_select_block(gradient_ref, head_size)])


def _run_key_kernel(head_size: int, scale: float, *refs: Any) -> None:
    """Write the gradients of a block of keys and values, and of their bias. Here a row of the logits is a key."""
    bias_ref, q_ref, k_ref, v_ref, cotangent_ref, statistics_ref, *gradient_refs, bias_gradient_ref = refs[:-2]
    bias_block = _load_bias(bias_ref, *refs[-2:])
    head = jax.lax.axis_index("head")

    def process_example(_: Any, k: Any, v: Any, q: Any, cotangent: Any, statistics: Any, *rest: Any) -> jax.Array:
        key_gradient, value_gradient, bias_gradient = rest

        def load_statistic(index: int) -> jax.Array:
            row = plgpu.load(statistics.at[index], layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
            return jax.lax.broadcast_in_dim(row, bias_block.shape, [1])

        # Rounding the weights at once leaves enough registers for the bias's gradient.
        weights = jnp.exp2(_compute_logits(k, q, bias_block, scale) - load_statistic(0)).astype(q.dtype)
        value_gradient[...] = _compute_product(weights, cotangent).astype(value_gradient.dtype)
        weight_gradients = _compute_product(v, cotangent.transpose((1, 0)))
        logit_gradients = weights.astype(jnp.float32) * (weight_gradients - load_statistic(1))
        bias_gradient += logit_gradients
        key_gradient[...] = (scale * _compute_product(logit_gradients.astype(q.dtype), q)).astype(key_gradient.dtype)
        return bias_gradient

    blocks = [_select_block(ref, head_size) for ref in (k_ref, v_ref)]
    blocks += [_select_head(ref, head_size) for ref in (q_ref, cotangent_ref)]
    statistics_spec = plgpu.BlockSpec((None, None, *statistics_ref.shape[2:]), lambda index: (index, head, 0, 0))
    blocks.append((statistics_ref, statistics_spec))
    zeros = plgpu.layout_cast(jnp.zeros(bias_block.shape), plgpu.Layout.WGMMA)
    outputs = [_select_block(ref, head_size) for ref in gradient_refs]
    bias_gradient_ref[head, _get_block_rows(k_ref)] = _loop_over_batch(process_example, blocks, outputs, zeros)


def _launch_kernel(kernel: Callable[..., None], bias: jax.Array, inputs: Sequence[jax.Array], outputs: Any) -> Any:
    """Call `kernel` on references to the bias, `inputs`, arrays like `outputs`, and the scratch of `_load_bias`."""
    head_count, length, _ = bias.shape
    bias_block = plgpu.SMEM((BLOCK_ROWS, length), jnp.float32, transforms=_make_transforms(jnp.float32))
    return plgpu.kernel(
        kernel,
        out_type=[jax.ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
        scratch_types=[bias_block, plgpu.Barrier()],
        grid=(head_count, pl.cdiv(length, BLOCK_ROWS)),
        grid_names=("head", "block"),
        compiler_params=plgpu.CompilerParams(approx_math=True),
    )(bias * LOG2_E, *inputs)


def _make_transforms(dtype: Any) -> tuple[Any, Any]:
    """Return the layout in shared memory that the tensor cores require, and that has no bank conflicts."""
    row_bytes = TILE_COLUMNS * jnp.dtype(dtype).itemsize
    return plgpu.TilingTransform((8, TILE_COLUMNS)), plgpu.SwizzleTransform(row_bytes)  # type: ignore[abstract]


def _get_block_rows(ref: Any) -> Any:
    """Return this thread block's slice of the second axis of `ref`."""
    start = jnp.minimum(BLOCK_ROWS * jax.lax.axis_index("block"), ref.shape[1] - BLOCK_ROWS)
    return pl.ds(pl.multiple_of(start, 8), BLOCK_ROWS)


def _load_bias(bias_ref: Any, bias_block: Any, barrier: Any) -> Any:
    plgpu.copy_gmem_to_smem(bias_ref.at[jax.lax.axis_index("head"), _get_block_rows(bias_ref)], bias_block, barrier)
    plgpu.barrier_wait(barrier)
    return bias_block


def _select_head(ref: Any, head_size: int) -> tuple[Any, Any]:
    """Return `ref` [batch, n, heads · head_size] with the spec of this thread block's head in each example."""
    head, transforms = jax.lax.axis_index("head"), _make_transforms(ref.dtype)
    return ref, plgpu.BlockSpec((None, ref.shape[1], head_size), lambda index: (index, 0, head), transforms=transforms)


def _select_block(ref: Any, head_size: int) -> tuple[Any, Any]:
    """Return `_select_head` of this thread block's rows of `ref`."""
    return _select_head(ref.at[:, _get_block_rows(ref)], head_size)


def _loop_over_batch(body: Callable[..., Any], inputs: list, outputs: list, carry: jax.Array | None = None) -> Any:
    """Call `body` on each example's blocks in shared memory, while the next ones load, and return its last carry."""
    refs, specs = zip(*inputs, *outputs, strict=True)
    return plgpu.emit_pipeline(
        body,
        grid=refs[0].shape[:1],
        in_specs=specs[: len(inputs)],
        out_specs=specs[len(inputs) :],
        max_concurrent_steps=PIPELINE_DEPTH,
        init_carry=carry,
    )(*refs)


def _compute_product(lhs: Any, rhs: Any) -> jax.Array:
    """Return the float32 matrix product of `lhs`, in registers or shared memory, and `rhs`, in shared memory."""

    def accumulate_product(accumulator: Any) -> jax.Array:
        plgpu.wgmma(accumulator, lhs, rhs)
        return accumulator[...]

    return pl.run_scoped(accumulate_product, plgpu.ACC((lhs.shape[0], rhs.shape[1]), jnp.float32))


def _compute_logits(rows: Any, columns: Any, bias_block: Any, scale: float) -> jax.Array:
    """Return the logits in base 2, as `bias_block` is."""
    return _compute_product(rows, columns.transpose((1, 0))) * (scale * LOG2_E) + bias_block[...]


def _exponentiate_rows(logits: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return the unnormalized softmax of base-2 `logits`, each row's sum, and the maximum that it subtracted."""
    maxima = logits.max(1)
    weights = jnp.exp2(logits - _broadcast_rows(maxima, logits))
    return weights, weights.sum(1), maxima


def _broadcast_rows(row_values: jax.Array, matrix: jax.Array) -> jax.Array:
    return jax.lax.broadcast_in_dim(row_values, matrix.shape, [0])
