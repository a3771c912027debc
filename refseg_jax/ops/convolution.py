"""Two-dimensional convolution."""

import functools

import jax
import jax.numpy as jnp

from . import cpu
from .linear import apply_linear
from .platform import get_target_platform
from .precision import get_precision
from .spatial import split_patches

MIN_MATMUL_CHANNELS = 64  # with fewer, rearranging a CPU's convolution as matrix products costs more than it saves


def apply_convolution(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, stride: int, padding: int) -> jax.Array:
    """Convolve `x` [batch, h, w, in] to [batch, h / stride, w / stride, out], with the dtypes of `apply_linear`.

    Args:
        x: The input feature map.
        kernel: [out, in, size, size].
        bias: Float32 [out], or None.
        stride: The step along both axes.
        padding: The number of zeros that are added on every side.
    """
    size = kernel.shape[-1]
    if size == stride and not padding:  # the patches do not overlap, so this is one matrix product
        patches = split_patches(x, size)
        matrix = kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1)
        return apply_linear(patches.reshape(*patches.shape[:3], -1), matrix, bias)

    convolve = functools.partial(
        jax.lax.conv_general_dilated,
        window_strides=(stride, stride),
        padding=[(padding, padding)] * 2,
        dimension_numbers=("NHWC", "OIHW", "NHWC"),
        precision=get_precision(kernel.dtype),
    )
    is_wide = min(kernel.shape[:2]) >= MIN_MATMUL_CHANNELS
    if get_target_platform() != "cpu":
        y = convolve(x.astype(kernel.dtype), kernel)
    elif is_wide and x[..., 0].size <= stride**2 * len(kernel):  # there are fewer output pixels than channels
        y = cpu.convolve_patches(x, kernel, stride, padding)
    elif is_wide and (size, stride, padding) == (3, 1, 1) and kernel.dtype == jnp.float32:
        y = cpu.convolve_winograd(x.astype(kernel.dtype), kernel)
    else:
        y = cpu.override_kernel_gradient(convolve, stride, padding)(x.astype(kernel.dtype), kernel).astype("float32")
    return y if bias is None else (y + bias).astype(y.dtype)
