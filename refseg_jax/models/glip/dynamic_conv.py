"""The dynamic head's convolution, which mixes each pyramid level with its neighbors through deformable convolutions."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...layers.linear import KERNEL_INIT, Conv, Mlp
from ...layers.normalization import GroupNorm
from ...ops.precision import einsum_float32
from ...ops.sampling import sample_bilinear

TAP_COUNT = 9  # the number of positions in a 3×3 kernel


class DeformableConv(nn.Module):
    """A modulated deformable 3×3 convolution that keeps the number of channels."""

    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, offsets: jax.Array, modulation: jax.Array) -> jax.Array:
        """Map `x` [1, h, w, c] to [1, H, W, c], with each tap's (dy, dx) [H, W, 18] and `modulation` [H, W, 9]."""
        channels = x.shape[-1]
        height, width, _ = modulation.shape
        kernel = self.param("kernel", KERNEL_INIT, (channels, channels, 3, 3))
        bias = self.param("bias", nn.initializers.zeros, (channels,))
        tap_rows, tap_columns = np.divmod(np.arange(TAP_COUNT), 3)
        rows = jnp.arange(height)[:, None, None] * self.stride - 1 + tap_rows + offsets[..., 0::2]
        columns = jnp.arange(width)[:, None] * self.stride - 1 + tap_columns + offsets[..., 1::2]

        # Scan over the taps: sampling all nine at once needs 125 MB at the finest level, and is nearly twice as slow.
        def add_tap(total: jax.Array, tap: list[jax.Array]) -> tuple[jax.Array, None]:
            sample_x, sample_y, sample_weights, tap_kernel = tap
            samples = sample_bilinear(x, sample_x, sample_y, sample_weights)[0]
            return total + einsum_float32("ni,oi->no", samples, tap_kernel), None

        taps = [array.reshape(-1, TAP_COUNT).T[:, None, :, None] for array in (columns, rows, modulation)]
        taps.append(kernel.reshape(channels, channels, TAP_COUNT).transpose(2, 0, 1))
        y, _ = jax.lax.scan(add_tap, jnp.broadcast_to(bias, (height * width, channels)), taps)
        return y.reshape(1, height, width, channels)


def _reinterpret_buffer(x: jax.Array, height: int, width: int) -> jax.Array:
    """Read the start of the channels-first buffer of `x` [H, W, c] as a smaller map [height, width, c].

    GLIP's CUDA kernel does this with an offset map that is larger than its output, and the weights depend on it.
    """
    buffer = x.transpose(2, 0, 1).ravel()
    return buffer[: x.shape[-1] * height * width].reshape(-1, height, width).transpose(1, 2, 0)


def _resize_with_aligned_corners(x: jax.Array, height: int, width: int) -> jax.Array:
    """Resize `x` [1, h, w, c] bilinearly to [1, height, width, c], like PyTorch with `align_corners=True`."""
    for axis, size in [(1, height), (2, width)]:
        positions = np.linspace(0, x.shape[axis] - 1, size)
        lower = jnp.take(x, np.floor(positions).astype(int), axis, mode="clip")
        upper = jnp.take(x, np.ceil(positions).astype(int), axis, mode="clip")
        fractions = (positions % 1).astype(np.float32).reshape(-1, *[1] * (3 - axis))
        x = lower + (upper - lower) * fractions
    return x


class DynamicConv(nn.Module):
    """Sums gated deformable convolutions of each level and its neighbors, and applies a dynamic ReLU."""

    @nn.compact
    def __call__(self, levels: list[jax.Array]) -> list[jax.Array]:
        """Update the `levels`, each [1, h, w, c], highest resolution first."""
        channels = levels[0].shape[-1]
        offset_head = Conv(3 * TAP_COUNT, 3, name="offset_head")
        gate = Conv(1, 1, name="gate")
        activation = Mlp([channels // 4, 4 * channels], name="activation")
        strides = {"same": 1, "finer": 2, "coarser": 1}
        convolutions = {name: DeformableConv(stride, name=name) for name, stride in strides.items()}
        norms = {name: GroupNorm(16, name=f"{name}_norm") for name in strides}

        def apply_branch(name: str, x: jax.Array, offsets: jax.Array, modulation: jax.Array) -> jax.Array:
            return norms[name](convolutions[name](x, offsets, modulation))

        outputs = []
        for index, level in enumerate(levels):
            offsets, modulation_logits = jnp.split(offset_head(level)[0], [2 * TAP_COUNT], axis=-1)
            modulation = nn.sigmoid(modulation_logits)
            branches = [apply_branch("same", level, offsets, modulation)]
            if index > 0:
                branches.append(apply_branch("finer", levels[index - 1], offsets, modulation))
            if index + 1 < len(levels):
                coarser = levels[index + 1]
                coarse_offsets = _reinterpret_buffer(offsets, *coarser.shape[1:3])
                coarse_modulation = _reinterpret_buffer(modulation, *coarser.shape[1:3])
                branch = apply_branch("coarser", coarser, coarse_offsets, coarse_modulation)
                branches.append(_resize_with_aligned_corners(branch, *level.shape[1:3]))

            means = [branch.mean((1, 2), keepdims=True) for branch in branches]
            gains = [nn.hard_sigmoid(nn.relu(gate(mean))) / len(branches) for mean in means]
            x = sum(branch * gain for branch, gain in zip(branches, gains, strict=True))
            # The dynamic ReLU is the maximum of two linear functions, which are predicted from the mean of `x`.
            x_mean = (jnp.stack(means) * jnp.stack(gains)).sum(0)
            slope1, bias1, slope2, bias2 = jnp.split(nn.hard_sigmoid(activation(x_mean)), 4, axis=-1)
            outputs.append(jnp.maximum(2 * slope1 * x + bias1 - 0.5, (2 * slope2 - 1) * x + bias2 - 0.5))
        return outputs
