"""Running the frozen networks to get the inputs of the rankers and the verifiers."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from ...data.loader import Arrays
from ...errors import UserError
from ...io.downloads import fetch_pinned_repositories
from ...structures.boxes import compute_area
from ..base import TokenCounter
from ..owlvit.proposals import Proposals, score_proposals, to_proposals
from ..owlvit.runner import OwlVitRunner
from ..pretrained import FrozenNetwork, resolve_source
from ..siglip.processor import load_tokenizer
from ..siglip.runner import SiglipRunner
from . import candidates
from .config import CascadeConfig
from .grammar import Subject, parse_subject
from .instances import describe_instances
from .nouns import COMMON_NOUNS
from .processor import cast_features, list_distinct_queries, normalize_expression
from .words import split_words


def load_text_tokenizer(config: CascadeConfig) -> TokenCounter:
    """Return the region encoder's tokenizer, which limits the length of an expression."""
    fetch_pinned_repositories(config.frozen_networks)  # back to back, since all are needed soon
    return load_tokenizer(resolve_source(config.region_encoder))


class ImageFeatures(NamedTuple):
    """All that is known on the host about one image, which does not depend on the expression."""

    proposals: Proposals  # with the boxes clipped to the image, and without `features`
    noun_logits: np.ndarray  # [P, nouns], for `COMMON_NOUNS`
    objectness: np.ndarray  # [P]: the best of each proposal's `noun_logits`
    color_map: np.ndarray  # [patches, channels]


class ImageBatch(NamedTuple):
    """The features of the images that were encoded together."""

    images: list[ImageFeatures]
    patches: Any  # the region encoder's, on the device


class TextFeatures(NamedTuple):
    """All that does not depend on the image."""

    subject: Subject
    word_embeddings: np.ndarray  # [words, detector width]
    query_embeddings: np.ndarray  # [2 + 2·words, detector width]: those of `make_queries`, then the subject's
    embedding: np.ndarray  # [region width], of unit length


class FeatureExtractor:
    """Computes the input features with the frozen detector and region encoder."""

    def __init__(
        self,
        config: CascadeConfig,
        dtype: str | None = None,
        *,
        detector: OwlVitRunner | None = None,
        region_encoder: SiglipRunner | None = None,
        trained_network: FrozenNetwork | None = None,
    ) -> None:
        """A frozen network that is not given is loaded in `dtype`. `trained_network` supplies the adapter, if any."""
        self._config = config
        self._adapter = trained_network if config.adapter_width else None
        self.detector = detector or OwlVitRunner(config.detector, dtype)
        self.region_encoder = region_encoder or SiglipRunner(config.region_encoder, dtype)
        actual_widths = {
            "detector_width": self.detector.config.text.width,
            "region_width": self.region_encoder.config.vision.width,
        }
        for key, actual in actual_widths.items():
            if getattr(config, key) != actual:
                raise UserError(f"model.{key} is {getattr(config, key)}, but that network's width is {actual}")
        proposal_count = self.detector.config.vision.grid_size**2
        if config.verifiers and config.instance_candidates > proposal_count:
            raise UserError(
                f"model.instance_candidates is {config.instance_candidates}, "
                f"but the detector proposes only {proposal_count} boxes"
            )
        self.noun_embeddings = self._adapt_queries(self.detector.embed_queries(COMMON_NOUNS))

    def to_device(self, device: Any) -> Self:
        """Return a copy whose networks are on `device`."""
        replica = copy.copy(self)
        replica.detector = self.detector.to_device(device)
        replica.region_encoder = self.region_encoder.to_device(device)
        replica._adapter = self._adapter and self._adapter.to_device(device)
        return replica

    def encode_images(self, images: Sequence[Image.Image]) -> ImageBatch:
        """Encode RGB `images`, of which there are at most as many as the largest of `image_batch_sizes`."""
        device_proposals = self._start_detector(images)
        device_noun_logits = self.detector.apply("score_queries", device_proposals, self.noun_embeddings)
        patches = self.region_encoder.encode_images(images)
        color_maps = [candidates.compute_color_map(image) for image in images]  # while the device is busy
        all_proposals = self.detector.fetch_proposals(device_proposals)
        outputs = zip(all_proposals, np.asarray(device_noun_logits), color_maps, strict=False)
        features = [
            ImageFeatures(proposals._replace(boxes=proposals.boxes.clip(0, 1)), logits, logits.max(1), color_map)
            for proposals, logits, color_map in outputs
        ]
        return ImageBatch(features, patches)

    def compute_proposals(self, images: Sequence[Image.Image]) -> list[Proposals]:
        """Return the adapted proposals [P, ...] of any number of RGB `images`, with boxes that are not clipped."""
        proposals = []
        for batch in itertools.batched(images, self.detector.image_batch_sizes[-1], strict=False):
            proposals += self.detector.fetch_proposals(self._start_detector(batch))[: len(batch)]
        return proposals

    def embed_images(self, images: Sequence[Image.Image]) -> np.ndarray:
        """Return the region encoder's unit vectors [images, region width] of at least one RGB image."""
        # An export has a graph only for the number of regions that `extract_features` embeds.
        region_count = self._config.candidates * len(candidates.BOX_WINDOWS) + 1
        encoder, embeddings = self.region_encoder, []
        for batch in itertools.batched(images, encoder.image_batch_sizes[-1], strict=False):
            patch_weights = np.ones((len(batch), region_count, encoder.config.vision.grid_size**2), np.float32)
            embeddings.append(encoder.embed_regions(encoder.encode_images(batch), range(len(batch)), patch_weights))
        return _l2_normalize(np.concatenate(embeddings)[:, -1])

    def encode_texts(self, expressions: Sequence[str]) -> list[TextFeatures]:
        """Return the features of each of `expressions`, of which there is at least one."""
        subjects = [parse_subject(split_words(expression)) for expression in expressions]
        queries = [list_distinct_queries(expression, self._config) for expression in expressions]
        expressions = [normalize_expression(expression, self._config) for expression in expressions]
        word_lists = [split_words(expression) for expression in expressions]
        query_embeddings = map(self._adapt_queries, self.detector.embed_query_groups([texts for texts, _ in queries]))
        embeddings = self.region_encoder.embed_texts([" ".join(expression.split()) for expression in expressions])
        return [
            TextFeatures(subject, self.detector.embed_words(words), distinct[indices], _l2_normalize(embedding))
            for subject, words, distinct, (_, indices), embedding in zip(
                subjects, word_lists, query_embeddings, queries, embeddings, strict=True
            )
        ]

    def extract_features(
        self, batch: ImageBatch, image_indices: Sequence[int], texts: Sequence[TextFeatures]
    ) -> list[Arrays]:
        """Return the arrays that `get_feature_shapes` lists, for each of `texts` in its image of `batch`."""
        rows = []
        for index, text in zip(image_indices, texts, strict=True):
            image = batch.images[index]
            logits = score_proposals(image.proposals, text.query_embeddings)
            rows.append(
                _extract_ranker_features(image, text, logits[:, :-1], self._config.candidates)
                | _extract_verifier_features(image, text, logits, self._config.instance_candidates)
            )
        grid_size = self.region_encoder.config.vision.grid_size
        windows = np.stack([candidates.compute_window_weights(row["boxes"], grid_size) for row in rows])
        patch_weights = windows.reshape(len(rows), -1, grid_size**2)
        patch_weights = np.pad(patch_weights, [(0, 0), (0, 1), (0, 0)], constant_values=1)  # the complete image is last
        all_regions = _l2_normalize(self.region_encoder.embed_regions(batch.patches, image_indices, patch_weights))
        for row, regions, text in zip(rows, all_regions, texts, strict=True):
            similarities = np.vecdot(regions, text.embedding)
            row["region_similarities"] = similarities[:-1].reshape(windows.shape[1:3])
            row["image_similarity"] = similarities[-1:]
            row["region_embeddings"] = regions[: -1 : len(candidates.BOX_WINDOWS)]
        return [cast_features(row) for row in rows]

    def _start_detector(self, images: Sequence[Image.Image]) -> Proposals:
        """Return the adapted proposals [padded batch, P, ...] of `images` on the device."""
        proposals = self.detector.encode_images(images)._replace(features=None)  # so that they are not fetched
        return to_proposals(self._adapter.apply("adapt_proposals", proposals)) if self._adapter else proposals

    def _adapt_queries(self, queries: np.ndarray) -> np.ndarray:
        return self._adapter.apply_rows("adapt_queries", queries) if self._adapter else queries


