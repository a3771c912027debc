"""The cases that time the host's work alone: the input pipeline and scoring."""

import numpy as np

from refseg_jax.data.loader import BatchLoader
from refseg_jax.data.sampler import Sampler
from refseg_jax.evaluation.results import score_example
from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.models.registry import build_processor
from refseg_jax.runtime.process import set_up_process
from refseg_jax.structures import masks
from refseg_jax.structures.prediction import Prediction

from .fixtures import get_realistic_dataset, make_tokenizer
from .timing import Row, get_peak_host_bytes, time_function
from .workload import Workload


def time_input_pipeline(workload: Workload, expressions_per_image: int) -> list[Row]:
    """Time the loading of PolyFormer-B's training batches without worker processes. Padding slots do not count."""
    set_up_process()
    batch_count, images_per_batch = (1 if workload.is_tiny else 12) * workload.scale, 16
    dataset = get_realistic_dataset(workload)
    sampler = Sampler([dataset], [np.ones(dataset.record_count, bool)], expressions_per_image, seed=0)
    loader = BatchLoader([dataset], sampler, build_processor(PolyFormerConfig()), make_tokenizer(), images_per_batch)

    def load_batches() -> int:
        return sum(int(batch.valid.sum()) for batch in loader.stream_batches(0, batch_count, workers=0))

    expression_count = load_batches()
    row = time_function(load_batches, workload, run_count=3, item_count=expression_count)
    note = f"{expression_count / (batch_count * images_per_batch):.1f} expressions per image"
    return [row._replace(peak_bytes=get_peak_host_bytes(), note=note)]


def time_scoring(workload: Workload, protocol: str) -> list[Row]:
    """Time the rasterization of predicted polygons, and their scoring under `protocol`."""
    set_up_process()
    dataset = get_realistic_dataset(workload)
    records = map(dataset.read_examples, range(min(48, dataset.record_count)))
    examples = [example for record in records for example in record if example.polygons] * workload.scale

    def score_examples() -> None:
        for example in examples:
            rings = [ring + 2 for ring in example.polygons]
            rle = masks.rasterize_polygons(rings, example.record.height, example.record.width)
            score_example(Prediction(example.box, rle, 1.0, rings=rings), example, protocol)

    return [time_function(score_examples, workload, run_count=3, item_count=len(examples))]
