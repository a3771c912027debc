"""An ordered parallel map that starts worker processes only for long workloads."""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from refseg_jax.data.prefetch import exit_with_parent
from refseg_jax.errors import UserError
from refseg_jax.runtime.process import configure_warnings

SERIAL_SECONDS = 1.0  # a shorter workload would not repay the cost of starting the workers
CHUNKS_PER_SECOND = 25  # per worker
MAX_WORKERS = 32  # a single process writes the results, and could not keep up with more


def map_in_parallel[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[Result]:
    """Yield `function(item)` for each of `items`, in order. The function, the items and the results must pickle.

    The first `SERIAL_SECONDS` of work run in this process, and determine the chunk size. Only a few chunks are in
    flight at a time, however many items there are.
    """
    items = iter(items)
    worker_count = min(os.process_cpu_count() or 1, MAX_WORKERS)
    elapsed_seconds = 0.0
    for item_count, item in enumerate(items, 1):
        start_time = time.monotonic()
        result = function(item)
        elapsed_seconds += time.monotonic() - start_time
        yield result
        if elapsed_seconds >= SERIAL_SECONDS and worker_count > 1:
            chunk_size = 1 + int(item_count / elapsed_seconds / CHUNKS_PER_SECOND)
            yield from _map_in_pool(function, items, worker_count, chunk_size)
            return


def _map_in_pool[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], worker_count: int, chunk_size: int
) -> Generator[Result]:
    pool = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _initialize_worker)
    try:
        yield from pool.map(function, items, chunksize=chunk_size, buffersize=2 * worker_count)
    except BrokenProcessPool:
        raise UserError("a worker process died, most likely because it ran out of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker() -> None:
    exit_with_parent(signal.SIGINT)
    configure_warnings()
