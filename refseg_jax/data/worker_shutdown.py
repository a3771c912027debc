"""Stops Grain's worker processes by ending their streams.

If Grain closes a worker that still has batches, that worker blocks while it writes one to a pipe without a reader.
Grain kills it after a timeout of 25 seconds, one worker after another. A worker whose stream has ended exits at once.
"""

import collections
import contextlib
import weakref
from collections.abc import Callable
from multiprocessing.shared_memory import SharedMemory
from typing import Any, override

import grain

type PipelineBuilder = Callable[[grain.IterDataset], grain.IterDataset]


class DrainingDataset(grain.IterDataset):
    """The dataset `start_workers(batches)`. Closing its iterator ends `batches`, and discards the queued ones."""

    def __init__(self, batches: grain.IterDataset, start_workers: PipelineBuilder) -> None:
        super().__init__(batches)
        self._start_workers = start_workers

    @override
    def __iter__(self) -> grain.DatasetIterator:
        stop_flag: Any = SharedMemory(create=True, size=1)

        def end_if_stopped(batch: Any) -> Any:
            if stop_flag.buf[0]:
                raise StopIteration
            return batch

        return _DrainingIterator(iter(self._start_workers(self._parent.map(end_if_stopped))), stop_flag)


class _DrainingIterator(grain.DatasetIterator):
    def __init__(self, parent: grain.DatasetIterator, stop_flag: Any) -> None:
        super().__init__(parent)
        self._stop_flag = stop_flag
        self._is_running = False
        self._unlink_flag = weakref.finalize(self, stop_flag.unlink)

    @override
    def __next__(self) -> Any:
        self._is_running = True
        return next(self._parent)

    @override
    def get_state(self) -> dict[str, Any]:
        return self._parent.get_state()

    @override
    def set_state(self, state: dict[str, Any]) -> None:
        self._parent.set_state(state)

    @override
    def close(self) -> None:
        # At the interpreter's exit, the flag is already unlinked, and the threads that read the queues may be stopped.
        if self._is_running and self._unlink_flag.alive:
            self._stop_flag.buf[0] = 1
            with contextlib.suppress(Exception):  # the error of a batch that nobody requested
                collections.deque(self._parent, maxlen=0)
        super().close()
        self._unlink_flag()
