"""PCAN in PyTorch, for unpadded images of one size. It has the layers and the parameter count of our model."""

import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.deformable_detr import modeling_deformable_detr as detr

from refseg_jax.backbones.bert.config import BertConfig
from refseg_jax.models.pcan.config import PcanConfig

from .backbones import build_text_backbone, build_vision_backbone


class Outputs(NamedTuple):
    """The queries after each decoder layer, and the features that their masks share."""

    states: Tensor  # [n, layers, queries, width]
    boxes: Tensor  # cxcywh [n, layers, queries, 4], in fractions of the image
    logits: Tensor  # [n, layers, queries]
    mask_features: Tensor  # [n, mask_width, h, w]


def build_mlp(*widths: int) -> nn.Module:
    """Return linear layers that map between consecutive `widths`, with a ReLU between them."""
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU(inplace=True))]
    return nn.Sequential(*layers[:-1])


def compute_sine_embedding(coordinates: Tensor, size: int) -> Tensor:
    """Embed `coordinates` [..., k] in [0, 1] as [..., k · size]."""
    indices = torch.arange(size, device=coordinates.device)
    frequencies = 2 * math.pi / 10_000 ** (2 * (indices // 2) / size)
    return torch.sin(coordinates[..., None] * frequencies + indices % 2 * math.pi / 2).flatten(-2)


def make_grid_centers(shape: torch.Size, device: torch.device) -> Tensor:
    """Return the (x, y) centers [h · w, 2] of a feature map of `shape` (h, w), in fractions of the map."""
    x, y = ((torch.arange(size, device=device) + 0.5) / size for size in reversed(shape))
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), -1).flatten(0, 1)


def make_layer_config(config: PcanConfig) -> Any:
    """Return the Deformable DETR config of the encoder's and the decoder's layers."""
    sizes = {"attention_heads": config.heads, "ffn_dim": config.mlp_width, "n_points": config.points}
    return detr.DeformableDetrConfig(
        backbone_config={"model_type": "resnet"},
        d_model=config.width,
        num_feature_levels=len(config.strides),
        attn_implementation="sdpa",
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **dict.fromkeys(["dropout", "activation_dropout", "attention_dropout"], config.recipe.dropout),
    )


