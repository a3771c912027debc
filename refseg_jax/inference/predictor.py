"""The Python interface to a model: it validates the inputs, calls a `Segmenter`, and builds the results.

This module does not import JAX, so that an ONNX export runs without it.
"""

import os
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import ArrayLike

from ..data.prefetch import prefetch_map
from ..data.tokenization import check_expression, round_up_to_power_of_two
from ..errors import UserError
from ..structures.requests import Request, Response, SegmentOptions
from .inputs import ImageInput, RequestReader, is_image_input, make_request, parse_boxes, read_image
from .result import Result

if TYPE_CHECKING:
    from .segmenter import Segmenter

ACCELERATOR_READ_THREAD_COUNT = 16  # one core decodes images too slowly to feed an accelerator
_PACKAGE_DIRECTORY = f"{Path(__file__).parents[1]}{os.sep}"


class PredictOptions(TypedDict, total=False):
    """The keyword options of the `Predictor` methods, which `Predictor.predict` describes."""

    max_tokens: int | None
    box: ArrayLike | None
    min_score: float
    with_attention: bool


class ModelOrigin(NamedTuple):
    """What an evaluation reports about a loaded model."""

    source: str  # the argument of `load`
    trained_on: np.ndarray  # the sorted hashes of its training images
    refiner: str | None = None


