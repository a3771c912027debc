"""A `Segmenter` for any `GroundingModule`, which fills batches with expressions from several requests.

Threads preprocess the images. The caller's thread groups them and starts the image encoder. Other threads each run
one batch and build its predictions. On a GPU, a call that contains a decoding loop returns only when the loop has
ended, so without those threads the device would be idle while the host builds and scores masks.

This module does not import JAX.
"""

import copy
import threading
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..data.loader import Arrays, stack_arrays
from ..data.prefetch import prefetch_map
from ..data.tokenization import ACCELERATOR_TEXT_TOKENS, find_unknown_words, pad_token_ids
from ..errors import UserError
from ..models.base import ModelConfig, Processor, fits_token_limit
from ..models.networks.base import Network, RowReference, pad_rows
from ..models.networks.loading import make_trained_network
from ..models.registry import build_module, build_processor
from ..ops.backend import is_cpu_backend
from ..structures.prediction import Prediction
from ..structures.requests import Capabilities, Request, Response, SegmentOptions
from .batch_planning import BatchPlanner, ExpressionBatch, ExpressionRow, PreprocessedRequest

if TYPE_CHECKING:
    from ..models.bundle import ModelBundle
    from ..models.exported_model import ExportedModel

EXPORTED_TEXT_TOKENS = 32  # an export has graphs for this text length and for the model's maximum
MAX_ENCODER_BATCH_SIZE = 16
MAX_PENDING_REQUESTS = 128  # a pending request may hold its full-size image
MAX_DEFAULT_BATCH_SIZE = 256
LARGE_DEVICE_BYTES = 2**35  # an accelerator with this much memory gets larger batches


def get_prefetch_count() -> int:
    """Return how many images the host preprocesses concurrently. One core is too slow to feed an accelerator."""
    return 1 if is_cpu_backend() else 16


def choose_batch_size(config: ModelConfig, network: Network) -> int:
    """Return the default number of expressions in one call of `network`, whose model `config` describes."""
    if not network.prefers_large_batches:
        return config.cpu_inference_batch_size
    import jax

    memory_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    factor = 32 if memory_bytes >= LARGE_DEVICE_BYTES else 8
    return min(factor * config.cpu_inference_batch_size, MAX_DEFAULT_BATCH_SIZE)


class RowPadder:
    """Pads the batches of one stream to a power of two, or to `max_row_count`, so that few shapes are compiled.

    With `never_shrinks`, the padded size never decreases: on an accelerator, padding costs far less than a compilation.
    """

    def __init__(self, max_row_count: int, *, never_shrinks: bool) -> None:
        self._batch_sizes = [*(2**exponent for exponent in range((max_row_count - 1).bit_length())), max_row_count]
        self._never_shrinks = never_shrinks

    def pad_rows[Row](self, rows: list[Row]) -> list[Row]:
        """Return `rows` with the last one repeated. An empty list stays empty."""
        padded_rows = pad_rows(rows, self._batch_sizes) if rows else []
        if self._never_shrinks:
            self._batch_sizes = [size for size in self._batch_sizes if size >= len(padded_rows)]
        return padded_rows


