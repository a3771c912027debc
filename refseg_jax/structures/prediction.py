"""A model's prediction for one expression."""

import dataclasses
import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from . import masks, polygons

PRESENCE_THRESHOLD = 0.5  # the minimum `presence` at which a model sets `found`, unless it has its own threshold


class Candidates(NamedTuple):
    """The proposals that a model ranked, best first. `scores` and `none_score` sum to 1."""

    boxes: np.ndarray  # [n, 4]: x0, y0, x1, y1 in pixels
    scores: np.ndarray  # [n]
    none_score: float  # the probability that the expression refers to none of the proposals


@dataclasses.dataclass(frozen=True)
class Instance:
    """One object that an expression refers to, in pixels of the image after its EXIF rotation.

    Attributes:
        box: [4] as x0, y0, x1, y1, with x0 <= x1 and y0 <= y1.
        rle: The mask as a COCO run-length encoding.
        score: A confidence in [0, 1]. It is higher where the mask is more likely to be correct.
        rings: The vertices [n, 2] as the model emitted them, including degenerate rings of 1 or 2 vertices.
            None if the model predicts masks.
        has_oriented_rings: Whether the counterclockwise `rings` are holes.
    """

    box: np.ndarray
    rle: masks.Rle = dataclasses.field(repr=False)
    score: float
    _: dataclasses.KW_ONLY
    rings: Sequence[np.ndarray] | None = dataclasses.field(default=None, repr=False)
    has_oriented_rings: bool = dataclasses.field(default=False, repr=False)

    @property
    def mask(self) -> np.ndarray:
        """The mask as bool [height, width]. It is decoded at each access, so that a prediction stays small."""
        return masks.decode(self.rle)

    @property
    def polygons(self) -> list[np.ndarray]:
        """The polygon of each part of the mask, as float [n >= 3, 2]."""
        return self._parts_and_holes[0]

    @property
    def holes(self) -> list[np.ndarray]:
        """The polygon of each hole in those parts, as float [n >= 3, 2]."""
        return self._parts_and_holes[1]

    @functools.cached_property
    def _parts_and_holes(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        if self.rings is None:
            return polygons.trace_contours(self.rle)
        return split_parts_and_holes(self.rings, self.has_oriented_rings)


@dataclasses.dataclass(frozen=True)
class Prediction(Instance):
    """The zero, one or several objects that one expression refers to. The fields of `Instance` describe their union.

    Constructing a prediction with `found=False`, also through `dataclasses.replace`, moves its box, mask and instances
    to `best_guess` and leaves it empty.

    Attributes:
        truncated: Whether decoding stopped at the token limit instead of at the end token.
        attention: [vertices, rows, columns]: the decoder's attention over the whole image for each emitted vertex.
        candidates: The ranked proposals, if the model ranks proposals.
        presence: The probability that the expression refers to any object. None if the model does not estimate it.
        found: False if the expression refers to no object.
        separate_instances: The objects, best first, if there are several. `from_instances` sets it; read `instances`.
        best_guess: If `found` is False, the prediction before it was cleared. cIoU counts its mask.
    """

    truncated: bool = False
    _: dataclasses.KW_ONLY
    attention: np.ndarray | None = dataclasses.field(default=None, repr=False)
    candidates: Candidates | None = dataclasses.field(default=None, repr=False)
    presence: float | None = None
    found: bool = True
    separate_instances: tuple[Instance, ...] = dataclasses.field(default=(), repr=False)
    best_guess: Prediction | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "found", bool(self.found))  # a NumPy bool is not JSON-serializable
        if self.found or self.best_guess is not None:
            return
        uncleared_fields: dict[str, Any] = get_fields(self, Prediction) | {"found": True}
        cleared_fields = {
            "best_guess": Prediction(**uncleared_fields),
            "box": np.zeros(4),
            "rle": masks.rasterize_polygons([], *self.rle["size"]),
            "rings": [],
            "attention": None,
            "separate_instances": (),
        }
        for name, value in cleared_fields.items():
            object.__setattr__(self, name, value)

    @classmethod
    def from_instances(cls, instances: Iterable[Instance], height: int, width: int, **fields: Any) -> Self:
        """Return the prediction that consists of `instances`, in an image of `height` by `width` pixels.

        Its mask is their union, its box encloses their boxes, and its score is the highest of their scores.

        Args:
            instances: The objects, in any order. If there are none, `found` is False.
            height: The image's height.
            width: The image's width.
            **fields: Any other fields, such as `presence`, `found` and `candidates`.
        """
        ranked_instances = sorted(instances, key=operator.attrgetter("score"), reverse=True)
        if not ranked_instances:
            fields["found"] = False
            ranked_instances = [Instance(np.zeros(4), masks.rasterize_polygons([], height, width), score=0.0)]
        if len(ranked_instances) == 1:
            return cls(**get_fields(ranked_instances[0], Instance) | fields)
        union_fields: dict[str, Any] = {
            "box": polygons.compute_bounding_box([instance.box.reshape(2, 2) for instance in ranked_instances]),
            "rle": masks.compute_union([instance.rle for instance in ranked_instances]),
            "score": ranked_instances[0].score,
            "separate_instances": tuple(ranked_instances),
        }
        return cls(**union_fields | fields)

    @property
    def instances(self) -> list[Instance]:
        """The objects, best first. It is empty if `found` is False. A prediction of one object is its own instance."""
        return list(self.separate_instances or [self]) if self.found else []

    def replace_instances(self, instances: Iterable[Instance]) -> Prediction:
        """Return a prediction of `instances`, with the `presence` and `candidates` of this one."""
        height, width = self.rle["size"]
        return Prediction.from_instances(instances, height, width, presence=self.presence, candidates=self.candidates)


def get_fields(instance: Instance, base_class: type[Instance]) -> dict[str, Any]:
    """Return the values in `instance` of the fields that `base_class` has, by name and without copying them."""
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(base_class)}


def split_parts_and_holes(rings: Sequence[np.ndarray], is_oriented: bool) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the parts and the holes among the non-degenerate `rings`. There are holes only if `is_oriented`."""
    valid_rings = [ring for ring in rings if len(ring) >= 3]
    return polygons.split_by_orientation(valid_rings) if is_oriented else (valid_rings, [])
