"""The CPU's fast paths."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .precision import einsum_float32

COMPILER_OPTIONS = {
    # This pass would remove optimization barriers, including those of `jax.checkpoint`, before they take effect.
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_cpu_prefer_vector_width": 512,
}
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
MIN_LARGE_ROW_COUNT, MIN_LARGE_KERNEL_SIZE = 2048, 2**18  # a matrix product of both sizes exceeds the cache
ROW_BLOCK_SIZE = 400
WINOGRAD_TILE = 4  # the side of an output tile. Its input tile has a side of 6
WINOGRAD_POINTS = 0, 5 / 8, -5 / 8, 3 / 2, -3 / 2  # these round less than the usual 0, ±1 and ±2


def multiply_rows(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """Return the product [n, out] of `rows` [n, in] and `kernel` [out, in], in float32 whatever their dtype.

    A CPU's fast bfloat16 kernels return only float32, and it has no other bfloat16 arithmetic.
    """
    if kernel.dtype == jnp.float32 and len(rows) >= MIN_LARGE_ROW_COUNT and kernel.size >= MIN_LARGE_KERNEL_SIZE:
        return _multiply_large(rows, kernel)
    return einsum_float32("ni,oi->no", rows, kernel)


@jax.custom_vjp
def _multiply_large(rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """Compute `multiply_rows` for operands that exceed the cache, on which XLA's own matrix product is slow."""
    return _multiply_in_blocks("i,oi->o", rows, kernel)


def _multiply_in_blocks(subscripts: str, rows: jax.Array, kernel: jax.Array) -> jax.Array:
    """Return the einsum of each of `rows` with `kernel`. Rows that are wider than the result are read in blocks."""

    def multiply_row(row: jax.Array) -> jax.Array:
        return einsum_float32(subscripts, row, kernel)

    if rows.shape[1] ** 2 <= kernel.size:
        return jax.vmap(multiply_row)(rows)
    return jax.lax.map(multiply_row, rows, batch_size=ROW_BLOCK_SIZE)


