"""Devices that are not present, for which XLA can compile a function but not run it."""

import string
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh

from ..errors import UserError
from .sharding import make_abstract_mesh

DEVICES_PER_HOST = 8


class GpuSpecification(NamedTuple):
    """The figures from NVIDIA's data sheet and CUDA programming guide that XLA's compiler needs."""

    name: str
    compute_capability: int  # the major version
    multiprocessor_count: int
    clock_rate_ghz: float
    memory_bytes: int  # as the driver reports it
    memory_bytes_per_second: int
    l2_cache_bytes: int
    shared_memory_bytes: int  # of one multiprocessor


GPU_SPECIFICATIONS = {
    "h100": GpuSpecification(
        name="NVIDIA H100 80GB HBM3",
        compute_capability=9,
        multiprocessor_count=132,
        clock_rate_ghz=1.98,
        memory_bytes=84_942_979_072,
        memory_bytes_per_second=3_352_320_000_000,
        l2_cache_bytes=50 * 2**20,
        shared_memory_bytes=228 * 2**10,
    ),
}

# A `GpuTargetConfigProto` in protobuf's text format.
TARGET_CONFIG = string.Template("""
platform_name: "CUDA"
device_description_str: "$name"
gpu_device_info {
  name: "$name"
  cuda_compute_capability { major: $compute_capability feature_extension: ACCELERATED_FEATURES }
  core_count: $multiprocessor_count
  fpus_per_core: 128
  clock_rate_ghz: $clock_rate_ghz
  device_memory_size: $memory_bytes
  memory_bandwidth: $memory_bytes_per_second
  l2_cache_size: $l2_cache_bytes
  shared_memory_per_core: $shared_memory_bytes
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: $max_shared_memory_bytes_per_block
  registers_per_core_limit: 65536
  registers_per_block_limit: 65536
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  max_blocks_per_multiprocessor: 32
  thread_dim_limit_x: 1024
  thread_dim_limit_y: 1024
  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.12.0"
}
""")


def make_compile_only_mesh(device_kind: str, device_count: int, fsdp: int = 1) -> Mesh:
    """Return the mesh of `make_abstract_mesh`, with the devices of `make_compile_only_devices`."""
    layout = make_abstract_mesh(device_count, fsdp)
    devices = np.reshape(make_compile_only_devices(device_kind, device_count), layout.axis_sizes)
    return Mesh(devices, layout.axis_names, axis_types=layout.axis_types)


def make_compile_only_devices(device_kind: str, device_count: int) -> list[Any]:
    """Return `device_count` GPUs of `device_kind`, which is a key of `GPU_SPECIFICATIONS`, with 8 in each host."""
    if device_count > DEVICES_PER_HOST and device_count % DEVICES_PER_HOST:
        raise UserError(
            f"--devices must be at most {DEVICES_PER_HOST} or a multiple of it with --device-kind, got {device_count}"
        )
    specification = GPU_SPECIFICATIONS[device_kind]
    target_config = TARGET_CONFIG.substitute(
        specification._asdict(), max_shared_memory_bytes_per_block=specification.shared_memory_bytes - 1024
    )
    topology = f"1x{max(device_count // DEVICES_PER_HOST, 1)}x{min(device_count, DEVICES_PER_HOST)}"
    jax.devices()  # loads the plugins
    try:
        return topologies.get_topology_desc(device_kind, "cuda", target_config=target_config, topology=topology).devices
    except NotImplementedError:
        raise UserError("--device-kind needs JAX's CUDA plugin, but no GPU: pip install -e '.[cuda]'") from None
