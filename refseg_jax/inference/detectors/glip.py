"""GLIP as a detector."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from ...data.tokenization import tokenize_texts
from ...errors import UserError
from ...models.glip import processor
from ...models.glip.config import MAX_TOKENS, SCORE_THRESHOLD, GlipConfig
from ...models.glip.model import Glip, make_stage_runner
from ...models.glip.processor import Detections
from ...ops.precision import cast_kernels, choose_dtype
from ...runtime.process import enable_compilation_cache
from .base import Detector, Query, warn_truncated_text

MAX_UNRESIZED_PIXELS = 2048 * 2048
SIZE_DIVISOR = 32  # the backbone's largest stride, to a multiple of which the input is padded
MIN_PADDED_TOKENS = 16


class GlipDetector(Detector):
    """GLIP in JAX, which reads each phrase in the context of its whole caption."""

    threshold = SCORE_THRESHOLD

    def __init__(self, name: str, config: GlipConfig, params: Any, tokenizer: Tokenizer, dtype: str) -> None:
        enable_compilation_cache()
        self.name = name
        self._model = Glip(config)
        self._tokenizer = tokenizer
        self._params = cast_kernels(jax.device_put(params), choose_dtype(dtype), Glip.float32_modules)

    def get_weights(self) -> Iterable[np.ndarray]:
        """Return the leaves of the parameter tree, in the dtypes that the model runs in."""
        return map(np.asarray, jax.tree.leaves(self._params))

    def detect_queries(self, image: Image.Image, queries: Sequence[Query], resize: bool = True) -> list[Detections]:
        """Return the detections of each of `queries` in `image`. The backbone runs once, and the head once a query."""
        height, width = (
            processor.compute_resized_shape(image.height, image.width) if resize else (image.height, image.width)
        )
        if height * width > MAX_UNRESIZED_PIXELS:
            raise UserError(f"resize=False accepts at most {MAX_UNRESIZED_PIXELS} pixels, got {width}×{height}")
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        pixels = np.pad(pixels, [(0, -height % SIZE_DIVISOR), (0, -width % SIZE_DIVISOR), (0, 0)])
        levels = self._model.encode_image(make_stage_runner(self._params), pixels[None], np.array([height, width]))
        box_scale = (image.width / width, image.height / height) * 2
        results = []
        for query in queries:
            detections = self._detect_query(levels, query, height, width)
            results.append(detections._replace(boxes=detections.boxes * box_scale))
        return results

    def _detect_query(self, levels: list[jax.Array], query: Query, height: int, width: int) -> Detections:
        """Return the detections in the feature pyramid `levels`, in pixels of the resized `height` × `width` image."""
        caption, spans = query
        token_offsets = self._tokenizer.encode(caption).offsets
        if len(token_offsets) > MAX_TOKENS:
            warn_truncated_text(caption, self.name)
        tokens, token_mask = tokenize_texts(self._tokenizer, [caption], MAX_TOKENS, MIN_PADDED_TOKENS)
        outputs = jax.device_get(
            self._model.ground_expressions(make_stage_runner(self._params), levels, tokens, token_mask)
        )
        phrase_token_mask = processor.make_phrase_token_mask(token_offsets[: MAX_TOKENS - 1], spans)
        level_shapes = [level.shape[1:3] for level in levels]
        candidates = processor.decode_candidates(outputs, phrase_token_mask, level_shapes, height, width)
        return candidates.take(processor.select_detections(candidates))
