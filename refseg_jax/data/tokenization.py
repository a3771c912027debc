"""Validating expressions and converting them to padded token ids."""

import itertools
import string
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from tokenizers import Encoding, Tokenizer, models, normalizers, pre_tokenizers, processors

from ..errors import UserError

MAX_CHARACTERS = 10_000  # per expression
MIN_TEXT_TOKENS = 8  # the default minimum padded length
ACCELERATOR_TEXT_TOKENS = 32  # the minimum on an accelerator: nearly all prompts fit, so one compilation suffices
_SPECIAL_TOKENS = {"[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "[SEP]": 3}  # the special token ids of a word-level tokenizer


def has_word(text: str) -> bool:
    """Return whether `text` contains a letter, a digit or a symbol such as an emoji."""
    return any(character.isalnum() or unicodedata.category(character) == "So" for character in text)


def check_expression(text: object) -> str:
    """Return `text` if it is a valid expression, and raise `UserError` otherwise."""
    if not isinstance(text, str) or not text.strip():
        raise UserError(f"an expression must be a non-empty string, got {text!r:.80}")
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"an expression must have at most {MAX_CHARACTERS} characters, got {len(text)}")
    if text != text.encode(errors="replace").decode():
        raise UserError(f"the expression {text!r:.80} is not valid Unicode")
    if not has_word(text):
        raise UserError(f"an expression must have a word, got {text!r:.80}")
    return text


def round_up_to_power_of_two(size: int, min_size: int = 1) -> int:
    """Round `size` up to a power of two, and to at least `min_size`. Fewer distinct shapes need fewer compilations."""
    return max(min_size, 1 << (size - 1).bit_length())


def round_up_to_bucket_size(size: int, min_size: int = 1) -> int:
    """Return `round_up_to_power_of_two(size, min_size)`, or three quarters of that if `size` fits."""
    power_of_two = round_up_to_power_of_two(size, min_size)
    three_quarters = power_of_two * 3 // 4
    return three_quarters if size <= three_quarters else power_of_two


def tokenize_texts(
    tokenizer: Tokenizer,
    texts: Sequence[str],
    max_length: int,
    min_length: int = MIN_TEXT_TOKENS,
    *,
    fine_buckets: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """Tokenize `texts`, and pad them to a common length that is a bucket size.

    Args:
        tokenizer: A tokenizer without padding or truncation.
        texts: At least one text.
        max_length: The maximum length. A longer text is truncated, but retains its end token.
        min_length: The minimum padded length.
        fine_buckets: Whether to use more bucket sizes above 16 tokens. This suits inference.

    Returns:
        The token ids, int32 [texts, length], and the mask of the tokens that are not padding, bool [texts, length].
    """
    return pad_token_ids(list(map(tokenizer.encode, texts)), max_length, min_length, fine_buckets=fine_buckets)


def pad_token_ids(
    encodings: Sequence[Encoding], max_length: int, min_length: int = MIN_TEXT_TOKENS, *, fine_buckets: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the padded token ids of `encodings` and their mask, as `tokenize_texts` describes them."""
    sequences = [encoding.ids for encoding in encodings]
    sequences = [ids if len(ids) <= max_length else ids[: max_length - 1] + ids[-1:] for ids in sequences]
    lengths = np.array([len(ids) for ids in sequences])
    longest = int(lengths.max())
    if fine_buckets and longest > 16:
        padded_length = round_up_to_bucket_size(longest)
    else:
        padded_length = round_up_to_power_of_two(longest, min_length)
    mask = np.arange(min(max_length, padded_length)) < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = list(itertools.chain.from_iterable(sequences))
    return tokens, mask


def build_word_tokenizer(corpus: Iterable[str], known: Mapping[str, int] | None = None) -> Tokenizer:
    """Return a tokenizer with one token for each word of `corpus`, for a text encoder that is trained from scratch.

    If the vocabulary `known` is given, its ids are retained and the new words are appended.
    """
    normalizer, pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    words = {word for text in corpus for word, _ in pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(text))}
    vocabulary = dict(known or _SPECIAL_TOKENS)
    for word in sorted(words - vocabulary.keys()):
        vocabulary[word] = len(vocabulary)
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.post_processor = processors.BertProcessing(
        ("[SEP]", _SPECIAL_TOKENS["[SEP]"]), ("[CLS]", _SPECIAL_TOKENS["[CLS]"])
    )
    return tokenizer


def is_word_level(tokenizer: Tokenizer) -> bool:
    """Return whether `tokenizer` has one token per word, as those from `build_word_tokenizer` do."""
    return isinstance(tokenizer.model, models.WordLevel)


def find_unknown_words(tokenizer: Tokenizer, text: str) -> list[str]:
    """Return the words of `text` that are not in the vocabulary of `tokenizer`, ignoring punctuation."""
    encoding = tokenizer.encode(text)
    spans = [span for token, span in zip(encoding.tokens, encoding.offsets, strict=True) if token == "[UNK]"]
    return [text[start:end] for start, end in spans if text[start:end].strip(string.punctuation)]
