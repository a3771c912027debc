"""SAM 2.1 for images and box prompts (Ravi et al., 2024), with the single-mask output."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...backbones.hiera.model import Hiera
from ...layers.linear import Linear
from ...ops.precision import einsum_float32
from ...ops.spatial import upsample_2x
from .config import Sam2Config
from .mask_decoder import ImageFeatures, MaskDecoder, select_mask

PIXEL_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
PIXEL_STD = 255 * np.array([0.229, 0.224, 0.225], np.float32)


def encode_positions(points: jax.Array, frequencies: jax.Array) -> jax.Array:
    """Return Fourier features [..., 2f] of `points` [..., 2], as (x, y) in [0, 1], for `frequencies` [2, f]."""
    angles = 2 * np.pi * einsum_float32("...i,if->...f", 2 * points - 1, frequencies)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], -1)


class Neck(nn.Module):
    """Projects the four backbone stages to maps at strides 4, 8 and 16, of widths width / 8, width / 4 and width.

    Only stride 16 has a top-down connection, so the other two projections include the decoder's 1×1 convolutions.
    """

    width: int

    @nn.compact
    def __call__(self, stages: list[jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
        stride16 = Linear(self.width, name="stride16")(stages[2]).astype(jnp.float32)
        return (
            Linear(self.width // 8, name="stride4")(stages[0]),
            Linear(self.width // 4, name="stride8")(stages[1]),
            stride16 + upsample_2x(Linear(self.width, name="stride32")(stages[3]), *stride16.shape[1:3]),
        )


class PromptEncoder(nn.Module):
    """Embeds `boxes` [batch, 4], in fractions of the image, as [batch, 3, width]: two corners and a padding token."""

    width: int
    image_size: int

    @nn.compact
    def __call__(self, boxes: jax.Array) -> jax.Array:
        frequencies = self.param("frequencies", nn.initializers.normal(1.0), (2, self.width // 2))
        corner_embeddings = self.param("corner_embeddings", nn.initializers.normal(1.0), (2, self.width))
        padding_embedding = self.param("padding_embedding", nn.initializers.normal(1.0), (1, self.width))
        corners = boxes.reshape(-1, 2, 2) + 0.5 / self.image_size  # the official model shifts to pixel centres
        tokens = encode_positions(corners, frequencies) + corner_embeddings
        return jnp.concatenate([tokens, jnp.tile(padding_embedding, (len(boxes), 1, 1))], 1)


class Sam2(nn.Module):
    """Call `encode_image` once per image and `decode_masks` once per box. Below, `s` is `config.image_size`."""

    float32_modules: ClassVar = ("mask_decoder.iou_head", "mask_decoder.mask*_head")

    config: Sam2Config

    def setup(self) -> None:
        width = self.config.decoder.width
        self.backbone = Hiera(self.config.backbone)
        self.neck = Neck(width)
        self.prompt_encoder = PromptEncoder(width, self.config.image_size)
        self.mask_decoder = MaskDecoder(self.config.decoder)
        self.image_frequencies = self.param("image_frequencies", nn.initializers.normal(1.0), (2, width // 2))
        # This is the sum of the embeddings that stand for "no video memory" and "no mask prompt".
        self.image_bias = self.param("image_bias", nn.initializers.zeros, (width,))

    def encode_image(self, pixels: jax.Array) -> ImageFeatures:
        """Encode uint8 RGB `pixels` [batch, s, s, 3]. Every array of the result has the leading axis `batch`."""
        size = self.config.image_size
        if pixels.shape[1:] != (size, size, 3):
            raise ValueError(f"pixels must have shape [batch, {size}, {size}, 3], got {pixels.shape}")
        stride4, stride8, stride16 = self.neck(self.backbone((pixels.astype(jnp.float32) - PIXEL_MEAN) / PIXEL_STD))
        batch, side, _, width = stride16.shape
        centres = (jnp.arange(side) + 0.5) / side
        positions = encode_positions(jnp.stack(jnp.meshgrid(centres, centres), -1), self.image_frequencies)
        tokens, positions = (stride16.reshape(batch, -1, width) + self.image_bias, positions.reshape(-1, width))
        positions = jnp.broadcast_to(positions, tokens.shape)
        return ImageFeatures(stride4, stride8, tokens, positions, self.mask_decoder.project_image(tokens, positions))

    def decode_masks(self, features: ImageFeatures, boxes: jax.Array) -> dict[str, jax.Array]:
        """Segment one box per row of `features`.

        Args:
            features: The output of `encode_image`, with the leading axis `batch`.
            boxes: Float32 [batch, 4], as (x0, y0, x1, y1) in fractions of the image's width and height.

        Returns:
            Float32 "mask_logits" [batch, s / 4, s / 4] and "predicted_iou" [batch].
        """
        logits, ious = self.mask_decoder(features, self.prompt_encoder(boxes))
        mask_logits, predicted_iou = select_mask(logits, ious, self.config.decoder)
        return {"mask_logits": mask_logits, "predicted_iou": predicted_iou}

    def __call__(self) -> dict[str, jax.Array]:
        """Run the whole network on a blank image, so that `init` creates every parameter."""
        pixels = jnp.zeros((1, self.config.image_size, self.config.image_size, 3), jnp.uint8)
        return self.decode_masks(self.encode_image(pixels), jnp.array([[0.0, 0.0, 1.0, 1.0]]))
