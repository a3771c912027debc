"""The cases that time prediction and evaluation."""

import functools
import io
import statistics
from collections.abc import Callable
from typing import override
from unittest import mock

import jax
import jax.numpy as jnp
from PIL import Image

import refseg_jax
from refseg_jax.data.dataset import Dataset
from refseg_jax.evaluation.runner import evaluate
from refseg_jax.inference import batching
from refseg_jax.inference.detectors.glip import GlipDetector
from refseg_jax.models.bundle import read_model
from refseg_jax.models.glip.config import GlipConfig
from refseg_jax.models.glip.model import Glip
from refseg_jax.models.polyformer.model import PolyFormer
from refseg_jax.models.polyformer.sequence import compute_sequence_length
from refseg_jax.ops.compilation import jit_with_backend_options
from refseg_jax.ops.precision import einsum_float32
from refseg_jax.runtime.process import set_up_process

from .fixtures import get_model_directory, get_realistic_dataset, get_uniform_dataset, make_jpeg, make_tokenizer
from .random_models import make_random_parameters
from .timing import Row, get_peak_host_bytes, time_expressions, time_function
from .workload import EXPRESSION, OUTPUT_TOKEN_COUNT, Workload


def add_peak_memory(row: Row) -> Row:
    """Return `row` with the peak memory of the first device, which for a CPU is that of the process."""
    device_stats = jax.local_devices()[0].memory_stats() or {}
    return row._replace(peak_bytes=device_stats.get("peak_bytes_in_use", get_peak_host_bytes()))


def time_prediction(workload: Workload, preset: str) -> list[Row]:
    """Time one expression from the bytes of a JPEG to the mask, in a program that only imports the library."""
    model, jpeg = refseg_jax.load(get_model_directory(workload, preset), workload.dtype), make_jpeg()
    predict = functools.partial(model.predict, jpeg, EXPRESSION, with_attention=False)
    row = time_function(lambda: predict().mask, workload, run_count=5)
    if preset == "polyformer_b":
        token_count = 3 + sum(map(len, predict().polygons))
        assert token_count == OUTPUT_TOKEN_COUNT, f"expected {OUTPUT_TOKEN_COUNT} decoded tokens, got {token_count}"
    return [add_peak_memory(row)]


def time_cascade(workload: Workload) -> list[Row]:
    """Time cascade on one expression from the bytes of a JPEG to the mask, and on each further expression."""
    model = refseg_jax.load(workload.cascade_model or get_model_directory(workload, "cascade_base"), workload.dtype)
    jpeg = make_jpeg()

    def predict_masks(expressions: list[str]) -> list[object]:
        results = model.predict(jpeg, expressions)
        counts = [len(result.instances) for result in results]  # the mask decoder runs for each, and at least once
        assert max(counts) <= 1, f"expected at most 1 instance for each of {expressions}, got {counts}"
        return [result.mask for result in results]

    first_row, further_row = time_expressions(predict_masks, workload)
    return [add_peak_memory(first_row), further_row]


def _time_evaluation(workload: Workload, dataset: Dataset) -> Row:
    segmenter = batching.BatchingSegmenter(read_model(get_model_directory(workload, "polyformer_b")), workload.dtype)
    segmenter.batch_size *= workload.scale
    row = time_function(lambda: evaluate(segmenter, dataset), workload, run_count=1, item_count=len(dataset))
    return add_peak_memory(row._replace(note=f"{len(dataset)} expressions in batches of {segmenter.batch_size}"))


def time_evaluation(workload: Workload) -> list[Row]:
    """Time `evaluate` from stored JPEGs to the metrics, with RefCOCO's 7 expressions per image."""
    set_up_process()
    image_count = (9 if workload.is_cpu else 584) * workload.scale
    return [_time_evaluation(workload, get_uniform_dataset(workload, image_count, 7))]


def time_realistic_evaluation(workload: Workload) -> list[Row]:
    """Time `evaluate` on 48 images, with realistic lengths of the texts and of the output sequences."""
    set_up_process()
    dataset = get_realistic_dataset(workload)
    dataset.record_offsets = dataset.record_offsets[: 48 + 1]
    summaries = [dataset.get_summary(index) for index in range(len(dataset))]
    lengths = [min(compute_sequence_length(summary.vertices, summary.rings), 210) for summary in summaries]

    class ScriptedLengthPolyFormer(PolyFormer):
        """Ends each sequence at a length from the dataset, which random weights alone would not do."""

        @override
        def get_min_lengths(self, tokens: jax.Array) -> jax.Array:
            pseudorandom_indices = (jnp.arange(len(tokens)) * 61 + tokens.sum()) % len(lengths)
            return jnp.array(lengths)[pseudorandom_indices] - 1

    with mock.patch.object(batching, "build_module", ScriptedLengthPolyFormer):
        row = _time_evaluation(workload, dataset)
    return [row._replace(note=f"{row.note}, {statistics.mean(lengths):.0f} tokens on average")]


def time_glip(workload: Workload) -> list[Row]:
    """Time GLIP on one image and one caption. It resizes the image to 800×1066 pixels."""
    config, image = GlipConfig(), Image.open(io.BytesIO(make_jpeg())).convert("RGB")
    params = make_random_parameters(Glip(config).trace_parameter_shapes())
    detector = GlipDetector("random", config, params, make_tokenizer(), workload.dtype)
    return [add_peak_memory(time_function(lambda: detector.detect(image, EXPRESSION), workload, run_count=3))]


def measure_peak_rates(workload: Workload) -> list[Row]:
    """Measure one device's FLOP/s in a large matrix product, and its bandwidth in matrix-vector products."""

    def measure_seconds(function: Callable[..., object], *arguments: object) -> float:
        compiled = jit_with_backend_options(function, workload.platform)
        return time_function(lambda: jax.block_until_ready(compiled(*arguments)), workload, run_count=3).seconds

    size = 256 if workload.is_tiny else 4096 if workload.is_cpu else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size), workload.dtype)
    flops = 2 * size**3 / measure_seconds(functools.partial(einsum_float32, "ij,jk->ik"), matrix, matrix)
    matrices = [jnp.full((size, size), float(index)) for index in range(8)]
    bandwidth = 8 * matrices[0].nbytes / measure_seconds(lambda *xs: [x @ x[0] for x in xs], *matrices)
    return [Row(note=f"{flops / 1e9:,.0f} GFLOP/s, {bandwidth / 1e9:,.0f} GB/s")]
