"""Validation and normalization of expressions and labels."""

import unicodedata
from typing import Any

from refseg_jax.data.tokenization import MAX_CHARACTERS
from refseg_jax.errors import UserError

MAX_WORDS = 500
EMPTY_EXPRESSION = "dropped: an empty expression"


def parse_text(value: Any) -> str:
    """Return the expression or label `value` in NFC form without surrounding whitespace. It may be empty."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise UserError(f"an expression must be a string, got {value!r:.80}")
    text = unicodedata.normalize("NFC", str(value)).replace("\xa0", " ").strip()
    if len(text) > MAX_CHARACTERS or len(text.split()) > MAX_WORDS:
        raise UserError(f"an expression must have at most {MAX_WORDS} words and {MAX_CHARACTERS:,} characters")
    text.encode()  # raises on a lone surrogate, which JSON can express
    return text


def parse_texts(value: Any) -> list[str]:
    """Return the non-empty texts of `value`, which is one text, a list of texts or None."""
    items = value if isinstance(value, list) else [value]
    texts = [parse_text(item) for item in items if item is not None]
    return [text for text in texts if text]


def normalize_label(text: str) -> str:
    """Return a form of `text` that is equal for labels that differ only in case or spacing."""
    return " ".join(text.casefold().split())


def escape_file_name(name: str) -> str:
    """Return `name` with escapes for the bytes that are not UTF-8, so that it can be part of an id."""
    return name.encode(errors="backslashreplace").decode()
