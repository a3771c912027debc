"""Builds the `Network` of a model's trained parameters. This module imports JAX only for a Flax module."""

from collections.abc import Callable
from typing import Any

from .base import Network


def make_trained_network(build_module: Callable[[], Any], params: Any, dtype: str | None) -> Network:
    """Return the Flax module `build_module()` with the tree `params`. An export's `params` already are a `Network`."""
    if isinstance(params, Network):
        return params
    from .flax_network import FlaxNetwork

    return FlaxNetwork(build_module(), params, dtype)
