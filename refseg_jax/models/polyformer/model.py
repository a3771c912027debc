"""PolyFormer's top-level module."""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ...backbones.base import SYMMETRIC_NORMALIZATION
from ...backbones.registry import build_backbone
from ...data.loader import Arrays, Batch
from ...errors import UserError
from ...layers.linear import Linear, Mlp
from ...layers.normalization import LayerNorm
from ...structures.boxes import cxcywh_to_xyxy
from ..backbone_module import BackboneModule
from ..contrastive.groups import compute_alignment_loss, make_groups
from ..modules import compute_masked_mean, flatten_expressions
from ..proposals.head import BoxHead, Proposals, Selector
from ..proposals.loss import compute_row_box_losses, compute_selection_loss
from ..proposals.voting import compute_support, make_membership_maps, vote_boxes
from .blocks import Memory
from .box_frame import crop_features, to_box_frame, to_image_frame
from .config import MAX_POSITIONS, PolyFormerConfig
from .decoder import Decoder
from .decoding import decode_greedily
from .encoder import Encoder
from .loss import compute_sequence_loss
from .refinement import Refiner
from .rings import RingTopology, add_point_noise
from .sequence import BOX_TOKENS, FULL_IMAGE_BOX, POINT, START


class Features(NamedTuple):
    """The output of `PolyFormer.encode_image`."""

    image_tokens: jax.Array  # [images, h, w, width], from the backbone's last stage
    detail: jax.Array | None  # the refiner's high-resolution map [images, h', w', channels], if there is a refiner
    proposals: Proposals | None = None  # those of `image_tokens`, if there is a proposal head


