"""The verifier: a small network that predicts how many objects match an expression, and which proposals they are.

Shapes count N expressions, K candidates, M instance candidates, T words and the width D. It sees the frozen networks'
scores but not their embeddings of the image, so it cannot specialize in the categories that it was trained on.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from ...data.loader import Arrays
from ...layers.dropout import apply_dropout
from ...layers.linear import Linear, Mlp
from ...structures.boxes import compute_area
from .config import CascadeConfig
from .grammar import Number
from .ranker import describe_boxes

COUNT_CLASSES = 3  # no object, one, or several
TOP_INSTANCE_COUNT = 3  # the best instance candidates, whose features are evidence of presence


def describe_words(features: Arrays) -> jax.Array:
    """Return [N, T, 11]: how well the detector matches each word, and the bigram that it ends, anywhere."""
    on_logits = features["word_logits"][..., ::3]  # [N, T, K, 2]
    size_penalty = jnp.log((compute_area(features["boxes"]) / 0.05).clip(1e-3, 1))[:, None, :, None]
    # An object of another category matches the word too, but matches its own name better.
    margins = (on_logits - features["objectness"][:, None, :, None]).clip(max=1)
    pooled = [(on_logits + extra).max(2) / 2 + 2 for extra in (0, size_penalty, margins)]
    best_logits = features["word_best_logits"][..., None]
    objectness, areas, cosines = jnp.split(features["word_best_matches"], 3, -1)
    anywhere = [best_logits / 2 + 2, (best_logits - objectness) / 2, objectness / 2 + 1, areas**0.5 * 3, cosines * 8]
    return jnp.concatenate(pooled + anywhere, -1)


def describe_expression(features: Arrays) -> jax.Array:
    """Return [N, ...]: the best scores of the complete expression and of its subject, and its grammatical number."""
    similarities = 40 * features["region_similarities"] - 2
    logits = features["expression_logits"][..., 0]
    weights = nn.softmax(logits)[..., None]
    top_instances = features["instance_features"][:, :TOP_INSTANCE_COUNT]
    parts = [
        similarities.max(1),
        similarities.mean(1),
        (weights * similarities).sum(1),
        40 * features["image_similarity"] - 2,
        logits.max(1, keepdims=True) / 2 + 2,
        (2 * logits - features["objectness"]).max(1, keepdims=True) / 3 + 2,
        top_instances.reshape(len(logits), -1),
        3 * compute_area(features["instance_boxes"][:, :TOP_INSTANCE_COUNT]) ** 0.5,
        nn.one_hot(features["number"][:, 0], len(Number)),
    ]
    return jnp.concatenate(parts, -1)


class Verifier(nn.Module):
    """Map padded features [N, ...] to the logits of the object count [N, 3] and of each instance candidate [N, M]."""

    config: CascadeConfig

    @nn.compact
    def __call__(self, features: Arrays) -> tuple[jax.Array, jax.Array]:
        width, recipe = self.config.verifier_width, self.config.recipe
        mask = features["word_mask"][..., None]
        words = Linear(width, name="embedding")(features["word_embeddings"] * self.config.detector_width**0.5)
        # Zeroing all words of some examples teaches it to judge an unknown noun by the scores alone.
        words = apply_dropout(self, words, recipe.verifier_word_dropout, per_example=True) * mask
        padded = jnp.pad(words, [(0, 0), (1, 0), (0, 0)])
        words = nn.relu(words + Linear(width, name="previous_word")(padded[:, :-1]))
        is_first = jnp.broadcast_to(jnp.arange(mask.shape[1])[:, None] == 0, mask.shape)
        evidence = Linear(width, name="word_evidence")(jnp.concatenate([describe_words(features), is_first], -1))
        gain, shift = jnp.split(Linear(2 * width, name="word_gain")(words), 2, -1)
        matches = nn.relu(Linear(width, name="matches")(nn.relu(evidence * (1 + gain) + shift))) * mask
        pooled_matches = [matches.max(1), matches.sum(1) / mask.sum(1)]

        expression = nn.relu(Linear(width, name="expression")(describe_expression(features)))
        summary = apply_dropout(self, jnp.concatenate([*pooled_matches, expression], -1), recipe.dropout)
        context = nn.relu(Linear(width, name="context")(summary))

        inputs = jnp.concatenate([features["instance_features"], describe_boxes(features["instance_boxes"])], -1)
        gain, shift = jnp.split(Linear(2 * width, name="instance_gain")(context)[:, None], 2, -1)
        instances = nn.relu(Linear(width, name="instance")(inputs) * (1 + gain) + shift)
        # With zero kernels, a decision that is never trained accepts every expression and adds no instance.
        instance_logits = Mlp((width, 1), nn.initializers.zeros, name="instance_head")(instances)[..., 0] - 3
        return Mlp((width, COUNT_CLASSES), nn.initializers.zeros, name="count_head")(context), instance_logits
