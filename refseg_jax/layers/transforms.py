"""Transformations of Flax modules that save memory or tracing time."""

from typing import Any

import flax.linen as nn
import jax


def apply_remat[ModuleType: type[nn.Module]](module_type: ModuleType, remat: bool) -> ModuleType:
    """Return `module_type`, wrapped if `remat` is true so that the backward pass recomputes its activations."""
    return nn.remat(module_type) if remat else module_type


def apply_module(module: nn.Module, method: str, params: Any, *inputs: Any) -> Any:
    """Call `method` of `module` with `params`, as a pure function whose first two arguments can be static."""
    return module.apply({"params": params}, *inputs, method=method)


_apply_module_jit = jax.jit(apply_module, static_argnums=(0, 1))


def call_traced_once(parent: nn.Module, module: nn.Module, name: str, *inputs: Any) -> Any:
    """Call the unbound `module` as the submodule `name` of `parent`. Equal modules share one trace.

    Initialization and dropout need the parent's random keys, so they call the module in the ordinary way.
    """
    if parent.is_initializing() or parent.has_rng("dropout"):
        return module.clone(parent=parent, name=name)(*inputs)
    return _apply_module_jit(module, "__call__", parent.get_variable("params", name), *inputs)
