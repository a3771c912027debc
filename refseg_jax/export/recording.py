"""Runs a model on probe requests, and records each distinct call of its networks. Each call becomes one graph."""

import contextlib
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, override

import jax
import numpy as np
from PIL import Image, ImageDraw

from ..data.canvases import has_several_canvases
from ..errors import UserError
from ..inference.loading import make_segmenter
from ..inference.segmenter import Segmenter
from ..models.bundle import ModelBundle
from ..models.networks.base import Network, RowReference, split_options
from ..models.networks.flax_network import FlaxNetwork
from ..models.pretrained import PretrainedNetwork
from ..models.registry import build_module, build_processor
from ..structures.prediction import Prediction
from ..structures.requests import Request, SegmentOptions

# The last expression needs the graph for the longest texts.
PROBE_EXPRESSIONS = ("circle", "the blue square on the right", " ".join(["the red circle beside"] * 19))
PROBE_IMAGE_SIZE = 320, 240
PROBE_BOX = np.array([0.1, 0.2, 0.45, 0.7])  # the circle's, in fractions of the image


class RecordedCall(NamedTuple):
    """The arguments and the outputs of one call of `Network.apply`, as trees of NumPy arrays."""

    method: str
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    outputs: Any


class RecordingNetwork(Network):
    """Wraps `source`, and keeps the first call with each set of options and shapes.

    It declares fixed shapes, so a segmenter calls it exactly as it calls an export.
    """

    def __init__(self, source: FlaxNetwork) -> None:
        self.source = source
        self.calls: dict[Hashable, RecordedCall] = {}

    @override
    def apply(self, method: str, *inputs: Any, **keywords: Any) -> Any:
        outputs = self.source.fetch(self.source.apply(method, *inputs, **keywords))
        options, keyword_inputs = split_options(keywords)
        arrays, structure = jax.tree.flatten((inputs, keyword_inputs))
        key = method, tuple(options.items()), structure, tuple(map(np.shape, arrays))
        self.calls.setdefault(key, RecordedCall(method, inputs, keywords, outputs))
        return outputs

    @override
    def gather_rows(self, rows: Sequence[RowReference]) -> Any:
        return self.source.fetch(self.source.gather_rows(rows))


class Probe(NamedTuple):
    """A request, and the source model's predictions for it."""

    request: Request[None]
    predictions: list[Prediction]


class Recording(NamedTuple):
    """A model's networks after they have answered `probes`."""

    trained_network: RecordingNetwork
    pretrained_networks: dict[str, PretrainedNetwork]  # by config field; the `network` of each is a `RecordingNetwork`
    probes: list[Probe]


def record_model(model: ModelBundle) -> Recording:
    """Run `model` in float32 on requests that together need every graph of its export."""
    trained_network = RecordingNetwork(FlaxNetwork(build_module(model.config), model.params, "float32"))
    segmenter = make_segmenter(model._replace(params=trained_network), "float32")
    pretrained_networks = getattr(segmenter, "pretrained_networks", {})
    for name, runner in pretrained_networks.items():
        if not isinstance(runner.network, FlaxNetwork):
            raise UserError(f"model.{name} is a directory of an export, which cannot be exported again")
        runner.network = RecordingNetwork(runner.network)

    probes = []
    for image in map(_draw_probe_image, _choose_image_sizes(build_processor(model.config))):
        probes.append(run_probe(segmenter, Request(image, PROBE_EXPRESSIONS, None)))
        if segmenter.capabilities.accepts_boxes:
            boxes = np.tile(PROBE_BOX * (image.size * 2), (len(PROBE_EXPRESSIONS), 1))
            with contextlib.suppress(UserError):  # a model that was not trained to segment a given box rejects it
                probes.append(run_probe(segmenter, Request(image, PROBE_EXPRESSIONS, None, boxes)))
    return Recording(trained_network, pretrained_networks, probes)


def run_probe(segmenter: Segmenter, request: Request[None]) -> Probe:
    """Return `request` with the predictions of `segmenter`."""
    [response] = segmenter.segment([request], SegmentOptions())
    return Probe(request, response.predictions)


def _choose_image_sizes(processor: object) -> list[tuple[int, int]]:
    """Return one (width, height) for each canvas that `processor` selects for some image."""
    if not has_several_canvases(processor):
        return [PROBE_IMAGE_SIZE]
    sizes_by_canvas: dict[tuple[int, int], tuple[int, int]] = {}
    for long_side in (max(PROBE_IMAGE_SIZE), 4096):  # the larger images resolve a narrow range of aspect ratios
        for short_side in range(long_side, 0, -1):
            for width, height in itertools.permutations([long_side, short_side]):
                sizes_by_canvas.setdefault(processor.get_canvas_size(width, height), (width, height))
    return list(sizes_by_canvas.values())


def _draw_probe_image(size: tuple[int, int]) -> Image.Image:
    """Return a red circle and a blue square on noise, which prevents ties between the image's patches."""
    image = Image.fromarray(np.random.default_rng(0).integers(90, 130, (*size[::-1], 3), np.uint8))
    drawing = ImageDraw.Draw(image)
    drawing.ellipse((PROBE_BOX * (size * 2)).tolist(), "red")
    drawing.rectangle((np.array([0.6, 0.4, 0.85, 0.75]) * (size * 2)).tolist(), "blue")
    return image
