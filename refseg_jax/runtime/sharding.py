"""The device mesh, and the shardings of batches and of the training state.

The mesh has the axes ("replica", "fsdp"). A batch's images are sharded over both. Weight matrices are sharded over
"fsdp" and replicated over "replica", so an "fsdp" axis of size 1 gives plain data parallelism.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from ..errors import UserError

MESH_AXIS_NAMES = ("replica", "fsdp")
AnyMesh = Mesh | AbstractMesh


def make_abstract_mesh(device_count: int, fsdp: int = 1) -> AbstractMesh:
    """Return a mesh of `device_count` abstract devices whose "fsdp" axis has size `fsdp`. 0 selects all devices."""
    fsdp = fsdp or device_count
    if device_count % fsdp:
        divisors = ", ".join(str(size) for size in range(1, device_count + 1) if device_count % size == 0)
        raise UserError(f"mesh.fsdp must divide the device count {device_count}, got {fsdp}; use {divisors}")
    return AbstractMesh((device_count // fsdp, fsdp), MESH_AXIS_NAMES, axis_types=(AxisType.Auto,) * 2)


def make_mesh(fsdp: int = 1) -> Mesh:
    """Return the mesh of all processes' devices, whose "fsdp" axis has size `fsdp`. 0 selects all devices."""
    abstract_mesh = make_abstract_mesh(jax.device_count(), fsdp)
    devices = mesh_utils.create_device_mesh(abstract_mesh.axis_sizes, allow_split_physical_axes=True)
    return Mesh(devices, MESH_AXIS_NAMES, axis_types=abstract_mesh.axis_types)


def get_replicated_sharding(mesh: AnyMesh) -> NamedSharding:
    """Return the sharding that puts a complete copy of an array on each device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


def get_batch_sharding(mesh: AnyMesh) -> NamedSharding:
    """Return the sharding that splits the images of an array [micro_batches, images, ...] over all of `mesh`."""
    return NamedSharding(mesh, PartitionSpec(None, MESH_AXIS_NAMES))


def get_state_shardings(tree: Any, mesh: AnyMesh) -> Any:
    """Return a sharding for each array or shape in `tree`, which holds parameters, gradients or optimizer state.

    An array with at least two axes is sharded along its longest axis that is divisible by the size of "fsdp".
    All other arrays are replicated.
    """
    shard_count = mesh.shape["fsdp"]

    def choose_sharding(array: Any) -> NamedSharding:
        divisible_axes = [axis for axis, size in enumerate(array.shape) if size % shard_count == 0]
        if shard_count == 1 or array.ndim < 2 or not divisible_axes:
            return get_replicated_sharding(mesh)
        longest_axis = max(divisible_axes, key=lambda axis: array.shape[axis])
        return NamedSharding(mesh, PartitionSpec(*[None] * longest_axis, "fsdp"))

    return jax.tree.map(choose_sharding, tree)


def add_replica_axis(sharding: NamedSharding) -> NamedSharding:
    """Return the sharding of an array [replicas, ...] of which each replica holds one row, with `sharding`."""
    return NamedSharding(sharding.mesh, PartitionSpec("replica", *sharding.spec))


def sum_over_shards(array: jax.Array, sharding: NamedSharding) -> jax.Array:
    """Inside `jax.shard_map`, sum the devices' `array` over the "fsdp" axis, and return this device's shard of it."""
    if "fsdp" in sharding.spec:
        return jax.lax.psum_scatter(array, "fsdp", scatter_dimension=sharding.spec.index("fsdp"), tiled=True)
    return jax.lax.psum(array, "fsdp") if sharding.mesh.shape["fsdp"] > 1 else array


def make_abstract_tree(tree: Any, shardings: Any) -> Any:
    """Return `tree` as `ShapeDtypeStruct`s. `shardings` is a matching tree, or one sharding for all leaves."""

    def make_abstract_array(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)

    return jax.tree.map(make_abstract_array, tree, jax.tree.broadcast(shardings, tree))


def count_bytes_per_device(tree: Any) -> int:
    """Return the total size of one device's shards of the arrays or abstract arrays in `tree`."""
    return sum(
        math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize for array in jax.tree.leaves(tree)
    )


def shard_tree(tree: Any, mesh: Mesh) -> Any:
    """Transfer the host arrays in `tree` to `mesh`, only its own shard to each device. JAX arrays are unchanged."""

    def shard_array(array: Any, sharding: NamedSharding) -> jax.Array:
        if isinstance(array, jax.Array):
            return array
        # Without the copy, a CPU device would alias the host's memory, which a step could not update in place.
        return jnp.copy(jax.make_array_from_callback(array.shape, sharding, lambda index: array[index]))

    return jax.tree.map(shard_array, tree, get_state_shardings(tree, mesh))


def gather_to_host(tree: Any) -> Any:
    """Return a complete NumPy copy of `tree`, gathered one array at a time. All processes must call this."""

    def gather_array(array: jax.Array) -> np.ndarray:
        if array.is_fully_replicated:
            return np.asarray(array)
        return multihost_utils.process_allgather(array, tiled=True)

    return jax.tree.map(gather_array, tree)


def get_local_image_indices(image_count: int, mesh: Mesh) -> list[int]:
    """Return the indices of the images, in a micro-batch of `image_count`, that belong to this process's devices."""
    image_indices: list[int] = []
    for shard_index in get_batch_sharding(mesh).addressable_devices_indices_map((1, image_count)).values():
        if shard_index:
            image_indices += range(image_count)[shard_index[1]]
    return sorted(image_indices)
