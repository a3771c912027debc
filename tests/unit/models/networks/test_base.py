"""The tree and padding functions that the host code uses in place of JAX's."""

from typing import Any, NamedTuple

import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from refseg_jax.export.tracing import flatten_by_name
from refseg_jax.inference.batching import RowPadder
from refseg_jax.models.networks.base import flatten_arrays, map_arrays, split_options


class Pair(NamedTuple):
    second: Any
    first: Any


def make_containers(children):
    return st.lists(children) | st.dictionaries(st.sampled_from("abc"), children) | st.builds(Pair, children, children)


TREES = st.recursive(st.none() | st.integers(), make_containers, max_leaves=8)


@given(TREES)
def test_tree_functions_agree_with_jax(tree):
    assert flatten_arrays({"input": tree}) == flatten_by_name({"input": tree})
    assert map_arrays(lambda x, y: x + y, tree, tree) == jax.tree.map(lambda x: 2 * x, tree)


@given(st.integers(1, 40), st.booleans(), st.data())
def test_rows_are_padded_to_a_power_of_two_or_the_maximum(max_row_count, never_shrinks, data):
    padder, min_size = RowPadder(max_row_count, never_shrinks=never_shrinks), 1
    for row_count in data.draw(st.lists(st.integers(1, max_row_count), max_size=5)):
        expected_size = max(min(2 ** int(np.ceil(np.log2(row_count))), max_row_count), min_size)
        assert padder.pad_rows(list(range(row_count))) == np.arange(expected_size).clip(max=row_count - 1).tolist()
        assert padder.pad_rows([]) == []
        min_size = expected_size if never_shrinks else 1


def test_only_integers_and_bools_are_static_options():
    keywords = {"max_tokens": 3, "with_attention": True, "boxes": None, "scale": 0.5}
    assert split_options(keywords) == ({"max_tokens": 3, "with_attention": True}, {"boxes": None, "scale": 0.5})
