"""OWL-ViT's network. Each image patch proposes one box, with an embedding that is compared with text queries."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...backbones.vit.model import TextTransformer, Vit
from ...layers.activations import gelu
from ...layers.linear import Linear
from ...layers.normalization import LayerNorm
from ...ops.attention import make_mask_bias
from ...ops.precision import einsum_float32
from ...structures.boxes import cxcywh_to_xyxy
from .config import OwlVitConfig
from .proposals import Proposals


class BoxHead(nn.Module):
    """Predict boxes [batch, P, 4], as corners, from features [batch, P, width], relative to each patch."""

    grid_size: int

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        x = features
        for name in ("dense0", "dense1"):
            x = gelu(Linear(features.shape[-1], name=name)(x))
        rows, columns = np.indices((self.grid_size, self.grid_size)).reshape(2, -1) + 1
        anchors = np.stack([columns, rows, np.ones_like(rows), np.ones_like(rows)], axis=-1) / self.grid_size
        anchor_logits = np.log(anchors + 1e-4) - np.log1p(1e-4 - anchors)
        return cxcywh_to_xyxy(nn.sigmoid(Linear(4, name="dense2")(x) + anchor_logits.astype(np.float32)))


class ClassHead(nn.Module):
    """Map features [batch, P, width] to the embeddings, logit shifts and logit scales of `Proposals`."""

    embedding_width: int

    @nn.compact
    def __call__(self, features: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        embeddings = Linear(self.embedding_width, name="dense0")(features)
        shift, scale = (Linear(1, name=name)(features)[..., 0] for name in ("logit_shift", "logit_scale"))
        return embeddings / (jnp.linalg.norm(embeddings, axis=-1, keepdims=True) + 1e-6), shift, nn.elu(scale) + 1


class OwlVit(nn.Module):
    """The OWL-ViT open-vocabulary detector: image and text encoders, with box and class heads."""

    float32_modules: ClassVar = ("box_head", "class_head", "text_head")

    config: OwlVitConfig

    def setup(self) -> None:
        self.vision = Vit(self.config.vision)
        self.text = TextTransformer(self.config.text)
        self.merge_norm = LayerNorm(self.config.vision.epsilon)
        self.box_head = BoxHead(self.config.vision.grid_size)
        self.class_head = ClassHead(self.config.text.width)
        self.text_head = Linear(self.config.text.width, use_bias=False)

    def encode_image(self, pixels: jax.Array) -> Proposals:
        """Return the proposals [batch, P, ...] of uint8 images [batch, image_size, image_size, 3]."""
        tokens = self.vision(pixels)
        features = self.merge_norm(tokens[:, 1:] * tokens[:, :1])
        return Proposals(self.box_head(features), features, *self.class_head(features))

    def encode_text(self, embeddings: jax.Array, positions: jax.Array, visible: jax.Array) -> jax.Array:
        """Return unit vectors [batch, length, text width]. The one at a query's end token is that query's embedding.

        `embeddings` [batch, length, text width] lie at `positions` [batch, length]. `visible`, bool
        [batch, length, length], says which tokens each token attends to, so a row can hold several causal queries.
        """
        outputs = self.text_head(self.text(embeddings, positions, make_mask_bias(visible)[:, None]))
        return outputs / jnp.linalg.norm(outputs, axis=-1, keepdims=True)

    def score_queries(self, proposals: Proposals, queries: jax.Array) -> jax.Array:
        """Return the logits [batch, P, Q] of `proposals` [batch, P, ...] for query embeddings [Q, text width]."""
        cosines = einsum_float32("bpc,qc->bpq", proposals.embeddings, queries)
        return (cosines + proposals.logit_shift[..., None]) * proposals.logit_scale[..., None]

    def __call__(self) -> None:
        """Use every parameter, so that `init(key)` needs no data."""
        size, width = self.config.vision.image_size, self.config.text.width
        self.encode_image(jnp.zeros((1, size, size, 3), jnp.uint8))
        self.encode_text(jnp.zeros((1, 1, width)), jnp.zeros((1, 1), int), jnp.ones((1, 1, 1), bool))
