"""Views of an image at several scales, and the fusion of their detections, in NumPy.

Boxes and windows are corners in fractions of the image. V counts views, P proposals and N fused detections.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy.special import expit, logit

from ...structures.boxes import compute_area, compute_iou, compute_overlap
from ..networks.base import map_arrays
from ..owlvit.proposals import Proposals, score_proposals
from .instances import MATCH_IOU, suppress_overlaps

IMAGE_WINDOW = np.array([0.0, 0.0, 1.0, 1.0])
TILE_SIZE = 0.6  # of the image's width and height, so that adjacent tiles overlap
TILE_WINDOWS = np.array([(x, y, x + TILE_SIZE, y + TILE_SIZE) for y in (0, 1 - TILE_SIZE) for x in (0, 1 - TILE_SIZE)])
PADDING_COLOR = 128, 128, 128
EDGE_MARGIN = 0.015  # a box within this fraction of a tile's inner edge is truncated by it
MIN_COVERAGE = 0.97  # a view that contains this fraction of a box votes on it
DETECTIONS_PER_VIEW = 60
SMALL_AREA = 0.04  # below this fraction of the image, the tiles' votes outweigh that of the complete image
MIN_IMAGE_WEIGHT = 0.3
MAX_DETECTION_IOU = 0.6  # of two fused detections that overlap more, the weaker is a duplicate
MAX_NEW_PROPOSALS = 20  # for the detections that match no proposal of the complete image


class View(NamedTuple):
    """The detector's outputs for one window of an image."""

    window: np.ndarray  # [4]
    proposals: Proposals  # [P, ...], with the boxes in fractions of the image
    is_truncated: np.ndarray  # bool [P]: whether the box touches an edge of `window` that is inside the image


def crop_window(image: Image.Image, window: np.ndarray) -> Image.Image:
    """Return the pixels of `image` inside `window` [4], of which there is at least one."""
    corners = np.round(window.clip(0, 1).reshape(2, 2) * image.size).astype(int)
    start = np.minimum(corners[0], np.subtract(image.size, 1))
    return image.crop((*start.tolist(), *np.maximum(corners[1], start + 1).tolist()))


def render_extra_views(image: Image.Image, side: int) -> tuple[list[Image.Image], np.ndarray]:
    """Return the views besides `image` itself, and their windows [V - 1, 4].

    They are four tiles, and the undistorted image in the top left corner of a square of `side` pixels.
    """
    width, height = (max(round(length * side / max(image.size)), 1) for length in image.size)
    square = Image.new("RGB", (side, side), PADDING_COLOR)
    square.paste(image.resize((width, height), Image.Resampling.BICUBIC))
    tiles = [crop_window(image, window) for window in TILE_WINDOWS]
    return [*tiles, square], np.vstack([TILE_WINDOWS, [0, 0, side / width, side / height]])


def make_view(proposals: Proposals, window: np.ndarray) -> View:
    """Return the view of `window` [4] with `proposals` [P, ...], whose boxes are in fractions of that window."""
    boxes = proposals.boxes.clip(0, 1)
    is_inner_edge = (window > 0) & (window < 1)
    is_truncated = ((np.abs(boxes - IMAGE_WINDOW) < EDGE_MARGIN) & is_inner_edge).any(1)
    boxes = np.tile(window[:2], 2) + boxes * np.tile(window[2:] - window[:2], 2)
    return View(window, proposals._replace(boxes=boxes.clip(0, 1).astype(np.float32)), is_truncated)


def fuse_detections(views: Sequence[View], query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes [N, 4] and the positive scores [N] of `query` [width], best first.

    Each view that contains a detection votes with its best match, or with 0 if it has none. The box and the score are
    weighted means of those votes. The first of `views` is the complete image.
    """
    view_boxes, view_scores = map(np.stack, zip(*(_detect_objects(view, query) for view in views), strict=True))
    boxes = view_boxes.reshape(-1, 4)[np.argsort(-view_scores.ravel(), kind="stable")[: 2 * DETECTIONS_PER_VIEW]]
    ious = compute_iou(boxes[:, None, None], view_boxes)
    matches = np.where(ious > MATCH_IOU, ious * view_scores, 0)  # [N, V, detections]
    votes, voted_boxes = matches.max(2), view_boxes[np.arange(len(views)), matches.argmax(2)]

    areas = compute_area(boxes)[:, None]
    intersections, _ = compute_overlap(boxes[:, None], np.stack([view.window for view in views]))
    is_voter = ((intersections >= MIN_COVERAGE * areas) | (votes > 0))[:, 1:]
    smallness = SMALL_AREA / (SMALL_AREA + areas)
    extra_weights = is_voter * smallness / np.sqrt(is_voter.sum(1, keepdims=True).clip(1))
    weights = np.hstack([MIN_IMAGE_WEIGHT + 1 - smallness, extra_weights])
    weighted_votes = weights * votes + 1e-12  # an empty box matches nothing, not even itself
    boxes = (weighted_votes[..., None] * voted_boxes).sum(1) / weighted_votes.sum(1, keepdims=True)
    scores = weighted_votes.sum(1) / weights.sum(1)
    order = np.argsort(-scores, kind="stable")
    order = order[suppress_overlaps(boxes[order], MAX_DETECTION_IOU)]
    return boxes[order].clip(0, 1), scores[order]


def update_proposals(views: Sequence[View], query: np.ndarray, boxes: np.ndarray, scores: np.ndarray) -> Proposals:
    """Return the complete image's proposals, with the fused detections `boxes` [N, 4] and `scores` [N] of `query`.

    The logits of all proposals on a detection shift equally, so that the best of them has its score. That one also
    takes the detection's box if it is small. A detection without a proposal adds one from another view.
    """
    pool = map_arrays(lambda *arrays: np.concatenate(arrays), *(view.proposals for view in views))
    logits, image_count = score_proposals(pool, query[None])[:, 0], len(views[0].proposals.boxes)
    ious = compute_iou(pool.boxes[:, None], boxes)
    owners = np.where(ious.max(1) > MATCH_IOU, ious.argmax(1), -1)[:image_count]
    new_boxes, new_shifts, added_indices = pool.boxes.copy(), pool.logit_shift.copy(), list[int]()
    for index, (box, new_logit) in enumerate(zip(boxes, logit(scores.clip(1e-9, 1 - 1e-9)), strict=True)):
        members = np.flatnonzero(owners == index)
        if not len(members):
            qualities = (expit(logits) * ious[:, index] ** 2)[image_count:]
            if len(added_indices) == MAX_NEW_PROPOSALS or not qualities.any():
                continue
            members = image_count + qualities.argmax(keepdims=True)
            if members[0] in added_indices:
                continue
            added_indices.append(members[0])
        best = members[logits[members].argmax()]
        new_shifts[members] += (new_logit - logits[best]) / pool.logit_scale[members].clip(1e-6)
        if best >= image_count or compute_area(box) < SMALL_AREA:
            new_boxes[best] = box
    indices = [*range(image_count), *added_indices]
    return map_arrays(lambda array: array[indices], pool._replace(boxes=new_boxes, logit_shift=new_shifts))


def _detect_objects(view: View, query: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the boxes and the scores of the best matches of `query` in `view`. A truncated box has a score of 0."""
    scores = expit(score_proposals(view.proposals, query[None])[:, 0].astype(np.float64)) * ~view.is_truncated
    indices = np.argsort(-scores, kind="stable")[:DETECTIONS_PER_VIEW]
    return view.proposals.boxes[indices], scores[indices]
