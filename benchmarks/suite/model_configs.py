"""The architectures that the benchmarks run: the presets', tiny ones, and shallow ones for the parity checks."""

import dataclasses
from typing import Any

from refseg_jax.backbones.bert.config import BertConfig
from refseg_jax.backbones.resnet.config import ResNetConfig
from refseg_jax.backbones.swin.config import SwinConfig
from refseg_jax.training.config import load_config

from .workload import OUTPUT_TOKEN_COUNT

ROBERTA = BertConfig(vocab_size=50265, positions=514, segments=1, first_position=2)
TINY_SIZES = {
    "text": BertConfig(vocab_size=64, width=8, layers=1, heads=1, mlp_width=8, positions=40),
    "width": 16,
    "heads": 2,
    "mlp_width": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
}
TINY_SWIN = SwinConfig(width=8, depths=(1, 1), heads=(1, 1), window=4)
TINY_RESNET = ResNetConfig(stem_width=4, widths=(8, 8), depths=(1, 1))


def make_model_config(preset: str, is_tiny: bool) -> Any:
    """Return the model of "polyformer_b", "pcan_r50" or "pcan_swin_b", with no reference to pretrained weights."""
    config: Any = load_config(preset).model
    if preset == "polyformer_b":
        config = dataclasses.replace(config, min_tokens=OUTPUT_TOKEN_COUNT - 1)
        return dataclasses.replace(config, image_size=32, vision=TINY_SWIN, bins=4, **TINY_SIZES) if is_tiny else config
    contrast = dataclasses.replace(config.recipe.contrast, priors="annotations")  # the datasets have no stored priors
    config = dataclasses.replace(config, recipe=dataclasses.replace(config.recipe, contrast=contrast))
    if not is_tiny:
        return dataclasses.replace(config, vision=dataclasses.replace(config.vision, pretrained=""), text=ROBERTA)
    vision = TINY_SWIN if isinstance(config.vision, SwinConfig) else TINY_RESNET
    return dataclasses.replace(config, short_side=24, long_side=32, vision=vision, fpn_width=8, **TINY_SIZES)


def make_shallow_config(preset: str, is_tiny: bool) -> Any:
    """Return the model of `preset` with few layers. Its widths and image size select the same kernels as before."""
    config = make_model_config(preset, is_tiny)
    if preset != "polyformer_b":  # rounding could otherwise change which query is matched, or has the best score
        config = dataclasses.replace(config, queries=1)
    if is_tiny:
        return config
    depths = (2, 1, 2, 1) if isinstance(config.vision, SwinConfig) else (1, 1, 1, 1)  # a second Swin block is shifted
    vision = dataclasses.replace(config.vision, depths=depths)
    text = dataclasses.replace(config.text, layers=1, vocab_size=64)
    return dataclasses.replace(config, vision=vision, text=text, encoder_layers=1, decoder_layers=1)
