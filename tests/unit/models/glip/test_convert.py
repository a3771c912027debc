"""Errors in an official GLIP checkpoint."""

import numpy as np
import pytest
from helpers.glip_files import (
    HEAD_COUNTS,
    make_official_tensors,
)
from helpers.goldens import save_like_torch

from refseg_jax import UserError
from refseg_jax.models.glip.convert import read_official_checkpoint


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("module.rpn.head.bias0", None),
        ("module.rpn.head.bbox_pred.bias", np.zeros(5)),
        ("module.rpn.head.extra.weight", np.zeros(1)),
        ("module.rpn.anchor_generator.cell_anchors.2", np.zeros((1, 4))),
    ],
)
def test_unexpected_tensor_is_rejected_by_name(tmp_path, name, value):
    tensors = {key: x for key, x in (make_official_tensors("mini") | {name: value}).items() if x is not None}
    with pytest.raises(UserError, match=name.removeprefix("module.")):
        read_official_checkpoint(save_like_torch(tmp_path / "glip.pth", {"model": tensors}), **HEAD_COUNTS["mini"])
