"""OWL-ViT with its weights and its tokenizer."""

import operator
from collections.abc import Sequence
from typing import override

import numpy as np
from PIL import Image

from ..networks.base import map_arrays
from ..pretrained import ConvertedCheckpoint, PretrainedNetwork
from ..resized_images import InputFormat
from . import processor
from .config import OwlVitConfig
from .proposals import Proposals, to_proposals

ROW_LENGTH = 48  # tokens in one call of the text encoder: all the queries of a typical expression


class OwlVitRunner(PretrainedNetwork):
    """Loads a pretrained OWL-ViT and runs it for inference."""

    config_type = OwlVitConfig
    tokenizer_filenames = ("vocab.json", "merges.txt")

    def __init__(self, source: str, dtype: str | None = None) -> None:
        """`source` is a Hub repository or a directory."""
        super().__init__(source, dtype)
        self.tokenizer = processor.load_tokenizer(*map(self.checkpoint.get_path, self.tokenizer_filenames))
        self.tokenizer.enable_truncation(self.config.text.max_tokens)

    @override
    def _convert_checkpoint(self) -> ConvertedCheckpoint:
        from .convert import TOKEN_TABLE, convert_owlvit
        from .model import OwlVit

        config, params = self.checkpoint.convert(convert_owlvit, "owlvit", skipped_names=[TOKEN_TABLE])
        return ConvertedCheckpoint(OwlVit(config), params, TOKEN_TABLE)

    @property
    @override
    def input_format(self) -> InputFormat:
        return InputFormat(self.config.vision.image_size, Image.Resampling.BICUBIC)

    def encode_images(self, images: Sequence[Image.Image]) -> Proposals:
        """Start to compute the proposals [padded batch, P, ...] of RGB `images`, and return them on the device."""
        return to_proposals(self.apply("encode_image", self.make_pixel_batch(images)))

    def fetch_proposals(self, proposals: Proposals) -> list[Proposals]:
        """Wait for `proposals` [batch, P, ...] on the device, and return each image's as NumPy arrays [P, ...]."""
        proposals = self.network.fetch(proposals)
        return [map_arrays(operator.itemgetter(index), proposals) for index in range(len(proposals.boxes))]

    def compute_proposals(self, image: Image.Image) -> Proposals:
        """Return the proposals [P, ...] of an RGB image as NumPy arrays."""
        return self.fetch_proposals(self.encode_images([image]))[0]

    def embed_queries(self, texts: Sequence[str]) -> np.ndarray:
        """Return unit vectors [texts, text width]. A text is truncated to the model's token limit."""
        return self.embed_query_groups([texts])[0]

    def embed_query_groups(self, groups: Sequence[Sequence[str]]) -> list[np.ndarray]:
        """Return `embed_queries` of each of `groups`. Groups share batches but not rows, so they are independent."""
        row_length = max(ROW_LENGTH, self.config.text.max_tokens)
        packed_groups = [
            processor.pack_queries([self.tokenizer.encode(text).ids for text in texts], row_length) for texts in groups
        ]
        tokens, positions, visible, _ = map(np.concatenate, zip(*packed_groups, strict=True))
        embeddings = self._read_token_embeddings(tokens).astype(np.float32)
        outputs = self.apply_rows("encode_text", embeddings, positions, visible)
        group_outputs = np.split(outputs, np.cumsum([len(packed.tokens) for packed in packed_groups])[:-1])
        return [
            np.concatenate(rows)[packed.end_indices] for rows, packed in zip(group_outputs, packed_groups, strict=True)
        ]

    def embed_words(self, words: Sequence[str]) -> np.ndarray:
        """Return each word's input embedding, summed over its tokens: unit vectors [words, text width]."""
        ids = [self.tokenizer.encode(word, add_special_tokens=False).ids for word in words]
        sums = np.stack([self._read_token_embeddings(word_ids).sum(0, np.float32) for word_ids in ids])
        return sums / np.linalg.norm(sums, axis=-1, keepdims=True).clip(1e-12)
