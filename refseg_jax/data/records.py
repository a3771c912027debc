"""A record is one image with its objects and expressions. An example is one expression of a record."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from ..io.images import open_image
from ..structures import boxes, masks, polygons

MAX_PRIORS = 100  # prior boxes per expression


@dataclasses.dataclass(frozen=True)
class AnnotatedObject:
    """One object's annotation, in pixels. An object without `rle` is box-only, and has no parts or holes."""

    box: np.ndarray  # [4]: x0, y0, x1, y1
    rle: masks.Rle | None = None
    parts: tuple[np.ndarray, ...] = ()  # polygons, each [n, 2]
    holes: tuple[np.ndarray, ...] = ()  # polygons, each [n, 2]


def merge_objects(objects: Sequence[AnnotatedObject]) -> AnnotatedObject:
    """Return the union of one or more `objects`. It is box-only if any of them is, since its mask would lack that."""
    if len(objects) == 1:
        return objects[0]
    box = polygons.compute_bounding_box([member.box.reshape(2, 2) for member in objects])
    rles = [member.rle for member in objects if member.rle]
    if len(rles) < len(objects):
        return AnnotatedObject(box)
    rle = masks.compute_union(rles)
    if any(member.holes for member in objects):  # one object may cover another's hole
        parts, holes = polygons.trace_contours(rle)
        return AnnotatedObject(box, rle, tuple(parts), tuple(holes))
    return AnnotatedObject(box, rle, tuple(part for member in objects for part in member.parts))


class Expression(NamedTuple):
    """A text that refers to zero, one or several objects of a record."""

    id: str
    text: str
    targets: tuple[int, ...]  # indices into `Record.objects`; empty if nothing in the image matches
    label: str = ""  # the category that the text refers to, or "" if the source states no single one


@dataclasses.dataclass(frozen=True)
class Record:
    """One encoded image with its objects and expressions."""

    source_id: str  # identifies the image across datasets, such as "coco:581857"
    encoded_image: bytes  # the content of the image file
    height: int
    width: int
    objects: tuple[AnnotatedObject, ...]  # including those that no expression refers to
    expressions: tuple[Expression, ...]
    upright: bool = True  # False if the annotations ignore the image's EXIF rotation
    aliases: tuple[str, ...] = ()  # additional source ids; only their hashes are stored, next to the table

    @functools.cached_property
    def content_hash(self) -> bytes:
        """The SHA-256 of everything that determines the decoded pixels."""
        return hashlib.sha256(self.encoded_image + bytes([self.upright])).digest()

    def open_image(self) -> Image.Image:
        """Return the decoded RGB image, in the orientation of the annotations."""
        return open_image(self.encoded_image, upright=self.upright, name=self.source_id)


class ExampleSummary(NamedTuple):
    """The properties of an example that determine batch shapes. They are available without reading its record."""

    text: str
    rings: int  # the number of parts and holes
    vertices: int  # the number of vertices in all rings
    perimeter: float  # the L1 length of all rings, in pixels


def summarize_example(text: str, rings: tuple[np.ndarray, ...]) -> ExampleSummary:
    """Return the summary of an expression's `text` and its target's `rings`, each [n, 2]."""
    return ExampleSummary(text, len(rings), sum(map(len, rings)), polygons.compute_perimeter(rings))


class PriorBoxes(NamedTuple):
    """The boxes of possible distractors for one expression, best first."""

    boxes: np.ndarray  # [n, 4] in pixels
    scores: np.ndarray  # [n]
    threshold: float  # the default minimum score for the detector that produced them

    @classmethod
    def from_annotations(cls, example: Example) -> PriorBoxes:
        """Return the annotated boxes of the other objects in the image of `example`, largest first."""
        target_ids = set(map(id, example.targets))
        other_boxes = np.array([other.box for other in example.record.objects if id(other) not in target_ids])
        other_boxes = other_boxes.reshape(-1, 4)
        largest_indices = np.argsort(-boxes.compute_area(other_boxes), kind="stable")[:MAX_PRIORS]
        return cls(other_boxes[largest_indices], np.ones(len(largest_indices)), threshold=0.0)


@dataclasses.dataclass(frozen=True)
class Example:
    """One expression and the objects that it refers to. The image and the mask are decoded on first use."""

    record: Record = dataclasses.field(repr=False)
    id: str
    expression: str
    targets: tuple[AnnotatedObject, ...] = dataclasses.field(repr=False)  # zero, one or several
    priors: PriorBoxes | None = dataclasses.field(default=None, repr=False)
    label: str = ""  # the category that the expression refers to, or "" if the source states no single one

    @property
    def is_present(self) -> bool:
        """Whether the expression has a target."""
        return bool(self.targets)

    @functools.cached_property
    def target(self) -> AnnotatedObject:
        """The union of `targets`. If there are none, it has a zero box, an empty mask and no polygons."""
        if self.targets:
            return merge_objects(self.targets)
        return AnnotatedObject(np.zeros(4), masks.rasterize_polygons([], self.record.height, self.record.width))

    @functools.cached_property
    def image(self) -> np.ndarray:
        """The RGB image as uint8 [height, width, 3]."""
        return np.array(self.record.open_image())

    @functools.cached_property
    def mask(self) -> np.ndarray | None:
        """The target's mask as bool [height, width], or None if the example is box-only."""
        return None if self.target.rle is None else masks.decode(self.target.rle)

    @property
    def box(self) -> np.ndarray:
        """The target's box [4] as x0, y0, x1, y1 in pixels."""
        return self.target.box

    @property
    def polygons(self) -> list[np.ndarray]:
        """The polygon [n, 2] of each part of the target."""
        return list(self.target.parts)

    @property
    def holes(self) -> list[np.ndarray]:
        """The polygon [n, 2] of each hole in the target."""
        return list(self.target.holes)

    @property
    def prior_boxes(self) -> np.ndarray | None:
        """The boxes [n, 4] of possible distractors, best first, or None if the dataset has none."""
        return None if self.priors is None else self.priors.boxes
