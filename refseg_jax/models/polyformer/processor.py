"""PolyFormer's inputs, targets and predictions. This module does not import JAX."""

import dataclasses
import math
import re
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ...data.dataset import Dataset
from ...data.loader import Arrays
from ...data.records import Example, ExampleSummary
from ...data.tokenization import round_up_to_bucket_size
from ...structures import boxes, masks, polygons
from ...structures.prediction import PRESENCE_THRESHOLD, Prediction, split_parts_and_holes
from ..contrastive.priors import check_stored_priors, make_prior_arrays
from ..proposals.targets import make_object_arrays
from ..square_resizing import make_square_pixels
from . import sequence
from .config import PolyFormerConfig

MAX_WORDS = 80
MAX_TEXT_TOKENS = 512
# The exponent of the score's attention factor, tuned on scenes:val. It is below 1 because a small object receives a
# small fraction of the attention even when the prediction is correct.
ATTENTION_EXPONENT = 0.25


def _split_words(expression: str) -> list[str]:
    text = re.sub(r"[-/]", " ", expression.lower().lstrip(",.!?*#:;~"))
    return text.replace("<person>", "person").split()


def clean_expression(expression: str) -> str:
    """Normalize `expression` in the same way as the training text of the official checkpoints."""
    return " ".join(_split_words(expression)[:MAX_WORDS])


