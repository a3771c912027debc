"""One-to-one matching of targets to queries, on the device."""

import jax
import jax.numpy as jnp
import optax

MAX_COST = 1e4  # replaces a cost that is not finite, on which the Hungarian algorithm might not terminate


def match_targets(costs: jax.Array, is_target: jax.Array) -> jax.Array:
    """Return the index [..., targets] of each target's query, in the assignment with the lowest total cost.

    Args:
        costs: [..., targets, queries], with no more targets than queries.
        is_target: bool, broadcasting to [..., targets]. Padding slots get queries that no target needs.
    """
    if costs.shape[-2] == 1:
        return costs.argmin(-1)

    def match_example(example_costs: jax.Array) -> jax.Array:
        target_indices, query_indices = optax.assignment.hungarian_algorithm(example_costs)
        is_assigned = target_indices == jnp.arange(len(example_costs))[:, None]
        return (is_assigned * query_indices).sum(-1)

    costs = jnp.where(is_target[..., None], jnp.where(jnp.isfinite(costs), costs, MAX_COST), 0)
    return jnp.vectorize(match_example, signature="(t,q)->(t)")(costs)
