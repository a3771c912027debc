"""The subject of an English expression, and its grammatical number, from word classes and suffixes."""

import enum
import re
from typing import NamedTuple

from . import lexicon
from .inflection import INVARIANT_NOUNS, pluralize_name, singularize_noun
from .lexicon import ATTRIBUTES, BOUNDARIES, COUNTS, DETERMINERS, POSITIONS, QUANTIFIERS
from .words import split_words

MAX_LABEL_WORDS = 3
_FUNCTION_WORDS = DETERMINERS | QUANTIFIERS | POSITIONS | COUNTS.keys() | {"of"}


class Number(enum.IntEnum):
    """What the grammar of an expression says about the number of its objects."""

    SINGULAR = 0  # "the dog", "dog on the left"
    UNMARKED = 1  # "brown dog", "dog with a collar"
    LABEL = 2  # "dog", "traffic light"
    PLURAL = 3  # "dogs", "every dog", "the two dogs on the left"


class Subject(NamedTuple):
    """The noun phrase that an expression starts with."""

    text: str  # in the singular, without determiners and position words; the complete expression if it has no noun
    number: Number
    object_count: int | None = None  # as in "the two dogs"
    may_be_label: bool = False  # whether only a position word makes it singular, as in "left dog" or "corner shelf"


def parse_subject(words: list[str]) -> Subject:
    """Return the subject of the expression that consists of the lower-case `words`."""
    if remaining_words := _remove_quantity(words):
        subject = _parse_words(_join_compound_names(remaining_words), has_quantity=True)
        if subject.number == Number.PLURAL:  # unlike "a pair of scissors"
            return subject
    return _parse_words(_join_compound_names(words), has_quantity=False)


def quantify_plural(expression: str) -> str:
    """Return a plural such as "women" or "two men in suits" as "all the ...", and any other expression unchanged.

    RefCOCO often uses a plural for one object, so a verifier that was trained on it gives every instance reliably only
    after a quantifier. A plural with a position word ("women on left") selects among objects, and is not rewritten.
    """
    words = split_words(expression)
    subject = parse_subject(words)
    words = _join_compound_names(_remove_quantity(words) or words)
    if subject.number != Number.PLURAL or POSITIONS.intersection(words) or words[0] in QUANTIFIERS - {"both"}:
        return expression
    noun = _take_noun_phrase(words)[-1]
    if noun in _FUNCTION_WORDS | ATTRIBUTES:  # "both on the table"
        return expression
    return " ".join(["all the", pluralize_name(subject.text), *words[words.index(noun) + 1 :]])


def _parse_words(words: list[str], has_quantity: bool) -> Subject:
    """Return the subject of `words`, in which a compound name is one item. `has_quantity` means after "a few"."""
    phrase = _take_noun_phrase(words)
    content_words = [word for word in phrase if word not in _FUNCTION_WORDS]
    count = next((COUNTS[word] for word in phrase if word in COUNTS), None)
    is_adverb = "way" in phrase or (words[0] == "all" and not ATTRIBUTES.isdisjoint(words[1:2]))  # "all white bus"
    is_quantified = words[0] in QUANTIFIERS and not is_adverb
    text = " ".join(content_words or words)
    is_bare = False
    if content_words and content_words[-1] not in ATTRIBUTES - lexicon.NOUN_ATTRIBUTES:
        *modifiers, noun = text.split(" ")
        singular = singularize_noun(noun, modifiers)
        is_counted = has_quantity or count is not None or words[0] in ("all", "these", "those")
        has_plural_noun = singular != noun or (is_counted and noun in INVARIANT_NOUNS)
        if (has_plural_noun and words[0] not in lexicon.SINGULAR_DETERMINERS) or is_quantified:
            return Subject(" ".join([*modifiers, singular]), Number.PLURAL, count)
        is_bare = phrase == words and len(words) <= MAX_LABEL_WORDS and words[0] not in DETERMINERS
        if is_bare and content_words == words and ATTRIBUTES.isdisjoint(words[:-1]):
            return Subject(text, Number.LABEL)
    if is_quantified:
        return Subject(text, Number.PLURAL, count)
    if words[0] in DETERMINERS or POSITIONS.intersection(words):
        return Subject(text, Number.SINGULAR, may_be_label=is_bare)
    return Subject(text, Number.UNMARKED)


