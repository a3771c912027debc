"""SAM 2's mask decoder: a two-way transformer between the prompt tokens and the image tokens."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ...layers.activations import gelu
from ...layers.linear import Linear, Mlp
from ...layers.normalization import LayerNorm
from ...ops.attention import KeyValues, compute_attention, merge_heads, split_heads
from ...ops.precision import einsum_float32
from .config import MaskDecoderConfig

# The output tokens are the object-score token, the IoU token and the mask tokens. The object score does not affect the
# masks of an image, so its head is omitted, but the other tokens attend to its token.
IOU_TOKEN_INDEX = 1
FIRST_MASK_TOKEN_INDEX = 2


class ImageProjections(NamedTuple):
    """The attention inputs that one block derives from the image tokens, each [batch, heads, tokens, head size]."""

    queries: jax.Array
    source: KeyValues


class ImageFeatures(NamedTuple):
    """Everything that the decoder needs of an image of side `s` and that does not depend on the prompt."""

    stride4: jax.Array  # [batch, s / 4, s / 4, width / 8]
    stride8: jax.Array  # [batch, s / 8, s / 8, width / 4]
    tokens: jax.Array  # [batch, (s / 16)², width]
    positions: jax.Array  # the position encoding of `tokens`, with the same shape
    first_projections: ImageProjections  # for the first block, whose input is `tokens`


class DecoderAttention(nn.Module):
    """Multi-head attention with an inner width of its own. The projections are separate so that they can be cached."""

    width: int
    inner_width: int
    heads: int

    def setup(self) -> None:
        self.query, self.key, self.value = (Linear(self.inner_width) for _ in range(3))
        self.out = Linear(self.width)

    def project_queries(self, x: jax.Array) -> jax.Array:
        """Project [batch, q, width] to [batch, heads, q, head size]."""
        return split_heads(self.query(x), self.heads)

    def project_source(self, keys: jax.Array, values: jax.Array) -> KeyValues:
        """Project two arrays [batch, k, width] to [batch, heads, k, head size]."""
        return KeyValues(split_heads(self.key(keys), self.heads), split_heads(self.value(values), self.heads))

    def __call__(self, queries: jax.Array, source: KeyValues) -> jax.Array:
        """Return the output [batch, q, width] for projected queries, keys and values."""
        return self.out(merge_heads(compute_attention(queries, source, 0.0)))


class TwoWayBlock(nn.Module):
    """A post-norm block in which the tokens attend to each other and to the image, and then the image to them."""

    config: MaskDecoderConfig
    is_first: bool

    def setup(self) -> None:
        config = self.config
        self.self_attention = DecoderAttention(config.width, config.width, config.heads)
        self.token_to_image = DecoderAttention(config.width, config.cross_attention_width, config.heads)
        self.image_to_token = DecoderAttention(config.width, config.cross_attention_width, config.heads)
        self.mlp = Mlp(config.mlp_widths)
        self.norm1, self.norm2, self.norm3, self.norm4 = (LayerNorm() for _ in range(4))

    def project_image(self, image: jax.Array, positions: jax.Array) -> ImageProjections:
        """Project the image tokens [batch, n, width], whose position encoding `positions` has the same shape."""
        keys = image + positions
        return ImageProjections(
            self.image_to_token.project_queries(keys), self.token_to_image.project_source(keys, image)
        )

    def __call__(
        self, tokens: jax.Array, token_positions: jax.Array, image: jax.Array, projections: ImageProjections
    ) -> tuple[jax.Array, jax.Array]:
        """Return the updated `tokens` [batch, t, width] and `image` [batch, n, width]."""
        # The first block's self-attention has neither a position encoding nor a residual connection.
        keys = tokens if self.is_first else tokens + token_positions
        attention = self.self_attention
        update = attention(attention.project_queries(keys), attention.project_source(keys, tokens))
        tokens = self.norm1(update if self.is_first else tokens + update)

        queries = self.token_to_image.project_queries(tokens + token_positions)
        tokens = self.norm2(tokens + self.token_to_image(queries, projections.source))
        tokens = self.norm3(tokens + self.mlp(tokens))

        source = self.image_to_token.project_source(tokens + token_positions, tokens)
        return (tokens, self.norm4(image + self.image_to_token(projections.queries, source)))


def depth_to_space(x: jax.Array) -> jax.Array:
    """Rearrange [batch, h, w, 4c] to [batch, 2h, 2w, c]. After a linear layer, this is a transposed convolution."""
    batch, height, width, _ = x.shape
    return x.reshape(batch, height, width, 2, -1).swapaxes(2, 3).reshape(batch, 2 * height, 2 * width, -1)


def select_mask(logits: jax.Array, ious: jax.Array, config: MaskDecoderConfig) -> tuple[jax.Array, jax.Array]:
    """Select [batch, h, w] from `logits` [batch, masks, h, w], and [batch] from `ious` [batch, masks].

    The result is mask 0 if it is stable, and otherwise the one with the highest IoU among the others.
    """
    inner_area = (logits[:, 0] > config.stability_delta).sum((1, 2))
    outer_area = (logits[:, 0] > -config.stability_delta).sum((1, 2))
    stability = jnp.where(outer_area > 0, inner_area / jnp.maximum(outer_area, 1), 1.0)
    index = jnp.where(stability >= config.stability_threshold, 0, 1 + ious[:, 1:].argmax(1))
    rows = jnp.arange(len(index))  # jax2onnx gives the wrong shape to a `vmap` of scalar indexing
    return logits[rows, index], ious[rows, index]


class MaskDecoder(nn.Module):
    """Predicts all candidate masks and their IoUs for one prompt per image."""

    config: MaskDecoderConfig

    def setup(self) -> None:
        config = self.config
        token_shape = (FIRST_MASK_TOKEN_INDEX + config.mask_count, config.width)
        self.output_tokens = self.param("output_tokens", nn.initializers.normal(1.0), token_shape)
        self.blocks = [TwoWayBlock(config, index == 0, name=f"block{index}") for index in range(config.layers)]
        self.final_attention = DecoderAttention(config.width, config.cross_attention_width, config.heads)
        self.final_norm = LayerNorm()
        self.upscale1, self.upscale2 = Linear(config.width), Linear(config.width // 2)
        self.upscale_norm = LayerNorm(1e-6)
        self.mask_heads = [Mlp(config.mask_head_widths, name=f"mask{index}_head") for index in range(config.mask_count)]
        self.iou_head = Mlp(config.iou_head_widths)

    def project_image(self, image: jax.Array, positions: jax.Array) -> ImageProjections:
        """Return the first block's projections of the image tokens and their `positions`, both [batch, n, width]."""
        return self.blocks[0].project_image(image, positions)

    def __call__(self, features: ImageFeatures, prompt: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return float32 logits [batch, masks, s / 4, s / 4] and IoUs [batch, masks] for `prompt` [batch, p, width]."""
        tokens = token_positions = jnp.concatenate([jnp.tile(self.output_tokens, (len(prompt), 1, 1)), prompt], 1)
        image = features.tokens
        for block in self.blocks:
            projections = (
                features.first_projections if block.is_first else block.project_image(image, features.positions)
            )
            tokens, image = block(tokens, token_positions, image, projections)
        attention = self.final_attention
        source = attention.project_source(image + features.positions, image)
        tokens = self.final_norm(tokens + attention(attention.project_queries(tokens + token_positions), source))

        side = features.stride8.shape[1] // 2
        x = depth_to_space(self.upscale1(image.reshape(len(image), side, side, -1))) + features.stride8
        x = depth_to_space(self.upscale2(gelu(self.upscale_norm(x)))) + features.stride4
        classifiers = [head(tokens[:, index]) for index, head in enumerate(self.mask_heads, FIRST_MASK_TOKEN_INDEX)]
        logits = einsum_float32("bmc,bhwc->bmhw", jnp.stack(classifiers, 1), gelu(x.astype(jnp.float32)))
        return logits, nn.sigmoid(self.iou_head(tokens[:, IOU_TOKEN_INDEX]))
