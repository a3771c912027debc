"""The frame of a box, in which a PolyFormer with proposals decodes: (0, 0) and (1, 1) are the box's corners.

Boxes are xyxy [n, 4] in fractions of the image.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ...data.loader import Arrays
from .sequence import POINT

MIN_BOX_SIDE = 1e-3


def to_box_frame(sequence: Arrays, boxes: jax.Array) -> Arrays:
    """Return `sequence`, which has "types" [n, length] and "points" [n, length, 2], with its points in that frame."""
    origin, size = _split_boxes(boxes)
    points = ((sequence["points"] - origin) / size).clip(0, 1)
    return sequence | {"points": jnp.where(sequence["types"][..., None] == POINT, points, 0)}


def to_image_frame(outputs: Arrays, boxes: jax.Array, grid_shape: tuple[int, ...]) -> Arrays:
    """Return the `outputs` of `decode_greedily` in the image's frame, with attention maps of `grid_shape`."""
    origin, size = _split_boxes(boxes)
    points = jnp.where(outputs["types"][..., None] == POINT, origin + size * outputs["points"], 0)
    row_weights, column_weights = _make_sampling_weights(boxes, grid_shape, outputs["attention_sum"].shape[-1])
    attention_maps = {
        name: jnp.einsum("nri,ncj,n...rc->n...ij", row_weights, column_weights, outputs[name])
        for name in ("attention", "attention_sum")
        if name in outputs
    }
    return outputs | attention_maps | {"points": points}


def crop_features(feature_map: jax.Array, boxes: jax.Array, side: int) -> jax.Array:
    """Sample `feature_map` [n, h, w, c] bilinearly on a grid in each box, and return [n, side, side, c]."""
    row_weights, column_weights = _make_sampling_weights(boxes, feature_map.shape[1:3], side)
    rows = jnp.einsum("nri,nijd->nrjd", row_weights, feature_map, precision="highest")
    return jnp.einsum("ncj,nrjd->nrcd", column_weights, rows, precision="highest").astype(feature_map.dtype)


def _split_boxes(boxes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the top-left corner and the size of `boxes`, both [n, 1, 2]."""
    return boxes[:, None, :2], jnp.maximum(boxes[:, None, 2:] - boxes[:, None, :2], MIN_BOX_SIDE)


def _make_sampling_weights(boxes: jax.Array, grid_shape: tuple[int, ...], side: int) -> list[jax.Array]:
    """Return the matrices [n, side, h] and [n, side, w] that interpolate the rows and the columns of a grid."""
    origin, size = _split_boxes(boxes)
    locations = origin + size * ((np.arange(side, dtype=np.float32) + 0.5) / side)[:, None]
    weights = []
    for axis, length in zip((1, 0), grid_shape, strict=True):
        indices = (locations[..., axis, None] * length - 0.5).clip(0, length - 1)
        weights.append(jax.nn.relu(1 - jnp.abs(indices - np.arange(length))))
    return weights
