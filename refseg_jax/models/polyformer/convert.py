"""Conversion of the official PolyFormer checkpoints."""

import math
from pathlib import Path
from typing import Any

from ...backbones.bert.convert import BERT_RENAMES, infer_bert_settings
from ...backbones.swin.convert import SWIN_RENAMES, infer_swin_settings
from ...config.settings import parse_settings
from ...errors import UserError, wrap_corruption_errors
from ...io.tensors import LEAF_RENAMES, Renames, Tensors, count_layers, fill_parameters, require_tensor, scope_renames
from ...io.torch_file import read_torch_file
from ..shapes import get_parameter_shapes
from .config import PolyFormerConfig
from .decoder import FIRST_GRID_ROW
from .model import PolyFormer

_VISION_PREFIX, _TEXT_PREFIX = "encoder.embed_images.", "encoder.bert."
RENAMES: Renames = [  # from this package's parameter names to the checkpoint's
    (r"^encoder\.layer(\d+)\.image_offsets", r"encoder.image_rel_pos_table_list.\1.weight"),
    (r"^encoder\.layer(\d+)\.text_offsets", r"encoder.token_rel_pos_table_list.\1.weight"),
    (r"^decoder\.layers_(\d+)\.offsets", r"decoder.token_rel_pos_table_list.\1.weight"),
    (r"^(encoder|decoder)\.layer(?:s_)?(\d+)", r"\1.layers.\2"),
    (r"^(encoder\..*)\.attention\.output_norm", r"\1.attn_ln"),
    (r"^(decoder\..*)\.(self|cross)_attention\.output_norm", r"\1.\2_attn_ln"),
    (r"^(..coder\.layers\.\d+)\.(self_)?attention\.", r"\1.self_attn."),
    (r"^(decoder\..*)\.cross_attention\.", r"\1.encoder_attn."),
    (r"_attn\.norm", "_attn_layer_norm"),
    (r"_attn\.attention\.gains", "_attn.c_attn"),
    (r"_attn\.attention\.(q|k|v|out)\w*", r"_attn.\1_proj"),
    (r"\.mlp\.norm", ".final_layer_norm"),
    (r"\.mlp\.hidden_norm", ".ffn_layernorm"),
    (r"\.mlp\.fc", ".fc"),
    (r"position_bias\.(q|k)\w+", r"pos_\1_linear"),
    (r"^(encoder|decoder)\.norm", r"\1.layer_norm"),
    (r"^(encoder|decoder)\.(text|embedding)_norm", r"\1.layernorm_embedding"),
    (r"^(encoder|decoder)\.(text_)?position_norm", r"\1.pos_ln"),
    (r"^(encoder|decoder)\.(text_)?positions", r"\1.embed_positions.weight"),
    (r"^encoder\.image_norm", "encoder.patch_layernorm_embedding"),
    (r"^encoder\.image_position_norm", "encoder.image_pos_ln"),
    (r"^encoder\.image_positions", "encoder.embed_image_positions.weight"),
    (r"^encoder\.types", "encoder.type_embedding.weight"),
    (r"^decoder\.codebook", "decoder.embed_tokens.weight"),
    (r"^decoder\.class_head", "decoder.cls_head"),
    (r"^decoder\.point_head\.layer", "decoder.reg_head.layers."),
    (r"^image_projection", "encoder.image_proj"),
    (r"^vision_norm", _VISION_PREFIX + "norm3"),
    *scope_renames("vision.", _VISION_PREFIX, SWIN_RENAMES),
    *scope_renames("text.", _TEXT_PREFIX, BERT_RENAMES),
    *LEAF_RENAMES,
]
# Flags of the official code that would change the network without changing any tensor's shape.
_FIXED_FLAGS = {"attn_scale_factor": 2, "entangle_position_embedding": False, "imagenet_default_mean_and_std": False}


def read_official_checkpoint(path: Path) -> tuple[PolyFormerConfig, Any]:
    """Return the config and the parameters of the official `.pt` file at `path`. Its optimizer state is not read."""
    content = read_torch_file(path)
    try:
        tensors = dict(content["model"])
        task_flags = content["cfg"].get("task", {})
        flags = {**task_flags, **content["cfg"]["model"]}
    except LookupError, TypeError, AttributeError, ValueError:
        raise UserError(f"{path} is not a PolyFormer checkpoint: expected the keys 'model' and 'cfg'") from None
    with wrap_corruption_errors(path):
        for flag, expected in _FIXED_FLAGS.items():
            if flags.get(flag, expected) != expected:
                raise UserError(f"{path} was trained with {flag}={flags[flag]!r:.80}; only {expected} is supported")
        settings = _infer_settings(tensors, flags, path)
        if task_flags.get("_name") == "refcoco_pretrain":  # this task has no polygon targets
            settings["recipe"] = {"stage": "boxes"}
        config = parse_settings(PolyFormerConfig, settings, str(path))
    return config, fill_parameters(get_parameter_shapes(PolyFormer(config)), tensors, path, RENAMES)


def _infer_settings(tensors: Tensors, flags: dict[str, Any], path: Path) -> dict[str, Any]:
    """Derive the config's values from the tensor shapes, and check them against the stored training `flags`."""

    def get_shape(name: str) -> tuple[int, ...]:
        return require_tensor(tensors, name, path, ndim=2).shape

    def check_flag(flag: str, size: int, origin: str) -> int:
        if flags.get(flag) not in (None, size):
            raise UserError(f"{path} states {flag}={flags[flag]!r:.80}, but its {origin} implies {size}")
        return size

    vision = infer_swin_settings(tensors, _VISION_PREFIX, path)
    text = infer_bert_settings(tensors, _TEXT_PREFIX, path)
    mlp_kernel, offset_table = "encoder.layers.0.fc1.weight", "encoder.token_rel_pos_table_list.0.weight"
    codebook, position_table = "decoder.embed_tokens.weight", "encoder.embed_image_positions.weight"
    mlp_width, width = get_shape(mlp_kernel)
    offset_count, head_count = get_shape(offset_table)
    bins = round(math.sqrt(get_shape(codebook)[0] - FIRST_GRID_ROW))
    image_buckets = round(math.sqrt(get_shape(position_table)[0] - 1))
    return {
        "image_size": flags.get("patch_image_size") or PolyFormerConfig.image_size,
        "vision": vision,
        "text": text,
        "width": check_flag("encoder_embed_dim", width, mlp_kernel),
        "mlp_width": check_flag("encoder_ffn_embed_dim", mlp_width, mlp_kernel),
        "heads": check_flag("encoder_attention_heads", head_count, offset_table),
        "token_buckets": check_flag("token_bucket_size", (offset_count + 1) // 2, offset_table),
        "bins": check_flag("num_bins", bins, codebook),
        "image_buckets": check_flag("image_bucket_size", image_buckets, position_table),
        "encoder_layers": check_flag("encoder_layers", count_layers(tensors, "encoder.layers."), "encoder"),
        "decoder_layers": check_flag("decoder_layers", count_layers(tensors, "decoder.layers."), "decoder"),
        "min_tokens": 6,
    }
