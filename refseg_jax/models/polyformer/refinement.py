"""Vertex refinement: a network that samples high-resolution features around every vertex, and moves all in parallel.

Points are in fractions of the image. A ring runs clockwise around a part and counterclockwise around a hole.
"""

from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from ...layers.linear import Linear, Mlp
from ...layers.normalization import LayerNorm, l2_normalize
from ...layers.pyramid import SimplePyramid
from ...ops.sampling import sample_bilinear
from ..modules import compute_masked_mean
from .config import RefinementConfig
from .rings import RingTopology, compute_box_size, perturb_polygons

# The sampling locations around a vertex, as (outward normal, tangent), in units of the box size.
SAMPLE_OFFSETS = np.array(
    [(-0.25, 0), (-0.13, 0), (-0.05, 0), (0, 0), (0.05, 0), (0.13, 0), (0.25, 0), (0, -0.1), (0, 0.1)], np.float32
)
INNER_SAMPLES, VERTEX_SAMPLE, OUTER_SAMPLES = slice(0, 2), 3, slice(5, 7)  # indices into `SAMPLE_OFFSETS`
SAMPLE_WIDTH = 8  # the number of channels that each sample is projected to
OUTPUT_SCALE = 0.1  # the displacement for an output of 1, in units of the box size


class DetailEncoder(nn.Module):
    """Merges the backbone's first stages into the feature map that the refiner samples."""

    config: RefinementConfig

    @nn.compact
    def __call__(self, feature_maps: Sequence[jax.Array]) -> jax.Array:
        """Map the backbone's `feature_maps` to [images, h, w, channels], at the resolution of the first."""
        channels, stage_count = self.config.channels, self.config.stages
        if len(feature_maps) < stage_count:  # the backbone has a single scale, which becomes the coarsest
            strides = [2**stage for stage in range(stage_count)]
            feature_maps = SimplePyramid(strides[-1], strides, [channels] * stage_count, name="pyramid")(
                feature_maps[0]
            )
        output_shape = (*feature_maps[0].shape[:3], channels)
        merged = jnp.zeros(())
        for stage, feature_map in enumerate(feature_maps[:stage_count]):
            projected = Linear(channels, name=f"projection{stage}")(LayerNorm(name=f"norm{stage}")(feature_map))
            merged += jax.image.resize(projected.astype(jnp.float32), output_shape, "linear")
        return merged + Mlp([2 * channels, channels], name="mlp")(merged)


