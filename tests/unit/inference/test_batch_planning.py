"""`BatchPlanner`: every expression once, responses in order, and bounded memory."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from refseg_jax.inference.batch_planning import BatchPlanner, PreprocessedRequest
from refseg_jax.structures.requests import Response

REQUEST_SPECS = st.lists(st.tuples(st.integers(0, 6), st.integers(1, 3), st.booleans()), max_size=30)


def make_request(index, expression_count, canvas_width, has_boxes=False):
    boxes = np.zeros((expression_count, 4)) if has_boxes else None
    arrays = {"pixels": np.full(canvas_width, index)}
    return PreprocessedRequest(arrays, (1, 1), ["cup"] * expression_count, boxes, Response([], index))


def stack_pixels(images):
    return np.stack([arrays["pixels"] for arrays in images])


@given(REQUEST_SPECS, st.integers(1, 4), st.integers(1, 8), st.integers(1, 10))
def test_batches_have_one_shape_and_complete_the_responses_in_order(specs, image_count, batch_size, max_pending_count):
    completed_indices, batched_expressions = [], []

    def generate_requests():
        for index, spec in enumerate(specs):
            assert index - len(completed_indices) < max_pending_count
            yield make_request(index, *spec)

    planner = BatchPlanner(stack_pixels, image_count, batch_size, max_pending_count)
    for rows, completed_responses in planner.plan_batches(generate_requests()):
        indices = [row.request.response.metadata for row in rows]
        assert len(rows) <= batch_size and all(len(row.features) <= image_count for row in rows)
        assert len({specs[index][1:] for index in indices}) <= 1
        assert [row.features[row.image_index, 0] for row in rows] == indices
        assert not set(indices) & set(completed_indices)
        batched_expressions += [(row.request.response.metadata, row.expression_index) for row in rows]
        completed_indices += [response.metadata for response in completed_responses]

    assert completed_indices == list(range(len(specs)))
    expected = [(index, expression) for index, (count, _, _) in enumerate(specs) for expression in range(count)]
    assert sorted(batched_expressions, key=lambda pair: pair[0]) == expected


def test_alternating_canvases_give_full_batches():
    requests = [make_request(index, 2, canvas_width=1 + index % 2) for index in range(16)]
    batches = BatchPlanner(stack_pixels, 2, 8, max_pending_count=16).plan_batches(requests)
    assert [len(batch.rows) for batch in batches] == [8] * 4
