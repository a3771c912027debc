"""Compares a written export with the outputs that were recorded from its source model."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import UserError
from ..inference.loading import make_segmenter
from ..models.exported_model import TRAINED_NETWORK_NAME, read_export
from ..models.networks.base import Network
from ..models.networks.exported import OUTPUT_NAME
from ..structures.prediction import Prediction
from .recording import Probe, RecordedCall, run_probe
from .tracing import flatten_by_name

# Rounding alone gives about 1e-6, which a decoding loop amplifies. A wrong operation gives far more.
MAX_RELATIVE_ERROR = 1e-2
MIN_MASK_IOU = 0.99
ROUNDING_PIXEL_COUNT = 4  # this many pixels may differ in any mask, however small it is


def verify_export(directory: Path, calls: Mapping[str, Sequence[RecordedCall]], probes: Sequence[Probe]) -> float:
    """Load the export in `directory`, and raise `UserError` unless it reproduces its source.

    Args:
        directory: The export.
        calls: The source's calls of each network, by its subdirectory. There is one for each graph.
        probes: The source's predictions.

    Returns:
        The largest relative error of an output of a graph.
    """
    model = read_export(directory)
    segmenter = make_segmenter(model)
    networks = {name: runner.network for name, runner in getattr(segmenter, "pretrained_networks", {}).items()}
    networks[TRAINED_NETWORK_NAME] = model.params
    errors = [_verify_call(networks[name], call, name) for name in calls for call in calls[name]]
    for probe in probes:
        for expected, actual in zip(probe.predictions, run_probe(segmenter, probe.request).predictions, strict=True):
            _verify_prediction(expected, actual)
    return max(errors)


def compute_relative_error(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the root mean square of the difference, relative to that of `expected` or to 0.001 if that is larger."""
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    return float(np.sqrt(np.mean((actual - expected) ** 2) / np.maximum(np.mean(expected**2), 1e-6)))


def _verify_call(network: Network, call: RecordedCall, network_name: str) -> float:
    actual_outputs = flatten_by_name({OUTPUT_NAME: network.apply(call.method, *call.inputs, **call.keywords)})
    errors = []
    for name, expected in flatten_by_name({OUTPUT_NAME: call.outputs}).items():
        actual, location = actual_outputs[name], f"{name} of {network_name}/{call.method}"
        if actual.shape != expected.shape:
            raise _make_mismatch_error(f"{location} has the shape {actual.shape}, expected {expected.shape}")
        errors.append(compute_relative_error(expected, actual))
        if not errors[-1] <= MAX_RELATIVE_ERROR:  # also true for NaN
            raise _make_mismatch_error(
                f"{location} has a relative error of {errors[-1]:.2g}, expected at most {MAX_RELATIVE_ERROR}"
            )
    return max(errors)


def _verify_prediction(expected: Prediction, actual: Prediction) -> None:
    if actual.found != expected.found:
        raise _make_mismatch_error(f"a probe has found={actual.found}, expected {expected.found}")
    expected_mask, actual_mask = ((prediction.best_guess or prediction).mask for prediction in (expected, actual))
    difference, union = np.count_nonzero(expected_mask ^ actual_mask), np.count_nonzero(expected_mask | actual_mask)
    if difference > max((1 - MIN_MASK_IOU) * union, ROUNDING_PIXEL_COUNT):
        iou = 1 - difference / union
        raise _make_mismatch_error(f"a probe's mask has an IoU of {iou:.3f}, expected at least {MIN_MASK_IOU}")


def _make_mismatch_error(cause: str) -> UserError:
    return UserError(f"the export differs from its source model, so nothing was written: {cause}")
