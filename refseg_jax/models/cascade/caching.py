"""Filling the feature caches that cascade trains on, and the segmenter that validates from them."""

import hashlib
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from ...data.feature_cache import FeatureCache
from ...data.records import Example
from ...errors import UserError
from ...io.downloads import fetch_pinned_repositories, format_size
from ...runtime.durations import format_duration
from ...runtime.multihost import log_on_primary
from ..pretrained import Checkpoint
from .adapter_processor import AdapterProcessor
from .cache_keys import hash_image, hash_values
from .caching_runners import CachingDetector, CachingMaskDecoder, CachingRegionEncoder, measure_free_bytes
from .config import CascadeConfig
from .features import FeatureExtractor
from .processor import CascadeProcessor, get_cache_key, normalize_expression
from .segmenter import CascadeSegmenter, make_scorer
from .words import mirror_words, split_words

FEATURE_VERSION = 5  # increase it with any change to the values that `FeatureExtractor` computes
TIMED_IMAGE_COUNT = 9  # the first computed images, whose median duration ignores the compilations


def make_caching_segmenter(config: CascadeConfig, params: Any) -> CascadeSegmenter:
    """Return a segmenter whose frozen networks store their outputs, and reuse those of training."""
    fetch_pinned_repositories(config.frozen_networks)
    return CascadeSegmenter(
        config,
        params,
        detector=CachingDetector(config.detector, stores_images=True),
        region_encoder=CachingRegionEncoder(config.region_encoder, stores_images=True),
        mask_decoder=CachingMaskDecoder(config.mask_decoder, config.mask_image_size),
    )


def cache_features(
    config: CascadeConfig,
    examples_by_image: Iterable[list[Example]],
    image_count: int,
    get_params: Callable[[], Any] | None = None,
) -> CascadeProcessor:
    """Compute the features that the cache lacks, and return a processor that reads them.

    `get_params` returns the model's weights. It is needed if the model has an adapter that the recipe does not train.
    """
    fetch_pinned_repositories(config.frozen_networks)
    progress = CachingProgress(examples_by_image, image_count)
    if config.recipe.train_adapter:
        return _cache_image_features(config, progress)
    return _cache_expression_features(config, progress, get_params() if config.adapter_width and get_params else None)


class CachingProgress:
    """Iterates over each image's examples with a progress bar, and prints an estimate of the remaining time."""

    def __init__(self, examples_by_image: Iterable[list[Example]], image_count: int) -> None:
        self._examples_by_image, self._durations = examples_by_image, list[float]()
        self.remaining_count = image_count

    def __iter__(self) -> Iterator[list[Example]]:
        options: dict[str, Any] = {"leave": False, "unit": " images", "disable": None}
        for examples in tqdm(self._examples_by_image, "Caching features", self.remaining_count, **options):
            self.remaining_count -= 1
            self._start_time = time.perf_counter()
            yield examples

    @property
    def has_computed_images(self) -> bool:
        """Whether `add_computed_image` has been called."""
        return bool(self._durations)

    def add_computed_image(self, cache: FeatureCache) -> None:
        """Record that the current image was missing from `cache`, and has been computed."""
        self._durations.append(time.perf_counter() - self._start_time)
        if len(self._durations) == 1:
            tqdm.write(f"Computing the frozen networks' features into {cache.directory.parent}. A stopped run resumes")
        if len(self._durations) == TIMED_IMAGE_COUNT and self.remaining_count:
            duration = format_duration(self.remaining_count * statistics.median(self._durations))
            tqdm.write(f"The remaining {self.remaining_count:,} images take about {duration}")


