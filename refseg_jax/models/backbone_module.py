"""The base class of the models whose backbones can run separately, so that a frozen one's outputs can be cached."""

import abc
from collections.abc import Collection
from typing import TypeGuard

import jax
import jax.numpy as jnp

from ..data.loader import Arrays, Batch
from .custom_code import has_custom_network
from .modules import GroundingModule, TrainableModule


class BackboneModule(GroundingModule):
    """A model whose `encode_image` and `loss` accept its backbones' outputs in place of their inputs.

    `encode_image` must start with `compute_vision_outputs`, and `loss` must use `batch.text_states` if there are any.
    """

    @property
    def first_used_stage(self) -> int:
        """The index of the vision backbone's first feature map that the model reads."""
        return 0

    @property
    def loss_uses_text(self) -> bool:
        """Whether `loss` depends on the text backbone's outputs."""
        return True

    @abc.abstractmethod
    def normalize_pixels(self, images: Arrays) -> jax.Array:
        """Return the vision backbone's input [I, h, w, 3] for the processor's `images`."""

    def apply_vision_backbone(self, images: Arrays) -> Arrays:
        """Return `images` with the vision backbone's outputs, each [I, h, w, c], in place of "pixels".

        Arrays that already have those outputs are returned unchanged.
        """
        if "pixels" not in images:
            return images
        feature_maps = self.vision(self.normalize_pixels(images))
        outputs = {f"stage{stage}": x for stage, x in enumerate(feature_maps) if stage >= self.first_used_stage}
        if self.config.vision.embedding_width:
            outputs["patch_embeddings"] = self.vision.embed_patches(feature_maps[-1])
        return {name: array for name, array in images.items() if name != "pixels"} | outputs

    def compute_vision_outputs(self, images: Arrays) -> tuple[list[jax.Array], jax.Array | None]:
        """Return the feature maps from `first_used_stage` on, and the patch embeddings if texts share their space."""
        outputs = self.apply_vision_backbone(images)
        stages = range(self.first_used_stage, len(self.config.vision.strides))
        patch_embeddings = outputs["patch_embeddings"] if self.config.has_shared_embeddings else None
        return [outputs[f"stage{stage}"] for stage in stages], patch_embeddings

    def encode_text(self, tokens: jax.Array, token_mask: jax.Array, text_states: jax.Array | None) -> jax.Array:
        """Return the states [n, T, width] of `tokens` [n, T], which are computed unless `text_states` has them."""
        return self.text(tokens, token_mask) if text_states is None else text_states

    def apply_text_backbone(self, tokens: jax.Array, token_mask: jax.Array) -> jax.Array:
        """Return the states [..., T, width] of `tokens` [..., T], which are zero where `token_mask` is false."""
        flat_shape = -1, tokens.shape[-1]
        states = self.text(tokens.reshape(flat_shape), token_mask.reshape(flat_shape))
        return jnp.where(token_mask[..., None], states.reshape(*tokens.shape, -1), 0)

    def apply_backbones(self, batch: Batch, names: Collection[str]) -> Batch:
        """Return `batch` with the outputs of the backbones `names`, which are computed unless it has them."""
        if "vision" in names:
            batch = batch._replace(images=self.apply_vision_backbone(batch.images))
        if "text" in names and batch.text_states is None:
            batch = batch._replace(text_states=self.apply_text_backbone(batch.tokens, batch.token_mask))
        return batch


def accepts_backbone_outputs(module: TrainableModule, loss_name: str) -> TypeGuard[BackboneModule]:
    """Return whether the loss `loss_name` of `module` can take them. Custom code may read the pixels themselves."""
    return isinstance(module, BackboneModule) and not loss_name and not has_custom_network(module.config)
