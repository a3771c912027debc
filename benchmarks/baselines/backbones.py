"""The backbones of transformers at the sizes of our configs, with random weights."""

import torch
import transformers
from torch import nn

from refseg_jax.backbones.bert.config import BertConfig
from refseg_jax.backbones.resnet.config import ResNetConfig
from refseg_jax.backbones.swin.config import SwinConfig


def build_vision_backbone(config: object, drop_path: float) -> nn.Module:
    """Return the ResNet or Swin of `config`. Its output has the `feature_maps` of all stages."""
    assert isinstance(config, ResNetConfig | SwinConfig)
    stages = {"depths": list(config.depths), "out_indices": list(range(1, len(config.depths) + 1))}
    if isinstance(config, ResNetConfig):
        sizes = {"embedding_size": config.stem_width, "hidden_sizes": list(config.widths)}
        resnet = transformers.ResNetBackbone(transformers.ResNetConfig(**sizes, **stages))
        _fold_batch_norms(resnet)
        return resnet
    sizes = {"embed_dim": config.width, "num_heads": list(config.heads), "window_size": config.window}
    swin = transformers.SwinBackbone(transformers.SwinConfig(drop_path_rate=drop_path, **sizes, **stages))
    swin.swin.layernorm = nn.Identity()  # no feature map depends on it
    return swin


def _fold_batch_norms(resnet: nn.Module) -> None:
    """Replace each frozen batch norm with a constant bias of its convolution, and apply each ReLU in place."""
    for module in list(resnet.modules()):
        if isinstance(module, nn.ReLU):
            module.inplace = True
        if hasattr(module, "normalization"):
            module.convolution = torch.nn.utils.fuse_conv_bn_eval(
                module.convolution.eval(), module.normalization.eval()
            )
            module.convolution.weight.requires_grad_(True)
            module.convolution.bias.requires_grad_(False)
            module.normalization = nn.Identity()


def build_text_backbone(config: BertConfig, dropout: float) -> nn.Module:
    """Return the RoBERTa of `config`, without a pooling layer."""
    hub_config = transformers.RobertaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.width,
        num_hidden_layers=config.layers,
        num_attention_heads=config.heads,
        intermediate_size=config.mlp_width,
        max_position_embeddings=config.positions,
        type_vocab_size=config.segments,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
    )
    return transformers.RobertaModel(hub_config, add_pooling_layer=False)
