"""The settings of PAM (`negatives.py`) and CLUM (`groups.py`). This module does not import JAX."""

import dataclasses
from typing import Annotated, Literal

import pydantic

from ...config.settings import Fraction, NonNegativeFloat, NonNegativeInt, PositiveFloat, ProperFraction, Settings
from ...errors import UserError


@dataclasses.dataclass(frozen=True)
class ContrastConfig(Settings):
    """PCAN's auxiliary losses. The defaults and the equation numbers are those of its paper."""

    groups: NonNegativeInt = 3  # the number of contrastive groups; 0 disables both PAM and CLUM
    boxes: Annotated[int, pydantic.Field(ge=2, le=64)] = 6  # the slots of each group: the target, then the negatives
    # The first source of negatives: a detector's stored boxes, the image's other annotated objects, or none.
    priors: Literal["stored", "annotations", "none"] = "stored"
    # A prior box must score above this. None selects the default of the detector that produced the boxes.
    score_threshold: Fraction | None = None
    max_iou: Fraction = 0.5  # a prior box with a higher IoU with the target is not a negative
    # The random boxes that fill the remaining slots: near the target (equation 3), anywhere, or none.
    fill: Literal["near", "free", "none"] = "near"
    near_iou: tuple[Fraction, Fraction] = (0.1, 0.3)  # the range of a near box's IoU with the target
    # The range of a near box's height / width, relative to that of `aspect_of`.
    near_aspect: tuple[PositiveFloat, PositiveFloat] = (0.5, 1.5)
    aspect_of: Literal["target", "image"] = "target"  # the reference of `near_aspect`
    jitter: ProperFraction = 0.2  # the maximum noise on each box's center and size, relative to its size
    temperature: PositiveFloat = 0.2  # the softmax temperature of the alignment loss
    weight: NonNegativeFloat = 1.0  # the weight of the alignment loss

    def __post_init__(self) -> None:
        for name, (lower, upper) in {"near_iou": self.near_iou, "near_aspect": self.near_aspect}.items():
            if lower >= upper:
                raise UserError(f"{name} must have the lower bound first, got {(lower, upper)}")
