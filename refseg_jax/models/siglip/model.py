"""SigLIP's network, whose attention pooling can be restricted to a region of the image."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from ...backbones.vit.config import VitConfig
from ...backbones.vit.model import EMBEDDING_INIT, FeedForward, TextTransformer, Vit
from ...layers.attention import Attention
from ...layers.linear import Linear
from ...layers.normalization import LayerNorm
from ...ops.attention import KeyValues
from .config import SiglipConfig


class AttentionPooling(nn.Module):
    """A learned probe attends to the patch tokens, and an MLP follows."""

    config: VitConfig

    def setup(self) -> None:
        self.probe = self.param("probe", EMBEDDING_INIT, (1, 1, self.config.width))
        self.attention = Attention(self.config.width, self.config.heads)
        self.norm = LayerNorm(self.config.epsilon)
        self.mlp = FeedForward(self.config)

    def __call__(self, patches: KeyValues, region_bias: jax.Array) -> jax.Array:
        probes = jnp.broadcast_to(self.probe, (*region_bias.shape[:2], self.config.width))
        x = self.attention(probes, patches, region_bias[:, None]).astype(jnp.float32)
        return x + self.mlp(self.norm(x))


class Siglip(nn.Module):
    """SigLIP's image and text encoders, which share an embedding space."""

    float32_modules: ClassVar = ("text_head",)

    config: SiglipConfig

    def setup(self) -> None:
        self.vision = Vit(self.config.vision)
        self.pooling = AttentionPooling(self.config.vision)
        self.text = TextTransformer(self.config.text, last_token_only=True)
        self.text_head = Linear(self.config.vision.width)

    def encode_image(self, pixels: jax.Array) -> KeyValues:
        """Encode uint8 images [batch, image_size, image_size, 3] for `embed_regions`: [batch, heads, patches, size]."""
        return self.pooling.attention.project_key_values(self.vision(pixels))

    def embed_regions(self, patches: KeyValues, region_bias: jax.Array) -> jax.Array:
        """Return unnormalised embeddings [batch, regions, width] of regions of the encoded images.

        `region_bias` [batch, regions, patches] is the log of each patch's weight. Zeros give the image's embedding.
        """
        return self.pooling(patches, region_bias)

    def encode_text(self, embeddings: jax.Array) -> jax.Array:
        """Return unnormalised text embeddings [batch, width] from token embeddings [batch, max_tokens, text width].

        The padding is not masked, and the last position is pooled, so a text must be padded to `max_tokens`.
        """
        return self.text_head(self.text(embeddings, jnp.arange(self.config.text.max_tokens), 0.0)[:, -1])

    def __call__(self) -> None:
        """Use every parameter, so that `init(key)` needs no data."""
        vision = self.config.vision
        patches = self.encode_image(jnp.zeros((1, vision.image_size, vision.image_size, 3), jnp.uint8))
        self.embed_regions(patches, jnp.zeros((1, 1, vision.grid_size**2)))
        self.encode_text(jnp.zeros((1, self.config.text.max_tokens, self.config.text.width)))
