"""Converts a recorded call to a function of named flat arrays, which is what both graph formats store."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from flax import traverse_util
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr

from ..models.networks.base import split_options
from ..models.networks.exported import OUTPUT_NAME, ArraySpec, GraphSpec
from ..models.networks.flax_network import FlaxNetwork
from .recording import RecordedCall


class TracedGraph(NamedTuple):
    """A `function` from the weights and then the inputs of `spec` to the list of its outputs."""

    spec: GraphSpec
    function: Callable[..., list[jax.Array]]  # it binds only JAX's primitives, and calls no Flax code
    argument_shapes: list[jax.ShapeDtypeStruct]


def flatten_by_name(arrays: Any) -> dict[str, Any]:
    """Return the leaves of the JAX pytree `arrays` by their dotted paths."""
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(arrays)}


def trace_call(network: FlaxNetwork, call: RecordedCall, filename: str) -> TracedGraph:
    """Trace `call` of `network` in plain JAX, and keep only the weights and the operations that its outputs need."""
    options, keyword_inputs = split_options(call.keywords)
    argument_names = tuple(inspect.signature(getattr(network.module, call.method)).parameters)[: len(call.inputs)]
    inputs = dict(zip(argument_names, call.inputs, strict=True)) | keyword_inputs
    weights = traverse_util.flatten_dict(network.params, sep=".")

    def apply_method(weights: dict[str, jax.Array], inputs: dict[str, Any]) -> Any:
        variables = {"params": traverse_util.unflatten_dict(weights, sep=".")}
        positional = [inputs[name] for name in argument_names]
        keywords = {name: inputs[name] for name in keyword_inputs}
        return {OUTPUT_NAME: network.module.apply(variables, *positional, **keywords, **options, method=call.method)}

    traced, output_shapes = jax.make_jaxpr(apply_method, return_shape=True)(weights, inputs)
    is_input = [index >= len(weights) for index in range(len(traced.in_avals))]
    jaxpr, is_used = dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), instantiate=is_input)
    spec = GraphSpec(
        filename=filename,
        method=call.method,
        arguments=argument_names,
        options=options,
        inputs=_describe_arrays(jax.eval_shape(lambda: inputs)),
        outputs=_describe_arrays(output_shapes),
        weights=tuple(name for name, used in zip(flatten_by_name(weights), is_used, strict=False) if used),
    )
    all_shapes = jax.tree.leaves(jax.eval_shape(lambda *arrays: arrays, weights, inputs))
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x, used in zip(all_shapes, is_used, strict=True) if used]
    return TracedGraph(spec, jaxpr_as_fun(ClosedJaxpr(jaxpr, traced.consts)), shapes)


def _describe_arrays(shapes: Any) -> tuple[ArraySpec, ...]:
    return tuple(ArraySpec(name, array.shape, array.dtype.name) for name, array in flatten_by_name(shapes).items())
