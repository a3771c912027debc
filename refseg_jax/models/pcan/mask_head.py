"""PCAN's mask head: a feature pyramid, and three small convolutions whose weights each query predicts."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...layers.deformable import split_levels
from ...layers.linear import Conv, Linear, Mlp
from ...layers.normalization import GroupNorm
from ...ops.precision import einsum_float32
from ...ops.spatial import upsample_2x
from ...structures.boxes import cxcywh_to_xyxy
from ..proposals.head import Proposals
from ..proposals.voting import make_membership_maps
from .config import PcanConfig
from .encoder import Memory
from .grids import make_grid_centers


class FeaturePyramid(nn.Module):
    """Merges the encoder's levels, from coarse to fine, into the features that all queries' masks share."""

    config: PcanConfig

    @nn.compact
    def __call__(self, memory: Memory, first_lateral: jax.Array) -> jax.Array:
        """Map the encoder's output and `first_lateral` [n, h, w, fpn_width] to [n, mask_width, h, w]."""
        config = self.config
        levels = split_levels(memory.features, memory.level_shapes)[:-1]
        laterals = [first_lateral]
        laterals += [Linear(config.fpn_width, name=f"lateral{index}")(level) for index, level in enumerate(levels)]
        x = jnp.zeros_like(laterals[-1])
        for index in reversed(range(len(laterals))):
            x = laterals[index] + upsample_2x(x, *laterals[index].shape[1:3])
            x = Conv(config.fpn_width, 3, use_bias=False, name=f"smooth{index}")(x)
            x = nn.relu(GroupNorm(config.fpn_width // 8, name=f"norm{index}")(x))
        return Linear(config.mask_width, name="reduction_head")(x).transpose(0, 3, 1, 2)


class MaskHead(nn.Module):
    """Predicts each query's mask from the shared features and the coordinates relative to its box center."""

    config: PcanConfig

    @nn.compact
    def __call__(self, features: jax.Array, valid_ratio: jax.Array, states: jax.Array, boxes: jax.Array) -> jax.Array:
        """Return the mask logits [n, q, h, w].

        Args:
            features: The output of `FeaturePyramid`, [n, mask_width, h, w].
            valid_ratio: The image's width and height [n, 2], in fractions of the padded size.
            states: The queries' states [n, q, width].
            boxes: Their cxcywh boxes [n, q, 4], in fractions of the image.
        """
        config, map_shape, query_shape = self.config, features.shape[2:], states.shape[:2]
        input_widths = [config.mask_width + 2, config.mask_width, config.mask_width]
        output_widths = [config.mask_width, config.mask_width, 1]
        parameter_sizes = []
        for input_width, output_width in zip(input_widths, output_widths, strict=True):
            parameter_sizes += [output_width * 9 * input_width, output_width]  # a 3×3 kernel and a bias
        flat_parameters = Mlp([config.width, config.width, sum(parameter_sizes)], name="controller_head")(states)
        parameters = jnp.split(flat_parameters, np.cumsum(parameter_sizes)[:-1], axis=-1)

        kernels = [
            kernel.reshape(*query_shape, output_width, 9, -1)
            for kernel, output_width in zip(parameters[::2], output_widths, strict=True)
        ]

        # The first layer is linear in the relative coordinates. Moving the box center into the weights of a constant
        # channel gives all queries the same input, so their kernels are the output channels of one convolution.
        centers = make_grid_centers(map_shape, config.padded_size // config.mask_stride).transpose(2, 0, 1)
        x = jnp.concatenate([features, centers / valid_ratio[..., None, None], jnp.ones_like(features[:, :1])], axis=1)
        box_centers = jax.lax.stop_gradient(boxes[:, :, None, None, :2])
        constant_weights = -(kernels[0][..., -2:] * box_centers).sum(-1, keepdims=True)
        first_kernel = jnp.concatenate([kernels[0], constant_weights], axis=-1).reshape(len(x), -1, 9, x.shape[1])
        x = apply_dynamic_convolution(x, first_kernel, parameters[1].reshape(len(x), -1))
        x = x.reshape(*query_shape, -1, *map_shape)
        for kernel, bias in zip(kernels[1:], parameters[3::2], strict=True):
            x = apply_dynamic_convolution(nn.relu(x), kernel, bias)
        return x[:, :, 0]


class MaskPrior(nn.Module):
    """The mask logits that a box and the proposals imply, which the dynamic convolutions correct."""

    config: PcanConfig

    @nn.compact
    def __call__(
        self, proposals: Proposals, valid_ratio: jax.Array, boxes: jax.Array, map_shape: tuple[int, ...]
    ) -> jax.Array:
        """Return logits [n, q, *map_shape] for the cxcywh `boxes` [n, q, 4]. `valid_ratio` is as in `MaskHead`."""
        config, boxes = self.config, jax.lax.stop_gradient(boxes)
        factor = config.vision.strides[-1] // config.mask_stride
        grid_shape = tuple(-(-length // factor) for length in map_shape)
        membership = make_membership_maps(proposals, cxcywh_to_xyxy(boxes), grid_shape)
        membership = jax.image.resize(
            membership, (*boxes.shape[:2], *(factor * length for length in grid_shape)), "linear"
        )
        centers = (
            make_grid_centers(map_shape, config.padded_size // config.mask_stride) / valid_ratio[:, None, None, None]
        )
        offsets = 2 * jnp.abs(centers - boxes[:, :, None, None, :2]) / (boxes[:, :, None, None, 2:] + 1e-3)
        terms = [
            6 * (membership[:, :, : map_shape[0], : map_shape[1]] - 0.5),
            -20 * (offsets.max(-1) - 1).clip(0, 0.5),  # outside the box
            1 - (offsets**2).sum(-1).clip(max=2),  # toward its corners
        ]
        gains = self.param("gains", nn.initializers.ones, (len(terms),))
        return sum((gain * term for gain, term in zip(gains, terms, strict=True)), jnp.zeros(()))


def apply_dynamic_convolution(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
    """Return the 3×3 convolution [..., out, h, w] of `x` [..., in, h, w], with separate weights for each of `...`.

    `kernel` is [..., out, 9, in] and `bias` is [..., out]. The input is shifted for the kernel's columns and the
    output for its rows, which stores three copies of each in place of nine of the input.
    """
    *batch_shape, input_width, height, width = x.shape
    no_padding = [(0, 0)] * (x.ndim - 1)
    padded = jax.lax.optimization_barrier(jnp.pad(x, [*no_padding, (1, 1)]))
    taps = jnp.concatenate([padded[..., column : column + width] for column in range(3)], axis=-3)
    row_kernels = kernel.reshape(*batch_shape, -1, 3 * input_width)
    row_sums = einsum_float32("...oi,...is->...os", row_kernels, taps.reshape(*batch_shape, -1, height * width))
    row_sums = jnp.pad(row_sums.reshape(*batch_shape, -1, 3, height, width), [*no_padding, (1, 1), (0, 0)])
    return sum((row_sums[..., row, row : row + height, :] for row in range(3)), bias[..., None, None])
