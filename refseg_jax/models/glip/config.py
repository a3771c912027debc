"""GLIP's configuration. This module does not import JAX."""

import dataclasses

from ...backbones.bert.config import BertConfig
from ...backbones.swin.config import SwinConfig
from ...config.settings import Dimension, LayerCount, Settings, check_head_count
from ...errors import UserError

STRIDES = (8, 16, 32, 64, 128)  # the stride of each pyramid level, in pixels
MAX_TOKENS = 256  # a longer caption is truncated
SCORE_THRESHOLD = 0.35  # PCAN trains against the boxes that score above this


@dataclasses.dataclass(frozen=True)
class GlipConfig(Settings):
    """GLIP's architecture. The defaults are GLIP-T's."""

    # The vision backbone.
    vision: SwinConfig = SwinConfig(width=96, depths=(2, 2, 6, 2), heads=(3, 6, 12, 24), window=7)
    text: BertConfig = BertConfig()  # the text backbone
    width: Dimension = 256  # the number of channels of each pyramid level
    blocks: LayerCount = 6  # the number of head blocks, each a fusion, a text layer and a dynamic convolution
    fusion_width: Dimension = 2048  # the width of the cross-modal attention
    fusion_heads: Dimension = 8  # the number of heads of the cross-modal attention

    def __post_init__(self) -> None:
        check_head_count(self.fusion_width, self.fusion_heads)
        if len(self.vision.depths) != 4:
            raise UserError(f"GLIP's Swin must have 4 stages, got {len(self.vision.depths)}")
        if self.width % 16:
            raise UserError(f"GLIP's width must be a multiple of 16, got {self.width}")