class PolyFormer(BackboneModule):
    """Two backbones, a multimodal encoder, an autoregressive decoder of vertices, and optional heads."""

    float32_modules: ClassVar = (
        "decoder.class_head",
        "decoder.point_head",
        "refiner.move.head",
        "presence_head",
        "box_head.head",
        "selector",
    )

    config: PolyFormerConfig

    def setup(self) -> None:
        config = self.config
        self.vision = build_backbone(config.vision, drop_path=config.recipe.vision_drop_path, remat=self.remat)
        self.vision_norm = LayerNorm()
        self.image_projection = Linear(config.width)
        self.text = build_backbone(config.text, dropout=config.recipe.dropout, remat=self.remat)
        self.encoder = Encoder(config, self.remat)
        self.decoder = Decoder(config, self.remat)
        self.refiner = Refiner(config.refinement)
        self.presence_head = Mlp([config.width, 1])
        self.box_head = BoxHead(config.proposals)
        self.selector = Selector(config.proposals)
        self.membership_projection = Linear(config.width, use_bias=False)

    def make_dummy_images(self) -> Arrays:
        """Return a batch of one blank preprocessed image, for tracing the parameter shapes."""
        return {"pixels": jnp.zeros((1, self.config.image_size, self.config.image_size, 3), jnp.uint8)}

    def normalize_pixels(self, images: Arrays) -> jax.Array:
        return self.config.vision.get_pixel_normalization(preferred=SYMMETRIC_NORMALIZATION).apply(images["pixels"])

    @property
    def first_used_stage(self) -> int:
        return 0 if self.config.refinement.passes else len(self.config.vision.strides) - 1

    @property
    def loss_uses_text(self) -> bool:
        return self.config.recipe.stage != "refinement"

    def encode_image(self, images: Arrays) -> Features:
        """Encode `images["pixels"]`, uint8 [images, image_size, image_size, 3]."""
        feature_maps, patch_embeddings = self.compute_vision_outputs(images)
        detail = self.refiner.detail(feature_maps) if self.config.refinement.passes else None
        proposals = self.box_head(feature_maps[-1], patch_embeddings) if self.config.proposals.layers else None
        return Features(self.image_projection(self.vision_norm(feature_maps[-1])), detail, proposals)

    def crop_to_boxes(self, features: Features, boxes: jax.Array) -> Features:
        """Return the `features` [n, ...] of the objects in the xyxy `boxes` [n, 4], with tokens in the box frame."""
        assert features.proposals is not None
        membership = make_membership_maps(features.proposals, boxes[:, None], features.image_tokens.shape[1:3])
        membership = membership[:, 0, :, :, None]
        image_tokens = features.image_tokens + self.membership_projection(membership)
        detail = None if features.detail is None else self.refiner.add_membership(features.detail, membership)
        return Features(crop_features(image_tokens, boxes, self.config.crop_size), detail)

    def fuse_modalities(
        self, features: Features, tokens: jax.Array, token_mask: jax.Array, text_states: jax.Array | None = None
    ) -> Memory:
        """Run the multimodal encoder on `features` and the text backbone's `text_states` of `tokens` [n, T]."""
        return self.encoder(features.image_tokens, self.encode_text(tokens, token_mask, text_states), token_mask)

    def ground_expressions(
        self,
        features: Features,
        tokens: jax.Array,
        token_mask: jax.Array,
        max_tokens: int | None,
        boxes: jax.Array | None = None,
        *,
        with_attention: bool = False,
    ) -> Arrays:
        """Return the outputs of `decode_greedily`, refined if there is a refiner.

        A presence head adds "presence" [N], and a proposal head adds the probability of its box, "support" [N].
        """
        config = self.config
        max_length = config.max_tokens if max_tokens is None else max_tokens
        if not BOX_TOKENS <= max_length <= MAX_POSITIONS:
            raise UserError(f"max_tokens must be in [{BOX_TOKENS}, {MAX_POSITIONS}], got {max_length}")
        if boxes is not None and not (config.emits_masks and config.box_first):
            raise UserError("this model cannot segment a given box: it was not trained on boxes and polygons together")

        text_states, grid_shape = self.text(tokens, token_mask), features.image_tokens.shape[1:3]
        if (proposals := features.proposals) is not None:
            selection = self.selector(proposals, text_states, token_mask)
            boxes = vote_boxes(proposals, selection.probabilities, 1)[:, 0] if boxes is None else boxes
            features = self.crop_to_boxes(features, boxes)
        memory = self.fuse_modalities(features, tokens, token_mask, text_states)
        if self.is_initializing():  # parameters cannot be created inside the decoding loop
            self.teacher_force(memory, jnp.zeros((1, 1), int), jnp.zeros((1, 1, 2)))
        elif not config.emits_masks:
            max_length = BOX_TOKENS
        first_boxes = boxes if config.box_first and proposals is None else jnp.tile(FULL_IMAGE_BOX, (len(tokens), 1))
        min_lengths = self.get_min_lengths(tokens)
        outputs = decode_greedily(
            self.decoder, memory, max_length, min_lengths, first_boxes, with_attention=with_attention
        )
        if proposals is not None and boxes is not None:
            outputs = to_image_frame(outputs, boxes, grid_shape)
            outputs["support"] = compute_support(proposals, selection.probabilities, boxes[:, None])[:, 0]
        if features.detail is not None and max_length > BOX_TOKENS:
            vertices = self.refiner(features.detail, *_make_refiner_inputs(outputs))[-1]
            outputs["points"] = outputs["points"].at[:, BOX_TOKENS:].set(vertices.clip(0, 1))
        if config.presence_head:
            image_states = memory.image_states if proposals is None else selection.states
            outputs["presence"] = jax.nn.sigmoid(self.compute_presence_logits(image_states))
        return outputs

    def compute_presence_logits(self, image_states: jax.Array) -> jax.Array:
        """Return the logits [n] that an object matches the text: a smooth maximum over `image_states` [n, s, c]."""
        return jax.nn.logsumexp(self.presence_head(image_states)[..., 0], axis=1) - math.log(image_states.shape[1])

    def get_min_lengths(self, tokens: jax.Array) -> jax.Array:
        """Return the number of output tokens [n] that must precede the end token, for each text of `tokens` [n, T]."""
        return jnp.full(len(tokens), self.config.min_tokens)

    def teacher_force(self, memory: Memory, types: jax.Array, points: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Predict each token of `types` [n, length] and `points` [n, length, 2] from the tokens before it.

        Returns:
            The type logits [n, length, 3] and the points [n, length, 2].
        """
        context = self.decoder.make_context(memory, types.shape[1])
        logits, predicted_points, _ = self.decoder(*_shift_right(types, points), context)
        return logits, predicted_points

    def loss(self, batch: Batch) -> Arrays:
        config, recipe = self.config, self.config.recipe
        image_features = self.encode_image(batch.images)
        features, rows = flatten_expressions(image_features, batch)
        has_target = rows.valid & rows.targets["is_present"] if config.learns_absence else rows.valid
        text_states = self.encode_text(rows.tokens, rows.token_mask, rows.text_states)
        proposals, decoder_targets = features.proposals, rows.targets
        boxes = rows.targets["points"][:, :BOX_TOKENS].reshape(-1, 4)
        if proposals is not None:
            features, decoder_targets = self.crop_to_boxes(features, boxes), to_box_frame(rows.targets, boxes)

        losses: Arrays = {"loss": 0.0}

        def add_loss(name: str, weight: float, value: jax.Array) -> None:
            losses[name], losses["loss"] = value, losses["loss"] + weight * value

        if recipe.stage != "refinement":
            memory = self.fuse_modalities(features, rows.tokens, rows.token_mask, text_states)
            losses |= self._compute_decoder_loss(memory, rows._replace(targets=decoder_targets, valid=has_target))
            image_states = memory.image_states
            if proposals is not None and image_features.proposals is not None:
                selection = self.selector(proposals, text_states, rows.token_mask)
                box_errors = compute_row_box_losses(image_features.proposals, batch.targets["objects"])
                add_loss("loss_proposals", config.proposals.weight, compute_masked_mean(box_errors, rows.valid))
                selection_errors = compute_selection_loss(proposals, selection, boxes[:, None])
                add_loss("loss_selection", config.proposals.weight, compute_masked_mean(selection_errors, has_target))
                image_states = selection.states
        if config.learns_absence:
            errors = optax.sigmoid_binary_cross_entropy(self.compute_presence_logits(image_states), has_target)
            add_loss("loss_presence", recipe.presence_weight, compute_masked_mean(errors, rows.valid))
        if features.detail is not None and recipe.stage != "boxes":
            refiner_loss = self.refiner.compute_loss(features.detail, *_make_refiner_inputs(rows.targets), has_target)
            add_loss("loss_refinement", recipe.refinement_weight, refiner_loss)
        return losses

    def _compute_decoder_loss(self, memory: Memory, batch: Batch) -> Arrays:
        """Return the teacher-forced losses.

        With PCAN's auxiliary losses, the boxes of the contrastive groups are appended to the sequence. The attention
        mask makes each of them the prefix of a sequence of its own.
        """
        contrast = self.config.recipe.contrast
        types, points = _shift_right(batch.targets["types"], batch.targets["points"])
        row_count, length = types.shape
        if max_deviation := self.config.recipe.point_noise:
            points = add_point_noise(self.make_rng("sampling"), points, max_deviation)
        if contrast.groups:
            groups = make_groups(self.make_rng("sampling"), batch.targets, contrast)
            corners = cxcywh_to_xyxy(groups.boxes).clip(0, 1).reshape(row_count, -1, 2)
            types = jnp.pad(types, [(0, 0), (0, corners.shape[1])], constant_values=POINT)
            points = jnp.concatenate([points, corners], 1)

        context = self.decoder.make_context(memory, length, prefix_count=contrast.groups * contrast.boxes)
        states, _ = self.decoder.compute_states(types, points, context)
        logits, predicted_points = self.decoder.apply_heads(states[:, :length])
        losses = compute_sequence_loss(logits, predicted_points, batch.targets, batch.valid, self.config)
        if contrast.groups:
            # The state of a box is that of its second corner.
            box_states = states[:, length + 1 :: BOX_TOKENS].reshape(*groups.slot_mask.shape, -1)
            alignment = compute_alignment_loss(states[:, 0], box_states, groups.slot_mask, contrast.temperature)
            losses["loss_alignment"] = compute_masked_mean(alignment, batch.valid)
            losses["loss"] += contrast.weight * losses["loss_alignment"]
        return losses


def _shift_right(types: jax.Array, points: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Convert a target sequence to the decoder's inputs: prepend the start token, and drop the last token."""
    types = jnp.pad(types[:, :-1], [(0, 0), (1, 0)], constant_values=START)
    return types, jnp.pad(points[:, :-1], [(0, 0), (1, 0), (0, 0)])


def _make_refiner_inputs(sequence: Arrays) -> tuple[jax.Array, jax.Array, RingTopology]:
    """Split the "types" and "points" of `sequence` into the box corners, the vertices and their topology."""
    corners, vertices = jnp.split(sequence["points"], [BOX_TOKENS], 1)
    return corners, vertices, RingTopology.from_types(sequence["types"][:, BOX_TOKENS:])
