"""PCAN's matching and losses in PyTorch, for examples with one target each."""

import torch
from torch import Tensor
from torch.nn import functional

from .pcan import Outputs, Pcan


def compute_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the elementwise sigmoid focal loss, with α = 0.25 and γ = 2."""
    targets = targets.expand_as(logits)
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (0.75 - 0.5 * targets) * (logits.sigmoid() - targets).square() * cross_entropy


def compute_giou(boxes: Tensor, other_boxes: Tensor) -> Tensor:
    """Return the elementwise generalized IoU [...] of two broadcastable tensors of cxcywh boxes [..., 4]."""
    (low, high), (other_low, other_high) = (
        (x[..., :2] - x[..., 2:] / 2, x[..., :2] + x[..., 2:] / 2) for x in (boxes, other_boxes)
    )

    def compute_area(size: Tensor) -> Tensor:
        return size[..., 0] * size[..., 1]

    intersection = compute_area((high.minimum(other_high) - low.maximum(other_low)).clamp(min=0))
    union = compute_area(boxes[..., 2:]) + compute_area(other_boxes[..., 2:]) - intersection
    return intersection / union + union / compute_area(high.maximum(other_high) - low.minimum(other_low)) - 1


def compute_positive_loss(model: Pcan, queries: Outputs, target_boxes: Tensor, target_masks: Tensor) -> Tensor:
    """Return the loss [n, layers, q] that each query would have as the positive, less its loss as a negative."""
    recipe, logits = model.config.recipe, queries.logits
    mask_logits = model.predict_masks(queries.mask_features, queries.states.flatten(1, 2), queries.boxes.flatten(1, 2))
    mask_logits, masks = mask_logits.reshape(*logits.shape, -1), target_masks.flatten(1)[:, None, None]
    probabilities, boxes = mask_logits.sigmoid(), target_boxes[:, None, None]
    dice = 1 - (2 * (probabilities * masks).sum(-1) + 1) / (probabilities.sum(-1) + masks.sum(-1) + 1)
    positive, negative = (compute_focal_loss(logits, torch.full_like(logits, label)) for label in (1, 0))
    return (
        recipe.giou_weight * (1 - compute_giou(queries.boxes, boxes))
        + recipe.l1_weight * (queries.boxes - boxes).abs().sum(-1)
        + recipe.dice_weight * dice
        + recipe.mask_weight * compute_focal_loss(mask_logits, masks).mean(-1)
        + recipe.class_weight * (positive - negative)
    )


def compute_loss(model: Pcan, pixels: Tensor, tokens: Tensor, boxes: Tensor, masks: Tensor) -> Tensor:
    """Return the mean loss for the cxcywh target `boxes` [n, 4] and the target `masks` [n, h, w].

    The negatives of the contrastive groups are random boxes, so their selection takes no time.
    """
    recipe, matching_count = model.config.recipe, model.config.queries
    group_count, slot_count = recipe.contrast.groups, recipe.contrast.boxes
    group_boxes = 0.25 + 0.5 * torch.rand(len(boxes), group_count, slot_count, 4, device=boxes.device)
    group_boxes[:, :, 0] = boxes[:, None]
    outputs = model(pixels, tokens, group_boxes)

    def select_queries(indices: Tensor) -> Outputs:
        states, query_boxes = (x.take_along_dim(indices[..., None], 2) for x in (outputs.states, outputs.boxes))
        return Outputs(states, query_boxes, outputs.logits.take_along_dim(indices, 2), outputs.mask_features)

    all_indices = torch.arange(outputs.logits.shape[2], device=boxes.device).expand_as(outputs.logits)
    with torch.no_grad():
        costs = compute_positive_loss(model, select_queries(all_indices[..., :matching_count]), boxes, masks)
    positives = select_queries(torch.cat([costs.argmin(2, True), all_indices[..., matching_count::slot_count]], 2))
    positive_loss = compute_positive_loss(model, positives, boxes, masks)
    negative_loss = recipe.class_weight * compute_focal_loss(outputs.logits, torch.zeros_like(outputs.logits))
    matching_loss = positive_loss[..., 0].sum() + negative_loss[..., :matching_count].sum()
    group_loss = (positive_loss[..., 1:].sum() + negative_loss[..., matching_count:].sum()) / group_count

    group_states = outputs.states[:, -1, matching_count:].unflatten(1, (group_count, slot_count))
    similarities = functional.cosine_similarity(positives.states[:, -1, :1, None], group_states, dim=-1)
    alignment_loss = -(similarities / recipe.contrast.temperature).log_softmax(-1)[..., 0].mean()
    return (matching_loss + group_loss) / len(boxes) + recipe.contrast.weight * alignment_loss
