"""The noun phrases that GLIP is asked to detect in a caption."""

import pytest

from refseg_jax.data.phrases import find_noun_phrases


@pytest.mark.parametrize(
    ("caption", "phrases"),
    [
        ("The Red UMBRELLA", ["The Red UMBRELLA"]),
        (" left ", ["left"]),
        ("???", ["???"]),
        ("the bear on the right", ["the bear"]),
        ("sink on the right near a towel", ["sink", "a towel"]),
        ("right remote", ["right remote"]),
        ("brown bear in front of an orange", ["brown bear", "an orange"]),
        ("second one from the left", ["second one from the left"]),
        ("woman's t-shirt", ["woman", "t-shirt"]),
        ("a dog/cat\nnear the café", ["a dog", "cat", "the café"]),
    ],
)
def test_noun_phrases_are_extracted(caption, phrases):
    assert [caption[start:end] for start, end in find_noun_phrases(caption)] == phrases
