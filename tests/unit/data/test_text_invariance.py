"""Which expressions a flip, a crop or a color change could falsify."""

import pytest

from refseg_jax.data.text_invariance import depends_on_context, mentions_color, mirror_text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Top-LEFT dog, rightmost.", "Top-RIGHT dog, leftmost."),
        ("Left of the right-hand door", "Right of the left-hand door"),
        ("left_lung", "right_lung"),
        ("the man's lefthand glove", "the man's righthand glove"),
        ("2nd from left", "2nd from right"),
        ("second from the top", "second from the top"),
        ("on the right behind the dog", "on the left behind the dog"),
        ("bright upright piano", "bright upright piano"),
        ("leftovers under the clock", "leftovers under the clock"),
        ("", ""),
    ],
)
def test_mirroring_swaps_sides_and_keeps_everything_else(text, expected):
    assert mirror_text(text) == expected
    assert mirror_text(expected) == text


@pytest.mark.parametrize(
    "text",
    [
        *("topleft dog", "dog on rigth", "rt dog", "donut at 9 o'clock", "donut at nine o clock", "slice at 3pm"),
        *("second cup", "last one", "man right behind the dog", "right next to her", "the slice left over"),
        *("cup right near the plate", "right on the table", "the slice that is left", "what's left of the pizza"),
        *("player 12", 'the "stop" sign', "sign that says exit", "east tower", "der Mann links", "左边的狗"),
    ],
)
def test_text_that_no_swap_repairs_is_not_mirrored(text):
    assert mirror_text(text) is None


@pytest.mark.parametrize(
    "text",
    [
        *("leftmost dog", "middle cup", "third cup", "top shelf", "man next to the car", "tallest giraffe"),
        *("bigger bowl", "woman holding an umbrella", "dog without a collar", "the other cat", "cut-off bus", "狗"),
    ],
)
def test_positions_relations_and_comparisons_depend_on_context(text):
    assert depends_on_context(text)


@pytest.mark.parametrize("text", ["forklift", "all red cars", "two dogs", "safety vest", "tall building"])
def test_names_and_attributes_do_not_depend_on_context(text):
    assert not depends_on_context(text)


def test_color_words_are_recognized():
    assert all(map(mentions_color, ["Red car", "dark-haired man", "greenish vase", "multicoloured kite", "红车"]))
    assert not any(map(mentions_color, ["forklift", "shredder", "left dog"]))
