"""Harder synthetic scenes, with distractors that differ only in position, occluding bars, holes and textures.

The order of the random draws defines the scenes: do not change it.
"""

import functools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...structures import polygons
from . import scenes
from .base import EXPRESSIONS_PER_SCENE, IMAGE_SIZE, Color, Description, Figure, Layout, SyntheticDataset
from .scenes import COLORS, EXTREMES, SUPERLATIVE_MARGIN, SceneObject

SCENE_COUNTS = {"train": 500_000, "val": 300, "test": 600}
MIN_WIDTH = 0.22  # a fraction of the image
MAX_WIDTHS = {4: 0.38, 5: 0.33}  # by object count
SHAPES = {name: scenes.SHAPES[name] for name in ("square", "triangle", "corner", "chevron")}
SHAPES["circle"] = [(0.5 + 0.5 * np.cos(angle), 0.5 + 0.5 * np.sin(angle)) for angle in np.arange(10) * np.pi / 5]
CONVEX_SHAPES = ("square", "triangle", "circle")  # only these get a hole or a bar
RELATIONS = {"left of": "leftmost", "right of": "rightmost", "above": "top", "below": "bottom"}  # to keys of EXTREMES
RELATION_MARGIN = 7.0  # the pixels by which an anchor's center must separate the target's from the distractors'
HOLE_PROBABILITY = 0.3
BAR_PROBABILITY = 0.3
BAR_WIDTH = 4.0  # pixels
BAR_COLOR = (125, 120, 110)
MAX_ROTATION = 0.35  # radians
VERTEX_NOISE = 0.06  # the standard deviation, as a fraction of the shape's size


class _Expressions(NamedTuple):
    """The expressions that match exactly one object, by type."""

    plain: list[str]  # "the red square"
    superlative: list[str]  # "the leftmost square"
    relational: list[str]  # "the square above the red circle"


def _list_nouns(scene_object: SceneObject) -> list[str]:
    """Return the noun phrases that match `scene_object`, the most specific one last."""
    return [f"{scene_object.color} shape", scene_object.shape, f"{scene_object.color} {scene_object.shape}"]


def _compute_center_distance(first: SceneObject, second: SceneObject) -> float:
    return math.hypot(*(EXTREMES[word](first) - EXTREMES[word](second) for word in ("leftmost", "top")))


def _find_relations(target: SceneObject, distractors: list[SceneObject], anchor: SceneObject) -> Iterator[str]:
    """Yield the relations to `anchor` that clearly hold for `target`, and clearly do not hold for `distractors`."""
    for relation, superlative in RELATIONS.items():
        get_coordinate = EXTREMES[superlative]
        lower_bound = max(map(get_coordinate, distractors)) + RELATION_MARGIN
        if lower_bound < get_coordinate(anchor) < get_coordinate(target) - RELATION_MARGIN:
            yield relation
    # Only this relation requires finding the anchor. For the others, the farthest candidate in that direction is right.
    distractor_distance = min(_compute_center_distance(distractor, anchor) for distractor in distractors)
    if _compute_center_distance(target, anchor) + SUPERLATIVE_MARGIN < distractor_distance:
        yield "nearest"


def _list_expressions(target: SceneObject, objects: list[SceneObject]) -> _Expressions:
    others = [other for other in objects if other is not target]
    all_nouns = [noun for scene_object in objects for noun in _list_nouns(scene_object)]
    anchors = [(other, _list_nouns(other)[-1]) for other in others]
    anchors = [(anchor, noun) for anchor, noun in anchors if all_nouns.count(noun) == 1]
    expressions = _Expressions([], [], [])
    for noun in _list_nouns(target):
        distractors = [other for other in others if noun in _list_nouns(other)]
        if not distractors:
            expressions.plain.append(f"the {noun}")
            continue
        expressions.superlative.extend(f"the {word} {noun}" for word in scenes.find_superlatives(target, distractors))
        for anchor, anchor_noun in anchors:
            if anchor not in distractors:
                relations = _find_relations(target, distractors, anchor)
                expressions.relational.extend(f"the {noun} {relation} the {anchor_noun}" for relation in relations)
    return expressions


def _sample_expression(rng: random.Random, expressions: _Expressions) -> str:
    # Few objects have a relational expression, so one is always used if it exists.
    groups = [expressions.relational] if expressions.relational else [texts for texts in expressions if texts]
    return rng.choice(rng.choice(groups))


def _sample_polygon(rng: random.Random, scene_object: SceneObject) -> np.ndarray:
    """Return vertices [n, 2] with a random rotation and noise, so that the shape and the box do not determine them."""
    is_circle = scene_object.shape == "circle"
    rotation = np.exp(1j * rng.uniform(-MAX_ROTATION, MAX_ROTATION) * (not is_circle))
    noise = 0.0 if is_circle else VERTEX_NOISE
    points = np.array(
        [complex(x, y) + noise * complex(rng.gauss(), rng.gauss()) for x, y in SHAPES[scene_object.shape]]
    )
    ring = (points * rotation).view(float).reshape(-1, 2)
    unit_ring = (ring - ring.min(0)) / np.ptp(ring, axis=0)
    return unit_ring * (scene_object.width, scene_object.height) + (scene_object.x, scene_object.y)


