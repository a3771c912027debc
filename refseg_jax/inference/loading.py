"""Builds a `Predictor` from a model's name or path. An ONNX export is loaded without importing JAX."""

import os
from typing import TYPE_CHECKING

from ..errors import UserError
from ..io.downloads import SAM2_TINY
from ..models.best_model import report_better_model
from ..models.exported_model import ExportedModel, find_export, read_export
from ..models.registered_models import DEFAULT_MODEL
from ..models.registry import build_custom_segmenter
from ..runtime.process import enable_compilation_cache
from .batching import BatchingSegmenter
from .predictor import ModelOrigin, Predictor
from .segmenter import Segmenter

if TYPE_CHECKING:
    from ..models.bundle import ModelBundle

type AnyModel = ModelBundle | ExportedModel

REFINERS = {"sam2": SAM2_TINY}


def load(
    source: str | os.PathLike = DEFAULT_MODEL, dtype: str | None = None, *, refine: str | None = None
) -> Predictor:
    """Load a model, and download it first if it is not cached.

    Args:
        source: A name that `refseg models` lists, a run directory, a model directory, an export, an official
            PolyFormer `.pt` file, a Hugging Face Hub id or an hf:// path. A local path takes precedence over a
            registered name. A run directory gives its last model. The default is "cascade-base".
        dtype: The compute precision, "float32" or "bfloat16". The default is float32 on a CPU and bfloat16 on a GPU
            or TPU. An export computes only in float32.
        refine: "sam2" replaces each instance's mask with the one that SAM 2.1 predicts for its box, at 1024 pixels.
            Boxes, scores and `presence` do not change.

    Returns:
        A `Predictor`, whose `predict(image, expression)` returns a `Result`.

    Raises:
        UserError: If `source` is not a readable model, or `dtype` or `refine` is invalid.
    """
    if refine is not None and refine not in REFINERS:
        raise UserError(f"refine must be {' or '.join(map(repr, REFINERS))} or None, got {refine!r}")
    if not find_export(source):
        enable_compilation_cache()  # first, because it also holds the parameter shapes
    model = read_model_or_export(source)
    if isinstance(model, ExportedModel) and (refine or model.graph_format != "onnx"):
        enable_compilation_cache()
    segmenter = make_segmenter(model, dtype)
    report_better_model(source)
    if refine:
        from ..models.sam2.runner import Sam2Runner
        from .refinement import RefiningSegmenter

        segmenter = RefiningSegmenter(segmenter, Sam2Runner(REFINERS[refine], dtype))
    return Predictor(segmenter, ModelOrigin(os.fspath(source), model.trained_on, refine))


def read_model_or_export(source: str | os.PathLike, *, weights: bool = True) -> AnyModel:
    """Return the export in the directory `source` if it has one, and otherwise `read_model(source)`."""
    if export_directory := find_export(source):
        return read_export(export_directory, weights=weights)
    from ..models.bundle import read_model

    return read_model(source, weights=weights)


def make_segmenter(model: AnyModel, dtype: str | None = None, batch_size: int = 0) -> Segmenter:
    """Return the model's own `Segmenter` if it registers one, and otherwise a `BatchingSegmenter`.

    Args:
        model: The config, parameters and tokenizer.
        dtype: As for `load`.
        batch_size: The maximum number of expressions in one call of a `BatchingSegmenter`. 0 selects its default.
    """
    if isinstance(model, ExportedModel) and dtype not in (None, "auto", "float32"):
        raise UserError(f"dtype must be 'float32' for an export, got {dtype!r}")
    return build_custom_segmenter(model.config, model.params, dtype) or BatchingSegmenter(model, dtype, batch_size)
