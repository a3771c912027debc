"""An expression as words, and as the queries that the detector scores."""

import string

from ...data.text_invariance import mirror_text

MAX_WORDS = 64  # the region encoder reads no more tokens than this


def split_words(expression: str) -> list[str]:
    """Return up to `MAX_WORDS` lower-case words, and at least one, without the punctuation around them."""
    parts = expression.lower().replace("-", " ").split()
    words = [word for part in parts if (word := part.strip(string.punctuation))]
    return words[:MAX_WORDS] or [""]


def make_queries(words: list[str]) -> list[str]:
    """Return the whole expression, then each word, then each word with the one before it: 1 + 2·len(words) queries."""
    bigrams = [" ".join(words[max(index - 1, 0) : index + 1]) for index in range(len(words))]
    return [" ".join(words), *words, *bigrams]


def mirror_words(words: list[str]) -> list[str] | None:
    """Return the words that describe the same object in the mirrored image, or None if that is uncertain."""
    mirrored_text = mirror_text(" ".join(words))
    return None if mirrored_text is None else mirrored_text.split(" ")
