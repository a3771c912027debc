"""The text of an overlay's label."""

import pytest

from refseg_jax.visualization.overlays import format_label


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("the  dog\non the left", "the dog on the left  0.88"),
        ("le café", "le cafe  0.88"),
        ("die “große” rød", 'die "grosse" rod  0.88'),
        ("左の犬", "0.88"),
        ("x" * 100, "x" * 57 + "...  0.88"),
    ],
)
def test_label_has_the_expression_and_the_score(expression, expected):
    assert format_label(expression, 0.876) == expected
