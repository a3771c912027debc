"""The interface between the models and everything that uses them: prediction, evaluation, video and the demo."""

from collections.abc import Iterable, Iterator
from typing import Any, Protocol, Self

from ..structures.requests import Capabilities, Request, Response, SegmentOptions


class Segmenter(Protocol):
    """A model that converts a stream of requests, each an image with expressions, to a stream of predictions."""

    @property
    def capabilities(self) -> Capabilities:
        """The inputs and outputs that the model supports."""

    def segment[Metadata](
        self, requests: Iterable[Request[Metadata]], options: SegmentOptions
    ) -> Iterator[Response[Metadata]]:
        """Yield one response for each of `requests`, in order. Only a bounded number of requests is prefetched.

        An expression that exceeds the token limit is truncated.
        """

    def fits_token_limit(self, expression: str) -> bool:
        """Return whether the model reads `expression` without truncating it."""

    def find_unknown_words(self, expression: str) -> list[str]:
        """Return the words of `expression` that are not in the model's vocabulary."""

    def to_device(self, device: Any) -> Self:
        """Return a replica of the model on the JAX `device`, which must be local to this host."""
