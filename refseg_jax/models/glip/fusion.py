"""Bidirectional cross-attention between an image's features and a caption's tokens."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ...layers.linear import KERNEL_INIT, Linear
from ...layers.normalization import LayerNorm
from ...ops.attention import make_mask_bias
from ...ops.precision import einsum_float32
from .config import GlipConfig


class _LinearParameters(nn.Module):
    """Returns a linear layer's kernel [out, in] and bias [out], for a caller that reorders the matrix products."""

    shape: tuple[int, int]

    @nn.compact
    def __call__(self) -> tuple[jax.Array, jax.Array]:
        return self.param("kernel", KERNEL_INIT, self.shape), self.param("bias", nn.initializers.zeros, self.shape[:1])


class Fusion(nn.Module):
    """Updates the image and the text from one shared matrix of attention logits.

    The official code projects every image feature three times, at 8× its width. A caption has far fewer tokens than
    an image has features, so this module applies those projections on the text side, which gives the same result.
    """

    config: GlipConfig

    @nn.compact
    def __call__(self, image: jax.Array, text: jax.Array, text_mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the updated `image` [s, width] and `text` [t, text width]. `text_mask` is bool [t]."""
        width, fusion_width, head_count = self.config.width, self.config.fusion_width, self.config.fusion_heads
        head_shape = head_count, fusion_width // head_count
        image, text = LayerNorm(name="cell_norm")(image), LayerNorm(name="text_norm")(text)
        query_kernel, query_bias = _LinearParameters((fusion_width, width), name="cell_query")()
        value_kernel, value_bias = _LinearParameters((fusion_width, width), name="cell_value")()
        output_kernel, output_bias = _LinearParameters((width, fusion_width), name="cell_out")()
        text_keys = Linear(fusion_width, name="text_key")(text).reshape(-1, *head_shape) * head_shape[1] ** -0.5
        text_values = Linear(fusion_width, name="text_value")(text).reshape(-1, *head_shape)
        image_operand = image.astype(query_kernel.dtype)

        # Subscripts: h heads, d head size, t text tokens, s image features, c image channels.
        projected_keys = einsum_float32("thd,hdc->htc", text_keys, query_kernel.reshape(*head_shape, -1))
        logits = einsum_float32("htc,sc->hts", projected_keys, image_operand)
        logits += (text_keys * query_bias.reshape(head_shape)).sum(-1).T[..., None]

        # The image attends to the text. The output projection is applied to the values first.
        text_weights = nn.softmax(logits + make_mask_bias(text_mask)[:, None], axis=1)
        projected_values = einsum_float32("thd,chd->htc", text_values, output_kernel.reshape(-1, *head_shape))
        projected_values = projected_values.astype(output_kernel.dtype)
        image_update = einsum_float32("hts,htc->sc", text_weights, projected_values) + output_bias

        # The text attends to the image. The value projection is applied after the weighted sum.
        pooled_image = einsum_float32("hts,sc->htc", nn.softmax(logits, axis=2), image_operand)
        attended = einsum_float32("htc,hdc->thd", pooled_image, value_kernel.reshape(*head_shape, -1))
        text_update = Linear(text.shape[-1], name="text_out")(attended.reshape(len(text), -1) + value_bias)

        image_gain = self.param("cell_gain", nn.initializers.ones, image.shape[-1:])
        text_gain = self.param("text_gain", nn.initializers.ones, text.shape[-1:])
        return image + image_gain * image_update, (text + text_gain * text_update).astype(jnp.float32)