class Pcan(nn.Module):
    """Two backbones, a deformable encoder and decoder, and a dynamic mask head."""

    def __init__(self, config: PcanConfig) -> None:
        super().__init__()
        self.config, layer_config = config, make_layer_config(config)
        width, fpn_width, channels = config.width, config.fpn_width, config.vision.channels
        self.vision = build_vision_backbone(config.vision, config.recipe.vision_drop_path)
        assert isinstance(config.text, BertConfig)
        self.text = build_text_backbone(config.text, config.recipe.dropout)
        projections = [nn.Conv2d(channel_count, width, 1) for channel_count in channels[1:]]
        projections.append(nn.Conv2d(channels[-1], width, 3, stride=2, padding=1))
        self.neck = nn.ModuleList(nn.Sequential(layer, nn.GroupNorm(width // 8, width)) for layer in projections)

        self.text_projection = nn.Sequential(
            nn.Linear(config.text.width, width), nn.LayerNorm(width), nn.Dropout(config.recipe.dropout)
        )
        self.activation = nn.MultiheadAttention(width, config.heads, batch_first=True)
        self.level_table = nn.Parameter(torch.randn(len(projections), width))
        self.encoder = nn.ModuleList(
            detr.DeformableDetrEncoderLayer(layer_config) for _ in range(config.encoder_layers)
        )

        self.anchors = nn.Parameter(torch.randn(config.queries, 4))
        self.anchor_embedding, self.anchor_scale = build_mlp(2 * width, width, width), build_mlp(width, width, width)
        layer_indices = range(config.decoder_layers)
        self.decoder = nn.ModuleList(detr.DeformableDetrDecoderLayer(layer_config) for _ in layer_indices)
        self.box_heads = nn.ModuleList(build_mlp(width, width, width, 4) for _ in layer_indices)
        self.class_heads = nn.ModuleList(nn.Linear(width, 1) for _ in layer_indices)

        lateral_widths = [channels[0]] + [width] * (len(channels) - 1)
        self.laterals = nn.ModuleList(nn.Conv2d(input_width, fpn_width, 1) for input_width in lateral_widths)
        self.smoothing = nn.ModuleList(
            nn.Sequential(
                nn.Conv2d(fpn_width, fpn_width, 3, padding=1, bias=False),
                nn.GroupNorm(fpn_width // 8, fpn_width),
                nn.ReLU(inplace=True),
            )
            for _ in lateral_widths
        )
        self.reduction = nn.Conv2d(fpn_width, config.mask_width, 1)
        mask_widths = list(itertools.pairwise([config.mask_width + 2, config.mask_width, config.mask_width, 1]))
        self.dynamic_sizes = [size for inputs, outputs in mask_widths for size in (9 * inputs * outputs, outputs)]
        self.controller = build_mlp(width, width, width, sum(self.dynamic_sizes))

    def forward(self, pixels: Tensor, tokens: Tensor, group_boxes: Tensor | None = None) -> Outputs:
        """Ground `tokens` [n, T] in the normalized `pixels` [n, 3, height, width].

        Training adds a query for each of the cxcywh `group_boxes` [n, groups, slots, 4].
        """
        stages = self.vision(pixels).feature_maps
        levels = [projection(x) for projection, x in zip(self.neck, [*stages[1:], stages[-1]], strict=True)]
        shapes = [tuple(level.shape[2:]) for level in levels]
        level_arguments = {"spatial_shapes": torch.tensor(shapes, device=pixels.device), "spatial_shapes_list": shapes}
        words = self.text_projection(self.text(tokens).last_hidden_state)
        memory = self._encode_levels(levels, words, level_arguments)
        queries = self._decode_queries(memory, words.mean(1), group_boxes, level_arguments)

        flat_levels = memory.split([height * width for height, width in shapes], 1)
        maps = [x.unflatten(1, shape).permute(0, 3, 1, 2) for x, shape in zip(flat_levels, shapes, strict=True)]
        x = None
        for index, feature_map in reversed(list(enumerate([stages[0], *maps[:-1]]))):
            lateral = self.laterals[index](feature_map)
            x = self.smoothing[index](lateral if x is None else lateral + functional.interpolate(x, lateral.shape[2:]))
        return Outputs(*queries, self.reduction(x))

    def _encode_levels(self, levels: list[Tensor], words: Tensor, level_arguments: dict[str, Any]) -> Tensor:
        width, device = self.config.width, words.device
        x = torch.cat([level.flatten(2).transpose(1, 2) for level in levels], 1)
        word_positions = torch.arange(1, words.shape[1] + 1, device=device) / words.shape[1]
        word_keys = words + compute_sine_embedding(word_positions[:, None], width)
        x = x * self.activation(x, word_keys, words, need_weights=False)[0]
        centers = [make_grid_centers(level.shape[2:], device) for level in levels]
        embeddings = [compute_sine_embedding(grid, width // 2) for grid in centers]
        positions = torch.cat([embedding + row for embedding, row in zip(embeddings, self.level_table, strict=True)])
        references = torch.cat(centers)[None, :, None]
        for layer in self.encoder:
            x = layer(x, None, positions, reference_points=references, **level_arguments)
        return x

    def _decode_queries(
        self, memory: Tensor, sentence: Tensor, group_boxes: Tensor | None, level_arguments: dict[str, Any]
    ) -> tuple[Tensor, Tensor, Tensor]:
        anchors, attention_mask = self.anchors.sigmoid().expand(len(memory), -1, -1), None
        if group_boxes is not None:
            _, group_count, slot_count, _ = group_boxes.shape
            group_ids = torch.arange(group_count, device=memory.device).repeat_interleave(slot_count)
            block_ids = functional.pad(group_ids, (self.config.queries, 0), value=-1)
            attention_mask = (block_ids[:, None] == block_ids)[None, None]
            anchors = torch.cat([anchors, group_boxes.flatten(1, 2)], 1)
        x, outputs = sentence[:, None].expand(-1, anchors.shape[1], -1), []
        for index, layer in enumerate(self.decoder):
            positions = self.anchor_embedding(compute_sine_embedding(anchors, self.config.width // 2))
            x = layer(
                x,
                positions * self.anchor_scale(x) if index else positions,
                reference_points=anchors[:, :, None],
                encoder_hidden_states=memory,
                attention_mask=attention_mask,
                **level_arguments,
            )
            boxes = (anchors.logit(1e-5) + self.box_heads[index](x)).sigmoid()
            outputs.append((x, boxes, self.class_heads[index](x)[..., 0].float()))
            anchors = boxes.detach()
        states, boxes, logits = (torch.stack(layers, 1) for layers in zip(*outputs, strict=True))
        return states, boxes, logits

    def predict_masks(self, mask_features: Tensor, states: Tensor, boxes: Tensor) -> Tensor:
        """Return the mask logits [n, q, h, w] of the queries with `states` [n, q, width] and `boxes` [n, q, 4]."""
        (row_count, query_count), size = states.shape[:2], mask_features.shape[2:]
        offsets = make_grid_centers(size, states.device).T - boxes[..., :2, None].detach()
        shared = mask_features[:, None].expand(-1, query_count, -1, -1, -1)
        x = torch.cat([shared, offsets.unflatten(-1, size).to(shared.dtype)], 2).reshape(1, -1, *size)
        parameters, group_count = self.controller(states).split(self.dynamic_sizes, -1), row_count * query_count
        for index, (kernel, bias) in enumerate(zip(parameters[::2], parameters[1::2], strict=True)):
            kernel = kernel.reshape(bias.numel(), -1, 3, 3)
            x = functional.conv2d(x.relu_() if index else x, kernel, bias.flatten(), padding=1, groups=group_count)
        return x.reshape(row_count, query_count, *size).float()
