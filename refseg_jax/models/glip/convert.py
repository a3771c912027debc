"""Conversion of the official GLIP checkpoint."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from ...backbones.bert.convert import BERT_RENAMES, LAYER_RENAMES, infer_bert_settings
from ...backbones.swin.convert import SWIN_RENAMES, infer_swin_settings
from ...config.settings import parse_settings
from ...errors import UserError, wrap_corruption_errors
from ...io.tensors import (
    LEAF_RENAMES,
    Renames,
    Tensors,
    count_layers,
    fill_parameters,
    get_source_name,
    require_tensor,
    scope_renames,
)
from ...io.torch_file import read_torch_file
from .config import STRIDES, GlipConfig
from .model import Glip
from .processor import make_anchor

REPOSITORY, FILE = "GLIPModel/GLIP", "glip_tiny_model_o365_goldg_cc_sbu.pth"

_VISION_PREFIX = "backbone.body."
_TEXT_PREFIX = "language_backbone.body.model."
_TOWER_PREFIX = "rpn.head.dyhead_tower."  # three layers for each head block
_FUSION_RENAMES: Renames = [
    (r"^cell_norm", "layer_norm_v"),
    (r"^text_norm", "layer_norm_l"),
    (r"^cell_gain", "gamma_v"),
    (r"^text_gain", "gamma_l"),
    (r"^cell_query", "attn.v_proj"),
    (r"^text_key", "attn.l_proj"),
    (r"^cell_value", "attn.values_v_proj"),
    (r"^text_value", "attn.values_l_proj"),
    (r"^cell_out", "attn.out_v_proj"),
    (r"^text_out", "attn.out_l_proj"),
]
_CONV_RENAMES: Renames = [
    *[(rf"^{name}_norm", f"DyConv.{index}.bn") for index, name in enumerate(["coarser", "same", "finer"])],
    *[(rf"^{name}", f"DyConv.{index}.conv") for index, name in enumerate(["coarser", "same", "finer"])],
    (r"^offset_head", "offset"),
    (r"^gate", "AttnConv.1"),
    (r"^activation\.layer0", "relu.fc.0"),
    (r"^activation\.layer1", "relu.fc.2"),
]
_HEAD_RENAMES: Renames = [
    (r"^box_head", "bbox_pred"),
    (r"^centerness_head", "centerness"),
    (r"^token_head", "dot_product_projection_text"),
    (r"^word_bias", "bias_lang"),
    (r"^prior", "bias0"),
    (r"^scale(\d)", r"scales.\1.scale"),
]
_UNUSED_TENSORS = re.compile(r"cls_logits|position_ids|relative_position_index|cell_anchors|pooler|resizer")


def _make_renames(block_count: int) -> Renames:
    """Return the renames from this package's parameter names to the checkpoint's."""
    renames = [
        *LEAF_RENAMES,
        *scope_renames("backbone.vision.", _VISION_PREFIX, SWIN_RENAMES),
        *scope_renames("text.", _TEXT_PREFIX, BERT_RENAMES),
    ]
    for index in range(block_count):
        renames += scope_renames(f"fusion{index}.attention.", f"{_TOWER_PREFIX}{3 * index}.b_attn.", _FUSION_RENAMES)
        renames += scope_renames(f"text{index}.", f"{_TOWER_PREFIX}{3 * index + 1}.", LAYER_RENAMES)
        renames += scope_renames(f"conv{index}.", f"{_TOWER_PREFIX}{3 * index + 2}.", _CONV_RENAMES)
    return [
        *renames,
        *scope_renames("heads.", "rpn.head.", _HEAD_RENAMES),
        (r"^backbone\.norm", _VISION_PREFIX + "norm"),
        (r"^backbone\.lateral", "backbone.fpn.fpn_inner"),
        (r"^backbone\.smooth", "backbone.fpn.fpn_layer"),
        (r"^backbone\.p(\d)", r"backbone.fpn.top_blocks.p\1"),
    ]


def read_official_checkpoint(
    path: Path, text_heads: int | None = None, fusion_heads: int = 8
) -> tuple[GlipConfig, Any]:
    """Return the config and the parameters of the official `.pth` file at `path`.

    `text_heads` and `fusion_heads` are the numbers of attention heads, which no tensor's shape determines.
    """
    content = read_torch_file(path)
    if not isinstance(content, dict) or not isinstance(content.get("model"), dict):
        raise UserError(f"{path} is not a GLIP checkpoint: expected the key 'model'")
    with wrap_corruption_errors(path):
        tensors = {name.removeprefix("module."): tensor for name, tensor in content["model"].items()}
        fusion_kernel = require_tensor(tensors, f"{_TOWER_PREFIX}0.b_attn.attn.v_proj.weight", path, ndim=2)
        settings = {
            "vision": infer_swin_settings(tensors, _VISION_PREFIX, path),
            "text": infer_bert_settings(tensors, _TEXT_PREFIX, path, text_heads),
            "width": fusion_kernel.shape[1],
            "blocks": math.ceil(count_layers(tensors, _TOWER_PREFIX) / 3),
            "fusion_width": fusion_kernel.shape[0],
            "fusion_heads": fusion_heads,
        }
    config = parse_settings(GlipConfig, settings, str(path))
    renames = _make_renames(config.blocks)
    params = fill_parameters(Glip(config).trace_parameter_shapes(), tensors, path, renames)
    used_names = {get_source_name(name, renames) for name in traverse_util.flatten_dict(params, sep=".")}
    _check_unused_tensors(tensors, used_names, path)
    return config, params


def _check_unused_tensors(tensors: Tensors, used_names: set[str], path: Path) -> None:
    """Reject other variants of GLIP, which would otherwise load and give wrong detections."""
    unexpected = sorted(name for name in tensors.keys() - used_names if not _UNUSED_TENSORS.search(name))
    if unexpected:
        raise UserError(
            f"{path} does not have GLIP-T's architecture: it has {len(unexpected)} unexpected parameters, "
            f"such as {unexpected[0]}"
        )
    for level, stride in enumerate(STRIDES):
        name, expected = f"rpn.anchor_generator.cell_anchors.{level}", make_anchor(stride)
        if name in tensors and not np.array_equal(tensors[name], expected[None]):
            raise UserError(f"{path}: expected {name} to be GLIP-T's anchor {expected.tolist()}")
