"""Writes a graph as StableHLO, in the serialization of `jax.export`."""

from pathlib import Path

import jax

from .tracing import TracedGraph

PLATFORMS = ("cpu", "cuda", "tpu")


def write_graph(graph: TracedGraph, directory: Path) -> None:
    """Write `graph` into `directory`. Its weights are arguments, so the file does not contain them."""
    traceback_limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)  # the tracebacks would reveal the user's local paths
    try:
        exported = jax.export.export(jax.jit(graph.function), platforms=PLATFORMS)(*graph.argument_shapes)
    finally:
        jax.config.update("jax_traceback_in_locations_limit", traceback_limit)
    (directory / graph.spec.filename).write_bytes(exported.serialize())
