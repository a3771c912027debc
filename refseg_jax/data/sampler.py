"""Selecting the expressions of each training step, as a pure function of the seed and the step."""

import copy
import hashlib
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from .dataset import Dataset

# Each follows the seed in a generator's key, which makes the random streams independent.
GROUP_ORDER_STREAM, EXPRESSION_ORDER_STREAM, TARGET_STREAM, VIEW_STREAM = 0, 1, 2, 3


class Group(NamedTuple):
    """Expressions of one record that share one encoding of its image."""

    dataset_index: int
    record_index: int  # within that dataset
    expression_indices: list[int]  # within that record
    epoch: int


class Sampler:
    """An infinite stream of groups, in which every expression occurs once per epoch.

    Each epoch partitions the expressions of every record into random groups, and shuffles the groups.

    Args:
        datasets: The training datasets.
        record_masks: For each dataset, bool [records]: whether to sample from each record.
        expressions_per_image: The maximum size of a group.
        seed: The seed of all shuffling.
        requires_target: Whether to omit the expressions that refer to no object.
    """

    def __init__(
        self,
        datasets: Sequence[Dataset],
        record_masks: Sequence[np.ndarray],
        expressions_per_image: int,
        seed: int,
        *,
        requires_target: bool = False,
    ) -> None:
        self.expressions_per_image = expressions_per_image
        self.seed = seed
        # A global record index counts the records of all datasets.
        self._dataset_offsets = np.cumsum([0, *(dataset.record_count for dataset in datasets)])
        record_sizes = np.concatenate([np.diff(dataset.record_offsets) for dataset in datasets])
        self._record_offsets = np.concatenate([[0], np.cumsum(record_sizes)])
        self._is_sampled = np.concatenate(record_masks).astype(bool).repeat(record_sizes)  # by expression
        if requires_target:
            self._is_sampled &= np.concatenate([dataset.target_counts for dataset in datasets]) > 0
        self._expression_counts = np.diff(np.concatenate([[0], np.cumsum(self._is_sampled)])[self._record_offsets])
        group_counts = (self._expression_counts + expressions_per_image - 1) // expressions_per_image
        self._group_offsets = np.concatenate([[0], np.cumsum(group_counts)])
        self._group_orders: dict[int, np.ndarray] = {}  # by epoch
        self._group_buckets: np.ndarray | None = None
        self._groups_per_step = 1

    def split_into_buckets(self, record_buckets: np.ndarray, groups_per_step: int) -> Self:
        """Return a sampler of the same groups, in an order in which most steps have only records of one bucket.

        In each epoch, the remainders of the buckets fill mixed steps, and so does the step that spans two epochs.

        Args:
            record_buckets: The integer bucket [records of all datasets] of each record.
            groups_per_step: Step n has the groups at the positions from n times this number.
        """
        sampler = copy.copy(self)
        sampler._group_buckets = record_buckets.repeat(np.diff(self._group_offsets))
        sampler._groups_per_step, sampler._group_orders = groups_per_step, {}
        return sampler

    @property
    def expression_count(self) -> int:
        """The number of expressions in an epoch."""
        return int(self._expression_counts.sum())

    @property
    def fingerprint(self) -> str:
        """A hash of the number of expressions that each record contributes."""
        return hashlib.sha256(self._expression_counts.astype("<i8").tobytes()).hexdigest()[:16]

    @property
    def groups_per_epoch(self) -> int:
        """The number of groups in an epoch."""
        return int(self._group_offsets[-1])

    def get_record_indices(self, dataset_index: int) -> np.ndarray:
        """Return the indices, within that dataset, of the records that have a sampled expression."""
        start, end = self._dataset_offsets[dataset_index : dataset_index + 2]
        return np.flatnonzero(self._expression_counts[start:end])

    def get_expression_indices(self, dataset_index: int, record_index: int) -> np.ndarray:
        """Return the indices, within that record, of the expressions that are sampled."""
        global_record_index = self._dataset_offsets[dataset_index] + record_index
        start, end = self._record_offsets[global_record_index : global_record_index + 2]
        return np.flatnonzero(self._is_sampled[start:end])

    def get_group(self, position: int) -> Group:
        """Return the group at `position` in the stream."""
        epoch, position_in_epoch = divmod(position, self.groups_per_epoch)
        group_index = self._get_group_order(epoch)[position_in_epoch]
        global_record_index = int(self._group_offsets.searchsorted(group_index, side="right")) - 1
        dataset_index = int(self._dataset_offsets.searchsorted(global_record_index, side="right")) - 1
        record_index = global_record_index - int(self._dataset_offsets[dataset_index])

        rng = np.random.default_rng([self.seed, EXPRESSION_ORDER_STREAM, epoch, global_record_index])
        expression_order = rng.permutation(self.get_expression_indices(dataset_index, record_index))
        start = (group_index - self._group_offsets[global_record_index]) * self.expressions_per_image
        expression_indices = expression_order[start : start + self.expressions_per_image].tolist()
        return Group(dataset_index, record_index, expression_indices, epoch)

    def _get_group_order(self, epoch: int) -> np.ndarray:
        order = self._group_orders.get(epoch)
        if order is None:
            rng = np.random.default_rng([self.seed, GROUP_ORDER_STREAM, epoch])
            order = rng.permutation(self.groups_per_epoch)
            if self._group_buckets is not None:
                first_step_start = -epoch * self.groups_per_epoch % self._groups_per_step
                aligned_order = order[first_step_start:]
                buckets = self._group_buckets[aligned_order]
                order[first_step_start:] = aligned_order[_order_by_bucket(buckets, self._groups_per_step, rng)]
            # A batch may span two epochs. The dict is replaced instead of modified, for thread safety.
            adjacent_orders = {key: value for key, value in self._group_orders.items() if abs(key - epoch) == 1}
            self._group_orders = adjacent_orders | {epoch: order}
        return order


def _order_by_bucket(buckets: np.ndarray, step_size: int, rng: np.random.Generator) -> np.ndarray:
    """Return a permutation [n] of the indices of `buckets` [n]: shuffled steps of `step_size`, then a partial step."""
    sorted_indices = np.argsort(buckets, kind="stable")
    sorted_buckets = buckets[sorted_indices]
    bucket_sizes = np.bincount(buckets)
    distances_to_bucket_end = bucket_sizes.cumsum()[sorted_buckets] - np.arange(len(buckets))
    is_remainder = distances_to_bucket_end <= (bucket_sizes % step_size)[sorted_buckets]
    indices = np.concatenate([sorted_indices[~is_remainder], sorted_indices[is_remainder]])
    complete_steps, partial_step = np.split(indices, [len(indices) - len(indices) % step_size])
    return np.concatenate([rng.permutation(complete_steps.reshape(-1, step_size)).ravel(), partial_step])
