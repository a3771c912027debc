"""Writes a graph as ONNX, with jax2onnx."""

from pathlib import Path
from types import ModuleType
from typing import Any

import jax.numpy as jnp

from ..errors import UserError
from ..io.safetensors_file import SafetensorsFile
from ..models.networks.exported import WEIGHTS_FILENAME
from ..models.networks.onnx_network import MISSING_EXTRA_MESSAGE, import_onnxruntime
from .tracing import TracedGraph

OPSET = 21


def import_converter() -> ModuleType:
    """Return jax2onnx, or raise `UserError` if the `onnx` extra is not installed."""
    import_onnxruntime()  # first, because jax2onnx would import it with its telemetry enabled
    try:
        import jax2onnx
    except ImportError:
        raise UserError(MISSING_EXTRA_MESSAGE) from None
    return jax2onnx


def write_graph(graph: TracedGraph, directory: Path) -> None:
    """Write `graph` into `directory`, which has its weights in `WEIGHTS_FILENAME`.

    The weights become external initializers that point into that file. All graphs thus share one copy, and ONNX's
    limit of 2 GB for a file does not apply to them.
    """
    converter, spec = import_converter(), graph.spec
    import onnx_ir as ir

    weight_names = {f"weights.{name}": name for name in spec.weights}
    original_cumsum = jnp.cumsum
    try:
        model = converter.to_onnx(
            graph.function,
            graph.argument_shapes,
            model_name=spec.method,
            opset=OPSET,
            return_mode="ir",
            input_names=[*weight_names, *(array.name for array in spec.inputs)],
        )
    except (NotImplementedError, ValueError) as error:
        raise UserError(f"jax2onnx cannot convert {spec.method}: {error}") from error
    finally:
        jnp.cumsum = original_cumsum  # jax2onnx replaces it for the whole process, with an incompatible signature

    # An output may be an input or another output, and a value has only one name.
    for index, array in enumerate(spec.outputs):
        value = model.graph.outputs[index]
        named_value = ir.Value(name=array.name, shape=value.shape, type=value.type)
        model.graph.append(ir.node("Identity", [value], outputs=[named_value]))
        model.graph.outputs[index] = named_value

    weights_file = SafetensorsFile(directory / WEIGHTS_FILENAME)
    for value in [value for value in model.graph.inputs if value.name in weight_names]:
        offset, size = weights_file.get_byte_range(weight_names[value.name])
        model.graph.inputs.remove(value)
        value.const_value = ir.ExternalTensor(
            WEIGHTS_FILENAME, offset, size, ir.DataType.FLOAT, shape=value.shape, name=value.name
        )
        model.graph.register_initializer(value)
    for loop in [node for node in model.graph.all_nodes() if node.op_type == "Loop"]:
        _hoist_loop_invariants(loop)
    ir.save(model, directory / spec.filename)


def _hoist_loop_invariants(loop: Any) -> None:
    """Make the body of the `onnx_ir` node `loop` read each value that it does not change from the enclosing graph.

    jax2onnx passes the weights as loop state, which onnxruntime would copy and transpose in every iteration.
    """
    import onnx_ir as ir

    body = loop.attributes["body"].as_graph()
    # The first two inputs of the node and of its body, and the body's first output, control the loop.
    states = list(zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], loop.outputs, strict=True))
    variant_inputs, variant_outputs = list(loop.inputs[:2]), []
    for initial, body_input, body_output, final in states:
        producer = body_output.producer()
        is_invariant = producer and producer.op_type == "Identity" and producer.inputs[0] is body_input
        if is_invariant and not (body_output.uses() or final.uses() or final.is_graph_output()):
            body.outputs.remove(body_output)
            body.remove(producer, safe=True)
            body_input.replace_all_uses_with(initial)
            body.inputs.remove(body_input)
        else:
            variant_inputs.append(initial)
            variant_outputs.append(final)
    replacement = ir.node("Loop", variant_inputs, {"body": body}, num_outputs=len(variant_outputs))
    ir.convenience.replace_nodes_and_values(
        loop.graph, loop, [loop], [replacement], variant_outputs, replacement.outputs
    )
