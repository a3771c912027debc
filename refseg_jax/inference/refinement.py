"""A `Segmenter` that replaces another one's masks with SAM 2.1's masks for the same boxes."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, Self

from ..models.sam2.runner import Sam2Runner
from ..structures.boxes import compute_area
from ..structures.prediction import Instance
from ..structures.requests import Request, Response, SegmentOptions
from .segmenter import Segmenter


class RefiningSegmenter:
    """Keeps the boxes and scores of `segmenter`, and prompts `refiner` with each instance's box to get its mask."""

    def __init__(self, segmenter: Segmenter, refiner: Sam2Runner) -> None:
        self._segmenter = segmenter
        self._refiner = refiner
        self.capabilities = dataclasses.replace(segmenter.capabilities, emits_masks=True, emits_attention=False)

    def to_device(self, device: Any) -> Self:
        """Return a replica with both models on `device`."""
        return type(self)(self._segmenter.to_device(device), self._refiner.to_device(device))

    def fits_token_limit(self, expression: str) -> bool:
        """Return whether the wrapped segmenter reads `expression` without truncating it."""
        return self._segmenter.fits_token_limit(expression)

    def find_unknown_words(self, expression: str) -> list[str]:
        """Return the words of `expression` that are not in the wrapped segmenter's vocabulary."""
        return self._segmenter.find_unknown_words(expression)

    def segment[Metadata](
        self, requests: Iterable[Request[Metadata]], options: SegmentOptions
    ) -> Iterator[Response[Metadata]]:
        """Yield one response with refined masks for each of `requests`, in order."""
        options = dataclasses.replace(options, needs_masks=False, with_attention=False)
        for response in self._segmenter.segment((request.wrap_as_metadata() for request in requests), options):
            request = response.metadata
            predictions = request.apply_boxes(response.predictions)
            # A rejected prediction's `best_guess` is refined too, because the segmenter may have left its mask empty.
            guesses = [prediction.best_guess or prediction for prediction in predictions]
            if indices := [index for index, guess in enumerate(guesses) if _can_prompt(guess)]:
                features = self._refiner.encode_image(request.image)
                for index in indices:
                    refined_guess = guesses[index].replace_instances(
                        self._refine_instance(instance, features, request.image.size)
                        for instance in guesses[index].instances
                    )
                    predictions[index] = dataclasses.replace(refined_guess, found=predictions[index].found)
            yield Response(predictions, request.metadata)

    def _refine_instance(self, instance: Instance, features: Any, image_size: tuple[int, int]) -> Instance:
        if not _can_prompt(instance):
            return instance
        rle, _ = self._refiner.segment_box(features, instance.box, image_size)
        return Instance(instance.box, rle, instance.score)


def _can_prompt(instance: Instance) -> bool:
    """Return whether the box of `instance` has an area, without which it cannot prompt SAM."""
    return bool(compute_area(instance.box) > 0)