class BatchingSegmenter:
    """Encodes each image once, and grounds expressions in batches that span images of the same padded size.

    Args:
        model: The config, parameters and tokenizer. The parameters are copied to the first local device.
        dtype: "float32" or "bfloat16". The default depends on the backend.
        batch_size: The maximum number of expressions in one call to the device. 0 selects it by model and device.
            An export computes one expression at a time.
    """

    def __init__(self, model: ModelBundle | ExportedModel, dtype: str | None = None, batch_size: int = 0) -> None:
        config = model.config
        self.network = make_trained_network(lambda: build_module(config), model.params, dtype)
        self.capabilities = Capabilities(
            config.name,
            config.emits_masks,
            emits_attention=config.emits_attention,
            accepts_boxes=config.accepts_boxes,
            uses_accelerator=self.network.prefers_large_batches,
        )
        self.batch_size = 1 if self.network.has_fixed_shapes else batch_size or choose_batch_size(config, self.network)
        self._config = config
        self._processor: Processor = build_processor(config)
        self._tokenizer = model.get_tokenizer()
        self._device_lock = threading.Lock()  # concurrent calls would each allocate their scratch memory

    def to_device(self, device: Any) -> Self:
        """Return a replica whose parameters are on `device`."""
        replica = copy.copy(self)
        replica.network = self.network.to_device(device)
        replica._device_lock = threading.Lock()
        return replica

    def fits_token_limit(self, expression: str) -> bool:
        """Return whether the model reads `expression` without truncating it."""
        return fits_token_limit(self._processor, self._tokenizer, expression)

    def find_unknown_words(self, expression: str) -> list[str]:
        """Return the words of `expression` that are not in the tokenizer's vocabulary."""
        return find_unknown_words(self._tokenizer, self._processor.format_prompt(expression))

    def segment[Metadata](
        self, requests: Iterable[Request[Metadata]], options: SegmentOptions
    ) -> Iterator[Response[Metadata]]:
        """Yield one response for each of `requests`, in order."""
        batch_size = min(self.batch_size, options.max_batch_size or self.batch_size)
        padder = RowPadder(batch_size, never_shrinks=self.network.prefers_large_batches)
        padded_batches = ((batch, padder.pad_rows(batch.rows)) for batch in self._plan_batches(requests, batch_size))

        def run_batch(item: tuple[ExpressionBatch, list[ExpressionRow]]) -> tuple[ExpressionBatch, list[Prediction]]:
            batch, padded_rows = item
            outputs = self._ground_rows(padded_rows, options) if padded_rows else {}
            return batch, self._make_predictions(batch.rows, outputs)

        thread_count = 3 if self.network.prefers_large_batches else 1
        for batch, predictions in prefetch_map(run_batch, padded_batches, thread_count):
            for row, prediction in zip(batch.rows, predictions, strict=True):
                row.request.response.predictions.append(prediction)
            yield from batch.completed_responses

    def _plan_batches(self, requests: Iterable[Request], batch_size: int) -> Iterator[ExpressionBatch]:
        is_large = self.network.prefers_large_batches
        encoder_batch_size = min(MAX_ENCODER_BATCH_SIZE, -(-batch_size // 4)) if is_large else 1
        padder = RowPadder(encoder_batch_size, never_shrinks=is_large)
        planner = BatchPlanner(
            lambda images: self.network.apply("encode_image", stack_arrays(padder.pad_rows(images))),
            encoder_batch_size,
            batch_size,
            max_pending_count=min(2 * batch_size, MAX_PENDING_REQUESTS),
        )
        return planner.plan_batches(prefetch_map(self._preprocess_request, requests, get_prefetch_count()))

    def _preprocess_request(self, request: Request) -> PreprocessedRequest:
        image = request.image
        return PreprocessedRequest(
            image_arrays=self._processor.preprocess_image(image) if len(request.expressions) else {},
            image_size=image.size,
            prompts=[self._processor.format_prompt(expression) for expression in request.expressions],
            boxes=None if request.boxes is None else request.boxes / (image.size * 2),
            response=Response([], request.metadata),
        )

    def _ground_rows(self, rows: list[ExpressionRow], options: SegmentOptions) -> Arrays:
        """Return the network's outputs [rows, ...] as NumPy arrays."""
        tokens, token_mask = self._tokenize_prompts([row.request.prompts[row.expression_index] for row in rows])
        boxes = None
        if rows[0].request.boxes is not None:
            boxes = np.array([np.asarray(row.request.boxes)[row.expression_index] for row in rows], np.float32)
        features = self.network.gather_rows([RowReference(row.features, row.image_index) for row in rows])
        keywords = self._get_static_options(options)
        with self._device_lock:
            outputs = self.network.apply("ground_expressions", features, tokens, token_mask, boxes=boxes, **keywords)
        if self.network.has_fixed_shapes and not options.with_attention:
            outputs = {name: values for name, values in outputs.items() if name != "attention"}
        return self.network.fetch(outputs)

    def _get_static_options(self, options: SegmentOptions) -> dict[str, Any]:
        """Return the arguments of `ground_expressions` that select a compiled function or an exported graph."""
        max_tokens, with_attention = options.max_tokens, options.with_attention
        if self.network.has_fixed_shapes:
            if max_tokens is not None and self._config.emits_vertices:
                raise UserError("max_tokens cannot be set for an export, which decodes up to its model's max_tokens")
            max_tokens, with_attention = None, True  # computing the maps always halves the number of graphs
        computes_attention = with_attention and self.capabilities.emits_attention
        return {"max_tokens": max_tokens} | ({"with_attention": True} if computes_attention else {})

    def _tokenize_prompts(self, prompts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        max_length = self._processor.max_text_tokens
        if self.network.prefers_large_batches:
            encodings = self._tokenizer.encode_batch_fast(prompts)  # unlike `encode`, it releases the GIL
            return pad_token_ids(encodings, max_length, ACCELERATOR_TEXT_TOKENS)
        encodings = list(map(self._tokenizer.encode, prompts))
        if self.network.has_fixed_shapes:
            is_short = max(map(len, encodings)) <= EXPORTED_TEXT_TOKENS
            return pad_token_ids(encodings, max_length, EXPORTED_TEXT_TOKENS if is_short else max_length)
        return pad_token_ids(encodings, max_length, fine_buckets=True)

    def _make_predictions(self, rows: list[ExpressionRow], outputs: Arrays) -> list[Prediction]:
        predictions = []
        for index, row in enumerate(rows):
            width, height = row.request.image_size
            row_outputs = {name: values[index] for name, values in outputs.items()}
            predictions.append(self._processor.make_prediction(row_outputs, height, width))
        return predictions
