"""OWL-ViT's inputs, on the host."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors

from ...errors import UserError

START_TOKEN, END_TOKEN = "<|startoftext|>", "<|endoftext|>"
# CLIP splits a text into contractions, runs of letters, single digits and runs of punctuation.
WORD_PATTERN = r"'(?:s|t|re|ve|m|ll|d)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


def load_tokenizer(vocabulary_path: Path, merges_path: Path) -> Tokenizer:
    """Build CLIP's byte-pair tokenizer from `vocab.json` and `merges.txt`."""
    try:
        model = models.BPE.from_file(str(vocabulary_path), str(merges_path), end_of_word_suffix="</w>")
    except Exception as error:  # the library raises no narrower type
        raise UserError(f"{vocabulary_path} or {merges_path.name} is corrupt: {error}") from None
    tokenizer = Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(Regex(WORD_PATTERN), "removed", invert=True), pre_tokenizers.ByteLevel(False)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{START_TOKEN} $A {END_TOKEN}",
        special_tokens=[(token, tokenizer.token_to_id(token)) for token in (START_TOKEN, END_TOKEN)],
    )
    return tokenizer


class PackedQueries(NamedTuple):
    """Queries side by side in rows of one length, so that any number of them needs one compiled shape."""

    tokens: np.ndarray  # int32 [rows, length]
    positions: np.ndarray  # int32 [rows, length], counted from each query's start
    visible: np.ndarray  # bool [rows, length, length]: causal within each query
    end_indices: np.ndarray  # [queries]: the index of each query's end token in the flattened rows


def pack_queries(queries: Sequence[Sequence[int]], row_length: int) -> PackedQueries:
    """Pack token ids, in order, into as few rows as keep each query in one row."""
    start_indices, index = [], 0
    for query in queries:
        if index % row_length + len(query) > row_length:
            index += -index % row_length
        start_indices.append(index)
        index += len(query)
    tokens, positions = np.zeros((2, math.ceil(index / row_length), row_length), np.int32)
    for start, query in zip(start_indices, queries, strict=True):
        tokens.flat[start : start + len(query)] = query
        positions.flat[start : start + len(query)] = range(len(query))
    distances = np.arange(row_length)[:, None] - np.arange(row_length)
    visible = (distances >= 0) & (distances <= positions[:, :, None])
    end_indices = np.add(start_indices, [len(query) - 1 for query in queries])
    return PackedQueries(tokens, positions, visible, end_indices)
