"""Greedy decoding, which runs on the device from the first token to the last."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...data.loader import Arrays
from ...ops.key_value_cache import KeyValueCache, make_empty_cache
from .blocks import Memory
from .decoder import Decoder, DecoderContext
from .sequence import BOX_TOKENS, CLASS_COUNT, END, PADDING, POINT, START

# Once enough rows have finished, decoding continues with a batch that is smaller by this factor. Each batch size
# adds a loop to compile.
COMPACTION_FACTOR = 4
# Each step reads the whole cache, which limits a large batch. Such a batch therefore starts with a short cache, within
# which most polygons end.
MIN_SHORT_CACHE_BATCH_SIZE, SHORT_CACHE_LENGTH = 64, 64


class DecodeState(NamedTuple):
    """The state of each expression. The leading axis of every array is the batch."""

    token_type: jax.Array  # [batch], of the latest token
    point: jax.Array  # [batch, 2], of the latest token; zero if its type is not POINT
    # [batch, length, 6]: each token's type, point and type logits. One array is one kernel for each step to write.
    history: jax.Array
    attention_sum: jax.Array  # [batch, image tokens]
    attention: jax.Array | None  # [batch, length, image tokens]
    cache: KeyValueCache
    min_lengths: jax.Array  # [batch]: the first step that may emit the end token
    boxes: jax.Array | None  # [batch, 4], which replace the first two points

    @property
    def finished(self) -> jax.Array:
        """Whether the end token has been emitted, as bool [batch]."""
        return (self.token_type == END) | (self.token_type == PADDING)


def decode_greedily(
    decoder: Decoder,
    memory: Memory,
    max_length: int,
    min_lengths: jax.Array,
    boxes: jax.Array | None,
    *,
    with_attention: bool = False,
) -> Arrays:
    """Emit tokens until every row has finished or has `max_length` tokens.

    Args:
        decoder: A bound module.
        memory: The encoder's output.
        max_length: The length of the outputs.
        min_lengths: The number of tokens [batch] that must precede the end token.
        boxes: xyxy boxes [batch, 4] in fractions of the image, which replace the first two points; or None.
        with_attention: Whether to return "attention" [batch, length, rows, columns], which is each token's
            cross-attention to the image, averaged over layers and heads.

    Returns:
        "types" [batch, length], "points" [batch, length, 2], "logits" [batch, length, 3], and "attention_sum"
        [batch, rows, columns], which is the sum of the emitted tokens' "attention".
    """
    batch_size, image_length = len(memory.states), math.prod(memory.grid_shape)
    context = decoder.make_context(memory, max_length)
    cache_length = min(SHORT_CACHE_LENGTH, max_length) if batch_size >= MIN_SHORT_CACHE_BATCH_SIZE else max_length
    state = DecodeState(
        token_type=jnp.full(batch_size, START, jnp.int32),
        point=jnp.zeros((batch_size, 2)),
        history=jnp.tile(np.float32([PADDING, 0, 0] + [0] * CLASS_COUNT), (batch_size, max_length, 1)),
        attention_sum=jnp.zeros((batch_size, image_length)),
        attention=jnp.zeros((batch_size, max_length, image_length)) if with_attention else None,
        cache=make_empty_cache(context.memory_key_values, cache_length),
        min_lengths=min_lengths,
        boxes=boxes,
    )
    unbound_decoder, variables = decoder.unbind()  # the body of a loop must be a pure function
    apply_decoder = functools.partial(unbound_decoder.apply, variables, mutable="intermediates")
    step = jnp.array(0)
    if cache_length < max_length:
        short_context = context._replace(self_biases=[bias[..., :cache_length] for bias in context.self_biases])
        step, state = _decode_until_compaction(apply_decoder, short_context, step, state, cache_length)
        padding = (0, max_length - cache_length), (0, 0)
        cache = jax.tree.map(lambda x: jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [*padding]), state.cache)
        state = state._replace(cache=cache)
    state = _decode_until_finished(apply_decoder, context, step, state)
    types, points, logits = jnp.split(state.history, [1, 3], axis=-1)
    outputs = {"types": types[..., 0].astype(jnp.int32), "points": points, "logits": logits}
    if state.attention is not None:
        outputs["attention"] = state.attention.reshape(batch_size, max_length, *memory.grid_shape)
    return outputs | {"attention_sum": state.attention_sum.reshape(batch_size, *memory.grid_shape)}


def _get_next_batch_size(state: DecodeState) -> int:
    """Return the size of the batch that continues the unfinished rows of `state`, or 0 if there is no smaller one."""
    batch_size = len(state.history)
    return batch_size // COMPACTION_FACTOR if batch_size > COMPACTION_FACTOR else 0


def _decode_until_compaction(
    apply_decoder: Callable[..., Any], context: DecoderContext, step: jax.Array, state: DecodeState, end_step: int
) -> tuple[jax.Array, DecodeState]:
    """Decode from `step` until `end_step`, or until the unfinished rows fit in the next batch size."""

    def should_continue(carry: tuple[jax.Array, DecodeState]) -> jax.Array:
        step, state = carry
        return (step < end_step) & ((~state.finished).sum() > _get_next_batch_size(state))

    def run_step(carry: tuple[jax.Array, DecodeState]) -> tuple[jax.Array, DecodeState]:
        step, state = carry
        return step + 1, _decode_step(apply_decoder, context, step, state)

    return jax.lax.while_loop(should_continue, run_step, (step, state))


def _decode_until_finished(
    apply_decoder: Callable[..., Any], context: DecoderContext, step: jax.Array, state: DecodeState
) -> DecodeState:
    """Decode from `step`. Sequence lengths vary widely, so the longest rows are finished in a smaller batch."""
    step, state = _decode_until_compaction(apply_decoder, context, step, state, state.history.shape[1])
    if not (next_batch_size := _get_next_batch_size(state)):
        return state

    row_indices = jnp.argsort(state.finished)[:next_batch_size]  # unfinished rows first

    def gather_rows(tree: Any) -> Any:
        return jax.tree.map(lambda x: x[row_indices], tree)

    compact_context = context._replace(
        memory_key_values=gather_rows(context.memory_key_values), memory_bias=gather_rows(context.memory_bias)
    )
    compact_state = _decode_until_finished(apply_decoder, compact_context, step, gather_rows(state))
    return jax.tree.map(lambda x, rows: x.at[row_indices].set(rows), state, compact_state)


def _decode_step(
    apply_decoder: Callable[..., Any], context: DecoderContext, step: jax.Array, state: DecodeState
) -> DecodeState:
    inputs = state.token_type[:, None], state.point[:, None]
    (logits, points, cache), collections = apply_decoder(*inputs, context, state.cache, step)
    next_type, next_point = logits[:, 0].argmax(-1), points[:, 0]

    is_box_corner = step < BOX_TOKENS
    if state.boxes is not None:
        given_corner = jnp.where(step == 0, state.boxes[:, :2], state.boxes[:, 2:])
        next_point = jnp.where(is_box_corner, given_corner, next_point)
    must_be_point = is_box_corner | ((next_type == END) & (step < state.min_lengths))
    next_type = jnp.where(state.finished, PADDING, jnp.where(must_be_point, POINT, next_type))
    next_point = jnp.where(next_type[:, None] == POINT, next_point, 0)
    entry = jnp.concatenate([next_type[:, None].astype(jnp.float32), next_point, logits[:, 0]], axis=-1)

    def write_at_step(array: jax.Array, update: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(array, update, step, axis=1, allow_negative_indices=False)

    attention = _average_cross_attention(collections["intermediates"])[:, : state.attention_sum.shape[-1]]
    return state._replace(
        token_type=next_type,
        point=next_point,
        history=write_at_step(state.history, entry),
        attention_sum=state.attention_sum + jnp.where(state.finished[:, None], 0, attention),
        attention=None if state.attention is None else write_at_step(state.attention, attention),
        cache=cache,
    )


def _average_cross_attention(intermediates: Any) -> jax.Array:
    """Return the mean [batch, memory length] over layers and heads of one step's cross-attention weights."""
    layers = [layer for name, layer in intermediates.items() if name.startswith("layers_")]
    total = sum(layer["cross_attention"]["attention"]["weights"][-1] for layer in layers)
    return jnp.mean(total, (1, 2)) / len(layers)
