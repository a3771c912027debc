"""The built-in dataset of colored shapes. The order of the random draws defines the scenes: do not change it."""

import functools
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .base import EXPRESSIONS_PER_SCENE, IMAGE_SIZE, Color, Description, Figure, Layout, SyntheticDataset

SCENE_COUNTS = {"train": 200_000, "val": 200, "test": 200}  # the number of scenes in each split
# Widths are fractions of the image. The maximum depends on the object count, or few scenes would fit their objects.
MIN_WIDTH = 0.25
MAX_WIDTHS = {3: 0.44, 4: 0.40, 5: 0.34}
MAX_PLACEMENT_ATTEMPTS = 60  # per object

BACKGROUND_COLOR = (30, 30, 36)
COLORS = {
    "red": (225, 50, 45),
    "green": (55, 180, 75),
    "blue": (55, 95, 235),
    "yellow": (240, 215, 50),
    "purple": (170, 70, 210),
    "white": (240, 240, 240),
}
SHAPES: dict[str, list[tuple[float, float]]] = {  # vertices in a unit square; the last two shapes are concave
    "square": [(0, 0), (1, 0), (1, 1), (0, 1)],
    "triangle": [(0.5, 0), (1, 1), (0, 1)],
    "trapezoid": [(0.25, 0), (0.75, 0), (1, 1), (0, 1)],
    "hexagon": [(0.25, 0), (0.75, 0), (1, 0.5), (0.75, 1), (0.25, 1), (0, 0.5)],
    "corner": [(0, 0), (0.5, 0), (0.5, 0.5), (1, 0.5), (1, 1), (0, 1)],
    "chevron": [(0, 0), (0.65, 0), (1, 0.5), (0.65, 1), (0, 1), (0.35, 0.5)],
}
EXTREMES = {  # for each superlative, the coordinate of an object's center along that direction
    "leftmost": lambda scene_object: -scene_object.x - scene_object.width / 2,
    "rightmost": lambda scene_object: scene_object.x + scene_object.width / 2,
    "top": lambda scene_object: -scene_object.y - scene_object.height / 2,
    "bottom": lambda scene_object: scene_object.y + scene_object.height / 2,
}
SUPERLATIVE_MARGIN = 0.15 * IMAGE_SIZE  # the distance by which a superlative must hold, in pixels


class SceneObject(NamedTuple):
    """A shape with its color and its bounding box in pixels."""

    shape: str  # a key of `SHAPES`
    color: str  # a key of `COLORS`
    x: float  # the left edge
    y: float  # the top edge
    width: float
    height: float

    def make_polygon(self) -> np.ndarray:
        """Return the vertices [n, 2] in pixels."""
        return np.array(SHAPES[self.shape]) * (self.width, self.height) + (self.x, self.y)


def sample_objects(
    rng: random.Random, count: int, width_range: tuple[float, float], shapes: Sequence[str], colors: Sequence[str]
) -> list[SceneObject]:
    """Return `count` objects that do not touch, or fewer if one does not fit. `width_range` holds fractions."""
    objects: list[SceneObject] = []
    while len(objects) < count:
        width = IMAGE_SIZE * rng.uniform(*width_range)
        height = width * rng.uniform(0.85, 1.15)
        position = _sample_free_position(rng, width, height, objects)
        if position is None:
            break
        objects.append(SceneObject(rng.choice(shapes), rng.choice(colors), *position, width, height))
    return objects


def sample_scene(rng: random.Random, count: int) -> list[SceneObject]:
    """Return exactly `count` objects of any shape and color. `count` is a key of `MAX_WIDTHS`."""
    while True:
        objects = sample_objects(rng, count, (MIN_WIDTH, MAX_WIDTHS[count]), list(SHAPES), list(COLORS))
        if len(objects) == count:
            return objects


def make_figures(objects: Sequence[SceneObject]) -> list[Figure]:
    """Return the flat figure of each of `objects`."""
    return [Figure(COLORS[scene_object.color], (scene_object.make_polygon(),)) for scene_object in objects]


def _sample_free_position(
    rng: random.Random, width: float, height: float, objects: Sequence[SceneObject]
) -> tuple[float, float] | None:
    """Return the x and y of a box that is at least 1 pixel from all `objects`, or None if every attempt fails."""
    for _ in range(MAX_PLACEMENT_ATTEMPTS):
        x, y = (IMAGE_SIZE - width) * rng.random(), (IMAGE_SIZE - height) * rng.random()
        if not any(
            -width - 1 < x - other.x < other.width + 1 and -height - 1 < y - other.y < other.height + 1
            for other in objects
        ):
            return x, y
    return None


def find_superlatives(target: SceneObject, distractors: Sequence[SceneObject]) -> list[str]:
    """Return the keys of `EXTREMES` that distinguish `target` from all `distractors`, of which there must be one."""
    return [
        word
        for word, get_coordinate in EXTREMES.items()
        if get_coordinate(target) > max(map(get_coordinate, distractors)) + SUPERLATIVE_MARGIN
    ]


def list_expressions(target: SceneObject, objects: Sequence[SceneObject]) -> list[str]:
    """Return every expression that matches `target` and no other of `objects`."""
    others = [other for other in objects if other is not target]
    same_color = [other for other in others if other.color == target.color]
    distractors_by_noun = {
        "shape": others,
        f"{target.color} shape": same_color,
        f"{target.color} {target.shape}": [other for other in same_color if other.shape == target.shape],
    }
    expressions = []
    for noun, distractors in distractors_by_noun.items():
        if distractors:
            expressions += [f"the {word} {noun}" for word in find_superlatives(target, distractors)]
        else:
            expressions.append(f"the {noun}")
    return expressions


@functools.lru_cache(maxsize=1024)
def generate_scene(split: str, record_index: int) -> tuple[list[SceneObject], list[Description]]:
    """Return the objects of the scene at `record_index` of `split`, and its expressions with their objects' indices."""
    rng = random.Random(f"{split} {record_index}")
    count = rng.choice(list(MAX_WIDTHS))
    while True:
        objects = sample_scene(rng, count)
        texts_by_object = [list_expressions(target, objects) for target in objects]
        target_indices = [index for index, texts in enumerate(texts_by_object) if texts]
        if len(target_indices) >= EXPRESSIONS_PER_SCENE:
            target_indices = rng.sample(target_indices, EXPRESSIONS_PER_SCENE)
            return objects, [(rng.choice(texts_by_object[index]), (index,)) for index in target_indices]


class Scenes(SyntheticDataset):
    """Scenes of 3 to 5 flat shapes, which expressions identify by color, shape and position."""

    base_name = "scenes"
    scene_counts = SCENE_COUNTS

    def generate_layout(self, record_index: int) -> Layout:
        """Return the layout of the scene at `record_index`."""
        objects, expressions = generate_scene(self.split, record_index)
        return Layout(make_figures(objects), expressions)

    def render_image(self, record_index: int, labels: np.ndarray, colors: list[Color]) -> np.ndarray:
        """Fill each region of `labels` with its entry of `colors`."""
        return np.array([BACKGROUND_COLOR, *colors], np.uint8).take(labels, axis=0)

    def get_corpus(self) -> Iterator[str]:
        """Yield the words from which the expressions are built."""
        yield from ("the shape", *COLORS, *SHAPES, *EXTREMES)
