"""The verification losses, for given logits."""

import types

import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from refseg_jax.models.cascade.model import Cascade

TARGET_COUNTS = np.array([0, 1, 3])
COUNT_LOGITS = np.random.default_rng(0).normal(size=(1, 3, 3)).astype(np.float32)
INSTANCE_LOGITS = np.zeros((1, 3, 4), np.float32)


def compute_loss(logits, trains_presence, trains_plurals):
    """Return the sum of both losses and the count loss, for a pair of count logits and instance logits."""
    targets = {
        "target_count": TARGET_COUNTS,
        "is_instance": np.arange(4) < TARGET_COUNTS[:, None],
        "trains_presence": np.full(3, trains_presence),
        "trains_plurals": np.full(3, trains_plurals),
    }
    module = types.SimpleNamespace(verify_instances=lambda _: logits)
    batch = types.SimpleNamespace(targets=targets, valid=np.ones(3, bool))
    metrics = Cascade._compute_verification_metrics.__wrapped__(module, batch)
    return metrics["count_loss"] + metrics["instance_loss"], metrics["count_loss"]


def compute_gradients(**flags):
    gradients, _ = jax.jit(jax.grad(lambda x: compute_loss(x, **flags), has_aux=True))((COUNT_LOGITS, INSTANCE_LOGITS))
    return map(np.asarray, gradients)


def test_count_loss_is_the_cross_entropy_of_three_classes():
    _, actual = jax.jit(lambda x: compute_loss(x, True, True))((COUNT_LOGITS, INSTANCE_LOGITS))
    assert actual == pytest.approx(-log_softmax(COUNT_LOGITS[0], -1).diagonal().mean(), abs=1e-5)


@pytest.mark.parametrize("trains_presence", [False, True])
@pytest.mark.parametrize("trains_plurals", [False, True])
def test_only_the_trained_decisions_have_gradients(trains_presence, trains_plurals):
    count_gradients, instance_gradients = compute_gradients(
        trains_presence=trains_presence, trains_plurals=trains_plurals
    )
    assert (count_gradients[..., 0].any(), instance_gradients.any()) == (trains_presence, trains_plurals)
    assert count_gradients.any() == (trains_presence or trains_plurals)
