"""Which changes to an image leave an English expression true, judged by its words. Uncertain cases are rejected."""

import re

_WORD_PATTERN = re.compile(r"[^\W_]+")
# "left" or "right" as a word, or as the start of "leftmost" and the like. A hyphen or an underscore ends a word.
_SIDE_PATTERN = re.compile(
    r"(?<![^\W_])(?:left|right)(?=(?:most|est|er|hand|handed|side|wards?)?(?![^\W_]))", re.IGNORECASE
)
_OPPOSITE_SIDES = {"left": "right", "right": "left"}


def _make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


# A mirror falsifies these too, but no swap repairs them: abbreviated and foreign sides, directions, and writing.
_UNMIRRORABLE_WORDS = _make_word_set(
    """l r lt rt lh rh lhs rhs lft rght rite oclock pm east west eastern western northeast northwest southeast southwest
    clockwise counterclockwise anticlockwise port starboard says say saying reads written letter letters word number
    links linke linken linker rechts rechte rechten rechter gauche droit droite izquierda izquierdo derecha derecho
    sinistra sinistro destra destro esquerda esquerdo direita direito"""
)
_NON_SIDE_WORDS = _make_word_set("bright upright copyright leftover leftovers rigid")
_UNMIRRORABLE_PATTERN = re.compile(r"\bo clock\b|\b\d+(?:am|pm|o|oclock)?\b|\b(?:is|are|s|whats|one|ones) left\b")
# "right behind the dog" and "left over" name no side, whereas "on the right behind the dog" does.
_NON_SIDE_PATTERN = re.compile(
    r"(\w*) ?\b(?:left|right) "
    r"(?:next|beside|behind|above|over|below|under|underneath|beneath|by|there|here|in|on|at|near|between"
    r"|outside|inside|up|down|across|against|before|after)\b"
)
_SIDE_MODIFIERS = _make_word_set("on the to at from far very top bottom upper lower back front")
_ORDINALS = _make_word_set("first second third fourth fifth sixth seventh last 1st 2nd 3rd 4th 5th 6th 7th")
_DIRECTIONS = _make_word_set("top bottom front back up down")

_CONTEXT_WORDS = _make_word_set(  # positions, relations to other objects, comparisons and negations
    """middle center centre mid central upper lower rear far near nearby close foreground background corner side edge
    end row half partial partially cut off out visible whole entire north south in on at of to by with without from
    under underneath beneath over above below behind beside besides between next inside outside around along against
    across through into onto toward towards opposite among amongst atop w who which whose where that thats has have
    than most more least less other another only same not no bigger smaller taller shorter larger longer higher
    closer nearer farther further older younger darker lighter topmost bottommost centermost"""
)
_CONTEXT_PATTERN = re.compile(r"\b\w{3,}est\b|\b\w{2,}ing (?!$)")  # a superlative, or a verb with an object
_COLOR_WORDS = _make_word_set(
    """red orange yellow green blue purple violet pink brown black white gray grey tan beige cream gold golden silver
    teal turquoise cyan magenta maroon navy olive lime lavender khaki burgundy blond blonde brunette redhead blk wht
    dark darker darkest light lighter lightest bright brighter brightest pale lit shade shadow ripe unripe rusty"""
)
_COLOR_PATTERN = re.compile(r"colou?r|\b(?:redd|yellow|green|blue?|purpl|pink|brown|whit|gr[ae]y)(?:ish|er|est)\b")


def mirror_text(text: str) -> str | None:
    """Return the text that describes the same objects in the mirrored image, or None if that is uncertain.

    Only "left" and "right" change, and they keep their case.
    """
    words = _split_words(text)
    phrase = " ".join(words)
    has_direction = _SIDE_PATTERN.search(text) or not _DIRECTIONS.isdisjoint(words)
    if (
        not _has_only_ascii_letters(text)
        or '"' in text
        or any(map(_is_unmirrorable_word, words))
        or _UNMIRRORABLE_PATTERN.search(phrase)
        or not _SIDE_MODIFIERS.issuperset(_NON_SIDE_PATTERN.findall(phrase))
        or (not _ORDINALS.isdisjoint(words) and not has_direction)  # "second cup" counts from the left
    ):
        return None
    return _SIDE_PATTERN.sub(lambda match: _swap_side(match[0]), text)


def depends_on_context(text: str) -> bool:
    """Return whether the meaning of `text` may depend on the frame of the image, or on objects besides its targets."""
    words = _split_words(text)
    return bool(
        mirror_text(text) != text
        or not (_CONTEXT_WORDS | _ORDINALS | _DIRECTIONS).isdisjoint(words)
        or _CONTEXT_PATTERN.search(" ".join(words))
    )


def mentions_color(text: str) -> bool:
    """Return whether `text` may name a color or a brightness."""
    return bool(
        not _has_only_ascii_letters(text)
        or not _COLOR_WORDS.isdisjoint(_split_words(text))
        or _COLOR_PATTERN.search(text.lower())
    )


def _split_words(text: str) -> list[str]:
    return _WORD_PATTERN.findall(text.lower())


def _has_only_ascii_letters(text: str) -> bool:
    return all(character.isascii() for character in text if character.isalpha())


def _is_unmirrorable_word(word: str) -> bool:
    if word in _NON_SIDE_WORDS or _SIDE_PATTERN.match(word):
        return False
    return word in _UNMIRRORABLE_WORDS or word.startswith(("lef", "rig")) or word.endswith(("left", "right"))


def _swap_side(side: str) -> str:
    opposite = _OPPOSITE_SIDES[side.lower()]
    if side.isupper():
        return opposite.upper()
    return opposite.capitalize() if side[0].isupper() else opposite
