"""Reading byte ranges of a checkpoint into memory that does not depend on the file afterwards.

A memory map would change with its file, and end the process with SIGBUS if the file were truncated, as `cp` does.
"""

import mmap
import os
import weakref
from pathlib import Path

import numpy as np

from ..errors import UserError


class WeightFile:
    """An open file. It remains readable if `path` is deleted or renamed over, and detects a write in place."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version = self._get_version()
        self.size = self._version[0]

    def read_range(self, start: int, size: int) -> np.ndarray:
        """Return `size` bytes from `start` as read-only uint8 [size], page-aligned so that XLA does not copy them."""
        if not 0 <= start <= start + size <= self.size:
            raise UserError(f"{self.path} is corrupt or truncated: it has {self.size} bytes, expected {start + size}")
        # Unlike a block from `malloc`, an anonymous map returns to the kernel when it is freed.
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_POPULATE", 0)  # Linux then allocates all the pages in one call
        content = np.frombuffer(mmap.mmap(-1, max(size, 1), flags), np.uint8, size)
        read_size = 0
        while read_size < size:  # one call reads at most 2 GiB
            chunk_size = os.preadv(self._descriptor, [content[read_size:].data], start + read_size)
            if not chunk_size:
                break
            read_size += chunk_size
        if read_size < size or self._get_version() != self._version:
            raise UserError(f"{self.path} was overwritten while it was in use: load the model again")
        content.flags.writeable = False
        return content

    def _get_version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns
