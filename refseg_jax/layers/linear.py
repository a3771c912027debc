"""Linear and convolutional layers. Kernels have PyTorch's axis order, so a checkpoint loads by renaming alone."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
from jax.nn.initializers import Initializer

from ..ops.convolution import apply_convolution
from ..ops.linear import apply_linear
from .base import Layer

# PyTorch's default variance. At width 768 it is also BERT's standard deviation of 0.02.
KERNEL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform", in_axis=1, out_axis=0)


class Linear(Layer):
    """Maps [..., in] to [..., features] with a kernel [features, in], in the dtypes of `apply_linear`."""

    features: int
    use_bias: bool = True
    kernel_init: Initializer = KERNEL_INIT
    bias_init: Initializer = nn.initializers.zeros

    @nn.compact
    def get_parameters(self, input_width: int) -> tuple[jax.Array, Any]:
        """Return the kernel [features, input_width], and the bias [features] or None."""
        kernel = self.param("kernel", self.kernel_init, (self.features, input_width))
        return kernel, self.param("bias", self.bias_init, (self.features,)) if self.use_bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        return apply_linear(x, *self.get_parameters(x.shape[-1]))


class Conv(Layer):
    """Maps [batch, h, w, in] to [batch, h / stride, w / stride, features] with a kernel [features, in, size, size]."""

    features: int
    size: int
    stride: int = 1
    padding: int | None = None  # the number of zeros on every side; by default, `size // 2`
    use_bias: bool = True
    kernel_init: Initializer = KERNEL_INIT
    bias_init: Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", self.kernel_init, (self.features, x.shape[-1], self.size, self.size))
        bias = self.param("bias", self.bias_init, (self.features,)) if self.use_bias else None
        return apply_convolution(x, kernel, bias, self.stride, self.size // 2 if self.padding is None else self.padding)


class Mlp(nn.Module):
    """Maps [..., in] to [..., widths[-1]] with the linear layers `layer0`, `layer1`, ... and ReLU between them."""

    widths: Sequence[int]
    last_init: Initializer = KERNEL_INIT

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        *hidden_widths, output_width = self.widths
        for index, width in enumerate(hidden_widths):
            x = nn.relu(Linear(width, name=f"layer{index}")(x))
        return Linear(output_width, kernel_init=self.last_init, name=f"layer{len(hidden_widths)}")(x)
