"""Tracking, on proposals whose objects are known."""

import numpy as np
import pytest

from refseg_jax.models.cascade import candidates, tracking
from refseg_jax.models.cascade.answers import Answer
from refseg_jax.models.cascade.features import ImageFeatures, TextFeatures
from refseg_jax.models.owlvit.model import Proposals

DOG, CAT, BACKGROUND = np.eye(3)
TEXT = TextFeatures(None, None, DOG[None], None)
COLOR_MAP = np.zeros((candidates.COLOR_GRID_SIZE**2, candidates.COLOR_CHANNELS))


def track_objects(tracker, objects, chosen_index, presence=0.9):
    """Return the x of the tracked box's centre, or None. `objects` are tuples of x, y and an embedding."""
    objects = [*objects, (0.5, 0.9, BACKGROUND)]
    boxes = np.array([[x - 0.1, y - 0.1, x + 0.1, y + 0.1] for x, y, _ in objects])
    embeddings = np.array([embedding for _, _, embedding in objects])
    proposals = Proposals(boxes, None, embeddings, np.full(len(boxes), -1.0), np.full(len(boxes), 6.0))
    noun_logits = 6 * (embeddings[:, :2] - 1)
    image = ImageFeatures(proposals, noun_logits, noun_logits.max(1), COLOR_MAP)
    answer = tracker.track_frame(image, TEXT, Answer(boxes[[chosen_index]], np.ones(1), None, presence, presence > 0.3))
    return answer.boxes[0, ::2].mean() if answer.found else None


@pytest.mark.parametrize("seed", range(5))
def test_target_is_followed_through_an_occlusion_by_an_identical_object(seed):
    tracker, rng = tracking.ObjectTracker(0.3), np.random.default_rng(seed)
    for index, x in enumerate(np.linspace(0.1, 0.9, 20)):
        objects = [(x + rng.normal(0, 0.003), 0.5, DOG), (1 - x, 0.5, DOG)]
        actual = track_objects(tracker, objects, chosen_index=rng.integers(2) if index else 0)
        if abs(x - 0.5) > 0.1:
            assert actual == pytest.approx(objects[0][0])


def test_distractor_does_not_replace_a_target_that_is_out_of_view():
    tracker, distractor = tracking.ObjectTracker(0.3), (0.5, 0.5, DOG)
    assert track_objects(tracker, [distractor], 0, presence=0.1) is None
    assert track_objects(tracker, [(0.2, 0.5, DOG), distractor], 0) == pytest.approx(0.2)
    assert {track_objects(tracker, [distractor], 0) for _ in range(50)} == {None}
    assert track_objects(tracker, [(0.9, 0.2, DOG), distractor], 0) == pytest.approx(0.9)


@pytest.mark.parametrize(
    ("embedding", "position"), [(DOG, (0.6, 0.5)), (np.array([0.96, 0.28, 0]), (0.9, 0.1))], ids=["identical", "moved"]
)
def test_distractor_does_not_replace_the_target_after_a_long_gap(embedding, position):
    tracker, target = tracking.ObjectTracker(0.3), (0.2, 0.5, DOG)
    track_objects(tracker, [target, (0.6, 0.5, embedding)], 0)
    for _ in range(2 * tracking.MAX_MISSED_FRAMES):
        track_objects(tracker, [], 0, presence=0.0)
    distractor = (*position, embedding)
    assert {track_objects(tracker, [distractor], 0) for _ in range(10)} == {None}
    assert track_objects(tracker, [target, distractor], 0) == pytest.approx(0.2)


def test_a_far_better_match_replaces_a_wrong_target():
    tracker, cat = tracking.ObjectTracker(0.3), (0.2, 0.5, CAT)
    track_objects(tracker, [cat], 0)
    positions = [track_objects(tracker, [cat, (0.8, 0.5, DOG)], 1) for _ in range(4)]
    assert positions == pytest.approx([0.2, 0.2, 0.8, 0.8])


def test_target_is_not_found_once_its_presence_stays_low():
    tracker, cat = tracking.ObjectTracker(0.3), (0.2, 0.5, CAT)
    positions = [track_objects(tracker, [cat], 0, presence) for presence in [0.4, *[0.0] * 9]]
    assert (positions[1], positions[-1]) == (pytest.approx(0.2), None)


def test_track_count_is_bounded(monkeypatch):
    monkeypatch.setattr(tracking, "MAX_COST", 0.01)  # so that a distractor starts a new track in each frame
    tracker, rng = tracking.ObjectTracker(0.3), np.random.default_rng(0)
    for _ in range(3 * tracking.MAX_MISSED_FRAMES):
        distractor = (*rng.uniform(0.5, 0.9, 2), DOG)
        track_objects(tracker, [(0.2, 0.5, DOG), distractor], 0)
    assert len(tracker._tracks) == tracking.MAX_MISSED_FRAMES + tracking.MAX_LOST_DISTRACTORS + 2
