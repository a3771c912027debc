"""Conversion between polygons and token sequences. This module does not import JAX.

A sequence is two box corners, then the vertices of each ring with a separator between rings, then the end token.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from ...structures import polygons

POINT, SEPARATOR, END, START, PADDING = 0, 1, 2, 3, -1  # the token types
CLASS_COUNT = 3  # the decoder chooses between POINT, SEPARATOR and END
BOX_TOKENS = 2
FULL_IMAGE_BOX = np.array([0, 0, 1, 1], np.float32)

Rings = Sequence[np.ndarray]  # each [n, 2]


def order_rings(parts: Rings, holes: Rings = ()) -> list[np.ndarray]:
    """Return the `parts` clockwise, followed by the `holes` counterclockwise.

    Each ring starts at its vertex nearest the origin, and each group is sorted by the distance of those vertices.
    """
    return _sort_rings(parts, clockwise=True) + _sort_rings(holes, clockwise=False)


def _sort_rings(rings: Rings, clockwise: bool) -> list[np.ndarray]:
    canonical_rings = []
    for ring in rings:
        is_clockwise = polygons.compute_signed_area(ring) > 0
        oriented = ring if is_clockwise == clockwise else ring[::-1]
        start = (oriented**2).sum(1).argmin()
        canonical_rings.append(np.concatenate([oriented[start:], oriented[:start]]))
    return sorted(canonical_rings, key=lambda ring: (ring[0] @ ring[0], *ring[0]))


def shuffle_rings(rings: Rings, rng: np.random.Generator) -> list[np.ndarray]:
    """Return `rings` in a random order, each with a random first vertex and direction."""
    randomized = []
    for ring in rings:
        shift, direction = rng.integers(len(ring)), rng.choice([1, -1])
        randomized.append(np.roll(ring, shift, 0)[::direction])
    return [randomized[index] for index in rng.permutation(len(rings))]


def compute_sequence_length(vertex_count: int, ring_count: int) -> int:
    """Return the number of tokens of a target. Each ring is followed by a separator or by the end token."""
    return BOX_TOKENS + vertex_count + ring_count


def simplify_to_limits(rings: Rings, max_vertices: int, max_tokens: int, *, holes: bool = False) -> list[np.ndarray]:
    """Return `rings` unchanged if they fit `max_vertices` and `max_tokens`, and otherwise simplified and reordered.

    With `holes`, a counterclockwise ring inside another stays a hole.
    """
    vertex_count = sum(map(len, rings))
    if vertex_count <= max_vertices and compute_sequence_length(vertex_count, len(rings)) <= max_tokens:
        return list(rings)
    rings = polygons.simplify_rings(rings, max_vertices, max_tokens - BOX_TOKENS)
    return order_rings(*polygons.split_by_orientation(rings)) if holes else order_rings(rings)


def resample_rings(rings: Rings, stride: int) -> list[np.ndarray]:
    """Augment `rings` by taking every `stride`-th point of each densified ring. A ring too short for that is kept."""
    results = []
    for ring in rings:
        resampled = polygons.drop_close_vertices(polygons.densify_ring(ring), 0.1**0.5)[::stride]
        results.append(resampled if len(resampled) >= 3 else ring)
    return results


def space_rings_evenly(rings: Rings, vertex_count: int) -> list[np.ndarray]:
    """Return `rings` with at most `vertex_count` evenly spaced vertices in all. One with fewer than 3 is dropped.

    Each ring keeps its first vertex and its direction.
    """
    edge_lengths = [np.linalg.norm(polygons.compute_edges(ring), axis=1) for ring in rings]
    perimeters = np.array([lengths.sum() for lengths in edge_lengths])
    is_retained = (perimeters * vertex_count >= 3 * perimeters.sum()) | (perimeters == perimeters.max(initial=0))
    results = []
    for index in np.flatnonzero(is_retained & (perimeters > 0)).tolist():
        ring, distances = rings[index], np.concatenate([[0], edge_lengths[index].cumsum()[:-1]])
        count = max(3, int(vertex_count * (perimeters[index] / perimeters[is_retained].sum())))
        samples = np.linspace(0, perimeters[index], count, endpoint=False)
        coordinates = [np.interp(samples, distances, values, period=perimeters[index]) for values in ring.T]
        results.append(np.stack(coordinates, 1))
    return results


def encode_sequence(box: np.ndarray, rings: Rings, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the types, int32 [length], and the points, float32 [length, 2], of an xyxy `box` [4] and its `rings`.

    Without rings there is no end token, so the loss does not constrain what follows the box.
    """
    types, points = np.full(length, PADDING, np.int32), np.zeros((length, 2), np.float32)
    types[:BOX_TOKENS], points[:BOX_TOKENS] = POINT, box.reshape(2, 2)
    start = BOX_TOKENS
    for index, ring in enumerate(rings):
        end = start + len(ring)
        types[start:end], points[start:end] = POINT, ring
        types[end] = END if index == len(rings) - 1 else SEPARATOR
        start = end + 1
    return types, points


def decode_sequence(types: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the xyxy box [4], with sorted corners, and the non-empty rings of `types` [length] and `points`."""
    box = np.sort(points[:BOX_TOKENS], axis=0).ravel()
    separator_indices = (types[BOX_TOKENS:] == SEPARATOR).nonzero()[0] + BOX_TOKENS
    bounds = [BOX_TOKENS, *separator_indices.tolist(), len(types)]
    rings = (points[start:end].compress(types[start:end] == POINT, 0) for start, end in itertools.pairwise(bounds))
    return box, [ring for ring in rings if len(ring)]
