"""Cascade as a `Segmenter`: propose, rank and verify, segment."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from PIL import Image

from ...data.loader import stack_arrays
from ...io.downloads import fetch_pinned_repositories
from ...structures import masks
from ...structures.prediction import Instance, Prediction
from ...structures.requests import Capabilities, Request, Response, SegmentOptions
from ..networks.loading import make_trained_network
from ..owlvit.runner import OwlVitRunner
from ..pretrained import FrozenNetwork, PretrainedNetwork
from ..resized_images import ResizedImages
from ..sam2.runner import BoxPrompt, Sam2Runner
from ..siglip.runner import SiglipRunner
from .answers import Answer, choose_answer
from .config import CascadeConfig
from .features import FeatureExtractor, ImageBatch, TextFeatures
from .grammar import Number
from .label_search import LabelSearch
from .processor import pad_features
from .tracking import ObjectTracker

SEARCH_PRESENCE_FACTOR = 0.25  # a label is not searched if its presence is below this fraction of the threshold


def make_scorer(config: CascadeConfig, params: Any) -> FrozenNetwork:
    """Return the network of the trained `params`, which always runs in float32."""

    def build_module() -> Any:
        from .model import Cascade  # imports JAX, which an export does not need

        return Cascade(config)

    return FrozenNetwork(make_trained_network(build_module, params, "float32"))


class CascadeSegmenter:
    """Runs each stage on a batch of images, or on all of their expressions or boxes, before the next stage.

    No stage mixes expressions. A CPU computes each one alone, so the others cannot change even its rounding.
    """

    def __init__(
        self,
        config: CascadeConfig,
        params: Any,
        dtype: str | None = None,
        *,
        detector: OwlVitRunner | None = None,
        region_encoder: SiglipRunner | None = None,
        mask_decoder: Sam2Runner | None = None,
    ) -> None:
        """`params` are those of `Cascade`, which always runs in float32. `dtype` is for the frozen networks.

        A frozen network that is not given is loaded from its source in `config`.
        """
        fetch_pinned_repositories(config.frozen_networks)
        self.config = config
        self._scorer = make_scorer(config, params)
        self.extractor = FeatureExtractor(
            config, dtype, detector=detector, region_encoder=region_encoder, trained_network=self._scorer
        )
        self._mask_decoder = mask_decoder or Sam2Runner(config.mask_decoder, dtype, config.mask_image_size)
        self.capabilities = Capabilities(
            "cascade",
            accepts_boxes=config.accepts_boxes,
            tracks_objects=True,
            uses_accelerator=self._scorer.network.prefers_large_batches,
        )

    @property
    def pretrained_networks(self) -> dict[str, PretrainedNetwork]:
        """The frozen networks, each by the field of the config that has its source."""
        return {
            "detector": self.extractor.detector,
            "region_encoder": self.extractor.region_encoder,
            "mask_decoder": self._mask_decoder,
        }

    def to_device(self, device: Any) -> Self:
        """Return a replica with all networks on `device`."""
        replica = copy.copy(self)
        replica.extractor = self.extractor.to_device(device)
        replica._scorer, replica._mask_decoder = self._scorer.to_device(device), self._mask_decoder.to_device(device)
        return replica

    def fits_token_limit(self, expression: str) -> bool:
        """Return whether the region encoder reads `expression` without truncating it."""
        return self.extractor.region_encoder.fits_token_limit(expression)

    def find_unknown_words(self, expression: str) -> list[str]:
        """Return no words, since both tokenizers can spell any word."""
        return []

    def segment[Metadata](
        self, requests: Iterable[Request[Metadata]], options: SegmentOptions
    ) -> Iterator[Response[Metadata]]:
        """Yield one response for each of `requests`, in order."""
        texts: dict[str, TextFeatures] = {}  # of the last batch, since a video or a directory repeats its expressions
        trackers: dict[str, ObjectTracker] | None = {} if options.track else None
        for batch in itertools.batched(requests, self._mask_decoder.image_batch_sizes[-1], strict=False):
            images = [request.image for request in batch]
            has_expressions = any(request.expressions for request in batch)
            if has_expressions and self._mask_decoder.network.prefers_large_batches:  # a CPU has no idle cores
                images = ResizedImages(images, [network.input_format for network in self.pretrained_networks.values()])
            self._update_texts(texts, batch)
            # The mask's score is all that a given box needs, so it always runs the mask decoder.
            needs_masks = options.needs_masks or any(request.boxes is not None for request in batch)
            mask_features = self._mask_decoder.encode_images(images) if has_expressions and needs_masks else None
            answers = self._answer_requests(batch, images, texts, trackers)
            predictions = self._build_predictions(batch, answers, mask_features)
            yield from map(Response, predictions, [request.metadata for request in batch], strict=True)

    def answer_expressions(
        self, images: ImageBatch, image_indices: Sequence[int], texts: Sequence[TextFeatures]
    ) -> list[Answer]:
        """Return the answer to each of `texts` in its image of `images`."""
        rows = self.extractor.extract_features(images, image_indices, texts)
        outputs = self._scorer.apply_rows("score_candidates", stack_arrays([pad_features(row) for row in rows]))
        return [
            choose_answer(row, {name: values[index] for name, values in outputs.items()}, text.subject, self.config)
            for index, (row, text) in enumerate(zip(rows, texts, strict=True))
        ]

    def _answer_requests(
        self,
        batch: Sequence[Request],
        batch_images: Sequence[Image.Image],
        texts: dict[str, TextFeatures],
        trackers: dict[str, ObjectTracker] | None,
    ) -> dict[tuple[int, str], Answer]:
        """Return the answers by request index and expression, except for requests that give their boxes.

        This advances `trackers`, which are by expression.
        """
        expressions = {index: request.expressions for index, request in enumerate(batch) if request.boxes is None}
        keys = list(dict.fromkeys((index, text) for index in expressions for text in expressions[index]))
        if not keys:
            return {}
        images = self.extractor.encode_images(batch_images)
        outputs = self.answer_expressions(images, [index for index, _ in keys], [texts[text] for _, text in keys])
        answers = dict(zip(keys, outputs, strict=True))
        if self.config.search_tiles or self.config.search_crops:
            answers |= self._search_labels(batch_images, images, texts, answers)
        if trackers is not None:
            for (index, expression), answer in answers.items():
                if texts[expression].subject.number in (Number.SINGULAR, Number.UNMARKED):
                    tracker = trackers.setdefault(expression, ObjectTracker(self.config.presence_threshold))
                    answers[index, expression] = tracker.track_frame(images.images[index], texts[expression], answer)
        return answers

    def _search_labels(
        self,
        batch_images: Sequence[Image.Image],
        images: ImageBatch,
        texts: dict[str, TextFeatures],
        answers: dict[tuple[int, str], Answer],
    ) -> dict[tuple[int, str], Answer]:
        """Answer each bare label of `answers` again with a `LabelSearch`, unless it is clearly absent."""
        searches = [
            LabelSearch(self.config, self.extractor, image, features)
            for image, features in zip(batch_images, images.images, strict=True)
        ]
        min_presence, new_answers = SEARCH_PRESENCE_FACTOR * self.config.presence_threshold, {}
        for (index, expression), answer in answers.items():
            text = texts[expression]
            if text.subject.number == Number.LABEL and (answer.presence is None or answer.presence >= min_presence):
                corrected_images = images._replace(images=list(images.images))
                corrected_images.images[index] = searches[index].describe_image(text)
                [new_answers[index, expression]] = self.answer_expressions(corrected_images, [index], [text])
        return new_answers

    def _update_texts(self, texts: dict[str, TextFeatures], batch: Sequence[Request]) -> None:
        """Replace the content of `texts` with the features of the expressions of `batch` that have no given box."""
        expressions = [expression for request in batch if request.boxes is None for expression in request.expressions]
        for expression in texts.keys() - set(expressions):
            del texts[expression]
        if missing := [expression for expression in dict.fromkeys(expressions) if expression not in texts]:
            texts.update(zip(missing, self.extractor.encode_texts(missing), strict=True))

    def _build_predictions(
        self, batch: Sequence[Request], answers: dict[tuple[int, str], Answer], mask_features: Any
    ) -> Iterator[list[Prediction]]:
        """Segment all boxes of `batch`, and yield each request's predictions. Masks are empty without features."""
        prompts = []
        for index, request in enumerate(batch):
            boxes: Any = request.boxes
            if boxes is None:
                scale = request.image.size * 2
                boxes = [box * scale for text in request.expressions for box in answers[index, text].boxes]
            prompts += [BoxPrompt(index, box, request.image.size) for box in boxes]
        if mask_features is None:
            outputs = [(masks.rasterize_polygons([], *prompt.image_size[::-1]), 0.0) for prompt in prompts]
        else:
            outputs = self._mask_decoder.segment_boxes(mask_features, prompts, self.config.mask_logit_bias)

        segments = (Instance(prompt.box, *output) for prompt, output in zip(prompts, outputs, strict=True))
        for index, request in enumerate(batch):
            width, height = request.image.size
            if request.boxes is None:
                yield [_make_prediction(answers[index, text], segments, width, height) for text in request.expressions]
            else:  # there is nothing to rank, so the score is the mask's predicted IoU
                yield [Prediction.from_instances([next(segments)], height, width) for _ in request.boxes]


def _make_prediction(answer: Answer, segments: Iterator[Instance], width: int, height: int) -> Prediction:
    """Return `answer` in pixels. It consumes one of `segments` for each of its boxes."""
    pairs = zip(answer.scores.tolist(), segments, strict=False)
    instances = [Instance(segment.box, segment.rle, score) for score, segment in pairs]
    candidates = answer.candidates._replace(boxes=answer.candidates.boxes * np.array([width, height] * 2))
    return Prediction.from_instances(
        instances, height, width, presence=answer.presence, found=answer.found, candidates=candidates
    )
