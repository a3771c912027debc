"""PCAN's decoder. Each query starts from the sentence embedding and an anchor box, which every layer refines."""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from ...layers.deformable import DeformableDecoderLayer
from ...layers.linear import Linear, Mlp
from ...layers.transforms import apply_remat
from ...ops.attention import make_mask_bias
from ...structures.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from ..contrastive.groups import Groups, make_group_attention_mask
from ..proposals.voting import compute_support, vote_boxes
from .config import PcanConfig
from .encoder import Memory, compute_sine_embedding, make_layer_spec

CLASS_BIAS_INIT = nn.initializers.constant(-4.595)  # the logit of 0.01
SUPPORT_RANGE = 0.01, 0.9  # limits the proposal head's part in a score, so that the class head can overrule it
R2_INCREMENTS = (0.7548777, 0.5698403)  # the increments of the R2 low-discrepancy sequence


class Queries(NamedTuple):
    """The output of each layer for the matching queries, followed by the queries of any contrastive groups."""

    states: jax.Array  # [n, layers, queries, width]
    boxes: jax.Array  # cxcywh [n, layers, queries, 4], in fractions of the image
    logits: jax.Array  # [n, layers, queries]


def _inverse_sigmoid(x: jax.Array) -> jax.Array:
    return jax.scipy.special.logit(x.clip(1e-5, 1 - 1e-5))


def _init_anchors(key: jax.Array, shape: tuple[int, int]) -> jax.Array:
    """Return the logits of boxes a third of the image across. Their centers are evenly spread for any count."""
    centers = (jax.random.uniform(key, (2,)) + jnp.arange(shape[0])[:, None] * jnp.array(R2_INCREMENTS)) % 1
    return _inverse_sigmoid(jnp.concatenate([0.1 + 0.8 * centers, jnp.full_like(centers, 1 / 3)], axis=-1))


class Decoder(nn.Module):
    """Deformable decoder layers, each with its own box head and class head."""

    config: PcanConfig
    remat: bool = False

    @nn.compact
    def __call__(self, memory: Memory, groups: Groups | None = None) -> Queries:
        """Decode the matching queries against `memory`. Training adds one query for each slot of `groups`."""
        config, row_count = self.config, len(memory.features)
        proposals, selection = memory.proposals, memory.selection
        if proposals is None or selection is None:
            anchors = nn.sigmoid(self.param("anchors", _init_anchors, (config.queries, 4)))
            anchors = jnp.broadcast_to(anchors, (row_count, config.queries, 4))
        else:
            anchors = xyxy_to_cxcywh(vote_boxes(proposals, selection.probabilities, config.queries))
        bias = jnp.zeros(())
        if groups is not None:
            anchors = jnp.concatenate([anchors, groups.boxes.reshape(row_count, -1, 4)], axis=1)
            bias = make_mask_bias(make_group_attention_mask(config.queries, groups))[:, None]

        anchor_embedding = Mlp([config.width, config.width], name="anchor_embedding")
        anchor_scale = Mlp([config.width, config.width], name="anchor_scale")
        layer_type = apply_remat(DeformableDecoderLayer, self.remat)
        x = jnp.broadcast_to(memory.sentence_embedding[:, None], (row_count, anchors.shape[1], config.width))
        class_bias_init, support_logits = CLASS_BIAS_INIT, jnp.zeros(())
        if proposals is not None and selection is not None:
            support = compute_support(proposals, selection.probabilities, cxcywh_to_xyxy(anchors))[..., None]
            class_bias_init, support_logits = nn.initializers.zeros, _inverse_sigmoid(support.clip(*SUPPORT_RANGE))
            x += Linear(config.width, name="support_embedding")(support)
        outputs = []
        for index in range(config.decoder_layers):
            position_embeddings = anchor_embedding(compute_sine_embedding(anchors, config.width // 2))
            if index > 0:
                position_embeddings *= anchor_scale(x)
            references = anchors * jnp.tile(memory.valid_ratio, 2)[:, None]  # in fractions of the padded size
            layer = layer_type(make_layer_spec(config, memory.level_shapes), name=f"layer{index}")
            x = layer(x, position_embeddings, references, bias, memory.features, memory.valid_mask)

            box_deltas = Mlp([config.width, config.width, 4], nn.initializers.zeros, name=f"box{index}_head")(x)
            boxes = nn.sigmoid(_inverse_sigmoid(anchors) + box_deltas)
            logits = Linear(1, bias_init=class_bias_init, name=f"class{index}_head")(x) + support_logits
            outputs.append(Queries(x, boxes, logits[..., 0]))
            anchors = jax.lax.stop_gradient(boxes)
        return jax.tree.map(lambda *layers: jnp.stack(layers, axis=1), *outputs)


class PresenceHead(nn.Module):
    """Estimates whether the expression refers to any object. One query's evidence for an object is sufficient."""

    config: PcanConfig

    @nn.compact
    def __call__(self, queries: Queries) -> jax.Array:
        """Return the presence logits [n], from the matching queries of the last layer."""
        states = queries.states[:, -1, : self.config.queries]
        return nn.logsumexp(Mlp([self.config.width, 1], name="head")(states)[..., 0], axis=-1)
