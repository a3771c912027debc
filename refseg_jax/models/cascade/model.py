"""The trained part of cascade: the adapter, the ensembles of rankers and of verifiers, and their losses."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from ...data.loader import Arrays, Batch, stack_arrays
from ...layers.transforms import call_traced_once
from ..modules import TrainableModule, compute_masked_mean, flatten_expressions
from ..owlvit.proposals import Proposals, to_proposals
from .adapter import DetectorAdapter, compute_detection_metrics
from .config import CascadeConfig
from .instances import MATCH_IOU
from .processor import make_zero_features, pad_features
from .ranker import Ranker
from .verifier import COUNT_CLASSES, Verifier

INSTANCE_LOSS_WEIGHT = 0.3  # of the sum over an expression's instance candidates


def _cast_to_float32(features: Arrays) -> Arrays:
    return {name: x.astype(jnp.float32) if x.dtype == jnp.float16 else x for name, x in features.items()}


class Cascade(TrainableModule):
    """The networks that score candidate boxes from frozen features. The two ensembles share no parameters."""

    float32_modules: ClassVar = ("rankers_*.score_head", "rankers_*.none_head", "verifiers_*.*_head", "adapter")

    config: CascadeConfig

    def setup(self) -> None:
        if self.config.adapter_width:
            self.adapter = DetectorAdapter(self.config)

    def adapt_proposals(self, proposals: Proposals | Arrays) -> Proposals:
        """Return the detector's `proposals` [images, P, ...] as the adapter corrects them."""
        return self.adapter.adapt_proposals(to_proposals(proposals))

    def adapt_queries(self, queries: jax.Array) -> jax.Array:
        """Return the detector's query embeddings [..., detector width] as the adapter corrects them."""
        return self.adapter.adapt_queries(queries)

    @nn.compact
    def apply_ensemble(self, member: nn.Module, name: str, size: int, features: Arrays) -> list:
        """Return the outputs of `size` instances of the unbound `member`, which are the submodules `name`_0 and up."""
        features = _cast_to_float32(features)
        return [call_traced_once(self, member, f"{name}_{index}", features) for index in range(size)]

    def rank_candidates(self, features: Arrays) -> jax.Array:
        """Map padded features [N, ...] to each ranker's log-probabilities [members, N, K + 1]."""
        logits = self.apply_ensemble(Ranker(self.config, parent=None), "rankers", self.config.members, features)
        return nn.log_softmax(jnp.stack(logits))

    def verify_instances(self, features: Arrays) -> tuple[jax.Array, jax.Array]:
        """Map padded features [N, ...] to each verifier's logits: [verifiers, N, 3] and [verifiers, N, M]."""
        outputs = self.apply_ensemble(Verifier(self.config, parent=None), "verifiers", self.config.verifiers, features)
        count_logits, instance_logits = zip(*outputs, strict=True)
        return jnp.stack(count_logits), jnp.stack(instance_logits)

    def score_candidates(self, features: Arrays) -> Arrays:
        """Map padded features [N, ...] to probabilities, averaged over each ensemble.

        Returns:
            "candidates" [N, K + 1], of which the last is for "none of them". With verifiers, also "counts" [N, 3], for
            no object, one and several, and "instances" [N, M], given that there is an object.
        """
        probabilities = {"candidates": jnp.exp(self.rank_candidates(features)).mean(0)}
        if self.config.verifiers:
            count_logits, instance_logits = self.verify_instances(features)
            probabilities["counts"] = nn.softmax(count_logits).mean(0)
            probabilities["instances"] = nn.sigmoid(instance_logits).mean(0)
        return probabilities

    def loss(self, batch: Batch) -> Arrays:
        """Return the sum of the losses of the networks that are trained, and their metrics."""
        metrics: Arrays = {}
        if self.config.recipe.train_adapter:
            proposals, queries = self.adapt_proposals(batch.images), self.adapt_queries(batch.targets["queries"])
            metrics |= compute_detection_metrics(proposals, queries, batch.targets, batch.valid)
        else:
            _, batch = flatten_expressions({}, batch)
            if self.config.recipe.train_rankers:
                metrics |= self._compute_ranking_metrics(batch)
            if self.config.verifiers:
                metrics |= self._compute_verification_metrics(batch)
        return {"loss": sum(value for name, value in metrics.items() if name.endswith("_loss"))} | metrics

    def _compute_ranking_metrics(self, batch: Batch) -> Arrays:
        """InfoNCE, with the candidates on a target as positives and the image's other objects as negatives."""
        is_ranked = batch.valid & (batch.targets["target_count"] > 0)
        ious = batch.targets["candidate_ious"] * batch.targets["candidate_mask"]
        weights = jnp.where(ious >= MATCH_IOU, ious**8, 0)  # the tightest box counts most
        has_match = weights.any(-1, keepdims=True)
        weights = jnp.concatenate([weights, ~has_match], -1)
        log_probabilities = self.rank_candidates(batch.targets)
        losses = -(log_probabilities * weights).sum(-1) / weights.sum(-1)
        is_correct = jnp.take_along_axis(weights, log_probabilities.mean(0).argmax(-1)[:, None], -1)[:, 0] > 0
        return {
            "ranking_loss": compute_masked_mean(losses.mean(0), is_ranked),
            "accuracy": compute_masked_mean(is_correct, is_ranked),
            "candidate_recall": compute_masked_mean(batch.targets["candidate_ious"].max(-1) >= MATCH_IOU, is_ranked),
        }

    def _compute_verification_metrics(self, batch: Batch) -> Arrays:
        """The cross-entropies of the object count, and of each instance candidate if there is an object.

        The count's is the sum of two decisions: absent or present, and then one or several. A decision has no loss if
        the training set lacks one of its outcomes, because the verifiers would then unlearn that outcome.
        """
        count_logits, instance_logits = self.verify_instances(batch.targets)
        count_classes = batch.targets["target_count"].clip(max=COUNT_CLASSES - 1)
        presence_logits = nn.logsumexp(count_logits[..., 1:], -1) - count_logits[..., 0]
        presence_losses = optax.sigmoid_binary_cross_entropy(presence_logits, count_classes > 0)
        plural_logits = count_logits[..., 2] - count_logits[..., 1]
        plural_losses = optax.sigmoid_binary_cross_entropy(plural_logits, count_classes > 1)
        trains_instances = batch.targets["trains_plurals"] & (count_classes > 0)
        count_losses = presence_losses * batch.targets["trains_presence"] + plural_losses * trains_instances
        instance_losses = optax.sigmoid_binary_cross_entropy(instance_logits, batch.targets["is_instance"]).sum(-1)
        instance_losses *= INSTANCE_LOSS_WEIGHT * trains_instances
        return {
            "count_loss": compute_masked_mean(count_losses.mean(0), batch.valid),
            "instance_loss": compute_masked_mean(instance_losses.mean(0), batch.valid),
            "count_accuracy": compute_masked_mean(count_logits.mean(0).argmax(-1) == count_classes, batch.valid),
        }

    def __call__(self) -> None:
        self.score_candidates(stack_arrays([pad_features(make_zero_features(self.config), word_count=1)]))
        if self.config.adapter_width:
            vectors, scalars = jnp.ones((1, 1, self.config.detector_width)), jnp.ones((1, 1))
            self.adapt_proposals(Proposals(jnp.ones((1, 1, 4)), None, vectors, scalars, scalars))
            self.adapt_queries(vectors)
