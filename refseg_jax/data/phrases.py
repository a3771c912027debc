"""Finding the noun phrases of a caption, which a detector uses as queries."""

import re

Span = tuple[int, int]  # a half-open range of character indices

_WORD_PATTERN = re.compile(r"\w+(?:-\w+)*|'\w*|[^\w\s]")
_WORD_CLASSES = {"DT": "d", "JJ": "a", "NN": "n"}  # by the first two letters of a Penn Treebank tag
# The tagger labels these as nouns, but in a referring expression they locate an object instead of naming one.
_POSITION_WORDS = {
    *("left", "right", "top", "bottom", "front", "back", "rear", "middle", "center", "centre"),
    *("side", "corner", "edge", "end", "row", "foreground", "background"),
    *("one", "ones", "pic", "picture", "photo", "image"),
}


def find_noun_phrases(caption: str) -> list[Span]:
    """Return the span of each noun phrase in `caption`, or one span of the entire caption if it has none.

    A noun phrase is an optional determiner, any number of adjectives, and one or more nouns.
    """
    from textblob.en.taggers import PatternTagger  # slow to import; the package includes its lexicon

    words = list(_WORD_PATTERN.finditer(caption))
    head_words = [word[0].lower().rpartition("-")[2] or "-" for word in words]  # a compound's last part sets its tag
    tagged_words = PatternTagger().tag(" ".join(head_words), tokenize=False)
    classes = "".join(_classify_word(word, tag) for word, tag in tagged_words)
    # The lexicon has one tag per word, so "bear", "sink" and "orange" are never nouns. Treat as a noun a base-form
    # verb that starts the caption or follows a modifier, and the last adjective of a phrase that has no noun.
    classes = re.sub(r"(^|[dap])v", r"\1n", classes)
    classes = re.sub(r"(^[ap]*|d[ap]*)a(?![apn])", r"\1n", classes)
    phrases = re.finditer("d?[ap]*n+", classes)
    spans = [(words[phrase.start()].start(), words[phrase.end() - 1].end()) for phrase in phrases]
    return spans or [(words[0].start(), words[-1].end())]


def _classify_word(word: str, tag: str) -> str:
    """Return d (determiner), a (adjective), n (noun), p (position word), v (base-form verb) or - (other)."""
    if word in _POSITION_WORDS:
        return "p"
    if not word[0].isalnum():
        return "-"
    return "v" if tag == "VB" else _WORD_CLASSES.get(tag[:2], "-")