def _cache_image_features(config: CascadeConfig, progress: CachingProgress) -> AdapterProcessor:
    """Store each image's and each text's outputs, which the adapter trains on and the rankers' features derive from."""
    detector = CachingDetector(config.detector, stores_images=True)
    region_encoder = CachingRegionEncoder(config.region_encoder, stores_images=True)
    extractor = FeatureExtractor(config, detector=detector, region_encoder=region_encoder)
    for examples in progress:
        image = examples[0].record.open_image()
        is_missing = not all(runner.cache.has_entry(hash_image(image)) for runner in (detector, region_encoder))
        extractor.encode_texts([example.expression for example in examples])
        if is_missing:
            outputs = detector.encode_images([image]), region_encoder.encode_images([image])
            if not progress.has_computed_images:
                image_bytes = sum(array.nbytes for array in jax.tree.leaves(outputs))
                _check_free_space(detector.cache, progress.remaining_count, image_bytes)
            progress.add_computed_image(detector.cache)
    return AdapterProcessor(config, detector.cache)


def _check_free_space(cache: FeatureCache, image_count: int, bytes_per_image: int) -> None:
    free_bytes = measure_free_bytes(cache)
    if image_count * bytes_per_image >= free_bytes:
        raise UserError(
            f"the features of {image_count:,} images need {format_size(image_count * bytes_per_image)}, but "
            f"{cache.directory.parent} has {format_size(free_bytes)} available: set XDG_CACHE_HOME to a directory on a "
            "larger disk, or train on fewer images"
        )


def _cache_expression_features(config: CascadeConfig, progress: CachingProgress, params: Any) -> CascadeProcessor:
    """Store the inputs of the rankers and the verifiers. `params` are the model's, or None if it has no adapter."""
    weights = [Checkpoint(source).compute_fingerprint() for source in (config.detector, config.region_encoder)]
    if config.adapter_width:
        weights += [hashlib.sha256(np.asarray(x).tobytes()).hexdigest() for x in jax.tree.leaves(params["adapter"])]
    sizes = config.candidates, config.instance_candidates, config.detector_width, config.region_width
    cache, extractor = FeatureCache.open(hash_values(FEATURE_VERSION, weights, sizes)[:16]), None
    target_counts: set[int] = set()
    for examples in progress:
        record = examples[0].record
        target_counts.update(len(example.targets) for example in examples)
        expressions = {get_cache_key(record, example.expression, config): example.expression for example in examples}
        missing = {key: expression for key, expression in expressions.items() if not cache.has_entry(key)}
        if not missing:
            continue
        extractor = extractor or _make_extractor(config, params)
        images = extractor.encode_images([record.open_image()])
        texts = extractor.encode_texts(list(missing.values()))
        all_features = extractor.extract_features(images, [0] * len(texts), texts)
        for (key, expression), features in zip(missing.items(), all_features, strict=True):
            if mirrored_words := mirror_words(split_words(normalize_expression(expression, config))):
                features["mirrored_word_embeddings"] = extractor.detector.embed_words(mirrored_words).astype(np.float16)
            cache.write(key, features)
        progress.add_computed_image(cache)
    return _make_processor(config, cache, target_counts)


def _make_extractor(config: CascadeConfig, params: Any) -> FeatureExtractor:
    """Return an extractor that reuses the images' stored outputs, but adds none, since it reads each image once."""
    return FeatureExtractor(
        config,
        detector=CachingDetector(config.detector, stores_images=False),
        region_encoder=CachingRegionEncoder(config.region_encoder, stores_images=False),
        trained_network=make_scorer(config, params) if params else None,
    )


def _make_processor(config: CascadeConfig, cache: FeatureCache, target_counts: set[int]) -> CascadeProcessor:
    """Return a processor that trains only the decisions for which the training set's `target_counts` have examples."""
    trains_presence, trains_plurals = 0 in target_counts, max(target_counts, default=0) > 1
    if not (config.recipe.train_rankers or trains_presence or trains_plurals):
        raise UserError(
            "recipe.train_rankers=False leaves nothing to train, because each expression of data.train has one target"
        )
    if config.verifiers and not trains_presence:
        log_on_primary("data.train has no expression without a target, so presence is not trained")
    if config.verifiers and not trains_plurals:
        log_on_primary("data.train has no expression with several targets, so the choice of instances is not trained")
    return CascadeProcessor(config, cache, trains_presence, trains_plurals)
