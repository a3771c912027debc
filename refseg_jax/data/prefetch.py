"""Helpers for background threads and worker processes."""

import concurrent.futures
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator


def prefetch_map[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], buffer_size: int
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, while threads compute the next `buffer_size` results.

    This helps if `function` releases the GIL, as Pillow does. A single item is computed in the caller's thread.
    """
    iterator = iter(items)
    first_items = list(itertools.islice(iterator, 2))
    if len(first_items) < 2:
        yield from map(function, first_items)
        return
    iterator = itertools.chain(iter(first_items), iterator)
    del first_items  # an exhausted list iterator releases its list, so these items do not outlive their results
    with concurrent.futures.ThreadPoolExecutor(buffer_size) as executor:
        yield from executor.map(function, iterator, buffersize=buffer_size)


def exit_with_parent(*ignored_signals: signal.Signals) -> None:
    """Make this worker process ignore `ignored_signals`, and exit when its parent exits or is killed."""

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    for signal_number in ignored_signals:
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()