def _sample_figure(rng: random.Random, scene_object: SceneObject) -> tuple[Figure, Figure | None]:
    """Return the figure of `scene_object`, and the bar that splits it if it has one."""
    ring = _sample_polygon(rng, scene_object)
    color, center = COLORS[scene_object.color], ring.mean(0)
    variant = rng.random() if scene_object.shape in CONVEX_SHAPES else 1.0
    if variant < HOLE_PROBABILITY:
        corners = ring[[0, 2, 5, 7]] if scene_object.shape == "circle" else ring
        hole = center + rng.uniform(0.45, 0.6) * (corners[::-1] - center)
        return Figure(color, (ring,), (hole,)), None
    if variant >= HOLE_PROBABILITY + BAR_PROBABILITY:
        return Figure(color, (ring,)), None

    angle = rng.uniform(0, np.pi)
    normal = np.array([np.cos(angle), np.sin(angle)])  # perpendicular to the bar
    parts = tuple(
        polygons.clip_to_half_plane(ring, side * (ring - center) @ normal - BAR_WIDTH / 2) for side in (1, -1)
    )
    bar_corners = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * (scene_object.width / 2 + 3, BAR_WIDTH / 2)
    bar_axes = np.array([(normal[1], -normal[0]), normal])
    return Figure(color, parts), Figure(BAR_COLOR, (center + bar_corners @ bar_axes,))


@functools.lru_cache(maxsize=1024)
def _generate_layout(split: str, record_index: int) -> Layout:
    rng = random.Random(f"hard {split} {record_index}")
    count = rng.choice(list(MAX_WIDTHS))
    shapes, colors = rng.sample(list(SHAPES), 2), rng.sample(list(COLORS), 3)
    while True:
        objects = scenes.sample_objects(rng, count, (MIN_WIDTH, MAX_WIDTHS[count]), shapes, colors)
        if len(objects) < count:
            continue
        expressions_by_object = [_list_expressions(target, objects) for target in objects]
        target_indices = [index for index, expressions in enumerate(expressions_by_object) if any(expressions)]
        if len(target_indices) >= EXPRESSIONS_PER_SCENE:
            break
    target_indices = rng.sample(target_indices, EXPRESSIONS_PER_SCENE)
    texts: list[Description] = [
        (_sample_expression(rng, expressions_by_object[index]), (index,)) for index in target_indices
    ]
    figures, bars = zip(*(_sample_figure(rng, scene_object) for scene_object in objects), strict=True)
    return Layout(list(figures), texts, tuple(bar for bar in bars if bar is not None))


@functools.cache
def _generate_textures() -> np.ndarray:
    """Return brightness [64, IMAGE_SIZE, IMAGE_SIZE]: 32 striped and 32 checkered patterns, with noise."""
    rng = np.random.default_rng(0)
    frequencies, phases = rng.normal(0, 0.6, (2, 128)), rng.uniform(0, 7, 128)
    waves = np.sin(np.indices((IMAGE_SIZE, IMAGE_SIZE)).T @ frequencies + phases).T
    patterns = np.concatenate([waves[:32], waves[32:64] * waves[64:96]])
    return (0.8 + 0.15 * np.sign(patterns) + rng.uniform(-0.05, 0.05, patterns.shape)).astype(np.float32, order="C")


class HardScenes(SyntheticDataset):
    """Scenes of 4 or 5 textured shapes, which expressions also identify by their relation to another shape."""

    base_name = "hard_scenes"
    scene_counts = SCENE_COUNTS

    def generate_layout(self, record_index: int) -> Layout:
        """Return the layout of the scene at `record_index`."""
        return _generate_layout(self.split, record_index)

    def render_image(self, record_index: int, labels: np.ndarray, colors: list[Color]) -> np.ndarray:
        """Fill each region of `labels` with its entry of `colors`, modulated by a random texture."""
        rng = random.Random(f"paint {self.split} {record_index}")
        background_color = [rng.uniform(30, 100) for _ in range(3)]
        palette = np.array([background_color, *colors], np.float32)
        textures = _generate_textures()
        texture_offsets = labels.size * np.array(rng.sample(range(len(textures)), len(palette)))
        brightness = textures.take(texture_offsets.take(labels) + np.arange(labels.size).reshape(labels.shape))
        return (palette.take(labels, axis=0) * brightness[..., None]).astype(np.uint8)

    def get_corpus(self) -> Iterator[str]:
        """Yield the words from which the expressions are built."""
        yield from ("the nearest shape", *COLORS, *SHAPES, *EXTREMES, *RELATIONS)
