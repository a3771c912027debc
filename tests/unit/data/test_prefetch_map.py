"""`prefetch_map`: order, bounded prefetching and errors."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from refseg_jax.data.prefetch import prefetch_map


@given(st.integers(0, 20), st.integers(1, 6))
def test_results_are_in_order_and_prefetching_is_bounded(item_count, prefetch_count):
    consumed_items = []

    def generate_items():
        for item in range(item_count):
            consumed_items.append(item)
            yield item

    results = prefetch_map(lambda x: x * x, generate_items(), prefetch_count)
    actual = [(result, len(consumed_items)) for result in results]
    assert actual == [(index**2, min(item_count, index + 1 + prefetch_count)) for index in range(item_count)]


def test_an_error_is_raised_after_the_earlier_results():
    results = prefetch_map(lambda x: 6 // x, [3, 2, 0, 1], 4)
    assert (next(results), next(results)) == (2, 3)
    with pytest.raises(ZeroDivisionError):
        next(results)
