"""The detector's adapter, on generated proposals."""

import functools

import jax
import numpy as np
import optax
import pytest
from scipy.special import expit

from refseg_jax.data.loader import Batch
from refseg_jax.models.cascade.adapter import SCORE_LOSS_WEIGHT, DetectorAdapter, compute_detection_metrics
from refseg_jax.models.cascade.config import CascadeConfig, CascadeRecipe
from refseg_jax.models.cascade.model import Cascade
from refseg_jax.models.owlvit.proposals import Proposals, score_proposals
from refseg_jax.structures.boxes import compute_iou

WIDTH, PROPOSAL_COUNT = 16, 9
CONFIG = CascadeConfig(detector_width=WIDTH, adapter_width=32, recipe=CascadeRecipe(train_adapter=True))
CENTERS = (np.indices((3, 3)).reshape(2, -1).T + 0.5) / 3
GRID_BOXES = np.hstack([CENTERS - 0.08, CENTERS + 0.08]).astype(np.float32)


def l2_normalize(vectors):
    return np.float32(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


QUERY, OBJECT_EMBEDDING = l2_normalize(np.random.default_rng(0).normal(size=(2, WIDTH)))


def make_images(image_count, seed):
    """Return proposals, of which one in each image is on an object, and the box [images, 4] of that object.

    The proposal has a quarter of the object's area, and an embedding that is unrelated to `QUERY`.
    """
    rng = np.random.default_rng(seed)
    indices = rng.integers(PROPOSAL_COUNT, size=image_count)
    embeddings = rng.normal(size=(image_count, PROPOSAL_COUNT, WIDTH))
    embeddings[np.arange(image_count), indices] += 12 * OBJECT_EMBEDDING
    ones = np.ones((image_count, PROPOSAL_COUNT), np.float32)
    proposals = Proposals(GRID_BOXES * ones[..., None], None, l2_normalize(embeddings), -0.5 * ones, 8 * ones)
    return proposals, GRID_BOXES[indices] + np.float32([-0.08, -0.08, 0.08, 0.08])


def initialize_adapter():
    def call_both(adapter):
        return adapter.adapt_proposals(make_images(1, 0)[0]), adapter.adapt_queries(QUERY)

    return jax.jit(lambda: DetectorAdapter(CONFIG).init(jax.random.key(0), method=call_both))()["params"]


@jax.jit
def apply_adapter(params, proposals):
    def call_both(module):
        return module.adapt_proposals(proposals), module.adapt_queries(QUERY[None])

    return Cascade(CONFIG).apply({"params": {"adapter": params}}, method=call_both)


def test_new_adapter_is_the_identity():
    proposals, _ = make_images(2, seed=0)
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-6)
    jax.tree.map(assert_close, apply_adapter(initialize_adapter(), proposals), (proposals, QUERY[None]))


@pytest.mark.parametrize("seed", range(3))
def test_any_adapter_gives_ordered_corners_and_unit_vectors(seed):
    rng = np.random.default_rng(seed)
    params = jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape)), initialize_adapter())
    proposals, queries = jax.device_get(apply_adapter(params, make_images(2, seed)[0]))
    assert (proposals.boxes[..., 2:] >= proposals.boxes[..., :2] - 1e-6).all()
    np.testing.assert_allclose(np.linalg.norm([*proposals.embeddings[0], *queries], axis=-1), 1, atol=1e-5)


@pytest.mark.parametrize("has_target", [False, True])
def test_score_loss_labels_one_proposal_with_its_iou(has_target):
    proposals, boxes = make_images(1, seed=0)
    targets = {"target_boxes": boxes[None, None], "target_mask": np.full((1, 1, 1), has_target)}
    metrics = jax.jit(compute_detection_metrics)(proposals, QUERY[None, None, None], targets, np.ones((1, 1), bool))
    scores = expit(8 * (proposals.embeddings[0] @ QUERY - 0.5))
    labels = 0.25 * has_target * (compute_iou(GRID_BOXES, boxes) > 0.2)
    losses = -(labels * np.log(scores) + (1 - labels) * np.log1p(-scores)) * (labels - scores) ** 2
    assert metrics["score_loss"] == pytest.approx(SCORE_LOSS_WEIGHT * losses.sum(), rel=1e-3)
    assert (metrics["box_loss"] > 0, metrics["proposal_recall"]) == (has_target, 0)


@pytest.mark.slow
def test_adapter_learns_to_propose_objects_that_the_detector_misses():
    def compute_best_box_ious(params):
        proposals, boxes = make_images(40, seed=1)
        adapted, queries = jax.device_get(apply_adapter(params, proposals))
        images = [jax.tree.map(lambda x, index=index: x[index], adapted) for index in range(len(boxes))]
        return compute_iou(np.array([image.boxes[score_proposals(image, queries).argmax()] for image in images]), boxes)

    proposals, boxes = make_images(64, seed=0)
    targets = {
        "queries": np.tile(QUERY, (64, 1, 1, 1)),
        "target_boxes": boxes[:, None, None],
        "target_mask": np.ones((64, 1, 1), bool),
    }
    images = {name: values for name, values in proposals._asdict().items() if values is not None}
    batch, optimizer = Batch(images, None, None, targets, np.ones((64, 1), bool)), optax.adam(0.01)

    @jax.jit
    def update(params, state):
        def compute_loss(adapter):
            return Cascade(CONFIG).apply({"params": {"adapter": adapter}}, batch, method="loss")["loss"]

        updates, state = optimizer.update(jax.grad(compute_loss)(params), state)
        return optax.apply_updates(params, updates), state

    params = initialize_adapter()
    assert compute_best_box_ious(params).max() < 0.3
    state = optimizer.init(params)
    for _ in range(150):
        params, state = update(params, state)
    assert np.mean(compute_best_box_ious(params) >= 0.7) >= 0.9
