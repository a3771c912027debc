"""The base class of the vision backbones' Flax modules."""

import abc
from typing import Any

import flax.linen as nn
import jax


class VisionBackbone(nn.Module, abc.ABC):
    """A backbone ignores the options that do not apply to it.

    Attributes:
        config: The backbone's `VisionBackboneConfig`.
        drop_path: The stochastic depth rate of the last block. It rises linearly from 0 at the first block.
        remat: Whether the backward pass recomputes each block's activations.
        has_zero_padding: Whether the input images are padded with zeros, which affects only initialization.
    """

    config: Any
    drop_path: float = 0.0
    remat: bool = False
    has_zero_padding: bool = False

    @abc.abstractmethod
    def __call__(self, pixels: jax.Array) -> list[jax.Array]:
        """Map normalized `pixels` [batch, h, w, 3] to each stage's [batch, h / stride, w / stride, channels]."""

    def embed_patches(self, feature_map: jax.Array) -> jax.Array:
        """Map the last `feature_map` to [batch, h, w, embedding_width], if the config has an `embedding_width`."""
        raise NotImplementedError
