"""Polygon geometry. A ring is a closed sequence of vertices [n, 2], as (x, y) in pixels with y pointing down."""

import itertools
from collections.abc import Sequence

import numpy as np

from . import masks

MAX_NORMALIZED_COORDINATE = 1.5  # above 1, since a coordinate in fractions of the image may lie outside it

# A grid point's pattern has one bit for each of the four pixels around it.
_UPPER_LEFT, _UPPER_RIGHT, _LOWER_LEFT, _LOWER_RIGHT = 1, 2, 4, 8
# The number of contour corners at a grid point, indexed by its pattern.
_CORNER_COUNTS = np.array([0, 1, 1, 0, 1, 0, 2, 1, 1, 2, 0, 1, 0, 1, 1, 0], np.uint8)


def compute_edges(ring: np.ndarray) -> np.ndarray:
    """Return the vectors [n, 2] from each vertex of `ring` to the next, including the closing edge."""
    return np.concatenate([ring[1:], ring[:1]]) - ring


def compute_perimeter(rings: Sequence[np.ndarray]) -> float:
    """Return the total L1 length of `rings`."""
    return float(sum(np.abs(compute_edges(ring)).sum() for ring in rings))


def compute_signed_area(ring: np.ndarray) -> float:
    """Return the area of `ring`, which is positive if the ring is clockwise on screen."""
    edges = compute_edges(ring)
    return float(ring[:, 0] @ edges[:, 1] - ring[:, 1] @ edges[:, 0]) / 2


