"""The linear map of a dense layer."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from . import cpu
from .platform import get_target_platform, is_accelerator_target
from .precision import get_precision


def apply_linear(x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """Map `x` [..., in] to [..., out] with `kernel` [out, in] and a float32 `bias` [out].

    The product is computed in the dtype of `kernel`. So is the result, except on a CPU, where it is float32.
    """
    rows = x.reshape(-1, x.shape[-1]).astype(kernel.dtype)
    if get_target_platform() == "cpu":
        y = cpu.multiply_rows(rows, kernel)
    else:
        y = jnp.einsum("ni,oi->no", rows, kernel, precision=get_precision(kernel.dtype))
    if bias is not None:
        y = _add_rounded_bias(y, bias) if is_accelerator_target() else (y + bias).astype(y.dtype)
    return y.reshape(*x.shape[:-1], len(kernel))


def apply_linears(x: jax.Array, parameters: Sequence[tuple[jax.Array, jax.Array]]) -> list[jax.Array]:
    """Return `apply_linear(x, kernel, bias)` for each pair of `parameters`, whose shapes must be equal.

    For one token `x` [batch, 1, in] on a GPU, which is limited by kernel launches, this is one matrix product.
    """
    if get_target_platform() != "gpu" or math.prod(x.shape[1:-1]) > 1:
        return [apply_linear(x, kernel, bias) for kernel, bias in parameters]
    kernels, biases = zip(*parameters, strict=True)
    return jnp.split(apply_linear(x, jnp.concatenate(kernels), jnp.concatenate(biases)), len(parameters), axis=-1)


@jax.custom_vjp
def _add_rounded_bias(y: jax.Array, bias: jax.Array) -> jax.Array:
    """Add in the dtype of `y` [n, out], as the epilogue of a matrix product can. The gradient is summed in float32."""
    return y + bias.astype(y.dtype)


_add_rounded_bias.defvjp(
    lambda y, bias: (y + bias.astype(y.dtype), None), lambda _, cotangent: (cotangent, cotangent.sum(0, jnp.float32))
)
