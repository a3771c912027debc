"""The settings of the proposal head. This module does not import JAX."""

import dataclasses
from typing import Annotated

import pydantic

from ...config.settings import Dimension, NonNegativeFloat, ProperFraction, Settings


@dataclasses.dataclass(frozen=True)
class ProposalConfig(Settings):
    """A head that locates the object before the decoder runs. It needs far fewer examples than the decoder does."""

    layers: Annotated[int, pydantic.Field(ge=0, le=32)] = 0  # its convolutional blocks; 0 disables the head
    width: Dimension = 128  # its hidden width
    dropout: ProperFraction = 0.2  # the dropout rate of its inputs in training
    weight: NonNegativeFloat = 1.0  # the weight of its losses
