"""Batched polygons on the device: the links between their vertices, and the noise that the refiner learns to remove.

Points are in fractions of the image. A box is its two corners, [n, 2, 2].
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...ops.data_parallel import make_row_keys
from .sequence import BOX_TOKENS, POINT

MIN_BOX_SIZE = 0.01
BEND_SIGMA = 0.08  # the correlation length of the low-frequency noise, as a fraction of a ring's vertices


class RingTopology(NamedTuple):
    """The links between the tokens that follow the box. A token that is not a vertex is a ring of its own."""

    is_vertex: jax.Array  # bool [n, length]
    same_ring: jax.Array  # bool [n, length, length]
    previous_indices: jax.Array  # [n, length]
    next_indices: jax.Array  # [n, length]

    @classmethod
    def from_types(cls, types: jax.Array) -> RingTopology:
        """Build the topology of the token `types` [n, length]."""
        is_vertex, indices = types == POINT, jnp.arange(types.shape[1])
        ring_ids = jnp.where(is_vertex, jnp.cumsum(~is_vertex, 1), -1 - indices)
        same_ring = ring_ids[:, :, None] == ring_ids[:, None]
        first = same_ring.argmax(-1)
        last = first + same_ring.sum(-1) - 1
        previous_indices = jnp.where(indices == first, last, indices - 1)
        next_indices = jnp.where(indices == last, first, indices + 1)
        return cls(is_vertex, same_ring, previous_indices, next_indices)

    def gather_neighbors(self, x: jax.Array) -> list[jax.Array]:
        """Return the values of `x` [n, length, c] at each token's previous vertex, and at its next vertex."""
        return [jnp.take_along_axis(x, indices[..., None], 1) for indices in (self.previous_indices, self.next_indices)]

    def average_vertices(self, x: jax.Array) -> jax.Array:
        """Return the mean [n, 1, c] of `x` [n, length, c] over the vertices of all rings."""
        total = jnp.where(self.is_vertex[..., None], x, 0).sum(1, keepdims=True)
        return total / self.is_vertex.sum(1).clip(1)[:, None, None]


def compute_box_size(box: jax.Array) -> jax.Array:
    """Return the width and height [n, 1, 2] of `box`, each at least a third of the other and `MIN_BOX_SIZE`."""
    size = jnp.abs(box[:, 1:] - box[:, :1])
    return jnp.maximum(size, size.max(-1, keepdims=True) / 3).clip(MIN_BOX_SIZE)


def perturb_polygons(
    key: jax.Array, box: jax.Array, points: jax.Array, topology: RingTopology, strength: float
) -> tuple[jax.Array, jax.Array]:
    """Return `box` and its `points` [n, length, 2] with a decoder's typical errors: smoothed, bent, shifted, shrunk.

    Teacher-forced outputs lack these errors, because each of their vertices is conditioned on the true previous one.
    `strength` is the maximum size of each error, as a fraction of the box.
    """

    def sample_row(key: jax.Array) -> tuple[jax.Array, ...]:
        scale_key, point_key, box_key = jax.random.split(key, 3)
        return (
            strength * jax.random.uniform(scale_key, (5, 1, 1)),
            jax.random.normal(point_key, (2, *points.shape[1:])),
            jax.random.normal(box_key, (2, *box.shape[1:])),
        )

    scales, point_noise, box_noise = jax.vmap(sample_row, out_axes=1)(make_row_keys(key, len(points)))
    smoothing_scale, bend_scale, jitter_scale, shift_scale, mismatch_scale = scales
    box_size = compute_box_size(box)
    smoothed = _smooth_rings(points, topology, sigma=1.5 * smoothing_scale)

    # Each vertex gets noise that is correlated along its ring, and independent noise.
    bend_noise, jitter_noise = point_noise
    kernel = _make_gaussian_kernel(topology, BEND_SIGMA)
    bends = kernel @ bend_noise * jax.lax.rsqrt((kernel**2).sum(-1, keepdims=True))

    # The box and the polygons shift together. Half of the boxes stay exact, as one that the user gives is.
    box_shifts, mismatch_noise = box_size * box_noise
    box_shifts *= (2 * shift_scale - strength).clip(0)
    # The polygons also move relative to the box, on average inward: decoded polygons tend not to fill their box.
    corner_shifts = box_shifts + 2 * mismatch_scale * (mismatch_noise + box_size * np.array([[0.5], [-0.5]]))
    fractions = (smoothed - box[:, :1]) / (box[:, 1:] - box[:, :1]).clip(MIN_BOX_SIZE)
    point_shifts = corner_shifts[:, :1] * (1 - fractions) + corner_shifts[:, 1:] * fractions

    noise = box_size * (bend_scale * bends + jitter_scale * jitter_noise / 2)
    return box + box_shifts, smoothed + point_shifts + noise


def add_point_noise(key: jax.Array, points: jax.Array, max_deviation: float) -> jax.Array:
    """Add Gaussian noise to the vertices among the input `points` [n, length, 2], with a scale for each row."""

    def sample_noise(row_key: jax.Array) -> jax.Array:
        scale_key, noise_key = jax.random.split(row_key)
        return max_deviation * jax.random.uniform(scale_key) * jax.random.normal(noise_key, points.shape[1:])

    is_vertex = jnp.arange(points.shape[1])[:, None] > BOX_TOKENS
    return (points + is_vertex * jax.vmap(sample_noise)(make_row_keys(key, len(points)))).clip(0, 1)


def _make_gaussian_kernel(topology: RingTopology, sigma: jax.Array | float) -> jax.Array:
    """Return unnormalized weights [n, length, length] along each ring. `sigma` is a fraction of its vertices."""
    indices = jnp.arange(topology.is_vertex.shape[1])
    distances = jnp.abs(indices[:, None] - indices) / topology.same_ring.sum(-1, keepdims=True)
    cyclic_distances = jnp.minimum(distances, 1 - distances)
    return topology.same_ring * jnp.exp(-0.5 * (cyclic_distances / (sigma + 1e-6)) ** 2)


def _smooth_rings(points: jax.Array, topology: RingTopology, sigma: jax.Array) -> jax.Array:
    """Round the corners of each ring, and scale it back to its original bounding box."""
    kernel = _make_gaussian_kernel(topology, sigma)
    smoothed = jnp.matmul(kernel, points, precision="highest") / kernel.sum(-1, keepdims=True)
    smoothed_origin, smoothed_size = _compute_ring_bounds(smoothed, topology)
    origin, size = _compute_ring_bounds(points, topology)
    return origin + (smoothed - smoothed_origin) * size / smoothed_size.clip(1e-6)


def _compute_ring_bounds(points: jax.Array, topology: RingTopology) -> tuple[jax.Array, jax.Array]:
    """Return the minimum corner and the size, both [n, length, 2], of the bounding box of each token's ring."""
    mask = topology.same_ring[..., None]
    minimum = jnp.min(points[:, None], 2, where=mask, initial=jnp.inf)
    maximum = jnp.max(points[:, None], 2, where=mask, initial=-jnp.inf)
    return minimum, maximum - minimum
