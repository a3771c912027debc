"""The English word classes that `grammar` uses."""

from .nouns import COMMON_NOUNS


def _make_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


SINGULAR_DETERMINERS = _make_word_set("a an one this")
DETERMINERS = SINGULAR_DETERMINERS | _make_word_set("the that these those any my his her its their")
QUANTIFIERS = _make_word_set("all every each both")
COUNTS = {"both": 2, "two": 2, "three": 3, "four": 4, "five": 5, "six": 6, "seven": 7, "eight": 8, "nine": 9, "ten": 10}
COUNTS |= {str(count): count for count in range(2, 10)}
# Matches an indefinite quantity at the start of an expression, as in "a few dogs".
QUANTITY_PATTERN = (
    "(an? |the )?((few|several|many|some|multiple|couple|dozen)( of)?|(lot|number|pair|group|crowd|herd|flock)s? of) "
)
POSITIONS = _make_word_set(
    """left right top bottom front back rear middle center centre upper lower far near closest nearest farthest furthest
    leftmost rightmost topmost first second third fourth last 1st 2nd 3rd 4th most very way foreground background corner
    side biggest largest smallest tallest shortest"""
)
ATTRIBUTES = _make_word_set(
    """red yellow green blue purple pink brown black white gray grey tan dark light big large small little tall short
    long young old older younger empty full blurry half partial"""
)
NOUN_ATTRIBUTES = _make_word_set("light orange")  # each is both an adjective and a noun
BOUNDARIES = _make_word_set(  # these end a noun phrase
    """in on at of to by with without from under over above below behind beside between next near inside around along
    against up down out off and or but not no who which whose where is are was has have w toward towards shes hes whos
    thats across through into onto past sideways backwards forwards upwards downwards indoors outdoors"""
)
ING_NOUNS = _make_word_set("building ceiling painting clothing railing earring crossing bearing string")

# Base forms of verbs that are rarely the head of a compound noun.
VERBS = _make_word_set(
    """wear hold stand sit look walk run ride play eat lie jump move fly swim drive carry appear approach arrive bark
    bend bite bounce catch chase chew climb come crawl crouch dance disappear dive do enter fall feed fight float follow
    gallop get give glide go graze grab hang hide hit hover kick kneel laugh lay lean leap lick pass perch pull push
    reach read rest rise say sing skate sleep smile sniff speak spin stare stay surf take talk throw touch travel try
    turn wait wander write"""
)
# A word before one of these is a verb: they start an object, or give a direction.
VERB_COMPLEMENTS = _make_word_set(
    "a an the his her its their him them it itself another away down into onto past toward towards forward backward"
)
ANIMATE_NOUNS = _make_word_set(
    """person man woman child boy girl kid guy lady baby player rider driver skier surfer cyclist animal dog puppy cat
    kitten bird horse cow sheep elephant bear zebra giraffe monkey panda lion tiger rabbit deer goat pig duck"""
)
BODY_PARTS = _make_word_set("head face eye ear nose lip tooth hand arm leg foot paw tail wing horn tusk")
KNOWN_NOUNS = ANIMATE_NOUNS | BODY_PARTS | {name.split()[-1] for name in COMMON_NOUNS}

# In these pairs of words, a position word is part of a name and does not select among objects.
_PART_NOUNS = _make_word_set(
    """door window windshield mirror view wheel tire tyre bumper fender light lamp headlight brake seat panel cover
    pocket camera entrance gate porch yard leg paw tooth"""
)
COMPOUND_NAMES = {f"{position} {noun}" for position in ("front", "back", "rear", "side") for noun in _PART_NOUNS}
COMPOUND_NAMES |= {f"{position} {noun}" for position in ("upper", "lower") for noun in ("arm", "body", "lip", "jaw")}
COMPOUND_NAMES |= {f"{noun} top" for noun in ("tank", "crop", "table", "counter", "stove", "roof", "bikini")}
COMPOUND_NAMES |= {"first aid", "first responder", "top hat", "back pack", "front desk", "front loader", "one way"}
COMPOUND_NAMES |= {"side table", "side dish", "side walk", "corner flag", "center line", "center console"}
COMPOUND_NAMES |= {"left turn", "right turn", "middle finger", "shopping center"}
