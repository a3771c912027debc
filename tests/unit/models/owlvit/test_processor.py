"""The packing of several text queries into one row."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from refseg_jax.models.owlvit.processor import pack_queries


@given(st.lists(st.lists(st.integers(1, 99), min_size=1, max_size=8), min_size=1, max_size=12), st.integers(8, 20))
def test_each_packed_end_token_sees_exactly_its_own_query(queries, row_length):
    packed = pack_queries(queries, row_length)
    for query, end_index in zip(queries, packed.end_indices, strict=True):
        row, column = divmod(end_index, row_length)
        visible = packed.visible[row, column]
        assert packed.tokens[row, visible].tolist() == query
        assert packed.positions[row, visible].tolist() == list(range(len(query)))
    assert not np.triu(packed.visible, 1).any()
