"""The prior boxes that PAM selects negatives from, as training inputs. This module does not import JAX."""

import numpy as np

from ...data.dataset import Dataset
from ...data.loader import Arrays
from ...data.records import MAX_PRIORS, Example, PriorBoxes
from ...errors import UserError
from ...structures.boxes import compute_iou
from .config import ContrastConfig


def check_stored_priors(dataset: Dataset, config: ContrastConfig) -> None:
    """Raise `UserError` if `config` needs stored prior boxes and `dataset` has none."""
    if config.groups and config.priors == "stored" and dataset.get_priors(0) is None:
        directory = dataset.name.rpartition(":")[0]
        raise UserError(
            f"{dataset.name} has no prior boxes. Add them with `refseg-prep boxes {directory} --detector "
            "GLIPModel/GLIP`, or train without them: --config.model.recipe.contrast.priors=none"
        )


def make_prior_arrays(example: Example, config: ContrastConfig) -> Arrays:
    """Return the example's padded prior boxes, best first.

    Returns:
        "priors" [MAX_PRIORS, 4], as corners in fractions of the image, and bool "confident" [MAX_PRIORS], which is
        true where a box scores above the threshold and, for a plural expression, is not one of its targets.
    """
    boxes, confident = np.zeros((MAX_PRIORS, 4), np.float32), np.zeros(MAX_PRIORS, bool)
    if config.groups and config.priors != "none":
        priors = example.priors if config.priors == "stored" else PriorBoxes.from_annotations(example)
        assert priors is not None
        threshold = priors.threshold if config.score_threshold is None else config.score_threshold
        boxes[: len(priors.boxes)] = priors.boxes / ((example.record.width, example.record.height) * 2)
        confident[: len(priors.boxes)] = priors.scores > threshold
        if len(example.targets) > 1:  # the device may receive only the box of their union
            target_boxes = np.array([target.box for target in example.targets])
            confident[: len(priors.boxes)] &= compute_iou(priors.boxes[:, None], target_boxes).max(-1) <= config.max_iou
    return {"priors": boxes.clip(0, 1), "confident": confident}