def _remove_quantity(words: list[str]) -> list[str]:
    """Return the words after a leading indefinite quantity such as "a few", or no words if there is none."""
    match = re.match(lexicon.QUANTITY_PATTERN, " ".join(words))
    return words[len(match[0].split()) :] if match else []


def _join_compound_names(words: list[str]) -> list[str]:
    """Return `words` with each of `lexicon.COMPOUND_NAMES` as one item, so that its position word is not one."""
    joined_words = words[:1]
    for word in words[1:]:
        if f"{joined_words[-1]} {singularize_noun(word, [])}" in lexicon.COMPOUND_NAMES:
            joined_words[-1] += f" {word}"
        else:
            joined_words.append(word)
    return joined_words


def _take_noun_phrase(words: list[str]) -> list[str]:
    """Return the words before the first preposition, verb or second determiner."""
    phrase = words[:1]
    for previous, word, next_word in zip(words, words[1:], [*words[2:], ""], strict=False):
        if word == "of" and (previous in QUANTIFIERS or previous in COUNTS):  # "all of the dogs"
            continue
        follows_noun = previous not in _FUNCTION_WORDS | ATTRIBUTES | {"and", "or"}
        is_participle = len(word) > 4 and word.endswith("ing") and word not in lexicon.ING_NOUNS
        starts_clause = follows_noun and (is_participle or word in DETERMINERS)
        joins_adjectives = word in ("and", "or") and _joins_adjectives(phrase, next_word)
        if (word in BOUNDARIES and not joins_adjectives) or starts_clause or _is_verb(phrase, word, next_word):
            break
        phrase.append(word)
    has_no_subject = words[0] in BOUNDARIES or (len(words) > 1 and _is_inflected_verb(words[0]))  # "looks like a cat"
    return [] if has_no_subject else phrase


def _joins_adjectives(phrase: list[str], next_word: str) -> bool:
    """Return whether a conjunction between `phrase` and `next_word` comes before the noun."""
    previous = phrase[-1]
    if not next_word or next_word in DETERMINERS | BOUNDARIES or previous in _FUNCTION_WORDS:
        return False
    if previous in lexicon.NOUN_ATTRIBUTES:
        return next_word in ATTRIBUTES
    requires_plural = phrase[0] == "all" or not COUNTS.keys().isdisjoint(phrase)  # "all the happy and sad people"
    is_noun = _is_plural(previous) or previous in INVARIANT_NOUNS
    return (
        previous in ATTRIBUTES or (len(previous) > 4 and previous.endswith("ed")) or (requires_plural and not is_noun)
    )


def _is_verb(phrase: list[str], word: str, next_word: str) -> bool:
    """Return whether `word` is a present-tense verb that agrees with the noun of `phrase`, which precedes it."""
    nouns = [item for item in phrase if item not in _FUNCTION_WORDS | ATTRIBUTES]
    if not nouns or word in _FUNCTION_WORDS | ATTRIBUTES or "and" in phrase[-2:]:
        return False
    has_complement = next_word in lexicon.VERB_COMPLEMENTS
    if _is_plural(nouns[-1]):  # "the dogs chase a ball"
        return word in lexicon.VERBS or (has_complement and word not in lexicon.KNOWN_NOUNS)
    if not _is_plural(word) or phrase[0] in ("all", "these", "those") or not COUNTS.keys().isdisjoint(phrase):
        return False
    if _is_inflected_verb(word):
        return True
    if singularize_noun(word, []) in lexicon.KNOWN_NOUNS:  # "the baby elephants", but "the man ties a knot"
        return has_complement and next_word in DETERMINERS
    has_animate_subject = phrase[0] in DETERMINERS and nouns[-1] in lexicon.ANIMATE_NOUNS
    return has_complement or (has_animate_subject and bool(next_word))


def _is_inflected_verb(word: str) -> bool:
    """Return whether `word` is the third person singular of one of `lexicon.VERBS`."""
    stems = singularize_noun(word, []), word[:-1], word.removesuffix("es")
    return word.endswith("s") and not lexicon.VERBS.isdisjoint(stems)


def _is_plural(word: str) -> bool:
    noun = word.rpartition(" ")[2]
    return singularize_noun(noun, []) != noun
