"""The sampler's stream of expression groups."""

import itertools
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from refseg_jax.data.sampler import Sampler

RECORD_SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=6)  # the expression counts of one dataset's records
EXCLUDED_RECORD = 1
STORED_ORDER = [(0, [2]), (1, [0, 1]), (2, [2, 1]), (0, [0, 3]), (0, [4, 1]), (2, [0])]  # computed by release 0.2.0


@given(st.lists(RECORD_SIZES, min_size=1, max_size=3), st.integers(1, 5))
def test_each_expression_occurs_once_per_epoch(sizes_by_dataset, expressions_per_image):
    datasets = [
        SimpleNamespace(record_offsets=np.cumsum([0, *sizes]), record_count=len(sizes)) for sizes in sizes_by_dataset
    ]
    record_masks = [np.arange(dataset.record_count) != EXCLUDED_RECORD for dataset in datasets]
    sampler = Sampler(datasets, record_masks, expressions_per_image, seed=3)
    expected = [
        (dataset_index, record_index, expression_index)
        for dataset_index, sizes in enumerate(sizes_by_dataset)
        for record_index, size in enumerate(sizes)
        if record_index != EXCLUDED_RECORD
        for expression_index in range(size)
    ]
    for epoch in (2, 0):
        start = epoch * sampler.groups_per_epoch
        groups = [sampler.get_group(start + offset) for offset in range(sampler.groups_per_epoch)]
        actual = [
            (group.dataset_index, group.record_index, index) for group in groups for index in group.expression_indices
        ]
        assert sorted(actual) == expected
        assert max(len(group.expression_indices) for group in groups) <= expressions_per_image


def make_dataset(target_counts_by_record):
    return SimpleNamespace(
        record_offsets=np.cumsum([0, *map(len, target_counts_by_record)]),
        record_count=len(target_counts_by_record),
        target_counts=np.array([count for counts in target_counts_by_record for count in counts], int),
    )


def get_epoch_groups(sampler, epoch):
    return [sampler.get_group(epoch * sampler.groups_per_epoch + offset) for offset in range(sampler.groups_per_epoch)]


def test_order_is_the_one_that_stored_runs_resume_with():
    sampler = Sampler([make_dataset([[1] * 5, [1] * 2, [1] * 3])], [np.ones(3, bool)], 2, seed=7)
    assert [(group.record_index, group.expression_indices) for group in get_epoch_groups(sampler, 1)] == STORED_ORDER


@given(st.lists(st.lists(st.integers(0, 2), max_size=5), min_size=1, max_size=6), st.integers(1, 3), st.booleans())
def test_expressions_without_a_target_are_omitted_on_request(target_counts, expressions_per_image, requires_target):
    dataset, record_mask = make_dataset(target_counts), np.ones(len(target_counts), bool)
    sampler = Sampler([dataset] * 2, [record_mask] * 2, expressions_per_image, 0, requires_target=requires_target)
    expected = [
        (dataset_index, record_index, index)
        for dataset_index in range(2)
        for record_index, counts in enumerate(target_counts)
        for index, count in enumerate(counts)
        if count or not requires_target
    ]
    groups = get_epoch_groups(sampler, 0)
    assert sorted((*group[:2], index) for group in groups for index in group.expression_indices) == expected
    assert all(group.expression_indices for group in groups)
    assert sampler.get_record_indices(1).tolist() == sorted({record_index for _, record_index, _ in expected})


@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=40), st.integers(1, 5))
def test_buckets_reorder_each_epoch_so_that_few_steps_are_mixed(sizes_and_buckets, step_size):
    sizes, buckets = np.array(sizes_and_buckets).T
    sampler = Sampler([make_dataset([[1] * size for size in sizes])], [np.ones(len(sizes), bool)], 2, seed=3)
    bucketed_sampler = sampler.split_into_buckets(buckets, step_size)
    groups_by_epoch = {epoch: get_epoch_groups(bucketed_sampler, epoch) for epoch in (2, 0, 1)}
    for epoch, groups in groups_by_epoch.items():
        assert sorted(groups) == sorted(get_epoch_groups(sampler, epoch))
        assert groups == get_epoch_groups(sampler.split_into_buckets(buckets, step_size), epoch)
        first_position = -epoch * len(groups) % step_size
        steps = itertools.batched(groups[first_position:], step_size, strict=False)
        mixed_count = sum(len({buckets[group.record_index] for group in step}) > 1 for step in steps)
        assert mixed_count < len(set(buckets))


def test_steps_of_different_buckets_are_shuffled():
    buckets = np.arange(200) % 2
    sampler = Sampler([make_dataset([[1]] * 200)], [np.ones(200, bool)], 1, seed=0).split_into_buckets(buckets, 2)
    first_half = get_epoch_groups(sampler, 0)[:100]
    assert 30 < sum(buckets[group.record_index] for group in first_half) < 70
