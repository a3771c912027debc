"""The multi-head attention layer."""

import flax.linen as nn
import jax

from ..ops.attention import (
    KeyValues,
    apply_attention_weights,
    compute_attention,
    compute_attention_weights,
    merge_heads,
    split_heads,
)
from ..ops.linear import apply_linears
from .dropout import apply_dropout
from .linear import Linear


class Attention(nn.Module):
    """Multi-head attention. Keys and values are projected by a separate method, so that a caller can cache them."""

    width: int
    heads: int
    dropout: float = 0.0  # the dropout rate of the attention weights
    scale: float = 1.0  # a factor on the logits, in addition to 1 / √(head size)
    head_gains: bool = False  # whether each head's output is multiplied by a learned factor

    def setup(self) -> None:
        self.query = Linear(self.width)
        self.key = Linear(self.width)
        self.value = Linear(self.width)
        self.out = Linear(self.width)
        if self.head_gains:
            self.gains = self.param("gains", nn.initializers.ones, (self.heads,))

    def project_key_values(self, key_inputs: jax.Array, value_inputs: jax.Array | None = None) -> KeyValues:
        """Project inputs [batch, k, any width] to keys and values. `value_inputs` defaults to `key_inputs`."""
        if value_inputs is None:
            value_inputs = key_inputs
        keys = split_heads(self.key(key_inputs), self.heads)
        values = split_heads(self.value(value_inputs), self.heads)
        return KeyValues(keys, values)

    def __call__(self, x: jax.Array, key_values: KeyValues | None = None, bias: jax.Array | float = 0.0) -> jax.Array:
        """Attend from `x` [batch, q, width] to `key_values`, or to `x` itself, and return the shape of `x`.

        `bias` is added to the logits, and broadcasts to [batch, heads, q, k].
        """
        if key_values is None:
            return self.attend(*self.project_all(x), bias)
        return self.attend(split_heads(self.query(x), self.heads), key_values, bias)

    def project_all(self, x: jax.Array) -> tuple[jax.Array, KeyValues]:
        """Project `x` [batch, n, any width] to queries [batch, heads, n, head size], keys and values."""
        parameters = [layer.get_parameters(x.shape[-1]) for layer in (self.query, self.key, self.value)]
        queries, keys, values = (split_heads(part, self.heads) for part in apply_linears(x, parameters))
        return queries, KeyValues(keys, values)

    def attend(self, queries: jax.Array, key_values: KeyValues, bias: jax.Array | float) -> jax.Array:
        """Attend from projected `queries` [batch, heads, q, head size], and return [batch, q, width]."""
        # A fused attention kernel does not expose the weights, so it cannot record them or apply dropout to them.
        if self.is_mutable_collection("intermediates") or (self.dropout and self.has_rng("dropout")):
            weights = compute_attention_weights(queries, key_values.keys, bias, self.scale)
            self.sow("intermediates", "weights", weights)
            attended = apply_attention_weights(apply_dropout(self, weights, self.dropout), key_values.values)
        else:
            attended = compute_attention(queries, key_values, bias, self.scale)
        if self.head_gains:
            attended *= self.gains[:, None, None]
        return self.out(merge_heads(attended))
