"""PCAN's inputs, targets and predictions. This module does not import JAX."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image

from ...data.dataset import Dataset
from ...data.loader import Arrays
from ...data.records import AnnotatedObject, Example, ExampleSummary, merge_objects
from ...io.images import mask_to_image
from ...structures import boxes, masks
from ...structures.prediction import PRESENCE_THRESHOLD, Instance, Prediction
from ..contrastive.priors import check_stored_priors, make_prior_arrays
from ..proposals.targets import make_object_arrays
from ..square_resizing import make_square_pixels
from .config import PcanConfig

MAX_TEXT_TOKENS = 64
# The minimum score of every instance after the best. The focal loss is lowest at this score for a probability of ½.
INSTANCE_THRESHOLD = 0.4


@dataclasses.dataclass(frozen=True)
class PcanProcessor:
    """PCAN's implementation of `Processor`."""

    config: PcanConfig
    reads_images: bool = True

    @property
    def max_text_tokens(self) -> int:
        """The number of tokens beyond which a prompt is truncated."""
        return min(self.config.text.max_tokens, MAX_TEXT_TOKENS)

    def check_dataset(self, dataset: Dataset) -> None:
        """Raise `UserError` if the recipe needs prior boxes that `dataset` lacks."""
        check_stored_priors(dataset, self.config.recipe.contrast)

    def format_prompt(self, expression: str) -> str:
        """Return `expression` in lower case: RoBERTa is case-sensitive, and RefCOCO's text is all lower case."""
        return " ".join(expression.lower().split())

    def fits_word_limit(self, expression: str) -> bool:
        """Return True, because PCAN limits only the number of tokens."""
        return True

    def compute_resized_size(self, width: float, height: float) -> tuple[int, int]:
        """Return the width and the height, before padding, that an image of `width` × `height` is resized to."""
        if not self.config.keep_aspect_ratio:
            return self.config.padded_size, self.config.padded_size
        scale = min(self.config.short_side / min(width, height), self.config.long_side / max(width, height))
        return max(1, round(width * scale)), max(1, round(height * scale))

    @functools.cached_property
    def canvas_sizes(self) -> list[tuple[int, int]]:
        """The height and the width of every canvas, by increasing area. The last is the square of `padded_size`."""
        config = self.config
        sizes = {(config.padded_size, config.padded_size)}
        multiple = max(config.strides[0], config.vision.strides[0])
        for ratio in config.aspect_ratios:
            long_side, short_side = (side + -side % multiple for side in self.compute_resized_size(ratio, 1))
            sizes |= {(short_side, long_side), (long_side, short_side)}
        return sorted(sizes, key=lambda size: (size[0] * size[1], size))

    def get_canvas_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the height and the width of the smallest canvas for an image of `width` × `height` before resizing."""
        resized_width, resized_height = self.compute_resized_size(width, height)
        return next(size for size in self.canvas_sizes if size[0] >= resized_height and size[1] >= resized_width)

    def preprocess_image(
        self, image: Image.Image, canvas_size: tuple[int, int] | None = None, *, training: bool = False
    ) -> Arrays:
        """Resize `image`, and pad it at the right and the bottom to `canvas_size`, by default its own canvas.

        Returns:
            "pixels", uint8 [*canvas_size, 3], and the width and the height before padding, "size" [2]. A
            stretched image has no padding, and no "size".
        """
        if not self.config.keep_aspect_ratio:
            return {"pixels": make_square_pixels(image, self.config.padded_size, training=training)}
        width, height = self.compute_resized_size(*image.size)
        pixels = np.zeros((*(canvas_size or self.get_canvas_size(*image.size)), 3), np.uint8)
        pixels[:height, :width] = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        return {"pixels": pixels, "size": np.array([width, height], np.int32)}

    def get_target_length(self, summaries: Sequence[ExampleSummary]) -> int:
        """Return 0, because PCAN's targets have a fixed shape."""
        return 0

    def make_targets(
        self, example: Example, length: int, rng: np.random.Generator, canvas_size: tuple[int, int] | None = None
    ) -> Arrays:
        """Return the targets of `example` in t = `max_instances` slots, for `canvas_size` or the image's own canvas.

        Returns:
            The xyxy "box" [t, 4] in fractions of the image; "mask", uint8 [t, h, w] at `mask_stride`, which is the
            object's coverage of each pixel from 0 to 255; the bool "has_mask" [t]; the bool "is_target" [t], which is
            false for the zero-filled slots after the last target; and the arrays of `make_prior_arrays` and,
            with proposals, of `make_object_arrays`.
        """
        config, width, height = self.config, example.record.width, example.record.height
        canvas_size = canvas_size or self.get_canvas_size(width, height)
        slot_count, instances = config.max_instances, self._select_instances(example, rng)
        targets: Arrays = {
            "box": np.zeros((slot_count, 4), np.float32),
            "mask": np.zeros((slot_count, *(side // config.mask_stride for side in canvas_size)), np.uint8),
            "has_mask": np.zeros(slot_count, bool),
            "is_target": np.arange(slot_count) < len(instances),
        }
        for slot, instance in enumerate(instances):
            targets["box"][slot] = (instance.box / (width, height, width, height)).clip(0, 1)
            if instance.rle is not None:
                mask_image = mask_to_image(masks.decode(instance.rle))
                padded_mask = Image.new("L", canvas_size[::-1])
                padded_mask.paste(mask_image.resize(self.compute_resized_size(width, height), Image.Resampling.BOX))
                targets["mask"][slot], targets["has_mask"][slot] = padded_mask.reduce(config.mask_stride), True
        if config.proposals.layers:
            targets |= make_object_arrays(example)
        return targets | make_prior_arrays(example, config.recipe.contrast)

    def _select_instances(self, example: Example, rng: np.random.Generator) -> list[AnnotatedObject]:
        """Return at most `max_instances` objects that cover all the targets. The smallest are merged if necessary.

        Their order is random, because the contrastive groups use only the first. A proposal is never a union, so a
        model with proposals gets a random subset instead.
        """
        instances = sorted(example.targets, key=lambda target: -boxes.compute_area(target.box))
        last_slot = self.config.max_instances - 1
        if len(instances) > self.config.max_instances and not self.config.proposals.layers:
            instances[last_slot:] = [merge_objects(instances[last_slot:])]
        order = rng.permutation(len(instances)) if len(instances) > 1 else range(len(instances))
        return [instances[index] for index in order[: self.config.max_instances]]

    def make_prediction(self, outputs: Arrays, height: int, width: int) -> Prediction:
        """Convert one row of the module's `outputs` to a prediction for an image of `height` × `width` pixels."""
        instance_count = max(1, int(np.count_nonzero(outputs["score"] >= INSTANCE_THRESHOLD)))
        instances = [self._make_instance(outputs, index, height, width) for index in range(instance_count)]
        presence = float(outputs["presence"]) if self.config.presence_head else None
        found = presence is None or presence >= PRESENCE_THRESHOLD
        return Prediction.from_instances(instances, height, width, presence=presence, found=found)

    def _make_instance(self, outputs: Arrays, index: int, height: int, width: int) -> Instance:
        resized_width, resized_height = self.compute_resized_size(width, height)
        valid_region = 0, 0, resized_width / self.config.mask_stride, resized_height / self.config.mask_stride
        logits = Image.fromarray(outputs["mask"][index]).resize(
            (width, height), Image.Resampling.BILINEAR, valid_region
        )
        rle = masks.encode(np.asarray(logits) > 0)
        box = outputs["box"][index].astype(np.float64).clip(0, 1) * (width, height, width, height)
        # The query's score only says whether the object is present. This IoU correlates with the mask's quality.
        box_iou = boxes.compute_iou(box, masks.compute_bounding_box(rle))
        return Instance(box, rle, float(outputs["score"][index] * box_iou))
