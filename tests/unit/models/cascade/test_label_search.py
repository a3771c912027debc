"""The views of an image, their fusion and the search for a label's instances, with a detector of red pixels."""

import types

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from scipy.special import expit, logit

from refseg_jax.models.cascade import views
from refseg_jax.models.cascade.config import CascadeConfig
from refseg_jax.models.cascade.features import ImageFeatures
from refseg_jax.models.cascade.label_search import CROP_WEIGHT, MAX_CROPS, LabelSearch
from refseg_jax.models.owlvit.proposals import Proposals

IMAGE_SIZE, PROPOSAL_COUNT = (200, 100), 10
QUERY = np.ones(1, np.float32)
TEXT = types.SimpleNamespace(query_embeddings=QUERY[None], embedding=QUERY)


def make_proposals(boxes, scores):
    """Return proposals with these `scores` for `QUERY`, padded with empty boxes."""
    padding = PROPOSAL_COUNT - len(scores)
    boxes = np.pad(np.reshape(boxes, (-1, 4)), [(0, padding), (0, 0)])
    logits = np.pad(logit(np.float64(scores)), (0, padding), constant_values=-20)
    return Proposals(boxes, None, logits[:, None], np.zeros(PROPOSAL_COUNT), np.ones(PROPOSAL_COUNT))


def detect_red_objects(image):
    """Return a proposal for each red region that covers at least 0.5% of `image`."""
    labels, _ = ndimage.label(np.asarray(image)[..., 0] > 200)
    boxes = np.reshape([(x.start, y.start, x.stop, y.stop) for y, x in ndimage.find_objects(labels)], (-1, 4))
    boxes = boxes / (image.size * 2)
    boxes = boxes[np.prod(boxes[:, 2:] - boxes[:, :2], axis=1) >= 0.005]
    return make_proposals(boxes, [0.5] * len(boxes))


def search_image(objects, **settings):
    """Return the boxes in pixels and the scores of the proposals that match, for `objects` as a colour by box.

    A crop's similarity to the label falls with the green channel of its central pixel.
    """
    image = Image.new("RGB", IMAGE_SIZE)
    for box, color in objects.items():
        image.paste(color, box)
    extractor = types.SimpleNamespace(
        detector=types.SimpleNamespace(input_format=types.SimpleNamespace(size=IMAGE_SIZE[0])),
        noun_embeddings=QUERY[None],
        compute_proposals=lambda images: list(map(detect_red_objects, images)),
        embed_images=lambda crops: [[-x.getpixel((x.width // 2, x.height // 2))[1] / 2550] for x in crops],
    )
    features = ImageFeatures(detect_red_objects(image), None, None, None)
    corrected = LabelSearch(CascadeConfig(**settings), extractor, image, features).describe_image(TEXT)
    scores = expit(corrected.objectness)  # the label is the only noun
    return corrected.proposals.boxes[scores > 0.01] * (IMAGE_SIZE * 2), scores[scores > 0.01]


def test_tiles_add_a_proposal_for_an_object_that_is_too_small_for_the_complete_image():
    box = (160, 70, 168, 78)
    assert not len(search_image({box: "red"})[0])
    boxes, scores = search_image({box: "red"}, search_tiles=True)
    np.testing.assert_allclose(boxes, [box], atol=1e-3)
    assert 0.1 < scores[0] < 0.5  # two of the three views that contain it miss it


def test_object_that_the_tiles_truncate_keeps_its_one_proposal():
    box = (40, 10, 170, 90)
    boxes, scores = search_image({box: "red"}, search_tiles=True)
    np.testing.assert_allclose([*boxes.ravel(), *scores], [*box, 0.5], atol=1e-3)


def test_crops_lower_the_score_of_a_dissimilar_object():
    boxes = [(20 + 24 * index, 40, 36 + 24 * index, 56) for index in range(MAX_CROPS + 2)]
    objects = dict.fromkeys(boxes, "red") | {boxes[1]: "yellow"}
    expected = np.full(len(boxes), 0.5)
    np.testing.assert_allclose(search_image(objects)[1], expected)
    expected[1] *= np.exp(-0.1 * CROP_WEIGHT)
    np.testing.assert_allclose(search_image(objects, search_crops=True)[1], expected)


def test_fused_score_is_the_weighted_mean_of_the_views_that_contain_the_box():
    box = np.array([0.1, 0.1, 0.3, 0.3])  # its area is SMALL_AREA, so the weights are 0.8 and 0.5
    all_views = [
        views.make_view(make_proposals([box], [0.2]), views.IMAGE_WINDOW),
        views.make_view(make_proposals([box / views.TILE_SIZE], [0.6]), views.TILE_WINDOWS[0]),
        views.make_view(make_proposals([], []), views.TILE_WINDOWS[3]),
    ]
    boxes, scores = views.fuse_detections(all_views, QUERY)
    np.testing.assert_allclose(boxes[0], box)
    assert scores[0] == pytest.approx((0.8 * 0.2 + 0.5 * 0.6) / 1.3)


@pytest.mark.parametrize("size", [(1, 1), (2, 900), (900, 2), (64, 48)])
def test_any_image_and_proposals_give_valid_detections(size):
    rng = np.random.default_rng(size)
    images, windows = views.render_extra_views(Image.new("RGB", size), side=32)
    assert min(min(image.size) for image in images) >= 1
    all_views = []
    for window in [views.IMAGE_WINDOW, *windows]:
        corners = np.sort(rng.uniform(-0.3, 1.3, (PROPOSAL_COUNT, 2, 2)), axis=1)
        all_views.append(views.make_view(make_proposals(corners, rng.random(PROPOSAL_COUNT)), window))
    boxes, scores = views.fuse_detections(all_views, QUERY)
    assert ((boxes[:, :2] >= 0) & (boxes[:, :2] <= boxes[:, 2:]) & (boxes[:, 2:] <= 1)).all()
    assert 1 > scores[0] >= scores[-1] > 0
    assert (np.diff(scores) <= 0).all()
    proposals = views.update_proposals(all_views, QUERY, boxes, scores)
    assert PROPOSAL_COUNT <= len(proposals.boxes) <= PROPOSAL_COUNT + views.MAX_NEW_PROPOSALS
    assert np.isfinite(proposals.logit_shift).all()


def test_slower_settings_omit_those_that_are_set_or_not_scored():
    assert CascadeConfig().get_slower_settings(has_masks=True)["mask_image_size"] == 1024
    assert CascadeConfig(search_tiles=True).get_slower_settings(has_masks=False) == {"search_crops": True}
