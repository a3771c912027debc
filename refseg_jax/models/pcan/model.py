"""PCAN's top-level module."""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from ...backbones.base import IMAGENET_NORMALIZATION
from ...backbones.registry import build_backbone
from ...data.loader import Arrays, Batch
from ...layers.linear import Conv, Linear
from ...layers.normalization import GroupNorm, LayerNorm
from ...layers.pyramid import SimplePyramid
from ...structures.boxes import cxcywh_to_xyxy
from ..backbone_module import BackboneModule
from ..contrastive.groups import make_instance_groups
from ..modules import compute_masked_mean, flatten_expressions
from ..proposals.head import BoxHead, Proposals, Selector
from ..proposals.loss import compute_row_box_losses, compute_selection_loss
from .config import PcanConfig
from .decoder import Decoder, PresenceHead
from .encoder import Encoder, Memory
from .grids import make_valid_mask
from .loss import compute_detection_loss
from .mask_head import FeaturePyramid, MaskHead, MaskPrior


class Features(NamedTuple):
    """The output of `Pcan.encode_image`."""

    levels: list[jax.Array]  # the transformer's levels, each [images, h, w, width]
    first_lateral: jax.Array  # [images, h, w, fpn_width]: the backbone's first stage, which only the masks use
    valid_ratio: jax.Array  # [images, 2]: the image's width and height, in fractions of the padded size
    proposals: Proposals | None = None  # those of the backbone's last stage, if there is a proposal head


