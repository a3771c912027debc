"""Groups a stream of requests into batches of expressions whose arrays have the same shapes."""

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..data.loader import Arrays
from ..structures.requests import Response


@dataclasses.dataclass
class PreprocessedRequest:
    """A request whose image and expressions have been converted to the model's inputs."""

    image_arrays: Arrays  # emptied once the image is encoded
    image_size: tuple[int, int]  # width, height
    prompts: list[str]
    boxes: np.ndarray | None  # [expressions, 4], normalized to [0, 1]
    response: Response  # to which the predictions are appended
    batched_count: int = 0  # the number of `prompts` that are in a batch

    @property
    def shape_key(self) -> Hashable:
        """A value that is equal for requests that can share a batch."""
        return self.boxes is None, *(array.shape for array in self.image_arrays.values())


class ExpressionRow(NamedTuple):
    """One row of a batch."""

    request: PreprocessedRequest
    expression_index: int  # within `request`
    features: Any  # a tree of [images, ...] on the device: the output of the encoder call that included the image
    image_index: int  # within `features`


class ExpressionBatch(NamedTuple):
    """The expressions of one call to the device, which may come from several requests."""

    rows: list[ExpressionRow]
    completed_responses: list[Response]  # the next responses in request order that have no row in a later batch


class BatchPlanner:
    """Keeps a queue for each `shape_key`, and emits a batch when a queue is full or a request has waited too long.

    Args:
        encode_images: Returns the features [at least n, ...] of n images' arrays.
        encoder_batch_size: The maximum number of images in one call of `encode_images`.
        batch_size: The maximum number of rows in a batch.
        max_pending_count: The maximum number of requests whose responses are in no batch yet. It bounds the memory.
    """

    def __init__(
        self,
        encode_images: Callable[[list[Arrays]], Any],
        encoder_batch_size: int,
        batch_size: int,
        max_pending_count: int,
    ) -> None:
        self._encode_images = encode_images
        self._encoder_batch_size = encoder_batch_size
        self._batch_size = batch_size
        self._max_pending_count = max_pending_count
        self._pending: collections.deque[tuple[PreprocessedRequest, Hashable]] = collections.deque()
        self._request_queues: dict[Hashable, list[PreprocessedRequest]] = collections.defaultdict(list)  # not encoded
        self._row_queues: dict[Hashable, list[ExpressionRow]] = collections.defaultdict(list)  # encoded

    def plan_batches(self, requests: Iterable[PreprocessedRequest]) -> Iterator[ExpressionBatch]:
        """Yield batches that together have each expression of `requests` once, and each response once, in order."""
        for request in requests:
            key = request.shape_key
            self._pending.append((request, key))
            if request.prompts:
                self._request_queues[key].append(request)
                if len(self._request_queues[key]) == self._encoder_batch_size:
                    yield from self._drain_queue(key, min_row_count=self._batch_size)
            elif len(self._pending) == 1:
                yield self._make_batch([])
            yield from self._flush_oldest_requests(self._max_pending_count - 1)
        yield from self._flush_oldest_requests(0)

    def _flush_oldest_requests(self, remaining_count: int) -> Iterator[ExpressionBatch]:
        """Yield batches, full or not, until at most `remaining_count` requests are pending."""
        while len(self._pending) > remaining_count:
            _, key = self._pending[0]
            yield from self._drain_queue(key, min_row_count=1)

    def _drain_queue(self, key: Hashable, min_row_count: int) -> Iterator[ExpressionBatch]:
        """Encode the queued images of `key`, and yield batches while it has at least `min_row_count` rows."""
        rows = self._row_queues[key]
        if requests := self._request_queues.pop(key, None):
            features = self._encode_images([request.image_arrays for request in requests])
            for image_index, request in enumerate(requests):
                request.image_arrays = {}
                rows += (ExpressionRow(request, index, features, image_index) for index in range(len(request.prompts)))
        while len(rows) >= min_row_count:
            yield self._make_batch(rows[: self._batch_size])
            del rows[: self._batch_size]

    def _make_batch(self, rows: list[ExpressionRow]) -> ExpressionBatch:
        for row in rows:
            row.request.batched_count += 1
        completed_responses = []
        while self._pending:
            request, _ = self._pending[0]
            if request.batched_count < len(request.prompts):
                break
            completed_responses.append(request.response)
            self._pending.popleft()
        return ExpressionBatch(rows, completed_responses)
