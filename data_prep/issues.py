"""The log of the annotations that preparation dropped, repaired or skipped."""

import collections
import contextlib
from collections.abc import Iterator

from refseg_jax.errors import UserError, add_error_context

SKIPPED = "skipped as invalid"
MAX_LOCATIONS = 10_000  # stored per reason; skipped items are always stored in full


class InvalidAnnotationError(UserError):
    """An error in one image or annotation, which `--skip-bad` would skip."""


class IssueLog:
    """Counts issues by reason, and stores where they occurred. With `skip_bad`, invalid input is one more issue."""

    def __init__(self, skip_bad: bool = False) -> None:
        self.skip_bad = skip_bad
        self.counts = collections.Counter[str]()
        self.locations: dict[str, list[str]] = {}
        self._current_location = ""

    def add_issue(self, reason: str, location: object = None) -> None:
        """Log one occurrence of `reason` at `location`, by default that of the latest `guard_annotation`."""
        self._add_occurrences(reason, 1, [str(location or self._current_location)])

    def update(self, other: IssueLog) -> None:
        """Add all issues of `other` to this log."""
        for reason, locations in other.locations.items():
            self._add_occurrences(reason, other.counts[reason], locations)

    @contextlib.contextmanager
    def skip_invalid(self) -> Iterator[None]:
        """Log a `UserError` from the block if `skip_bad` is set, and otherwise raise `InvalidAnnotationError`."""
        try:
            yield
        except UserError as error:
            if not self.skip_bad:
                raise InvalidAnnotationError(str(error)) from None
            self.add_issue(SKIPPED, error)

    @contextlib.contextmanager
    def guard_annotation(self, location: str) -> Iterator[None]:
        """Apply `skip_invalid` to a block that reads one annotation, and attribute its issues to `location`."""
        self._current_location = location
        with self.skip_invalid(), add_error_context(location):
            yield

    def _add_occurrences(self, reason: str, count: int, locations: list[str]) -> None:
        if self.counts[reason] < MAX_LOCATIONS or reason == SKIPPED:
            self.locations.setdefault(reason, []).extend(locations)
        self.counts[reason] += count
