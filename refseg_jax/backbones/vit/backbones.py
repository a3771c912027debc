"""The image and text transformers as backbones of PolyFormer and PCAN."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ...layers.linear import Linear
from ...layers.normalization import LayerNorm
from ...ops.spatial import pad_to_multiple
from ..vision import VisionBackbone
from .config import PAD_TOKEN_ID, SiglipTextConfig, VitBackboneConfig
from .model import EMBEDDING_INIT, FeedForward, TextTransformer, Vit


class PatchEmbeddingHead(nn.Module):
    """What SigLIP's attention pooling returns if it attends to a single patch: [..., width] -> the same shape."""

    config: VitBackboneConfig

    @nn.compact
    def __call__(self, patches: jax.Array) -> jax.Array:
        config = self.config
        x = Linear(config.width, name="out")(Linear(config.width, name="value")(patches)).astype(jnp.float32)
        return x + FeedForward(config, name="mlp")(LayerNorm(config.epsilon, name="norm")(x))


class VitBackbone(VisionBackbone):
    """A `Vit` whose patch tokens are its only feature map."""

    config: VitBackboneConfig

    def setup(self) -> None:
        self.encoder = Vit(self.config, self.remat)
        self.head = PatchEmbeddingHead(self.config)

    def __call__(self, pixels: jax.Array) -> list[jax.Array]:
        config, (stride,) = self.config, self.config.strides
        pixels = pad_to_multiple(pixels, stride)
        row_count, column_count = pixels.shape[1] // stride, pixels.shape[2] // stride
        if stride != config.patch_size:
            shape = len(pixels), row_count * config.patch_size, column_count * config.patch_size, 3
            pixels = jax.image.resize(pixels, shape, "cubic")
        patches = self.encoder.encode_normalized(pixels)[:, config.prefix_length :]
        return [patches.reshape(len(pixels), row_count, column_count, config.width)]

    def embed_patches(self, feature_map: jax.Array) -> jax.Array:
        return self.head(feature_map)


class SiglipTextBackbone(nn.Module):
    """SigLIP 2's text encoder. It has no dropout."""

    config: SiglipTextConfig
    dropout: float = 0.0
    remat: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array, token_mask: jax.Array) -> jax.Array:
        """Map right-padded `tokens` and `token_mask`, both [batch, tokens], to the states [batch, tokens, width].

        The state of each text's end token is replaced by the embedding of the complete text. Every text is padded to
        `max_tokens` and nothing is masked, because the pretrained network computes on its padding.
        """
        config, token_count = self.config, tokens.shape[1]
        padding = [(0, 0), (0, config.max_tokens - token_count)]
        padded_tokens = jnp.pad(jnp.where(token_mask, tokens, PAD_TOKEN_ID), padding, constant_values=PAD_TOKEN_ID)
        word_table = self.param("words", EMBEDDING_INIT, (config.vocab_size, config.width))
        encoder = TextTransformer(config, remat=self.remat, name="encoder")
        states = encoder(jnp.asarray(word_table)[padded_tokens], jnp.arange(config.max_tokens), 0.0)
        embeddings = Linear(config.width, name="head")(states[:, -1:])
        return jnp.where(_is_end_token(token_mask), embeddings, states[:, :token_count])


def get_text_embeddings(states: jax.Array, token_mask: jax.Array) -> jax.Array:
    """Return the embeddings [batch, width] among a `SiglipTextBackbone`'s output `states` [batch, tokens, width]."""
    return jnp.where(_is_end_token(token_mask), states, 0).sum(1)


def _is_end_token(token_mask: jax.Array) -> jax.Array:
    """Return bool [batch, tokens, 1], true at the last valid token of each row of `token_mask` [batch, tokens]."""
    return (jnp.arange(token_mask.shape[1]) == token_mask.sum(1, keepdims=True) - 1)[..., None]
