"""The cached outputs of a run's frozen backbones, as the data workers read them."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from .feature_cache import FeatureCache
from .records import Record


@dataclasses.dataclass(frozen=True)
class BackboneCache:
    """The cache of each backbone, or None for a backbone that runs in the training step."""

    images: FeatureCache | None = None
    texts: FeatureCache | None = None
    bytes_per_group: int = 0  # an upper estimate of what the entries add to a batch, for one image and its expressions

    def read_image_arrays(self, record: Record, options: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Return the arrays that replace the processor's for `record`, given its keyword arguments `options`."""
        assert self.images is not None
        return self.images.read(get_image_key(record, options))

    def read_text_states(self, tokens: np.ndarray, token_mask: np.ndarray) -> np.ndarray | None:
        """Return the states [..., T, width] of `tokens` [..., T], zero at padding, or None if texts are not cached."""
        if self.texts is None:
            return None
        keys = (get_text_key(tokens[index][token_mask[index]]) for index in np.ndindex(tokens.shape[:-1]))
        valid_states = np.concatenate([self.texts.read(key)["states"] for key in keys])
        states = np.zeros((*tokens.shape, valid_states.shape[-1]), valid_states.dtype)
        states[token_mask] = valid_states
        return states


def get_image_key(record: Record, options: Mapping[str, Any]) -> str:
    """Return the cache key of the image of `record`, when it is preprocessed with the keyword arguments `options`."""
    return hashlib.sha256(record.content_hash + repr(options).encode()).hexdigest()


def get_text_key(token_ids: np.ndarray) -> str:
    """Return the cache key of the unpadded `token_ids` [length]."""
    return hashlib.sha256(token_ids.astype("<i4").tobytes()).hexdigest()
