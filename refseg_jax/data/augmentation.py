"""Random views of training images: flips, crops, padding and color jitter that leave the expressions true."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterable, Sequence
from typing import Annotated, NamedTuple

import numpy as np
import pydantic
from PIL import Image, ImageEnhance

from ..config.settings import Fraction, Settings
from ..structures import boxes, masks
from .records import AnnotatedObject, Example, Expression, PriorBoxes, Record
from .text_invariance import depends_on_context, mentions_color, mirror_text

PADDING_COLOR = (128, 128, 128)


@dataclasses.dataclass(frozen=True)
class AugmentationConfig(Settings):
    """The random changes to training images. An image skips each change that could falsify one of its expressions."""

    flip_probability: Fraction = 0.0  # the probability of mirroring an image and swapping "left" and "right"
    # The smallest factor on the objects' size relative to the image. Below 1, the image is padded.
    min_scale: Annotated[float, pydantic.Field(ge=0.5, le=1)] = 1.0
    # The largest such factor. Above 1, the image is cropped around all targets.
    max_scale: Annotated[float, pydantic.Field(ge=1, le=4)] = 1.0
    # The largest relative change of brightness, contrast and saturation. The hue never changes.
    color_jitter: Annotated[float, pydantic.Field(ge=0, le=0.5)] = 0.0

    @property
    def has_finite_views(self) -> bool:
        """Whether an image has no views besides itself and its mirror image, so that their features can be cached."""
        return self.min_scale == self.max_scale == 1 and not self.color_jitter


class View(NamedTuple):
    """The changes to one image. The default changes nothing."""

    is_flipped: bool = False
    scale: float = 1.0  # the image's side divided by the side of the window that is cropped from it or padded around it
    position: tuple[float, float] = (0.5, 0.5)  # the window's x and y, as fractions of their allowed ranges
    color_factors: tuple[float, float, float] = (1.0, 1.0, 1.0)  # for brightness, contrast and saturation


class Window(NamedTuple):
    """A rectangle in pixels of the original image, which it may exceed."""

    left: int
    top: int
    width: int
    height: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformedRecord(Record):
    """A view of a record. `encoded_image` is the original file, and `open_image` applies the changes."""

    window: Window
    view: View

    @functools.cached_property
    def content_hash(self) -> bytes:
        """The SHA-256 of everything that determines the decoded pixels."""
        changes = self.upright, tuple(self.window), self.view.is_flipped, self.view.color_factors
        return hashlib.sha256(self.encoded_image + repr(changes).encode()).digest()

    def open_image(self) -> Image.Image:
        """Return the decoded RGB image of the view."""
        image = super().open_image()
        enhancers = ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color
        for enhancer, factor in zip(enhancers, self.view.color_factors, strict=True):
            if factor != 1:
                image = enhancer(image).enhance(factor)
        if self.window != (0, 0, *image.size):
            canvas = Image.new("RGB", (self.width, self.height), PADDING_COLOR)
            canvas.paste(image, (-self.window.left, -self.window.top))
            image = canvas
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.view.is_flipped else image


def sample_view(config: AugmentationConfig, rng: np.random.Generator) -> View:
    """Return a random view. Its scale is log-uniform, and a setting that is off leaves its fields at their defaults."""
    flip_sample, scale_sample, x, y, *color_samples = rng.random(7).tolist()
    scale = config.min_scale * (config.max_scale / config.min_scale) ** scale_sample
    brightness, contrast, saturation = (1 + config.color_jitter * (2 * sample - 1) for sample in color_samples)
    position = View().position if scale == 1 else (x, y)
    return View(flip_sample < config.flip_probability, scale, position, (brightness, contrast, saturation))


def restrict_view(view: View, texts: Iterable[str]) -> View:
    """Return `view` without the changes that could falsify one of `texts`, which are the expressions of one image."""
    texts = list(texts)
    if view.is_flipped and any(mirror_text(text) is None for text in texts):
        view = view._replace(is_flipped=False)
    if view.scale != 1 and any(map(depends_on_context, texts)):  # centered padding hides nothing, and keeps the sides
        view = view._replace(scale=min(view.scale, 1.0), position=View().position)
    if view.color_factors != View().color_factors and any(map(mentions_color, texts)):
        view = view._replace(color_factors=View().color_factors)
    return view


def transform_text(text: str, view: View) -> str:
    """Return the expression that corresponds to `text` in `view`, which must be a result of `restrict_view`."""
    if not view.is_flipped:
        return text
    mirrored_text = mirror_text(text)
    if mirrored_text is None:
        raise ValueError(f"{text!r} cannot be mirrored: call restrict_view first")
    return mirrored_text


def transform_examples(examples: Sequence[Example], view: View) -> list[Example]:
    """Return `examples`, which share a record, as seen in `restrict_view` of `view` for their expressions.

    No pixel is resampled and no target is cut, so the summaries of the targets and the image's aspect ratio remain
    valid. The new record has the expressions of `examples`. Its other objects are box-only and clipped to the window.
    """
    view = restrict_view(view, (example.expression for example in examples))
    record = examples[0].record
    targets = {id(target): target for example in examples for target in example.targets}
    new_record = transform_image(record, view, targets.values())
    if not isinstance(new_record, TransformedRecord):
        return list(examples)

    objects = {key: _transform_target(target, new_record) for key, target in targets.items()}
    for other in record.objects:
        if id(other) not in targets and boxes.compute_area(box := _transform_boxes(other.box, new_record)) > 0:
            objects[id(other)] = AnnotatedObject(box)
    object_indices = {key: index for index, key in enumerate(objects)}
    expressions = tuple(
        Expression(
            example.id,
            transform_text(example.expression, view),
            tuple(object_indices[id(target)] for target in example.targets),
            (view.is_flipped and mirror_text(example.label)) or example.label,
        )
        for example in examples
    )
    new_record = dataclasses.replace(new_record, objects=tuple(objects.values()), expressions=expressions)
    return [
        Example(
            new_record,
            expression.id,
            expression.text,
            tuple(new_record.objects[index] for index in expression.targets),
            example.priors and _transform_priors(example.priors, new_record),
            expression.label,
        )
        for example, expression in zip(examples, expressions, strict=True)
    ]


def transform_image(record: Record, view: View, targets: Iterable[AnnotatedObject] = ()) -> Record:
    """Return a record without annotations of `view` of the image, or `record` itself if `view` changes nothing.

    A crop contains all `targets`. The expressions of `record` do not restrict `view`.
    """
    window = _choose_window(record, view, targets)
    changes_pixels = view.is_flipped or view.color_factors != View().color_factors
    if window == (0, 0, record.width, record.height) and not changes_pixels:
        return record
    size = window.height, window.width
    return TransformedRecord(
        record.source_id, record.encoded_image, *size, (), (), record.upright, record.aliases, window=window, view=view
    )


def _choose_window(record: Record, view: View, targets: Iterable[AnnotatedObject]) -> Window:
    """Return the window of `view`, enlarged as far as `targets` require."""
    if view.scale == 1:
        return Window(0, 0, record.width, record.height)
    image_size = np.array([record.width, record.height])
    if view.scale < 1:
        start, end = np.zeros(2), image_size
    else:  # without targets, `start` exceeds `end`, which allows any position
        extents = [points for target in targets for points in _list_extent_points(target)]
        points = np.concatenate([np.empty((0, 2)), *extents]).clip(0, image_size)
        start, end = np.floor(points.min(0, initial=math.inf)), np.ceil(points.max(0, initial=-math.inf))
    fraction = max(1 / view.scale, ((end - start) / image_size).max())
    size = np.maximum(np.round(fraction * image_size), 1)
    lowest = np.maximum(end - size, np.minimum(image_size - size, 0))
    highest = np.minimum(start, np.maximum(image_size - size, 0))
    origin = np.round(lowest + np.array(view.position) * (highest - lowest))
    return Window(*map(int, [*origin, *size]))


def _list_extent_points(target: AnnotatedObject) -> list[np.ndarray]:
    """Return arrays [n, 2] whose bounding box contains `target`. Its stated box need not contain its mask."""
    mask_boxes = [masks.compute_bounding_box(target.rle)] if target.rle else []
    return [box.reshape(2, 2) for box in [target.box, *mask_boxes]] + list(target.parts)


def _transform_boxes(corners: np.ndarray, record: TransformedRecord) -> np.ndarray:
    """Return the boxes `corners` [..., 4] in pixels of `record`, clipped to its image."""
    left, top, width, height = record.window
    new_corners = (corners - np.array([left, top] * 2, corners.dtype)).clip(0, np.array([width, height] * 2))
    if record.view.is_flipped:
        new_corners[..., [2, 0]] = width - new_corners[..., [0, 2]]
    return new_corners


def _transform_ring(ring: np.ndarray, record: TransformedRecord) -> np.ndarray:
    """Return `ring` [n, 2] in pixels of `record`, with the same orientation."""
    ring = ring - record.window[:2]
    return ((record.width, 0) + ring * (-1, 1))[::-1] if record.view.is_flipped else ring


def _transform_mask(rle: masks.Rle, record: TransformedRecord) -> masks.Rle:
    left, top, width, height = record.window
    visible = masks.decode(rle)[max(top, 0) : top + height, max(left, 0) : left + width]
    mask = np.zeros((height, width), bool, order="F")
    mask[max(-top, 0) :, max(-left, 0) :][: visible.shape[0], : visible.shape[1]] = visible
    return masks.encode(np.asfortranarray(mask[:, ::-1]) if record.view.is_flipped else mask)


def _transform_target(target: AnnotatedObject, record: TransformedRecord) -> AnnotatedObject:
    return AnnotatedObject(
        _transform_boxes(target.box, record),
        target.rle and _transform_mask(target.rle, record),
        tuple(_transform_ring(ring, record) for ring in target.parts),
        tuple(_transform_ring(ring, record) for ring in target.holes),
    )


def _transform_priors(priors: PriorBoxes, record: TransformedRecord) -> PriorBoxes:
    new_boxes = _transform_boxes(priors.boxes, record)
    is_visible = boxes.compute_area(new_boxes) > 0
    return priors._replace(boxes=new_boxes[is_visible], scores=priors.scores[is_visible])
