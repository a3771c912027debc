"""BERT's configuration. This module does not import JAX."""

import dataclasses
from typing import Annotated, Literal

import pydantic

from ...config.settings import Dimension, LayerCount, NonNegativeInt, PositiveFloat, check_head_count
from ...errors import UserError
from ..base import BackboneConfig


@dataclasses.dataclass(frozen=True)
class BertConfig(BackboneConfig):
    """The architecture of BERT or RoBERTa. The defaults are BERT-base's."""

    name: Literal["bert"] = "bert"  # selects this backbone
    vocab_size: Annotated[int, pydantic.Field(ge=1, le=2**24)] = 30522  # the number of token ids
    width: Dimension = 768  # the hidden width
    layers: LayerCount = 12  # the number of transformer layers
    heads: Dimension = 12  # the number of attention heads
    mlp_width: Dimension = 3072  # the hidden width of each layer's MLP
    positions: Dimension = 512  # the number of position embeddings
    first_position: NonNegativeInt = 0  # the position id of the first token, which is 2 for RoBERTa
    segments: Dimension = 2  # the number of token type embeddings; only the first is used
    epsilon: PositiveFloat = 1e-12  # the epsilon of the layer norms

    def __post_init__(self) -> None:
        check_head_count(self.width, self.heads)
        if self.max_tokens < 8:
            raise UserError(f"positions - first_position must be at least 8, got {self.max_tokens}")

    @property
    def max_tokens(self) -> int:
        """The maximum length of an input."""
        return self.positions - self.first_position
