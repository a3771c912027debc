"""Counts the arithmetic of a traced function. XLA's own count needs a compilation, and counts a `scan` body once."""

import math
from typing import Any

import jax.extend

from . import gpu

# The number of matrix products in a fused attention. Its backward pass recomputes the logits.
ATTENTION_PRODUCT_COUNTS = {
    gpu.FORWARD_PRIMITIVE: 2,
    gpu.BACKWARD_PRIMITIVE: 5,
    gpu.PALLAS_FORWARD_FUNCTION: 2,
    gpu.PALLAS_BACKWARD_FUNCTION: 5,
}


def count_matmul_flops(jaxpr: Any) -> int:
    """Return the FLOPs of the matrix products and convolutions in `jaxpr`. The body of a `while` loop counts once."""
    total = 0
    for equation in jaxpr.eqns:
        name = equation.params.get("target_name") or equation.params.get("name") or equation.primitive.name
        if equation.primitive.name == "dot_general":
            contracted_axes = equation.params["dimension_numbers"][0][0]
            contracted_size = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
            total += 2 * equation.outvars[0].aval.size * contracted_size
        elif equation.primitive.name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            tap_count = kernel.size // kernel.shape[equation.params["dimension_numbers"].rhs_spec[0]]
            total += 2 * equation.outvars[0].aval.size * tap_count // math.prod(equation.params["lhs_dilation"])
        elif product_count := ATTENTION_PRODUCT_COUNTS.get(name):
            queries, keys = (operand.aval for operand in equation.invars[:2])  # [batch, length, heads, head size]
            total += 2 * product_count * queries.size * keys.shape[1]
        else:
            inner_jaxprs = jax.extend.core.jaxprs_in_params(equation.params)
            is_per_device = equation.primitive.name == "shard_map"
            repeat_count = equation.params["mesh"].size if is_per_device else equation.params.get("length", 1)
            total += repeat_count * sum(map(count_matmul_flops, inner_jaxprs))
    return total