@dataclasses.dataclass(frozen=True)
class PolyFormerProcessor:
    """PolyFormer's implementation of `Processor`."""

    config: PolyFormerConfig
    reads_images: bool = True

    @property
    def max_text_tokens(self) -> int:
        """The number of tokens beyond which a prompt is truncated."""
        return min(self.config.text.max_tokens, MAX_TEXT_TOKENS)

    def check_dataset(self, dataset: Dataset) -> None:
        """Raise `UserError` if the recipe needs prior boxes that `dataset` lacks."""
        check_stored_priors(dataset, self.config.recipe.contrast)

    def format_prompt(self, expression: str) -> str:
        """Insert the cleaned `expression` into the config's prompt."""
        return self.config.prompt.replace("{}", clean_expression(expression))

    def fits_word_limit(self, expression: str) -> bool:
        """Return whether `format_prompt` keeps every word of `expression`."""
        return len(_split_words(expression)) <= MAX_WORDS

    def preprocess_image(self, image: Image.Image, *, training: bool = False) -> Arrays:
        """Resize `image` to "pixels", uint8 [image_size, image_size, 3]. `training` allows a faster resampler."""
        return {"pixels": make_square_pixels(image, self.config.image_size, training=training)}

    def get_target_length(self, summaries: Sequence[ExampleSummary]) -> int:
        """Return the padded sequence length of a batch of the examples that `summaries` describe."""
        if not self.config.emits_masks:
            return sequence.BOX_TOKENS
        limit = min(
            self.config.max_tokens, sequence.compute_sequence_length(self.config.recipe.max_vertices, ring_count=8)
        )
        if self.config.recipe.even_spacing:
            return limit
        longest = max(map(self._compute_max_length, summaries))
        return min(limit, round_up_to_bucket_size(longest, 8))

    def _compute_max_length(self, summary: ExampleSummary) -> int:
        """Return an upper bound on an example's sequence length after any augmentation."""
        recipe, vertex_count = self.config.recipe, summary.vertices
        if recipe.augment_probability:
            # A densified edge has its start, and at most one point more than its length along each axis.
            dense_count = summary.perimeter + 3 * summary.vertices
            vertex_count = max(vertex_count, math.ceil(dense_count / recipe.augment_strides[0]) + summary.rings)
        return sequence.compute_sequence_length(vertex_count, summary.rings)

    def make_targets(self, example: Example, length: int, rng: np.random.Generator) -> Arrays:
        """Return the "types" [length] and the "points" [length, 2], in fractions of the image, of `example`.

        With contrastive groups, the result also has "box" [4] and the arrays of `make_prior_arrays`. With a presence
        head, it also has the bool "is_present", and with proposals the arrays of `make_object_arrays`.
        """
        config, image_size = self.config, (example.record.width, example.record.height)
        if config.proposals.layers and len(example.targets) > 1:  # a proposal is one object, never a union
            example = dataclasses.replace(example, targets=(example.targets[rng.integers(len(example.targets))],))
        box = example.box if config.box_first else sequence.FULL_IMAGE_BOX * (*image_size, *image_size)
        rings = self._make_target_rings(example, length, rng) if config.emits_masks else []
        types, points = sequence.encode_sequence(box, rings, length)
        points /= image_size
        targets = {"types": types, "points": points.clip(0, 1)}
        if config.learns_absence:
            targets["is_present"] = np.array(example.is_present)
        if config.proposals.layers:
            targets |= make_object_arrays(example)
        if config.recipe.contrast.groups:
            targets["box"] = targets["points"][: sequence.BOX_TOKENS].ravel()
            targets |= make_prior_arrays(example, config.recipe.contrast)
        return targets

    def _make_target_rings(self, example: Example, length: int, rng: np.random.Generator) -> list[np.ndarray]:
        recipe = self.config.recipe
        holes = example.holes if self.config.holes else []
        if self.config.proposals.layers:  # the decoder sees the polygons in the frame of their box
            origin, size = example.box[:2], np.maximum(example.box[2:] - example.box[:2], 1)
            parts, holes = ([(ring - origin) / size for ring in rings] for rings in (example.polygons, holes))
            rings = [origin + size * ring for ring in self._order_rings(parts, holes)]
        else:
            rings = self._order_rings(example.polygons, holes)
        if not recipe.even_spacing and rng.random() < recipe.augment_probability:
            stride = int(rng.integers(*recipe.augment_strides, endpoint=True))
            rings = sequence.resample_rings(rings, stride)
        rings = sequence.simplify_to_limits(rings, recipe.max_vertices, length, holes=bool(holes))
        if not recipe.ordering:
            rings = sequence.shuffle_rings(rings, rng)
        if rings and not recipe.separators:
            rings = [np.concatenate(rings)]
        return rings

    def _order_rings(self, parts: sequence.Rings, holes: sequence.Rings) -> list[np.ndarray]:
        recipe, rings = self.config.recipe, sequence.order_rings(parts, holes)
        return sequence.space_rings_evenly(rings, recipe.max_vertices) if recipe.even_spacing else rings

    def make_prediction(self, outputs: Arrays, height: int, width: int) -> Prediction:
        """Convert one row of the decoder's `outputs` to a prediction for an image of `height` × `width` pixels."""
        config, types, attention = self.config, outputs["types"], outputs.get("attention")
        box, rings = sequence.decode_sequence(types, outputs["points"].astype(np.float64) * (width, height))
        parts, holes = split_parts_and_holes(rings, config.holes)
        polygon_box = polygons.compute_bounding_box(parts) if parts else np.zeros(4)
        if not config.box_first:
            box = polygon_box

        # Regressed coordinates have no probabilities. The score uses two signals instead: a wrong prediction tends
        # to have less attention inside its box, and less overlap between its box and its polygons.
        attention_fraction = compute_fraction_inside(outputs["attention_sum"], box / (width, height, width, height))
        box_iou = boxes.compute_pair_iou(box, polygon_box) if config.emits_masks else 1.0
        presence = float(outputs["presence"]) if config.presence_head else None
        return Prediction(
            box=box,
            rle=masks.rasterize_polygons(parts, height, width, holes=holes),
            score=box_iou * attention_fraction**ATTENTION_EXPONENT * float(outputs.get("support", 1.0)),
            truncated=config.emits_masks and sequence.END not in types,
            rings=rings,
            attention=None if attention is None else attention[types == sequence.POINT][sequence.BOX_TOKENS :],
            has_oriented_rings=config.holes,
            presence=presence,
            found=presence is None or presence >= PRESENCE_THRESHOLD,
        )


def compute_fraction_inside(grid: np.ndarray, box: np.ndarray) -> float:
    """Return the fraction of the sum of `grid` [rows, columns] inside an xyxy `box` [4], in fractions of the grid."""

    def compute_coverage(start: float, end: float, count: int) -> np.ndarray:
        edges = np.minimum(np.maximum(np.arange(count + 1.0), start * count), end * count)  # faster than `clip`
        return edges[1:] - edges[:-1]

    x0, y0, x1, y1 = box.tolist()
    sum_inside = compute_coverage(y0, y1, grid.shape[0]) @ grid @ compute_coverage(x0, x1, grid.shape[1])
    return min(1.0, float(sum_inside / max(grid.sum(), 1e-30)))