class Predictor:
    """A loaded model, which segments the objects that an expression refers to. `refseg_jax.load` returns one.

    The first call with a new input shape compiles the model. Later calls and later processes reuse the compilation.

    Example:
        model = refseg_jax.load("cascade-base")
        result = model.predict("image.jpg", "the dog on the left")
        result.save("dog.jpg")

    Attributes:
        segmenter: The `Segmenter` that runs the network.
        capabilities: Whether the model predicts masks, has attention maps, and accepts a given box.
        origin: Its `source` is the name or path that the model was loaded from. None if `load` did not build it.
    """

    def __init__(self, segmenter: Segmenter, origin: ModelOrigin | None = None) -> None:
        self.origin = origin
        self.segmenter = segmenter
        self.capabilities = segmenter.capabilities

    @overload
    def predict(self, image: ImageInput, expression: str, **options: Unpack[PredictOptions]) -> Result: ...  # type: ignore[overload-overlap]

    @overload
    def predict(
        self, image: ImageInput, expression: Sequence[str], **options: Unpack[PredictOptions]
    ) -> list[Result]: ...

    def predict(
        self, image: ImageInput, expression: str | Sequence[str], **options: Unpack[PredictOptions]
    ) -> Result | list[Result]:
        """Segment the objects that `expression` refers to in `image`.

        A model that estimates `presence` may predict that nothing matches. Any other model assumes that an object is
        present, and returns its best guess for any expression.

        Args:
            image: A path, the bytes of an image file, a binary file object, a PIL image or a uint8 RGB array
                [height, width, 3]. EXIF rotation is applied. Convert OpenCV's BGR arrays with `image[..., ::-1]`.
            expression: A phrase such as "the dog on the left", or a list of them. The image is encoded only once.
            **options: Any of `min_score`, `box`, `max_tokens` and `with_attention`.
                `min_score`, in [0, 1]: instances with a lower score are removed. If none is left, the result is empty
                and its `found` is False. The default is 0.
                `box`, [4] or [expressions, 4], as x0, y0, x1, y1 in pixels: segment this box instead of predicting
                one. It is clipped to the image. PolyFormer and cascade accept it.
                `max_tokens`, in [2, 1024]: the maximum length of PolyFormer's output sequence. The default is the
                model's own. Other models ignore it.
                `with_attention`: False skips PolyFormer's attention maps, which saves time and memory. The default
                is True.

        Returns:
            A `Result` for a single expression, or a list with one `Result` for each expression of a list.

        Raises:
            UserError: If the image cannot be read, an expression is empty or too long, or an option is invalid.
        """
        is_list = _is_expression_list(expression)
        [results] = self.predict_each([image], expression if is_list else [expression], **options)  # type: ignore[list-item]
        return results if is_list else results[0]

    def predict_batch(
        self,
        pairs: Iterable[tuple[ImageInput, str | Sequence[str]]],
        *,
        min_score: float = 0.0,
        max_tokens: int | None = None,
        with_attention: bool = True,
    ) -> list[Any]:
        """Segment each image's own expressions, in batches that span the images.

        All images are read before the model runs, and each result holds its image. For more images than fit in
        memory, call this on slices of them, or use `predict_each`.

        Args:
            pairs: Each is the `image` and the `expression` of `predict`: one phrase, or a list of them.
            min_score: Instances with a lower score are removed.
            max_tokens: The maximum length of PolyFormer's output sequence.
            with_attention: Whether to compute PolyFormer's attention maps.

        Returns:
            A list with what `predict` returns for each pair, in order: a `Result`, or a list of them.

        Raises:
            UserError: If any pair is invalid. The message has its index, and nothing is predicted.

        Example:
            model = refseg_jax.load()
            dog, (cup, spoon) = model.predict_batch([("image.jpg", "dog"), ("other.jpg", ["cup", "spoon"])])
        """
        _check_min_score(min_score)
        requests = []
        for index, pair in enumerate(pairs):
            try:
                requests.append(self._make_pair_request(pair))
            except UserError as error:
                raise UserError(f"pairs[{index}]: {error}") from None
        outputs = self._stream_results(requests, SegmentOptions(max_tokens, with_attention=with_attention), min_score)
        return [results if is_list else results[0] for results, is_list in outputs]

    def predict_each(
        self, images: Iterable[ImageInput], expressions: Iterable[str], **options: Unpack[PredictOptions]
    ) -> Iterator[list[Result]]:
        """Segment the same expressions in many images, in batches.

        Args:
            images: Images of any type that `predict` accepts. They are read lazily, so memory use is bounded.
            expressions: The phrases to segment in every image.
            **options: The options of `predict`.

        Returns:
            An iterator that yields, for each image in order, a list with one `Result` for each expression.

        Raises:
            UserError: At once for an invalid expression. For an unreadable image, during the iteration, after the
                results of the earlier images.
        """
        if is_image_input(images):
            images = [images]  # type: ignore[list-item]
        # An iterator may reuse one file for every image, and a PIL image is not thread-safe, so neither is prefetched.
        if isinstance(images, Collection) and all(isinstance(image, str | bytes | os.PathLike) for image in images):
            thread_count = ACCELERATOR_READ_THREAD_COUNT if self.capabilities.uses_accelerator else 1
            images = prefetch_map(read_image, images, thread_count) if len(images) > 1 else images
        outputs = self.predict_with_metadata(((image, None) for image in images), expressions, **options)
        return (results for results, _ in outputs)

    def predict_with_metadata[Metadata](
        self,
        inputs: Iterable[tuple[ImageInput, Metadata]],
        expressions: Iterable[str],
        *,
        max_tokens: int | None = None,
        box: ArrayLike | None = None,
        min_score: float = 0.0,
        with_attention: bool = True,
        track: bool = False,
    ) -> Iterator[tuple[list[Result], Metadata]]:
        """Run `predict_each` on images that carry metadata, such as a path or a timestamp.

        Args:
            inputs: Pairs of an image and its metadata, which can be any object.
            expressions: The phrases to segment in every image.
            max_tokens: The maximum length of PolyFormer's output sequence.
            box: The box to segment, [4] or [expressions, 4], as x0, y0, x1, y1 in pixels.
            min_score: Instances with a lower score are removed.
            with_attention: Whether to compute PolyFormer's attention maps.
            track: Whether the images are consecutive frames of a video, in which cascade follows one object for each
                expression. Other models ignore it.

        Returns:
            An iterator that yields, for each image in order, its list of results and its metadata.
        """
        texts = self._check_expressions([expressions] if isinstance(expressions, str) else expressions)
        _check_min_score(min_score)
        if box is not None and not self.capabilities.accepts_boxes:
            name = self.capabilities.model_name
            raise UserError(f"a {name} model cannot segment a given box: that needs PolyFormer or cascade")
        reader = RequestReader(inputs, texts, None if box is None else parse_boxes(box, len(texts)))
        # Full-size images stay in memory until their results are ready, so a batch must not span many.
        max_images_per_batch = 32 if self.capabilities.uses_accelerator else 4
        max_batch_size = round_up_to_power_of_two(len(texts) * max_images_per_batch)
        options = SegmentOptions(max_tokens, max_batch_size, with_attention=with_attention, track=track)
        return self._stream_results(reader, options, min_score)

    def check_expression(self, expression: object) -> str:
        """Return `expression` if the model can read it, and raise `UserError` if it is empty or too long."""
        text = check_expression(expression)
        if not self.segmenter.fits_token_limit(text):
            raise UserError(f"the expression {text[:40]!r}... exceeds the model's token limit: shorten it")
        return text

    def _make_pair_request(self, pair: object) -> Request[Request[bool]]:
        """Return the request for a `pair` of `predict_batch`. Its metadata is whether it has a list of expressions."""
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise UserError(f"expected a pair of an image and its expressions, got {pair!r:.80}")
        image, expression = pair
        is_list = _is_expression_list(expression)
        texts = self._check_expressions(expression if is_list else [expression])
        return make_request(image, texts, None, is_list)

    def _stream_results[Metadata](
        self, requests: Iterable[Request[Request[Metadata]]], options: SegmentOptions, min_score: float
    ) -> Iterator[tuple[list[Result], Metadata]]:
        for response in self.segmenter.segment(requests, options):
            original_request = response.metadata
            yield _build_results(response, min_score, self.capabilities.emits_masks), original_request.metadata
        if isinstance(requests, RequestReader) and requests.error:
            raise requests.error

    def _check_expressions(self, expressions: Iterable[object]) -> list[str]:
        """Check each of `expressions`, and warn of words outside the vocabulary."""
        texts = [self.check_expression(expression) for expression in expressions]
        unknown_words = {word for text in texts for word in self.segmenter.find_unknown_words(text)}
        if unknown_words:
            message = f"words that are not in the model's vocabulary: {', '.join(sorted(unknown_words))}"
            warnings.warn(message, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
        return texts


def _is_expression_list(expression: object) -> bool:
    return isinstance(expression, Iterable) and not isinstance(expression, str | bytes)


def _check_min_score(min_score: float) -> None:
    if not 0 <= min_score <= 1:
        raise UserError(f"min_score must be in [0, 1], got {min_score}")


def _build_results(response: Response[Request], min_score: float, emits_masks: bool) -> list[Result]:
    request = response.metadata
    return [
        Result.from_prediction(prediction, expression, request.image, min_score, emits_masks)
        for prediction, expression in zip(request.apply_boxes(response.predictions), request.expressions, strict=True)
    ]
