"""Compare exports with their source model: python benchmarks/exports.py DATASET:SPLIT MODEL EXPORT [EXPORT ...]

Each model runs in a process of its own on the dataset's first expressions. The time is the process's CPU time for
one `predict` call with an image's expressions, from the decoded image to the masks, after a warm-up.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import statistics
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

import refseg_jax
from refseg_jax.runtime.process import set_up_process

type Query = tuple[Image.Image, list[str]]


class Measurement(NamedTuple):
    """One model's masks, speed and memory."""

    masks: list[np.ndarray]
    seconds_per_image: float  # the median, so that a compilation for a new shape does not count
    peak_memory_bytes: int


def read_queries(dataset_name: str, expression_count: int, max_per_image: int) -> Iterator[Query]:
    """Yield the dataset's first images, each with up to `max_per_image` expressions, `expression_count` in all."""
    dataset = refseg_jax.open_dataset(*dataset_name.rsplit(":", 1))
    for record_index in range(dataset.record_count):
        if examples := dataset.read_examples(record_index)[: min(max_per_image, expression_count)]:
            expression_count -= len(examples)
            yield examples[0].record.open_image(), [example.expression for example in examples]
        if not expression_count:
            return


def measure_model(source: str, queries: list[Query]) -> Measurement:
    """Load `source`, and predict each of `queries`."""
    set_up_process()
    model = refseg_jax.load(source, "float32")
    model.predict(*queries[0])
    masks, seconds = [], []
    for image, expressions in queries:
        start = time.process_time()
        masks += [result.mask for result in model.predict(image, expressions)]
        seconds.append(time.process_time() - start)
    return Measurement(masks, statistics.median(seconds), 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def compute_mask_iou(expected: np.ndarray, actual: np.ndarray) -> float:
    """Return the IoU of two masks, which is 1 if both are empty."""
    union = np.count_nonzero(expected | actual)
    return np.count_nonzero(expected & actual) / union if union else 1.0


def main() -> None:
    """Print a Markdown table with one row for the source and one for each export."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="a dataset and its split, such as data/refcoco:val or scenes:val")
    parser.add_argument("model", help="the source model")
    parser.add_argument("exports", nargs="+", help="directories that `refseg export` wrote from that model")
    parser.add_argument("--expressions", type=int, default=50, help="the number of expressions (default: 50)")
    parser.add_argument("--per-image", type=int, default=5, help="the maximum for one image (default: 5)")
    args = parser.parse_args()
    queries = list(read_queries(args.dataset, args.expressions, args.per_image))
    print(f"{sum(len(expressions) for _, expressions in queries)} expressions on {len(queries)} images\n")
    print("| Model | Non-empty masks | Lowest IoU | Mean IoU | CPU ms per image | Peak memory |\n" + "|---" * 6 + "|")
    expected_masks = None
    for source in [args.model, *args.exports]:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            masks, seconds, memory_bytes = executor.submit(measure_model, source, queries).result()
        expected_masks = expected_masks or masks
        ious = list(map(compute_mask_iou, expected_masks, masks, strict=True))
        print(
            f"| {source} | {sum(mask.any() for mask in masks)} | {min(ious):.4f} | {statistics.mean(ious):.4f} "
            f"| {1000 * seconds:,.1f} | {memory_bytes / 1e9:.1f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
