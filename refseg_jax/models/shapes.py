"""A module's parameter shapes. Computing them traces the module, so they are stored in the compilation cache."""

import contextlib
import hashlib
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from ..errors import UserError
from ..io import files
from .modules import trace_parameter_shapes

_MODULE_SOURCE_PATTERNS = ("models/**/*.py", "backbones/**/*.py", "layers/*.py")


def get_parameter_shapes(module: nn.Module) -> Any:
    """Return `trace_parameter_shapes(module)`, from the cache if possible."""
    cache_directory = jax.config.jax_compilation_cache_dir
    if not cache_directory or files.is_remote(cache_directory):
        return trace_parameter_shapes(module)
    path = Path(cache_directory) / f"shapes-{_compute_fingerprint(module)}.json"
    try:
        shapes = files.read_json(path)
    except UserError:  # the entry is missing or corrupt
        traced = traverse_util.flatten_dict(trace_parameter_shapes(module), sep=".")
        shapes = {name: leaf.shape for name, leaf in traced.items()}
        with contextlib.suppress(OSError):  # a read-only cache costs only time
            files.write_json(path, shapes, indent=None)
    leaves = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    return traverse_util.unflatten_dict(leaves, sep=".")


def _compute_fingerprint(module: nn.Module) -> str:
    """Hash everything that the shapes depend on: the module's attributes and the source code of all modules."""
    package_directory = Path(__file__).parents[1]
    digest = hashlib.sha256(repr(module).encode())
    for path in sorted(path for pattern in _MODULE_SOURCE_PATTERNS for path in package_directory.glob(pattern)):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:32]
