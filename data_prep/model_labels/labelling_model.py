"""The model that labels images for `refseg-prep autolabel`."""

import functools

from refseg_jax.inference.loading import make_segmenter
from refseg_jax.inference.predictor import Predictor
from refseg_jax.models.best_model import report_better_model
from refseg_jax.models.bundle import read_model
from refseg_jax.models.model_card import format_public_name
from refseg_jax.models.registered_models import DEFAULT_MODEL
from refseg_jax.runtime.process import enable_compilation_cache


class LabellingModel:
    """A model, and the identity that is stored with its labels.

    Attributes:
        name: The model's name, without its directory.
        fingerprint: A hash of its config and weights, with the dtype.
    """

    def __init__(self, source: str | None, dtype: str) -> None:
        """`source` is as for `refseg_jax.load`, or None for the default model."""
        source = DEFAULT_MODEL if source is None else source
        self._model, self._dtype = read_model(source), dtype
        report_better_model(source)
        self.name = format_public_name(source)
        self.fingerprint = f"{self._model.compute_fingerprint()}-{dtype}"

    @functools.cached_property
    def predictor(self) -> Predictor:
        """The loaded model. A run that only stores finished chunks does not need it."""
        enable_compilation_cache()
        return Predictor(make_segmenter(self._model, self._dtype))
