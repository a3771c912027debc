"""Slower and more accurate proposals for a bare label, from several views of the image and from crops."""

import functools

import numpy as np
from PIL import Image

from ...structures.boxes import cxcywh_to_xyxy, xyxy_to_cxcywh
from ..owlvit.proposals import score_proposals
from .config import CascadeConfig
from .features import FeatureExtractor, ImageFeatures, TextFeatures
from .views import IMAGE_WINDOW, View, crop_window, fuse_detections, make_view, render_extra_views, update_proposals

MIN_CROP_SCORE_RATIO = 0.4  # a detection with a lower fraction of the best score is not rescored
MAX_CROPS = 4  # for one expression, since each takes a pass of the region encoder
CROP_WEIGHT = 15.0  # converts a crop's cosine to the expression into a term of the log score
CROP_SCALE = 1.25  # the size of a crop, relative to its box
MIN_CROP_ASPECT_RATIO = 0.6  # of a crop's shorter side to its box's longer side
MIN_CROP_SIDE = 32  # in pixels


class LabelSearch:
    """Corrects one image's proposals for each label, as `config.search_tiles` and `config.search_crops` specify."""

    def __init__(
        self, config: CascadeConfig, extractor: FeatureExtractor, image: Image.Image, features: ImageFeatures
    ) -> None:
        """`features` are those of the complete `image`. No network runs until a label is searched."""
        self._config, self._extractor, self._image, self._features = config, extractor, image, features

    @functools.cached_property
    def _views(self) -> list[View]:
        views = [make_view(self._features.proposals, IMAGE_WINDOW)]
        if self._config.search_tiles:
            images, windows = render_extra_views(self._image, self._extractor.detector.input_format.size)
            views += map(make_view, self._extractor.compute_proposals(images), windows, strict=True)
        return views

    def describe_image(self, text: TextFeatures) -> ImageFeatures:
        """Return the image's features, with the proposals corrected for the label `text`."""
        query = text.query_embeddings[-1]
        boxes, scores = fuse_detections(self._views, query)
        crop_count = int(np.count_nonzero(scores[:MAX_CROPS] >= MIN_CROP_SCORE_RATIO * scores[0]))
        if self._config.search_crops and crop_count > 1:
            crops = [crop_window(self._image, _expand_box(box, self._image.size)) for box in boxes[:crop_count]]
            similarities = np.vecdot(self._extractor.embed_images(crops), text.embedding)
            similarities = np.pad(similarities, (0, len(boxes) - crop_count), "median")
            new_scores = scores * np.exp(CROP_WEIGHT * similarities)
            scores = new_scores * scores[0] / new_scores.max()  # the best score, which determines presence, is retained
        proposals = update_proposals(self._views, query, boxes, scores)
        noun_logits = score_proposals(proposals, self._extractor.noun_embeddings)
        return ImageFeatures(proposals, noun_logits, noun_logits.max(1), self._features.color_map)


def _expand_box(box: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Return the window [4] that shows `box` [4] with some context. Both are in fractions of the image."""
    center, size = xyxy_to_cxcywh(box * (image_size * 2)).reshape(2, 2)
    size = np.maximum(CROP_SCALE * size, max(MIN_CROP_ASPECT_RATIO * size.max(), MIN_CROP_SIDE))
    return cxcywh_to_xyxy(np.concatenate([center, size])) / (image_size * 2)