def _extract_ranker_features(image: ImageFeatures, text: TextFeatures, logits: np.ndarray, count: int) -> Arrays:
    """Select `count` candidates and describe them, from the `logits` [P, Q] of the queries of `make_queries`."""
    proposals = image.proposals
    indices = candidates.select_candidates(proposals.boxes, image.objectness, logits, count)
    boxes = proposals.boxes[indices]
    pooled_logits = candidates.pool_query_logits(proposals.boxes, logits, indices)
    word_logits, bigram_logits = np.split(pooled_logits[:, 1:].swapaxes(0, 1), 2)
    return {
        "word_embeddings": text.word_embeddings,
        "word_logits": np.concatenate([word_logits, bigram_logits], axis=-1),
        "word_best_logits": logits[:, 1 : 1 + len(text.word_embeddings)].max(0),
        "expression_logits": pooled_logits[:, 0],
        "boxes": boxes,
        "objectness": image.objectness[indices],
        "detector_embeddings": proposals.embeddings[indices],
        "colors": candidates.compute_window_weights(boxes, candidates.COLOR_GRID_SIZE) @ image.color_map,
    }


def _extract_verifier_features(image: ImageFeatures, text: TextFeatures, logits: np.ndarray, count: int) -> Arrays:
    """Select `count` instance candidates and describe them, from the `logits` [P, Q] of all queries of `text`."""
    proposals, word_queries = image.proposals, slice(1, 1 + len(text.word_embeddings))
    best_indices = logits[:, word_queries].argmax(0)
    best_matches = [
        image.objectness[best_indices],
        compute_area(proposals.boxes[best_indices]),
        np.vecdot(proposals.embeddings[best_indices], text.query_embeddings[word_queries]),
    ]
    indices = np.argsort(-logits[:, -1], kind="stable")[:count]
    instance_inputs = proposals.boxes, proposals.embeddings, logits[:, [-1, 0]], image.objectness
    return {
        "word_best_matches": np.stack(best_matches, axis=-1),
        "instance_boxes": proposals.boxes[indices],
        "instance_features": describe_instances(*(values[indices] for values in instance_inputs)),
        "number": [text.subject.number],
    }


def _l2_normalize(vectors: np.ndarray) -> np.ndarray:
    vectors = np.asarray(vectors, np.float32)
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
