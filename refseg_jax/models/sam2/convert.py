"""Conversion of transformers' SAM 2 checkpoints. Shapes follow from the config, so the network is not traced."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...backbones.hiera.convert import convert_hiera_config, convert_hiera_params
from ...config.settings import parse_settings
from ...io.hub_config import check_fixed_options, get_config_section, rename_options
from ...io.tensors import TensorReader, Tensors
from .config import MaskDecoderConfig, Sam2Config

Params = dict[str, Any]

_DECODER_CONFIG_KEYS = {
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "mlp_width": "mlp_dim",
    "attention_downsample_rate": "attention_downsample_rate",
    "multimask_count": "num_multimask_outputs",
    "iou_head_depth": "iou_head_depth",
    "iou_head_width": "iou_head_hidden_dim",
    "stability_delta": "dynamic_multimask_stability_delta",
    "stability_threshold": "dynamic_multimask_stability_thresh",
}


def convert_sam2(config_json: Mapping[str, Any], tensors: Tensors, origin: object) -> tuple[Sam2Config, Params]:
    """Convert a `Sam2Model` or `Sam2VideoModel` checkpoint to a config and the float32 parameters of `Sam2`.

    The parameters are valid for every `image_size`. Tensors for video and for other prompt types are not read.

    Raises:
        UserError: The config is not supported, or a tensor is missing or has the wrong shape. It names `origin`.
    """
    config = _convert_config(config_json, origin)
    reader, width = TensorReader(tensors, origin), config.decoder.width
    no_memory_embedding = reader.read_tensor("no_memory_embedding", 1, 1, width)
    no_mask_embedding = reader.read_tensor("prompt_encoder.no_mask_embed.weight", 1, width)
    return config, {
        "backbone": convert_hiera_params(config.backbone, reader.with_prefix("vision_encoder.backbone")),
        "neck": _convert_neck(config, reader),
        "image_bias": (no_memory_embedding + no_mask_embedding).ravel(),
        "image_frequencies": reader.read_tensor("shared_image_embedding.positional_embedding", 2, width // 2),
        "prompt_encoder": _convert_prompt_encoder(width, reader.with_prefix("prompt_encoder")),
        "mask_decoder": _convert_mask_decoder(config.decoder, reader.with_prefix("mask_decoder")),
    }


def _convert_config(config_json: Mapping[str, Any], origin: object) -> Sam2Config:
    vision = get_config_section(config_json, "vision_config", origin)
    prompt = get_config_section(config_json, "prompt_encoder_config", origin)
    decoder = get_config_section(config_json, "mask_decoder_config", origin)
    fixed_options = {"fpn_top_down_levels": [2, 3], "fpn_stride": 1, "fpn_padding": 0, "num_feature_levels": 3}
    check_fixed_options(vision, fixed_options, origin)
    check_fixed_options(prompt, {"patch_size": 16}, origin)
    decoder_options = rename_options(decoder, _DECODER_CONFIG_KEYS)
    if not decoder.get("dynamic_multimask_via_stability", True):
        decoder_options["stability_threshold"] = 0.0
    options = {
        "backbone": convert_hiera_config(get_config_section(vision, "backbone_config", origin), origin),
        "decoder": decoder_options,
        **rename_options(prompt, {"image_size": "image_size"}),
    }
    return parse_settings(Sam2Config, options, str(origin))


def _convert_neck(config: Sam2Config, reader: TensorReader) -> Params:
    width = config.decoder.width

    def read_pointwise(name: str, output_width: int, input_width: int) -> Params:
        layer = reader.read_layer(name, output_width, input_width, 1, 1)
        return layer | {"kernel": layer["kernel"].reshape(output_width, input_width)}

    laterals = [
        read_pointwise(f"vision_encoder.neck.convs.{3 - stage}", width, stage_width)
        for stage, stage_width in enumerate(config.backbone.widths)
    ]
    return {
        "stride4": _compose_linear(laterals[0], read_pointwise("mask_decoder.conv_s0", width // 8, width)),
        "stride8": _compose_linear(laterals[1], read_pointwise("mask_decoder.conv_s1", width // 4, width)),
        "stride16": laterals[2],
        "stride32": laterals[3],
    }


def _compose_linear(first: Params, second: Params) -> Params:
    """Return the linear layer that is equivalent to `first` followed by `second`."""
    return {"kernel": second["kernel"] @ first["kernel"], "bias": second["kernel"] @ first["bias"] + second["bias"]}


def _convert_prompt_encoder(width: int, reader: TensorReader) -> Params:
    return {
        "frequencies": reader.read_tensor("shared_embedding.positional_embedding", 2, width // 2),
        "corner_embeddings": reader.read_tensor("point_embed.weight", 4, width)[2:],  # rows 0 and 1 are for points
        "padding_embedding": reader.read_tensor("not_a_point_embed.weight", 1, width),
    }


def _convert_mask_decoder(config: MaskDecoderConfig, reader: TensorReader) -> Params:
    width, transformer = config.width, reader.with_prefix("transformer")
    token_counts = {"obj_score_token": 1, "iou_token": 1, "mask_tokens": config.mask_count}
    tokens = [reader.read_tensor(f"{name}.weight", count, width) for name, count in token_counts.items()]
    final_attention = transformer.with_prefix("final_attn_token_to_image")
    params = {
        "output_tokens": np.concatenate(tokens),
        "final_attention": _convert_attention(width, config.cross_attention_width, final_attention),
        "final_norm": transformer.read_norm("layer_norm_final_attn", width),
        "upscale1": _convert_transposed_conv(width, width // 4, reader.with_prefix("upscale_conv1")),
        "upscale2": _convert_transposed_conv(width // 4, width // 8, reader.with_prefix("upscale_conv2")),
        "upscale_norm": reader.read_norm("upscale_layer_norm", width // 4),
        "iou_head": _convert_mlp(width, config.iou_head_widths, reader.with_prefix("iou_prediction_head")),
    }
    for index in range(config.layers):
        params[f"block{index}"] = _convert_block(config, transformer.with_prefix(f"layers.{index}"))
    for index in range(config.mask_count):
        head = reader.with_prefix(f"output_hypernetworks_mlps.{index}")
        params[f"mask{index}_head"] = _convert_mlp(width, config.mask_head_widths, head)
    return params


def _convert_block(config: MaskDecoderConfig, reader: TensorReader) -> Params:
    width, inner_width = config.width, config.cross_attention_width
    return {
        "self_attention": _convert_attention(width, width, reader.with_prefix("self_attn")),
        "token_to_image": _convert_attention(width, inner_width, reader.with_prefix("cross_attn_token_to_image")),
        "image_to_token": _convert_attention(width, inner_width, reader.with_prefix("cross_attn_image_to_token")),
        "mlp": _convert_mlp(width, config.mlp_widths, reader.with_prefix("mlp")),
        **{f"norm{number}": reader.read_norm(f"layer_norm{number}", width) for number in range(1, 5)},
    }


def _convert_attention(width: int, inner_width: int, reader: TensorReader) -> Params:
    return {
        "query": reader.read_layer("q_proj", inner_width, width),
        "key": reader.read_layer("k_proj", inner_width, width),
        "value": reader.read_layer("v_proj", inner_width, width),
        "out": reader.read_layer("o_proj", width, inner_width),
    }


def _convert_mlp(input_width: int, widths: Sequence[int], reader: TensorReader) -> Params:
    names = ["proj_in", *(f"layers.{index}" for index in range(len(widths) - 2)), "proj_out"]
    input_widths = [input_width, *widths]
    return {
        f"layer{index}": reader.read_layer(name, widths[index], input_widths[index]) for index, name in enumerate(names)
    }


def _convert_transposed_conv(input_width: int, output_width: int, reader: TensorReader) -> Params:
    """Return a 2×2 transposed convolution with stride 2 as a linear layer with outputs (row, column, channel)."""
    kernel = reader.read_tensor("weight", input_width, output_width, 2, 2)
    return {
        "kernel": np.ascontiguousarray(kernel.transpose(2, 3, 1, 0).reshape(-1, input_width)),
        "bias": np.tile(reader.read_tensor("bias", output_width), 4),
    }
