"""The base classes of the models' Flax modules. Shapes count I images, K expressions per image and T text tokens."""

import abc
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from ..data.loader import Arrays, Batch
from ..ops.data_parallel import average_over_devices


class TrainableModule(nn.Module, abc.ABC):
    """The interface that the trainer needs. Training supplies the random keys "dropout" and "sampling"."""

    # Glob patterns of the dotted names of the submodules that compute in float32 whatever the model's dtype.
    float32_modules: ClassVar[tuple[str, ...]] = ()

    config: Any
    remat: bool = False  # whether the backward pass recomputes each block's activations

    @abc.abstractmethod
    def loss(self, batch: Batch) -> Arrays:
        """Return the scalars to log, each a mean over the valid expressions of `batch`. Training minimizes "loss"."""

    @abc.abstractmethod
    def __call__(self) -> None:
        """Use every parameter on dummy inputs, so that `init(key)` needs no data."""


class GroundingModule(TrainableModule):
    """A complete network from pixels and tokens to outputs. Its backbones are the submodules `vision` and `text`."""

    @abc.abstractmethod
    def encode_image(self, images: Arrays) -> Any:
        """Compute all that does not depend on the text: the processor's `images` [I, ...] -> a tree of [I, ...]."""

    @abc.abstractmethod
    def ground_expressions(
        self,
        features: Any,
        tokens: jax.Array,
        token_mask: jax.Array,
        max_tokens: int | None,
        boxes: jax.Array | None = None,
    ) -> Arrays:
        """Return the outputs [N, ...] that `Processor.make_prediction` reads, for N pairs of an image and a text.

        Args:
            features: A tree of [N, ...] from `encode_image`.
            tokens: The token ids [N, T].
            token_mask: bool [N, T], false at padding.
            max_tokens: For a model that emits a sequence, its maximum length; None selects the config's.
            boxes: For a model that emits a sequence, the xyxy boxes [N, 4] that start it, in fractions of the image.
        """

    @abc.abstractmethod
    def make_dummy_images(self) -> Arrays:
        """Return the processor's arrays for one black image, with a leading axis of size 1."""

    def __call__(self) -> None:
        features = self.encode_image(self.make_dummy_images())
        self.ground_expressions(features, jnp.zeros((1, 8), int), jnp.ones((1, 8), bool), None)


def flatten_expressions(features: Any, batch: Batch) -> tuple[Any, Batch]:
    """Return `features` [I, ...] and `batch` [I, K, ...] with one row per expression, as [I·K, ...].

    The batch loses its images. Repeating the features, unlike gathering them by index, keeps each on its own device.
    """
    expressions_per_image, row_count = batch.valid.shape[1], batch.valid.size
    features = jax.tree.map(lambda x: jnp.repeat(x, expressions_per_image, axis=0), features)
    return features, jax.tree.map(lambda x: x.reshape(row_count, *x.shape[2:]), batch._replace(images={}))


def compute_masked_mean(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Return the mean of `x` where `mask`, which broadcasts to it, is true; or 0 if it is false everywhere.

    In a training step, the result is scaled so that its average over the devices is the mean over the whole batch.
    """
    mask = jnp.broadcast_to(mask, x.shape)
    count = average_over_devices(mask.sum(dtype=jnp.float32))
    return jnp.where(mask, x, 0).sum() / jnp.where(count > 0, count, 1)


def trace_parameter_shapes(module: nn.Module) -> Any:
    """Return the parameter tree of `module` as `ShapeDtypeStruct`s, without computing any value."""
    return jax.eval_shape(module.init, jax.random.key(0))["params"]