class RefinementStep(nn.Module):
    """One refinement pass. It is the identity at initialization."""

    config: RefinementConfig

    @nn.compact
    def __call__(self, detail: jax.Array, box: jax.Array, points: jax.Array, topology: RingTopology) -> jax.Array:
        """Return the moved `points`.

        Args:
            detail: The output of `DetailEncoder`, [n, h, w, channels].
            box: The box corners [n, 2, 2].
            points: [n, length, 2].
            topology: The links between the `points`.
        """
        box_size = compute_box_size(box)
        to_previous, to_next = [(neighbor - points) / box_size for neighbor in topology.gather_neighbors(points)]
        tangents = l2_normalize(l2_normalize(to_next) - l2_normalize(to_previous))
        normals = tangents[..., ::-1] * np.array([1, -1])
        frames = jnp.stack([normals, tangents], -2)  # each vertex's local basis, [n, length, 2, 2]

        def to_image_frame(offsets: jax.Array | np.ndarray) -> jax.Array:  # [..., k, 2] -> [n, length, k, 2]
            return (offsets[..., None] * frames[:, :, None]).sum(-2) * box_size[:, None]

        def to_local_frame(vectors: jax.Array) -> jax.Array:  # [n, length, 2] -> the same shape
            return (frames * vectors[:, :, None]).sum(-1)

        locations = points[:, :, None] + to_image_frame(SAMPLE_OFFSETS)
        box_locations = (locations - box.mean(1)[:, None, None]) / box_size[:, None]
        inputs = [
            self._embed_samples(detail, locations, box_locations, topology),
            to_local_frame(to_previous),
            to_local_frame(to_next),
            to_local_frame(box_locations[:, :, VERTEX_SAMPLE]),
            tangents,
            jnp.broadcast_to(jnp.log(box_size) / 2 + 1, points.shape),
        ]
        states = Linear(self.config.width, name="embedding")(jnp.concatenate(inputs, -1))
        for index in range(self.config.layers):
            normalized = LayerNorm(name=f"norm{index}")(states)
            mean = jnp.broadcast_to(topology.average_vertices(normalized), normalized.shape)
            neighborhood = jnp.concatenate([normalized, *topology.gather_neighbors(normalized), mean], -1)
            states += Mlp([self.config.width] * 2, name=f"mix{index}")(neighborhood)

        offsets = Linear(2, kernel_init=nn.initializers.zeros, name="head")(LayerNorm(name="norm")(states))
        moved = points + OUTPUT_SCALE * to_image_frame(offsets[:, :, None])[:, :, 0]
        return jnp.where(topology.is_vertex[..., None], moved, points)

    @nn.nowrap
    def _embed_samples(
        self, detail: jax.Array, locations: jax.Array, box_locations: jax.Array, topology: RingTopology
    ) -> jax.Array:
        """Sample `detail` at `locations` [n, length, k, 2], and return [n, length, k · SAMPLE_WIDTH].

        `box_locations` are the same locations relative to the center and the size of the box.
        """
        row_count, length, sample_count, _ = locations.shape
        _, height, width, channels = detail.shape
        x, y = jnp.split(locations.reshape(row_count, -1, 2) * np.array([width, height]) - 0.5, 2, -1)
        samples = sample_bilinear(detail, x, y, jnp.ones_like(x)).reshape(row_count, length, sample_count, channels)

        # The mean features inside and outside the polygons modulate every sample, which identifies the object.
        inner_mean = topology.average_vertices(samples[:, :, INNER_SAMPLES].mean(2))
        outer_mean = topology.average_vertices(samples[:, :, OUTER_SAMPLES].mean(2))
        modulation = Linear(2 * channels, name="sides")(jnp.concatenate([inner_mean, outer_mean], -1))
        gain, shift = jnp.split(modulation[:, None], 2, -1)
        position_embeddings = Linear(channels, name="place")(jnp.concatenate([box_locations, box_locations**2], -1))
        samples = Linear(SAMPLE_WIDTH, name="probe")(nn.relu(samples * (1 + gain) + shift + position_embeddings))
        return samples.reshape(row_count, length, -1)


class Refiner(nn.Module):
    """Applies one `RefinementStep` several times. It depends on the decoder only through the decoded points."""

    config: RefinementConfig

    def setup(self) -> None:
        self.detail = DetailEncoder(self.config)
        self.move = RefinementStep(self.config)
        self.membership_projection = Linear(self.config.channels, use_bias=False)

    def add_membership(self, detail: jax.Array, membership: jax.Array) -> jax.Array:
        """Return `detail` [n, h, w, channels] plus an embedding of the coarse mask `membership` [n, h', w', 1]."""
        return detail + self.membership_projection(jax.image.resize(membership, (*detail.shape[:3], 1), "linear"))

    def __call__(self, detail: jax.Array, box: jax.Array, points: jax.Array, topology: RingTopology) -> list[jax.Array]:
        """Return the points after each pass. The arguments are those of `RefinementStep`."""
        points_by_pass = []
        for _ in range(self.config.passes):
            points = self.move(detail, box, jax.lax.stop_gradient(points).clip(0, 1), topology)
            points_by_pass.append(points)
        return points_by_pass

    def compute_loss(
        self, detail: jax.Array, box: jax.Array, points: jax.Array, topology: RingTopology, valid: jax.Array
    ) -> jax.Array:
        """Refine a perturbed copy of the true `points`, and return its mean L1 error in units of the box size.

        `valid`, bool [n], is false for the rows that pad the batch.
        """
        key = self.make_rng("sampling")
        noisy_box, noisy_points = perturb_polygons(key, box, points, topology, self.config.disturbance)
        refined = jnp.stack(self(detail, noisy_box, noisy_points, topology))
        vertex_errors = (jnp.abs(refined - points) / compute_box_size(box)).mean((0, -1))
        row_errors = topology.average_vertices(vertex_errors[..., None])[:, 0, 0]
        return compute_masked_mean(row_errors, valid & topology.is_vertex.any(1))
