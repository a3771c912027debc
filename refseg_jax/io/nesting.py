"""A limit on nesting depth, for the formats whose parsers have none."""

import itertools
from typing import Any

from ..errors import UserError

MAX_DEPTH = 100
_MAX_EXTRA_ITEMS = 10**6  # beyond one item for each byte of the file
_CONTAINER_TYPES = (list, tuple, dict, set, frozenset)


def make_nesting_error(name: object) -> UserError:
    """Return the error for the file `name`, whose content is deeper than `MAX_DEPTH`."""
    return UserError(f"{name} is nested too deeply: the limit is {MAX_DEPTH} levels")


def check_nesting(content: Any, name: object, file_size: int) -> None:
    """Raise `UserError` if the `content` of the file `name` is too deep, or too large for `file_size` bytes.

    A pickle or a YAML file can refer to one list many times, so its content can be exponential in its size.
    """
    items = [content]
    remaining_item_count = _MAX_EXTRA_ITEMS + file_size
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in items if isinstance(item, _CONTAINER_TYPES)]
        if not containers:
            return
        remaining_item_count -= sum(map(len, containers))
        if remaining_item_count < 0:
            raise UserError(f"{name} repeats its own content too often: it expands to far more items than it has bytes")
        dict_values = [container.values() for container in containers if isinstance(container, dict)]
        items = list(itertools.chain(*containers, *dict_values))
    raise make_nesting_error(name)
