"""Evaluates a segmenter on a dataset, using every device of every host."""

import concurrent.futures
import itertools
import threading
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from ..data.dataset import Dataset
from ..data.loader import READ_THREAD_COUNT
from ..data.prefetch import prefetch_map
from ..data.records import Example
from ..inference.batching import get_prefetch_count
from ..inference.segmenter import Segmenter
from ..runtime import multihost
from ..structures.prediction import Prediction
from ..structures.requests import Request, SegmentOptions
from .metrics.summary import ExampleScore
from .protocols import PROTOCOLS
from .results import Evaluation, compute_metrics, score_example


class _ScoredExample(NamedTuple):
    id: str
    prediction: Prediction
    score: ExampleScore


type _ScoredRecord = list[_ScoredExample]


def evaluate(segmenter: Segmenter, dataset: Dataset, protocol: str = "native") -> Evaluation:
    """Run `segmenter` on every example of `dataset`, and score the predictions under `protocol`.

    The records are sharded round-robin over all devices, so every host must call this function. Every host receives
    the complete result, in the dataset's order.
    """
    local_shards = _score_local_shards(segmenter, dataset, protocol)
    shards = list(itertools.chain.from_iterable(multihost.all_gather_object(local_shards)))
    examples: list[_ScoredExample] = []
    for record_number in range(sum(map(len, shards))):
        position, shard_index = divmod(record_number, len(shards))
        examples.extend(shards[shard_index][position])
    ids = [example.id for example in examples]
    predictions = [example.prediction for example in examples]
    scores = [example.score for example in examples]
    metrics = multihost.run_on_primary(lambda: compute_metrics(dataset, protocol, ids, predictions, scores))
    return Evaluation(metrics, ids, predictions, scores)


def _list_evaluated_records(dataset: Dataset) -> list[int]:
    """Return the indices of the records of `dataset` that have an expression."""
    return np.flatnonzero(np.diff(dataset.record_offsets)).tolist()


def _score_local_shards(segmenter: Segmenter, dataset: Dataset, protocol: str) -> list[list[_ScoredRecord]]:
    """Score one shard of `dataset` on each local device, each in its own thread."""
    devices = jax.local_devices()
    device_counts = multihost.all_gather_object(len(devices))
    first_shard_index = sum(device_counts[: jax.process_index()])
    shard_count = sum(device_counts)
    stop_event = threading.Event()  # stops the other threads after an error or an interrupt

    def score_shard(shard_index: int, device: jax.Device) -> list[_ScoredRecord]:
        record_indices = _list_evaluated_records(dataset)[shard_index::shard_count]
        scored_records = tqdm(
            _score_records(segmenter.to_device(device), dataset, record_indices, protocol),
            desc=dataset.name,
            total=len(record_indices),
            leave=False,
            unit=" images",
            disable=None if shard_index == 0 else True,  # None shows the bar only on a terminal
        )
        return list(itertools.takewhile(lambda _: not stop_event.is_set(), scored_records))

    with concurrent.futures.ThreadPoolExecutor(len(devices)) as executor:
        try:
            futures = [executor.submit(score_shard, *shard) for shard in enumerate(devices, first_shard_index)]
            for future in concurrent.futures.as_completed(futures):
                future.result()  # raises a shard's error without waiting for the shards before it
            return [future.result() for future in futures]
        finally:
            stop_event.set()


def _score_records(
    segmenter: Segmenter, dataset: Dataset, record_indices: list[int], protocol: str
) -> Iterator[_ScoredRecord]:
    def make_request(examples: list[Example]) -> Request[list[Example]]:
        image = PROTOCOLS[protocol].preprocess_image(examples[0].record.open_image())
        return Request(image, [example.expression for example in examples], examples)

    examples_by_record = prefetch_map(dataset.read_examples, record_indices, READ_THREAD_COUNT)
    requests = prefetch_map(make_request, examples_by_record, get_prefetch_count())
    for response in segmenter.segment(requests, SegmentOptions()):
        scored_examples = []
        for example, prediction in zip(response.metadata, response.predictions, strict=True):
            score = score_example(prediction, example, protocol)
            if not segmenter.capabilities.emits_masks:
                score = score._replace(overlap=None)
            scored_examples.append(_ScoredExample(example.id, prediction, score))
        yield scored_examples
