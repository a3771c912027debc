"""Check models that were trained on the synthetic scenes: python benchmarks/scenes.py runs/quickstart

Prints each model's mIoU in float32, in bfloat16, on the test split, and with each scene's expressions shuffled among
its objects. The drop after shuffling shows how much the model depends on the text.
"""

import argparse
import dataclasses
import random

import refseg_jax
from refseg_jax.data.records import Record
from refseg_jax.data.synthetic.scenes import Scenes
from refseg_jax.evaluation.runner import evaluate


class ShuffledScenes(Scenes):
    """Scenes whose expressions are shuffled among their objects. A third stay with their own object by chance."""

    def read_record(self, record_index: int) -> Record:
        """Return the scene `record_index` with its texts shuffled."""
        record = super().read_record(record_index)
        texts = [expression.text for expression in record.expressions]
        random.Random(record_index).shuffle(texts)
        shuffled = (expression._replace(text=text) for expression, text in zip(record.expressions, texts, strict=True))
        return dataclasses.replace(record, expressions=tuple(shuffled))


def print_scores(run_directory: str) -> None:
    """Print the mIoU of the model in `run_directory` under each condition, on one line."""
    float32_segmenter = refseg_jax.load(run_directory, "float32").segmenter
    bfloat16_segmenter = refseg_jax.load(run_directory, "bfloat16").segmenter
    evaluations = {
        "float32": evaluate(float32_segmenter, Scenes("val")),
        "bfloat16": evaluate(bfloat16_segmenter, Scenes("val")),
        "shuffled": evaluate(float32_segmenter, ShuffledScenes("val")),
        "test split": evaluate(float32_segmenter, Scenes("test")),
    }
    columns = [f"{name} {evaluation.metrics['miou']:.4f}" for name, evaluation in evaluations.items()]
    print(run_directory, *columns, sep=" | ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", help="run directories or model directories")
    for run in parser.parse_args().runs:
        print_scores(run)
