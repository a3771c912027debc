"""Expressions that name a category, for use as negatives in the images that lack it."""

import collections
import random
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from refseg_jax.errors import add_error_context
from refseg_jax.io.pickle_file import load_pickle
from refseg_jax.models.cascade.words import split_words

MAX_PHRASES = 10_000  # every job is sent its own copy of the phrases
# A word names a category if it occurs this often, and this fraction of its expressions refer to that category.
MIN_WORD_COUNT, MIN_WORD_PURITY = 3, 0.9


class Phrase(NamedTuple):
    """A text, and the category of the object that it describes."""

    text: str
    category: str


def read_refer_phrases(paths: Sequence[Path], categories: dict[str, str]) -> list[Phrase]:
    """Return the training expressions of the `refs(*).p` files at `paths`. `categories` is by annotation id."""
    phrases = []
    for path in paths:
        refs = load_pickle(path.read_bytes(), path)
        with add_error_context(path):
            phrases += [
                Phrase(str(sentence["sent"]), categories[str(ref["ann_id"])])
                for ref in refs
                if ref["split"] == "train" and str(ref["ann_id"]) in categories
                for sentence in ref["sentences"]
            ]
    return phrases


def select_naming_phrases(phrases: Sequence[Phrase]) -> list[Phrase]:
    """Return those of `phrases` that contain their category's name, or a word that implies it, as "guy" does.

    The others, such as "the left one", may describe an object in any image.
    """
    counts = collections.defaultdict[str, collections.Counter[str]](collections.Counter)
    for text, category in phrases:
        for word in set(split_words(text)):
            counts[word][category] += 1

    def names_category(phrase: Phrase) -> bool:
        words = split_words(phrase.text)
        return f" {phrase.category} " in f" {' '.join(words)} " or any(
            counts[word][phrase.category] >= max(MIN_WORD_COUNT, MIN_WORD_PURITY * counts[word].total())
            for word in words
        )

    return list(filter(names_category, phrases))


def limit_phrases(phrases: list[Phrase]) -> list[Phrase]:
    """Return a deterministic sample of at most `MAX_PHRASES` of `phrases`."""
    return random.Random(0).sample(phrases, min(MAX_PHRASES, len(phrases)))


def sample_absent_phrases(
    phrases: Sequence[Phrase], present_categories: Collection[str], count: int, rng: random.Random
) -> list[Phrase]:
    """Return up to `count` distinct `phrases` whose category is not among `present_categories`."""
    absent_phrases = [phrase for phrase in phrases if phrase.category not in present_categories]
    return list(dict.fromkeys(rng.sample(absent_phrases, min(count, len(absent_phrases)))))
