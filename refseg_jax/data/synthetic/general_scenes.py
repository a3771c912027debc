"""Synthetic scenes whose expressions refer to zero, one or several shapes.

The order of the random draws defines the scenes: do not change it.
"""

import functools
import itertools
import random
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from . import scenes
from .base import EXPRESSIONS_PER_SCENE, Description, Layout
from .scenes import COLORS, SceneObject, Scenes

TARGET_COUNT_PROBABILITIES = 0.25, 0.5, 0.2, 0.05  # of an expression with 0, 1, 2 and 3 targets
# The fraction of absent expressions whose color and shape both occur, on different objects. The others name a color
# that does not occur.
HARD_ABSENT_FRACTION = 0.25


def _list_singular_descriptions(rng: random.Random, objects: Sequence[SceneObject]) -> list[Description]:
    """Return one random expression for each of `objects` that has one."""
    texts_by_object = [scenes.list_expressions(target, objects) for target in objects]
    return [(rng.choice(texts), (index,)) for index, texts in enumerate(texts_by_object) if texts]


def _list_plural_descriptions(objects: Sequence[SceneObject], target_count: int) -> list[Description]:
    """Return the expressions that match `target_count` of `objects` by one color or, if there are none, by two."""
    colors = list(dict.fromkeys(scene_object.color for scene_object in objects))
    descriptions = []
    for color_count in (1, 2):
        for named_colors in itertools.permutations(colors, color_count):
            targets = tuple(index for index, target in enumerate(objects) if target.color in named_colors)
            if len(targets) == target_count:
                descriptions.append((f"all the {' and '.join(named_colors)} shapes", targets))
        if descriptions:
            break
    return descriptions


def _list_hard_absent_descriptions(objects: Sequence[SceneObject]) -> list[Description]:
    """Return the expressions that combine the color of one of `objects` with the shape of another, and match none."""
    present = {(scene_object.color, scene_object.shape) for scene_object in objects}
    combinations = {(color, shape) for color, _ in present for _, shape in present}
    return [(f"the {color} {shape}", ()) for color, shape in sorted(combinations - present)]


def _list_recolored_descriptions(rng: random.Random, objects: Sequence[SceneObject]) -> list[Description]:
    """Return true expressions with their colors replaced by absent ones, so that the wording does not reveal them."""
    present_colors = {scene_object.color for scene_object in objects}
    absent_colors = [color for color in COLORS if color not in present_colors]
    descriptions: list[Description] = []
    for text, _ in _list_singular_descriptions(rng, objects) + _list_plural_descriptions(objects, 2)[:2]:
        colors = [word for word in text.split() if word in COLORS]
        if 0 < len(colors) <= len(absent_colors):
            replacements = dict(zip(colors, rng.sample(absent_colors, len(colors)), strict=True))
            descriptions.append((" ".join(replacements.get(word, word) for word in text.split()), ()))
    return descriptions


def _list_descriptions(rng: random.Random, objects: Sequence[SceneObject], target_count: int) -> list[Description]:
    if target_count > 1:
        return _list_plural_descriptions(objects, target_count)
    if target_count == 1:
        return _list_singular_descriptions(rng, objects)
    if rng.random() < HARD_ABSENT_FRACTION:
        return _list_hard_absent_descriptions(objects)
    return _list_recolored_descriptions(rng, objects)


@functools.lru_cache(maxsize=1024)
def _generate_layout(split: str, record_index: int, target_counts: tuple[int, ...]) -> Layout:
    """Return a scene with one expression for each of `target_counts`, whose texts differ."""
    rng = random.Random(f"general {split} {record_index}")
    while True:
        object_count = rng.choice(list(scenes.MAX_WIDTHS))  # redrawn, since some `target_counts` need five objects
        objects = scenes.sample_scene(rng, object_count)
        candidates = [_list_descriptions(rng, objects, target_count) for target_count in target_counts]
        descriptions = [rng.choice(group) for group in candidates if group]
        if len(set(descriptions)) == len(target_counts):
            return Layout(scenes.make_figures(objects), descriptions)


class GeneralScenes(Scenes):
    """Scenes like those of `Scenes`, in which a quarter of the expressions are absent and a quarter are plural."""

    base_name = "general_scenes"

    def __init__(self, split: str) -> None:
        super().__init__(split)
        rng = np.random.RandomState(zlib.crc32(split.encode()))  # NumPy keeps this generator's output stable
        counts = rng.choice(len(TARGET_COUNT_PROBABILITIES), len(self), p=TARGET_COUNT_PROBABILITIES)
        self.target_counts = counts.astype(np.int32)

    def generate_layout(self, record_index: int) -> Layout:
        """Return the layout of the scene at `record_index`."""
        target_counts = self.target_counts.reshape(-1, EXPRESSIONS_PER_SCENE)[record_index]
        return _generate_layout(self.split, record_index, tuple(target_counts.tolist()))

    def get_corpus(self) -> Iterator[str]:
        """Yield the words from which the expressions are built."""
        yield from super().get_corpus()
        yield "all and all the shapes"  # a prompt may treat its first word differently
