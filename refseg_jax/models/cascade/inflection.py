"""The singular and the plural of English nouns."""

import re

IRREGULAR_PLURALS = {
    **{"person": "people", "man": "men", "woman": "women", "child": "children", "foot": "feet", "tooth": "teeth"},
    **{"mouse": "mice", "goose": "geese", "ox": "oxen", "cactus": "cacti", "bus": "buses", "cookie": "cookies"},
    **{"knife": "knives", "leaf": "leaves", "calf": "calves", "shelf": "shelves", "wolf": "wolves", "loaf": "loaves"},
    **{"tomato": "tomatoes", "potato": "potatoes", "tie": "ties", "pie": "pies", "taxi": "taxis"},
}
_IRREGULAR_SINGULARS = {plural: singular for singular, plural in IRREGULAR_PLURALS.items()}
_IRREGULAR_SINGULARS |= {"everyone": "person", "everybody": "person"}
INVARIANT_NOUNS = {"sheep", "fish", "deer", "broccoli", "cattle", "aircraft"}
# These end like a plural, but name one object.
_SINGULAR_NOUNS = {"jeans", "pants", "shorts", "trousers", "leggings", "clothes", "sleeves", "stripes", "sprinkles"}
_SINGULAR_NOUNS |= {"sunglasses", "goggles", "scissors", "skis", "lens", "canvas", "gas"}


def singularize_noun(noun: str, modifiers: list[str]) -> str:
    """Return the singular of `noun`, or `noun` itself if it is not a plural. `modifiers` are the words before it."""
    if noun in _IRREGULAR_SINGULARS:
        return _IRREGULAR_SINGULARS[noun]
    is_eyewear = noun == "glasses" and "wine" not in modifiers
    if is_eyewear or noun in _SINGULAR_NOUNS or not re.fullmatch("[a-z]{2,}s(?<![siu]s)", noun):
        return noun
    return re.sub("(?<=[^aeiou])ies$", "y", noun) if noun.endswith("ies") else re.sub("(ss|sh|ch|x)es$|s$", r"\1", noun)


def pluralize_name(name: str) -> str:
    """Return the plural of a category's `name`, whose last word is its noun."""
    *modifiers, noun = name.split(" ")
    if noun in IRREGULAR_PLURALS:
        noun = IRREGULAR_PLURALS[noun]
    elif re.search("(ss|sh|ch|x)$", noun) and noun not in INVARIANT_NOUNS:
        noun += "es"
    elif not noun.endswith("s") and noun not in INVARIANT_NOUNS:
        noun = re.sub("(?<=[^aeiou])y$", "ie", noun) + "s"
    return " ".join([*modifiers, noun])