def compute_bounding_box(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Return the bounding box [4] of `rings` as x0, y0, x1, y1."""
    coordinates = np.concatenate(rings).T.copy()  # NumPy reduces a contiguous axis several times faster
    return np.concatenate([coordinates.min(1), coordinates.max(1)])


def _to_complex(points: np.ndarray) -> np.ndarray:
    return points @ np.array([1, 1j])


def _concatenate_ranges(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range index and the value of each element of `range(lengths[0]), range(lengths[1]), ...`."""
    range_indices = np.repeat(np.arange(len(lengths)), lengths)
    range_starts = lengths.cumsum() - lengths
    return range_indices, np.arange(len(range_indices)) - range_starts[range_indices]


def contains_points(ring: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return bool [m]: whether `ring` has a nonzero winding number around each of `points` [m, 2]."""
    rays = _to_complex(ring) - _to_complex(points)[:, None]
    total_angles = np.angle(np.roll(rays, -1, 1) * rays.conj()).sum(1)
    return np.abs(total_angles) > np.pi


def split_by_orientation(rings: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Split `rings` into parts and holes. A hole is counterclockwise and lies mostly inside a larger ring."""
    areas = np.array([compute_signed_area(ring) for ring in rings])
    parts, holes = [], []
    for ring, area in zip(rings, areas, strict=True):
        larger_rings = itertools.compress(rings, np.abs(areas) > abs(area))
        if area < 0 and any(contains_points(other, ring).mean() >= 0.5 for other in larger_rings):
            holes.append(ring)
        else:
            parts.append(ring)
    return parts, holes


def densify_ring(ring: np.ndarray) -> np.ndarray:
    """Return `ring` with a new vertex wherever an edge crosses an integer x or y: [n, 2] -> [m >= n, 2]."""
    edges = compute_edges(ring)
    first_lines = np.floor(np.minimum(ring, ring + edges)) + 1
    crossing_counts = (np.ceil(np.maximum(ring, ring + edges)) - first_lines).clip(0).astype(int)
    flat_indices, offsets = _concatenate_ranges(crossing_counts.ravel())  # a flat index is 2 * edge + axis
    lines = first_lines.ravel()[flat_indices] + offsets
    # A position along the ring is an edge's index plus a fraction of that edge.
    crossings = flat_indices // 2 + (lines - ring.ravel()[flat_indices]) / edges.ravel()[flat_indices]
    positions = np.sort(np.concatenate([np.arange(len(ring)), crossings]))
    edge_indices = positions.astype(int).clip(max=len(ring) - 1)
    return ring[edge_indices] + (positions - edge_indices)[:, None] * edges[edge_indices]


def drop_close_vertices(ring: np.ndarray, distance: float) -> np.ndarray:
    """Return `ring` without each vertex that lies within `distance` of the last retained vertex."""
    points = (ring[:, 0] + 1j * ring[:, 1]).tolist()
    retained_indices, last_point = [0], points[0]
    for index, point in enumerate(points):
        if abs(point - last_point) > distance:
            retained_indices.append(index)
            last_point = point
    return ring[retained_indices]


def fill_ring(ring: np.ndarray, size: int) -> np.ndarray:
    """Return bool [size, size]: the grid points inside or on an integer `ring`, exactly as in scikit-image."""
    x0, y0, x1, y1 = (compute_bounding_box([ring]) + np.array([0, 0, 1, 1])).tolist()
    vertices, edges = ring - (x0, y0), compute_edges(ring)
    edge_indices, row_offsets = _concatenate_ranges(np.abs(edges[:, 1]))  # one entry for each row of each edge
    upper_rows = np.minimum(vertices, vertices + edges)[edge_indices, 1] + row_offsets
    (start_x, start_y), (delta_x, delta_y) = vertices[edge_indices].T, edges[edge_indices].T

    # A point is inside if the ray to its right, or the ray to its left, crosses an odd number of edges.
    inside = np.zeros((y1 - y0, x1 - x0 + 1), np.uint8)
    for is_left_ray in (False, True):
        rows = upper_rows + is_left_ray
        quotients, remainders = np.divmod((rows - start_y) * delta_x, delta_y)
        columns = start_x + quotients + (1 if is_left_ray else remainders != 0)
        run_bounds = np.concatenate([[0], np.sort(rows * inside.shape[1] + columns), [inside.size]])
        runs = run_bounds[1:] - run_bounds[:-1]
        inside |= np.repeat(np.arange(len(runs), dtype=np.uint8) & 1, runs).reshape(inside.shape)
    inside[vertices[:, 1], vertices[:, 0]] = 1

    mask = np.zeros((size, size), bool)
    left, top, right, bottom = (min(max(bound, 0), size) for bound in (x0, y0, x1, y1))
    mask[top:bottom, left:right] = inside[max(top - y0, 0) :, max(left - x0, 0) :][: bottom - top, : right - left]
    return mask


def clip_to_image(ring: np.ndarray, height: int, width: int) -> np.ndarray:
    """Clip `ring` to a `height` x `width` image: [n, 2] -> [m >= 0, 2]. Pieces stay connected along the border."""
    for axis, border, inward in ((0, 0, 1), (0, width, -1), (1, 0, 1), (1, height, -1)):
        distances = inward * (ring[:, axis] - border)
        if (distances < 0).any():
            ring = clip_to_half_plane(ring, distances)
            ring[:, axis] = inward * np.maximum(inward * ring[:, axis], inward * border)  # corrects rounding errors
    return ring


def clip_to_half_plane(ring: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return the part [m, 2] of `ring` on the positive side of a line, given its vertices' signed `distances` [n]."""
    next_distances = np.roll(distances, -1)
    crosses_line = distances * next_distances < 0
    fractions = distances / np.where(crosses_line, distances - next_distances, 1)
    crossings = ring + compute_edges(ring) * fractions[:, None]
    return np.stack([ring, crossings], 1)[np.stack([distances >= 0, crosses_line], 1)]


def simplify_rings(rings: Sequence[np.ndarray], max_vertices: int, max_items: int) -> list[np.ndarray]:
    """Simplify `rings` by removing the vertices that span the smallest triangles (Visvalingam-Whyatt).

    The result has at most `max_vertices` vertices, and at most `max_items` vertices plus rings. A ring is removed
    when it has fewer than 3 vertices, but one ring always remains.
    """
    points, sizes = _to_complex(np.concatenate(rings)), np.array([len(ring) for ring in rings])
    while len(points) > 3:
        excess = len(points) - min(max_vertices, max_items - len(sizes))
        if excess <= 0:
            break
        ends, indices = sizes.cumsum(), np.arange(len(points))
        previous, following = indices - 1, indices + 1
        previous[ends - sizes], following[ends - 1] = ends - 1, ends - sizes
        areas = np.abs(((points[previous] - points).conj() * (points[following] - points)).imag)
        tie_breakers = 1e-6 * (indices * 0.618 % 1)  # spread the removals evenly over a staircase
        ranks = np.empty(len(points), int)
        ranks[np.argsort(areas + tie_breakers)] = indices
        ring_indices = np.repeat(np.arange(len(sizes)), sizes)
        # Remove many vertices per pass, but never two neighbors: removing one changes the other's triangle.
        for max_removed in (min(excess, len(points) // 4), 1):
            is_retained = (ranks >= max_removed) | (ranks > ranks[previous]) | (ranks > ranks[following])
            sizes = np.bincount(ring_indices[is_retained], minlength=len(ends))
            if sizes.max() >= 3:
                break
        points, sizes = points[is_retained & (sizes >= 3)[ring_indices]], sizes[sizes >= 3]
    return np.split(np.stack([points.real, points.imag], 1), sizes.cumsum()[:-1])


def trace_contours(rle: masks.Rle) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return the rings of the parts (clockwise) and of the holes of `rle`, traced along pixel edges.

    The rings enclose exactly the mask. Pixels that touch only at a corner are not connected.
    """
    x0, y0, x1, y1 = masks.compute_bounding_box(rle).astype(int)
    x, y, patterns = _find_corners(masks.decode(rle)[y0:y1, x0:x1])
    corners = np.stack([x + x0, y + y0], 1).astype(float)
    vertical_neighbors = _find_vertical_neighbors(x, y, patterns).tolist()

    # In row-major order, horizontal edges join corners 0 and 1, 2 and 3, and so on.
    is_edge_visited = bytearray(len(corners) // 2)
    parts: list[np.ndarray] = []
    holes: list[np.ndarray] = []
    for first_corner in range(0, len(corners), 2):
        corner, path = first_corner, list[int]()
        while not is_edge_visited[corner // 2]:
            is_edge_visited[corner // 2] = True
            horizontal_neighbor = corner ^ 1
            path += corner, horizontal_neighbor
            corner = vertical_neighbors[horizontal_neighbor]
        if path and patterns[first_corner] & _LOWER_RIGHT:  # the first corner is the ring's upper left
            parts.append(corners[path])
        elif path:
            holes.append(corners[path[::-1]])
    return parts, holes


def _find_corners(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the x, y and pattern of each corner, in row-major order. A point with two corners appears twice."""
    pixels = np.pad(mask, 1).view(np.uint8)
    patterns = (
        _UPPER_LEFT * pixels[:-1, :-1]
        + _UPPER_RIGHT * pixels[:-1, 1:]
        + _LOWER_LEFT * pixels[1:, :-1]
        + _LOWER_RIGHT * pixels[1:, 1:]
    )
    y, x = np.nonzero((patterns != 0) & (patterns != 0b1111))
    corner_counts = _CORNER_COUNTS[patterns[y, x]]
    y, x = y.repeat(corner_counts), x.repeat(corner_counts)
    return x, y, patterns[y, x]


def _find_vertical_neighbors(x: np.ndarray, y: np.ndarray, patterns: np.ndarray) -> np.ndarray:
    """Return the index of the corner that a vertical edge joins to each corner: its pair in column-major order."""
    is_second_at_point = (np.diff(x, prepend=-1) == 0) & (np.diff(y, prepend=-1) == 0)
    is_lower_at_point = is_second_at_point ^ (patterns == (_UPPER_RIGHT | _LOWER_LEFT))
    column_major_order = np.lexsort((is_lower_at_point, y, x))
    neighbors = np.empty(len(x), int)
    neighbors[column_major_order] = column_major_order.reshape(-1, 2)[:, ::-1].ravel()
    return neighbors


def are_coordinates_normalized(coordinates: np.ndarray | Sequence[float] | float) -> bool:
    """Return whether `coordinates` seem to be fractions of the image size instead of pixels. False if any is NaN."""
    return bool(np.abs(coordinates).max() <= MAX_NORMALIZED_COORDINATE)