def _multiply_large_backward(inputs: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
    rows, kernel = inputs
    if kernel.shape[0] <= kernel.shape[1]:  # the narrower operand is transposed
        kernel_gradient = einsum_float32("on,ni->oi", _store_transpose(cotangent), rows)
    else:
        kernel_gradient = jax.lax.optimization_barrier(einsum_float32("in,no->io", _store_transpose(rows), cotangent)).T
    return _multiply_in_blocks("o,oi->i", cotangent, kernel).astype(rows.dtype), kernel_gradient


_multiply_large.defvjp(lambda *inputs: (_multiply_large(*inputs), inputs), _multiply_large_backward)


def _store_transpose(matrix: jax.Array) -> jax.Array:
    """Return `matrix.T` as a stored array, which the fast matmul kernels need. A flat array has only one layout."""
    return jax.lax.optimization_barrier(matrix.T.ravel()).reshape(matrix.shape[::-1])


def convolve_winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolve `x` [batch, h, w, in] with `kernel` [out, in, 3, 3], in float32 with a stride and a padding of 1.

    This is Winograd's F(4×4, 3×3) (Lavin and Gray, 2016), which needs a quarter of the multiplications.
    """
    (batch_size, height, width, channel_count), tile = x.shape, WINOGRAD_TILE
    input_transform, kernel_transform, output_transform = _make_winograd_transforms()
    padded = jnp.pad(x, [(0, 0), (1, 1 + -height % tile), (1, 1 + -width % tile), (0, 0)])
    positions = np.arange(padded.size // channel_count, dtype=np.int32).reshape(padded.shape[:3])
    tile_positions = np.lib.stride_tricks.sliding_window_view(positions, (tile + 2,) * 2, (1, 2))[:, ::tile, ::tile]
    indices = tile_positions.reshape(-1, (tile + 2) ** 2).T
    tiles = jax.lax.optimization_barrier(padded.reshape(-1, channel_count)).at[indices].get(**IN_BOUNDS)

    def apply_transform(matrix: np.ndarray, array: jax.Array, subscripts: str = "ab,bx->ax") -> jax.Array:
        return einsum_float32(subscripts, jnp.asarray(matrix), array)

    tiles = apply_transform(input_transform, tiles.reshape(len(tiles), -1)).reshape(tiles.shape)
    kernels = apply_transform(kernel_transform, kernel.reshape(-1, 9), "ab,xb->ax").reshape(-1, *kernel.shape[:2])
    y = apply_transform(output_transform, einsum_float32("ati,aoi->ato", tiles, kernels).reshape(len(tiles), -1))
    y = y.reshape(tile, tile, *tile_positions.shape[:3], -1).transpose(2, 3, 0, 4, 1, 5)
    y = y.reshape(batch_size, padded.shape[1] - 2, padded.shape[2] - 2, -1)[:, :height, :width]
    return jax.lax.optimization_barrier(y)


def _make_winograd_transforms() -> list[np.ndarray]:
    """Return the matrices that transform a flattened input tile [36, 36], kernel [36, 9] and product [16, 36]."""

    def make_evaluation_matrix(coefficient_count: int) -> np.ndarray:
        """Return the matrix that evaluates a polynomial at `WINOGRAD_POINTS` and at infinity."""
        finite_rows = np.vander(WINOGRAD_POINTS, coefficient_count, increasing=True)
        return np.vstack([finite_rows, np.eye(coefficient_count)[-1]])

    input_matrix = np.linalg.inv(make_evaluation_matrix(WINOGRAD_TILE + 2)).T
    matrices = input_matrix, make_evaluation_matrix(3), make_evaluation_matrix(WINOGRAD_TILE).T
    return [np.kron(matrix, matrix).astype(np.float32) for matrix in matrices]


def convolve_patches(x: jax.Array, kernel: jax.Array, stride: int, padding: int) -> jax.Array:
    """Convolve `x` [batch, h, w, in] with `kernel` [out, in, size, size] as one float32 matrix product.

    XLA transposes the kernel in every call. This transposes the patches instead, which are smaller on a small map.
    """
    size = kernel.shape[-1]
    padded = jnp.pad(x.astype(kernel.dtype), [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    padded = jax.lax.optimization_barrier(padded)
    height, width = (side - size + 1 for side in padded.shape[1:3])
    taps = [
        padded[:, row : row + height : stride, column : column + width : stride]
        for row, column in np.ndindex(size, size)
    ]
    y = multiply_rows(jnp.stack(taps, -1).reshape(-1, kernel[0].size), kernel.reshape(len(kernel), -1))
    return y.reshape(*taps[0].shape[:3], -1)


def override_kernel_gradient(convolve: Callable[..., jax.Array], stride: int, padding: int) -> Callable[..., jax.Array]:
    """Return `convolve(x, kernel)` with a kernel gradient that is made of matrix products, which is faster than XLA's.

    `x` is [batch, h, w, in] and `kernel` is [out, in, size, size]. `convolve` must use this `stride` and `padding`.
    """

    def forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        return convolve(x, kernel), (x, kernel)

    def backward(residuals: tuple[jax.Array, jax.Array], cotangent: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, kernel = residuals
        (output_channels, input_channels, size, _), (_, height, width, _) = kernel.shape, cotangent.shape
        [x_gradient] = jax.vjp(lambda x: convolve(x, kernel), x)[1](cotangent)
        padded = jnp.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
        transposed = _store_transpose(cotangent.reshape(-1, output_channels))
        row_gradients = []
        for row in range(size):
            taps = [padded[:, row::stride, column::stride][:, :height, :width] for column in range(size)]
            tap_matrix = jnp.stack(taps, 3).reshape(-1, size * input_channels)
            row_gradients.append(einsum_float32("on,ni->oi", transposed, tap_matrix))
        x_gradient, row_gradients = jax.lax.optimization_barrier((x_gradient, row_gradients))
        kernel_gradient = jnp.stack(row_gradients, 1).reshape(output_channels, size, size, input_channels)
        return x_gradient, kernel_gradient.transpose(0, 3, 1, 2).astype(kernel.dtype)

    function = jax.custom_vjp(lambda x, kernel: convolve(x, kernel))
    function.defvjp(forward, backward)
    return function


@jax.custom_vjp
def sum_weighted_rows(rows: jax.Array, indices: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the sums [..., c] of the `rows` [row count, c] at `indices` [..., k], weighted by `weights` [..., k].

    Both passes handle one of the k terms at a time, so no array [..., k, c] is stored.
    """
    # The barriers keep the neighboring operations out of the loop over the channels, which then vectorizes.
    rows, indices, weights = jax.lax.optimization_barrier((rows, indices, weights))
    total = jnp.zeros(())
    for term in range(indices.shape[-1]):
        total += rows.at[indices[..., term]].get(**IN_BOUNDS) * weights[..., term, None]
    return jax.lax.optimization_barrier(total)


def _sum_weighted_rows_forward(*inputs: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    return sum_weighted_rows(*inputs), inputs


def _sum_weighted_rows_backward(inputs: tuple[jax.Array, ...], cotangent: jax.Array) -> tuple[jax.Array | None, ...]:
    rows, indices, weights = inputs

    def add_term(rows_gradient: jax.Array, term: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index, weight = term
        rows_gradient = rows_gradient.at[index].add(cotangent * weight[..., None], **IN_BOUNDS)
        return rows_gradient, (rows.at[index].get(**IN_BOUNDS) * cotangent).sum(-1)

    terms = jnp.moveaxis(indices, -1, 0), jnp.moveaxis(weights, -1, 0)
    rows_gradient, weights_gradient = jax.lax.scan(add_term, jnp.zeros(rows.shape), terms)
    return rows_gradient.astype(rows.dtype), None, jnp.moveaxis(weights_gradient, 0, -1)


sum_weighted_rows.defvjp(_sum_weighted_rows_forward, _sum_weighted_rows_backward)
