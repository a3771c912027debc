"""Progress reports: a bar on a terminal, and occasional lines in a pipe or a file."""

import sys
import time
from collections.abc import Generator, Iterable

from tqdm import tqdm

LINE_INTERVAL_SECONDS = 60


def report_progress[Item](images: Iterable[Item], description: str, total: int | None) -> Generator[Item]:
    """Yield the items of `images`, and report on standard error how many of `total` are done."""
    last_report_time = time.monotonic()
    with tqdm(images, description, total, leave=False, unit=" images", disable=None) as progress:
        for count, item in enumerate(progress, 1):
            yield item
            if progress.disable and time.monotonic() - last_report_time >= LINE_INTERVAL_SECONDS:
                total_text = f" of {total:,}" if total else ""
                print(f"{description}: {count:,}{total_text} images", file=sys.stderr, flush=True)
                last_report_time = time.monotonic()
