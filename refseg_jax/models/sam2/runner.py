"""SAM 2.1 with its weights."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, override

import numpy as np
from PIL import Image

from ...errors import UserError
from ...structures.masks import Rle
from ..pretrained import ConvertedCheckpoint, PretrainedNetwork
from ..resized_images import InputFormat
from .config import Sam2Config
from .processor import add_bias_in_box, decode_mask, remove_speckles


class BoxPrompt(NamedTuple):
    """A box to segment in one image of a batch."""

    image_index: int
    box: np.ndarray  # [4], in pixels
    image_size: tuple[int, int]  # the width and the height


class Sam2Runner(PretrainedNetwork):
    """Loads a pretrained SAM 2 and runs it for inference."""

    config_type = Sam2Config

    def __init__(self, source: str, dtype: str | None = None, image_size: int | None = None) -> None:
        """`source` is a Hub repository or a directory. `image_size` defaults to the size that it was trained at."""
        self._image_size = image_size
        super().__init__(source, dtype)
        if image_size and image_size != self.config.image_size:
            raise UserError(f"{source} was exported for an image size of {self.config.image_size}, not {image_size}")

    @override
    def _convert_checkpoint(self) -> ConvertedCheckpoint:
        from .convert import convert_sam2
        from .model import Sam2

        config, params = self.checkpoint.convert(convert_sam2, "sam2", "sam2_video")
        config = dataclasses.replace(config, image_size=self._image_size or config.image_size)
        return ConvertedCheckpoint(Sam2(config), params)

    @property
    @override
    def input_format(self) -> InputFormat:
        return InputFormat(self.config.image_size, Image.Resampling.BILINEAR)

    def encode_images(self, images: Sequence[Image.Image]) -> Any:
        """Start to encode RGB `images`, and return their features [padded batch, ...] on the device."""
        return self.apply("encode_image", self.make_pixel_batch(images))

    def encode_image(self, image: Image.Image) -> Any:
        """Return `encode_images` of one image."""
        return self.encode_images([image])

    def segment_boxes(
        self, features: Any, prompts: Sequence[BoxPrompt], box_logit_bias: float = 0.0
    ) -> list[tuple[Rle, float]]:
        """Return the mask and its predicted IoU for each of `prompts`.

        `box_logit_bias` is added to each mask's logits inside its box.
        """
        if not prompts:
            return []
        boxes = np.float32([prompt.box / (prompt.image_size * 2) for prompt in prompts])
        image_indices = np.int32([prompt.image_index for prompt in prompts])
        outputs = self.apply_rows("decode_masks", image_indices, boxes, image_features=features)
        rles = [
            decode_mask(remove_speckles(add_bias_in_box(logits, box, box_logit_bias)), *prompt.image_size[::-1])
            for logits, box, prompt in zip(outputs["mask_logits"], boxes, prompts, strict=True)
        ]
        return list(zip(rles, outputs["predicted_iou"].tolist(), strict=True))

    def segment_box(self, features: Any, box: np.ndarray, image_size: tuple[int, int]) -> tuple[Rle, float]:
        """Return the mask and its predicted IoU for `box` [4], in pixels of an image of (width, height)."""
        return self.segment_boxes(features, [BoxPrompt(0, box, image_size)])[0]
