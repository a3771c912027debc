"""The base class of datasets whose scenes are generated on demand from the split's name and the record's index."""

import abc
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from ...errors import UserError
from ...structures import masks, polygons
from ..dataset import Dataset
from ..records import AnnotatedObject, ExampleSummary, Expression, PriorBoxes, Record, summarize_example

IMAGE_SIZE = 96  # the height and the width, in pixels
EXPRESSIONS_PER_SCENE = 3

Color = tuple[int, int, int]
Description = tuple[str, tuple[int, ...]]  # a text, and the indices of the figures that it refers to


class Figure(NamedTuple):
    """The visible region of one shape. Each part and hole is [n, 2], in pixels."""

    color: Color
    parts: tuple[np.ndarray, ...]
    holes: tuple[np.ndarray, ...] = ()


class Layout(NamedTuple):
    """A scene before it is rendered."""

    figures: list[Figure]
    expressions: list[Description]
    occluders: tuple[Figure, ...] = ()  # rendered on the pixels that no figure covers, and not annotated


class SyntheticDataset(Dataset):
    """A dataset whose subclass generates each scene's layout and renders it."""

    base_name: ClassVar[str]  # the name in a config, without the split
    scene_counts: ClassVar[Mapping[str, int]]  # by split

    def __init__(self, split: str) -> None:
        if split not in self.scene_counts:
            raise UserError(f"{self.base_name} has no split {split!r}; it has {', '.join(self.scene_counts)}")
        self.split, self.name = split, f"{self.base_name}:{split}"
        self.record_offsets = EXPRESSIONS_PER_SCENE * np.arange(self.scene_counts[split] + 1)
        self.target_counts = np.ones(len(self), np.int32)

    @abc.abstractmethod
    def generate_layout(self, record_index: int) -> Layout:
        """Return the layout of the scene at `record_index`."""

    @abc.abstractmethod
    def render_image(self, record_index: int, labels: np.ndarray, colors: list[Color]) -> np.ndarray:
        """Return the scene at `record_index` as uint8 [IMAGE_SIZE, IMAGE_SIZE, 3].

        `labels` [IMAGE_SIZE, IMAGE_SIZE] has each pixel's 1-based index into `colors`, or 0 for the background.
        """

    def read_record(self, record_index: int) -> Record:
        """Generate and render the scene at `record_index`."""
        layout = self.generate_layout(record_index)
        figures = [*layout.figures, *layout.occluders]
        labels = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.uint8, order="F")
        objects = []
        for label, (_, parts, holes) in enumerate(figures, 1):
            rle = masks.rasterize_polygons(parts, IMAGE_SIZE, IMAGE_SIZE, holes=holes)
            labels += masks.decode(rle) * (labels == 0) * np.uint8(label)
            objects.append(AnnotatedObject(polygons.compute_bounding_box(parts), rle, parts, holes))
        pixels = self.render_image(record_index, labels, [figure.color for figure in figures])
        source_id = f"{self.name}:{record_index}"
        return Record(
            source_id=source_id,
            encoded_image=b"P6 %d %d 255 " % (IMAGE_SIZE, IMAGE_SIZE) + pixels.tobytes(),  # PPM needs no encoder
            height=IMAGE_SIZE,
            width=IMAGE_SIZE,
            objects=tuple(objects[: len(layout.figures)]),
            expressions=tuple(
                Expression(f"{source_id}:{index}", text, targets)
                for index, (text, targets) in enumerate(layout.expressions)
            ),
        )

    def get_image_sizes(self) -> np.ndarray:
        """Return int [record_count, 2]: the width and the height, which all scenes share."""
        return np.broadcast_to(IMAGE_SIZE, (self.record_count, 2))

    def get_summary(self, index: int) -> ExampleSummary:
        """Return the summary of the example at `index`, without rendering its scene."""
        text, targets, _ = self._generate_example(index)
        return summarize_example(text, tuple(ring for target in targets for ring in target.parts + target.holes))

    def get_priors(self, index: int) -> PriorBoxes:
        """Return the boxes of the other objects in the scene of the example at `index`."""
        _, _, distractors = self._generate_example(index)
        boxes = np.array([polygons.compute_bounding_box(figure.parts) for figure in distractors]).reshape(-1, 4)
        return PriorBoxes(boxes, np.ones(len(boxes)), threshold=0.0)

    def _generate_example(self, index: int) -> tuple[str, list[Figure], list[Figure]]:
        """Return the expression, the target figures and the other figures."""
        record_index, expression_index = divmod(index, EXPRESSIONS_PER_SCENE)
        figures, expressions, _ = self.generate_layout(record_index)
        text, targets = expressions[expression_index]
        distractors = [figure for figure_index, figure in enumerate(figures) if figure_index not in targets]
        return text, [figures[target] for target in targets], distractors
