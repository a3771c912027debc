"""The validation of a SAM 2 `config.json`."""

import pytest

from refseg_jax.errors import UserError
from refseg_jax.models.sam2.convert import convert_sam2


@pytest.mark.parametrize(
    ("config_json", "message"),
    [
        ({"vision_config": {"fpn_top_down_levels": [1, 2, 3]}}, "fpn_top_down_levels must be"),
        ({"vision_config": {"backbone_config": {"hidden_act": "relu"}}}, "hidden_act must be"),
        ({"vision_config": "tiny"}, "vision_config must be a JSON object"),
        ({"prompt_encoder_config": {"image_size": 500}}, "image_size must be a positive multiple of 32"),
    ],
)
def test_converter_rejects_unsupported_configs(config_json, message):
    with pytest.raises(UserError, match=message):
        convert_sam2(config_json, {}, "tiny")
