"""The subject and the number of an expression."""

import random

import pytest

from refseg_jax.models.cascade.grammar import Number, parse_subject, quantify_plural
from refseg_jax.models.cascade.inflection import pluralize_name
from refseg_jax.models.cascade.words import split_words


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("the dog", ("dog", Number.SINGULAR, None)),
        ("left zebra", ("zebra", Number.SINGULAR, None)),
        ("one of the dogs", ("one of the dogs", Number.SINGULAR, None)),
        ("the man wears glasses", ("man", Number.SINGULAR, None)),
        ("all the way left", ("all the way left", Number.SINGULAR, None)),
        ("woman holding bananas", ("woman", Number.UNMARKED, None)),
        ("blue jeans", ("blue jeans", Number.UNMARKED, None)),
        ("all white bus", ("white bus", Number.UNMARKED, None)),
        ("Dog", ("dog", Number.LABEL, None)),
        ("traffic light", ("traffic light", Number.LABEL, None)),
        ("dining table", ("dining table", Number.LABEL, None)),
        ("all the people", ("person", Number.PLURAL, None)),
        ("all of the red cars", ("red car", Number.PLURAL, None)),
        ("all sheep", ("sheep", Number.PLURAL, None)),
        ("every wine glass", ("wine glass", Number.PLURAL, None)),
        ("the two men on the left", ("man", Number.PLURAL, 2)),
        ("", ("", Number.LABEL, None)),
        ("all", ("all", Number.PLURAL, None)),
        ("all the young and old people", ("young and old person", Number.PLURAL, None)),
        ("all the black and white cows", ("black and white cow", Number.PLURAL, None)),
        ("all the happy or sad people", ("happy or sad person", Number.PLURAL, None)),
        ("orange and white cats", ("orange and white cat", Number.PLURAL, None)),
        ("the black and white cow", ("black and white cow", Number.SINGULAR, None)),
        ("the dog and cats", ("dog", Number.SINGULAR, None)),
        ("all the dogs and cats", ("dog", Number.PLURAL, None)),
        ("both on the left", ("both on the left", Number.PLURAL, 2)),
        ("the dog chases a ball", ("dog", Number.SINGULAR, None)),
        ("the cat sleeps on the sofa", ("cat", Number.SINGULAR, None)),
        ("the boy kicks the ball", ("boy", Number.SINGULAR, None)),
        ("the cat naps on the sofa", ("cat", Number.SINGULAR, None)),
        ("the truck tows a car", ("truck", Number.SINGULAR, None)),
        ("the ball rolls down the hill", ("ball", Number.SINGULAR, None)),
        ("the dogs chase a ball", ("dog", Number.PLURAL, None)),
        ("the traffic lights on the left", ("traffic light", Number.PLURAL, None)),
        ("the baby elephants in the water", ("baby elephant", Number.PLURAL, None)),
        ("the teddy bears that are brown", ("teddy bear", Number.PLURAL, None)),
        ("front door", ("front door", Number.LABEL, None)),
        ("side mirror", ("side mirror", Number.LABEL, None)),
        ("first aid kit", ("first aid kit", Number.LABEL, None)),
        ("the left side mirror", ("side mirror", Number.SINGULAR, None)),
        ("front wheels", ("front wheel", Number.PLURAL, None)),
        ("front zebra", ("zebra", Number.SINGULAR, None)),
        ("a few dogs", ("dog", Number.PLURAL, None)),
        ("a couple of sheep", ("sheep", Number.PLURAL, None)),
        ("a couple", ("couple", Number.SINGULAR, None)),
        ("a pair of scissors", ("pair", Number.SINGULAR, None)),
    ],
)
def test_subject_and_number(expression, expected):
    assert parse_subject(split_words(expression))[:3] == expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("Women", "all the women"),
        ("three young men", "all the young men"),
        ("the men in suits", "all the men in suits"),
        ("a few dogs", "all the dogs"),
        ("both of the front doors", "all the front doors"),
        ("everyone", "all the people"),
        *((text, text) for text in ("women on left", "every glass", "both on the table", "the dog", "dog", "")),
    ],
)
def test_plural_without_a_position_is_quantified(expression, expected):
    assert quantify_plural(expression) == expected
    # The two texts share an entry of the feature cache, so they must have the same subject text and number.
    assert parse_subject(split_words(expression))[:2] == parse_subject(split_words(expected))[:2]


def test_random_word_sequences_are_parsed():
    words = ["all", "both", "a", "few", "of", "the", "two", "and", "or", "black", "front", "door", "left", "dog"]
    words += ["dogs", "runs", "run", "on", "way", "one"]
    rng = random.Random(0)
    for _ in range(2000):
        expression = " ".join(rng.choices(words, k=rng.randint(1, 5)))
        assert parse_subject(split_words(quantify_plural(expression))).text


@pytest.mark.parametrize(
    "forms",
    ["dog/dogs", "wine glass/wine glasses", "bench/benches", "puppy/puppies", "toy/toys", "knife/knives", "vase/vases"],
)
def test_plural_and_singular_are_inverse(forms):
    singular, plural = forms.split("/")
    assert pluralize_name(singular) == plural
    assert parse_subject(plural.split())[:3] == (singular, Number.PLURAL, None)
