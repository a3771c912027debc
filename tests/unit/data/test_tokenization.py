"""Validating and tokenizing expressions."""

import pytest

from refseg_jax import UserError
from refseg_jax.data.tokenization import build_word_tokenizer, check_expression, tokenize_texts


def test_truncated_text_retains_its_end_token():
    tokens, mask = tokenize_texts(build_word_tokenizer(["a b"]), ["a " * 40, "B c"], max_length=12)
    assert tokens.tolist() == [[2, *[4] * 10, 3], [2, 5, 1, 3, *[0] * 8]]
    assert mask.sum(1).tolist() == [12, 4]


@pytest.mark.parametrize("text", ["cup", "7", "杯子", "🐕"])
def test_letters_digits_and_emoji_are_valid_expressions(text):
    assert check_expression(text) == text


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "non-empty string"), ("a" * 10_001, "at most 10000"), ("a\ud800", "not valid Unicode")],
    ids=["none", "too_long", "surrogate"],
)
def test_invalid_expression_is_rejected(text, message):
    with pytest.raises(UserError, match=message):
        check_expression(text)
