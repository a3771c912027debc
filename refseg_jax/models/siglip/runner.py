"""SigLIP with its weights and its tokenizer."""

from collections.abc import Sequence
from typing import Any, override

import numpy as np
from PIL import Image

from ...backbones.vit.config import PAD_TOKEN_ID
from ..pretrained import ConvertedCheckpoint, PretrainedNetwork
from ..resized_images import InputFormat
from .config import SiglipConfig
from .processor import load_tokenizer


class SiglipRunner(PretrainedNetwork):
    """Loads a pretrained SigLIP and runs it for inference."""

    config_type = SiglipConfig
    tokenizer_filenames = ("tokenizer.model",)

    def __init__(self, source: str, dtype: str | None = None) -> None:
        """`source` is a Hub repository or a directory with a fixed-resolution SigLIP 2 model."""
        super().__init__(source, dtype)
        self.tokenizer = load_tokenizer(self.checkpoint.source)

    @override
    def _convert_checkpoint(self) -> ConvertedCheckpoint:
        from .convert import TOKEN_TABLE, convert_siglip
        from .model import Siglip

        config, params = self.checkpoint.convert(convert_siglip, "siglip", skipped_names=[TOKEN_TABLE])
        return ConvertedCheckpoint(Siglip(config), params, TOKEN_TABLE)

    @property
    @override
    def input_format(self) -> InputFormat:
        return InputFormat(self.config.vision.image_size, Image.Resampling.BILINEAR)

    def encode_images(self, images: Sequence[Image.Image]) -> Any:
        """Start to encode RGB `images` for `embed_regions`, and return their patches on the device."""
        return self.apply("encode_image", self.make_pixel_batch(images))

    def embed_regions(self, patches: Any, image_indices: Sequence[int], patch_weights: np.ndarray) -> np.ndarray:
        """Return unnormalised embeddings [rows, regions, width] of regions, given as weights [rows, regions, patches].

        `image_indices` has each row's index into `patches`.
        """
        region_bias = np.log(patch_weights.clip(1e-12), dtype=np.float32)
        return self.apply_rows("embed_regions", np.int32(image_indices), region_bias, image_features=patches)

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return the unnormalised embeddings [texts, width] of `texts`, each truncated to the model's token limit."""
        tokens = np.full((len(texts), self.config.text.max_tokens), PAD_TOKEN_ID)
        for row, text in zip(tokens, texts, strict=True):
            *ids, end_id = self.tokenizer.encode(text.lower())
            ids = [*ids[: len(row) - 1], end_id]
            row[: len(ids)] = ids
        return self.apply_rows("encode_text", self._read_token_embeddings(tokens).astype(np.float32))

    def fits_token_limit(self, text: str) -> bool:
        """Return whether `embed_texts` reads `text` without truncating it."""
        return len(self.tokenizer.encode(text.lower())) <= self.config.text.max_tokens