class Neck(nn.Module):
    """Projects the backbone's stages to a common width, and adds one coarser level."""

    config: PcanConfig

    @nn.compact
    def __call__(self, feature_maps: list[jax.Array], valid_ratio: jax.Array) -> Features:
        """Convert the backbone's `feature_maps`, each [images, h, w, any width]."""
        config = self.config
        if config.vision.needs_pyramid:
            widths = [config.fpn_width] + [config.width] * (len(config.pyramid_strides) - 1)
            pyramid = SimplePyramid(config.vision.strides[0], config.pyramid_strides, widths, name="pyramid")
            feature_maps = pyramid(feature_maps[0])
        if config.vision.needs_output_norm:
            feature_maps = [LayerNorm(name=f"stage_norm{stage}")(x) for stage, x in enumerate(feature_maps)]
        levels = [Linear(config.width, name=f"projection{index}")(x) for index, x in enumerate(feature_maps[1:])]
        levels.append(Conv(config.width, 3, stride=2, name="coarsest")(feature_maps[-1]))
        levels = [GroupNorm(config.width // 8, name=f"norm{index}")(x) for index, x in enumerate(levels)]
        return Features(levels, Linear(config.fpn_width, name="lateral")(feature_maps[0]), valid_ratio)


class Pcan(BackboneModule):
    """Two backbones, a deformable encoder and decoder, and a dynamic mask head."""

    float32_modules: ClassVar = (
        "encoder.layer*.attention.offset_head",
        "decoder.layer*.cross_attention.offset_head",
        "decoder.box*_head",
        "decoder.class*_head",
        "pyramid.reduction_head",
        "masks.controller_head",
        "presence.head",
        "box_head.head",
        "selector",
    )

    config: PcanConfig

    def setup(self) -> None:
        config = self.config
        self.vision = build_backbone(
            config.vision, drop_path=config.recipe.vision_drop_path, remat=self.remat, has_zero_padding=True
        )
        self.text = build_backbone(config.text, dropout=config.recipe.dropout, remat=self.remat)
        self.neck = Neck(config)
        self.encoder = Encoder(config, self.remat)
        self.decoder = Decoder(config, self.remat)
        self.pyramid = FeaturePyramid(config)
        self.masks = MaskHead(config)
        self.presence = PresenceHead(config)
        self.box_head = BoxHead(config.proposals)
        self.selector = Selector(config.proposals)
        self.mask_prior = MaskPrior(config)

    def make_dummy_images(self) -> Arrays:
        """Return a batch of one blank preprocessed image, for tracing the parameter shapes."""
        side = self.config.padded_size
        sizes = {"size": jnp.full((1, 2), side)} if self.config.keep_aspect_ratio else {}
        return {"pixels": jnp.zeros((1, side, side, 3), jnp.uint8)} | sizes

    def normalize_pixels(self, images: Arrays) -> jax.Array:
        valid_ratio = self._get_valid_ratio(images)
        valid_mask = make_valid_mask(images["pixels"].shape[1:3], self.config.padded_size, valid_ratio)[..., None]
        normalization = self.config.vision.get_pixel_normalization(preferred=IMAGENET_NORMALIZATION)
        return jnp.where(valid_mask, normalization.apply(images["pixels"]), 0)

    @nn.nowrap
    def _get_valid_ratio(self, images: Arrays) -> jax.Array:
        if self.config.keep_aspect_ratio:
            return images["size"] / self.config.padded_size
        return jnp.ones((len(next(iter(images.values()))), 2))

    def encode_image(self, images: Arrays) -> Features:
        """Encode "pixels", uint8 [images, *canvas size, 3], whose unpadded "size" is [images, 2]."""
        config, valid_ratio = self.config, self._get_valid_ratio(images)
        feature_maps, patch_embeddings = self.compute_vision_outputs(images)
        features = self.neck(feature_maps, valid_ratio)
        if not config.proposals.layers:
            return features
        image_extent = valid_ratio * (config.padded_size / config.vision.strides[-1])
        return features._replace(proposals=self.box_head(feature_maps[-1], patch_embeddings, image_extent))

    def fuse_modalities(
        self, features: Features, tokens: jax.Array, token_mask: jax.Array, text_states: jax.Array | None = None
    ) -> tuple[Memory, jax.Array]:
        """Return the encoder's output for `features` and `tokens` [n, T], and the input of the mask head."""
        text_states = self.encode_text(tokens, token_mask, text_states)
        memory = self.encoder(features.levels, features.valid_ratio, text_states, token_mask)
        if features.proposals is not None:
            selection = self.selector(features.proposals, text_states, token_mask)
            memory = memory._replace(proposals=features.proposals, selection=selection)
        return memory, self.pyramid(memory, features.first_lateral)

    def predict_masks(self, memory: Memory, mask_features: jax.Array, states: jax.Array, boxes: jax.Array) -> jax.Array:
        """Return the mask logits [n, q, h, w] of queries with `states` [n, q, width] and cxcywh `boxes` [n, q, 4]."""
        logits = self.masks(mask_features, memory.valid_ratio, states, boxes)
        if memory.proposals is None:
            return logits
        return logits + self.mask_prior(memory.proposals, memory.valid_ratio, boxes, logits.shape[2:])

    def ground_expressions(
        self,
        features: Features,
        tokens: jax.Array,
        token_mask: jax.Array,
        max_tokens: int | None,
        boxes: jax.Array | None = None,
    ) -> Arrays:
        """Return the outputs of the `max_instances` best queries, best first. `max_tokens` and `boxes` do not apply.

        Returns:
            The xyxy "box" [n, max_instances, 4] in fractions of the image, the "mask" logits [n, max_instances, h, w],
            the "score" [n, max_instances] and, with a presence head, the probability "presence" [n].
        """
        memory, mask_features = self.fuse_modalities(features, tokens, token_mask)
        queries = self.decoder(memory)
        best_logits, best_indices = jax.lax.top_k(queries.logits[:, -1], self.config.max_instances)
        best_states, best_boxes = (
            jnp.take_along_axis(x[:, -1], best_indices[..., None], axis=1) for x in (queries.states, queries.boxes)
        )
        outputs = {
            "box": cxcywh_to_xyxy(best_boxes),
            "mask": self.predict_masks(memory, mask_features, best_states, best_boxes),
            "score": nn.sigmoid(best_logits),
        }
        if self.config.presence_head:
            outputs["presence"] = nn.sigmoid(self.presence(queries))
        return outputs

    def loss(self, batch: Batch) -> Arrays:
        config, recipe = self.config, self.config.recipe
        image_features, image_targets = self.encode_image(batch.images), batch.targets
        features, batch = flatten_expressions(image_features, batch)
        memory, mask_features = self.fuse_modalities(features, batch.tokens, batch.token_mask, batch.text_states)
        groups = None
        if recipe.contrast.groups:
            groups = make_instance_groups(self.make_rng("sampling"), batch.targets, recipe.contrast)

        def predict_masks(states: jax.Array, boxes: jax.Array) -> jax.Array:
            return self.predict_masks(memory, mask_features, states, boxes).reshape(*states.shape[:2], -1)

        queries = self.decoder(memory, groups)
        mask_side = config.padded_size // config.mask_stride
        valid_mask = make_valid_mask(mask_features.shape[2:], mask_side, memory.valid_ratio)
        losses = compute_detection_loss(queries, groups, predict_masks, batch.targets, valid_mask, recipe)
        if image_features.proposals and memory.proposals and memory.selection:
            selection_losses = compute_selection_loss(memory.proposals, memory.selection, batch.targets["box"])
            box_losses = compute_row_box_losses(image_features.proposals, image_targets["objects"])
            losses["loss_proposals"] = config.proposals.weight * box_losses
            losses["loss_selection"] = config.proposals.weight * selection_losses
        if config.presence_head:
            is_present = batch.targets["is_target"][:, 0]
            cross_entropy = optax.sigmoid_binary_cross_entropy(self.presence(queries), is_present)
            losses["loss_presence"] = recipe.presence_weight * cross_entropy
        losses = {"loss": sum(losses.values()), **losses}
        return {name: compute_masked_mean(loss, batch.valid) for name, loss in losses.items()}
