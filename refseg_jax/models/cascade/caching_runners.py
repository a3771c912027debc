"""Cascade's frozen networks with their outputs stored on disk, so that each image and text passes through them once.

They compute in float32 and store float32, so a cached result equals a computed one and serves every device.
"""

import functools
import shutil
from collections.abc import Callable, Sequence
from typing import Any, override

import jax
import numpy as np
from PIL import Image

from ...data.feature_cache import FeatureCache
from ...data.loader import Arrays
from ...ops.attention import KeyValues
from ...structures.masks import Rle
from ..networks.base import flatten_arrays
from ..owlvit.proposals import Proposals, to_proposals
from ..owlvit.runner import OwlVitRunner
from ..pretrained import PretrainedNetwork
from ..sam2.mask_decoder import ImageFeatures, ImageProjections
from ..sam2.runner import BoxPrompt, Sam2Runner
from ..siglip.runner import SiglipRunner
from .cache_keys import hash_image, hash_values

OUTPUT_VERSION = 1  # increase it with any change to what a runner computes from the same weights and inputs
RESERVED_BYTES = 10**9  # with less free space, images are no longer stored, so that checkpoints still fit


def _open_cache(runner: PretrainedNetwork) -> FeatureCache:
    return FeatureCache.open(hash_values(OUTPUT_VERSION, runner.checkpoint.compute_fingerprint(), runner.config)[:16])


def measure_free_bytes(cache: FeatureCache) -> int:
    """Return the space that images may still take on the disk of `cache`."""
    cache.directory.mkdir(parents=True, exist_ok=True)
    return max(shutil.disk_usage(cache.directory).free - RESERVED_BYTES, 0)


def _read_or_compute(cache: FeatureCache, key: str, compute: Callable[[], Arrays], *, stores: bool = True) -> Arrays:
    """Return the entry `key` of `cache`, or else the result of `compute`, which becomes that entry if `stores`."""
    if cache.has_entry(key):
        return cache.read(key)
    arrays = jax.device_get(compute())
    if stores:
        cache.write(key, arrays)
    return arrays


def _encode_each_image(
    cache: FeatureCache, images: Sequence[Image.Image], encode: Callable[[list[Image.Image]], Any], *, stores: bool
) -> Arrays:
    """Return the arrays [images, ...] of the named tuple that `encode` returns, with a cache entry for each image."""
    stores = stores and measure_free_bytes(cache) > 0

    def read_entry(image: Image.Image) -> Arrays:
        return _read_or_compute(cache, hash_image(image), lambda: flatten_arrays(encode([image])), stores=stores)

    entries = list(map(read_entry, images))
    return {name: np.concatenate([entry[name] for entry in entries]) for name in entries[0]}


class CachingDetector(OwlVitRunner):
    """OWL-ViT with a cache. It always stores the embeddings of queries, which are small."""

    def __init__(self, source: str, *, stores_images: bool) -> None:
        """Without `stores_images`, an image's outputs are read if they are in the cache, but are not added to it."""
        super().__init__(source, "float32")
        self.cache, self._stores_images = _open_cache(self), stores_images

    @override
    def encode_images(self, images: Sequence[Image.Image]) -> Proposals:
        """Return the proposals [images, P, ...] without their `features`, which cascade does not read."""
        encode = super().encode_images
        arrays = _encode_each_image(
            self.cache, images, lambda batch: encode(batch)._replace(features=None), stores=self._stores_images
        )
        return to_proposals(arrays)

    @override
    def embed_query_groups(self, groups: Sequence[Sequence[str]]) -> list[np.ndarray]:
        return [self._embed_query_group(texts) for texts in groups]

    def _embed_query_group(self, texts: Sequence[str]) -> np.ndarray:
        embed = super().embed_query_groups
        return _read_or_compute(self.cache, hash_values(*texts), lambda: {"queries": embed([texts])[0]})["queries"]


class CachingRegionEncoder(SiglipRunner):
    """SigLIP with a cache. It always stores the embeddings of texts, which are small."""

    def __init__(self, source: str, *, stores_images: bool) -> None:
        """`stores_images` is as for `CachingDetector`."""
        super().__init__(source, "float32")
        self.cache, self._stores_images = _open_cache(self), stores_images

    @override
    def encode_images(self, images: Sequence[Image.Image]) -> KeyValues:
        return KeyValues(**_encode_each_image(self.cache, images, super().encode_images, stores=self._stores_images))

    @override
    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        return np.concatenate([self._embed_text(text) for text in texts])

    def _embed_text(self, text: str) -> np.ndarray:
        embed = super().embed_texts
        return _read_or_compute(self.cache, hash_values(text), lambda: {"embedding": embed([text])})["embedding"]


class CachingMaskDecoder(Sam2Runner):
    """SAM 2 with a cache of images and of masks. It reads an image's features only for a box that is new."""

    def __init__(self, source: str, image_size: int) -> None:
        super().__init__(source, "float32", image_size)
        self.cache = _open_cache(self)

    @override
    def encode_images(self, images: Sequence[Image.Image]) -> list[tuple[str, Callable[[], ImageFeatures]]]:
        """Return each image's key, and a function that returns its features."""
        keys = map(hash_image, images)
        return [
            (key, functools.cache(functools.partial(self._get_features, key, image)))
            for key, image in zip(keys, images, strict=True)
        ]

    @override
    def segment_boxes(
        self, features: Any, prompts: Sequence[BoxPrompt], box_logit_bias: float = 0.0
    ) -> list[tuple[Rle, float]]:
        return [self._segment_prompt(prompt, box_logit_bias, *features[prompt.image_index]) for prompt in prompts]

    def _get_features(self, key: str, image: Image.Image) -> ImageFeatures:
        encode = super().encode_images
        template: Any = ImageFeatures(0, 0, 0, 0, ImageProjections(0, KeyValues(0, 0)))  # type: ignore[arg-type]
        arrays = _read_or_compute(
            self.cache,
            key,
            lambda: {str(index): x for index, x in enumerate(jax.tree.leaves(encode([image])))},
            stores=measure_free_bytes(self.cache) > 0,
        )
        return jax.tree.unflatten(jax.tree.structure(template), [arrays[str(index)] for index in range(len(arrays))])

    def _segment_prompt(
        self, prompt: BoxPrompt, bias: float, image_key: str, get_features: Callable[[], ImageFeatures]
    ) -> tuple[Rle, float]:
        segment = super().segment_boxes

        def compute_entry() -> Arrays:
            [(rle, predicted_iou)] = segment(get_features(), [prompt._replace(image_index=0)], bias)
            return {
                "counts": np.frombuffer(rle["counts"].encode(), np.uint8),
                "predicted_iou": np.array([predicted_iou]),
            }

        entry = _read_or_compute(self.cache, hash_values(image_key, prompt.box.tolist(), bias), compute_entry)
        rle: Rle = {"size": list(prompt.image_size[::-1]), "counts": entry["counts"].tobytes().decode()}
        return rle, entry["predicted_iou"].item()
