"""Measure how informative a prediction's `score` is: python benchmarks/score.py runs/a runs/b runs/c

The runs should share one architecture, because the final table pools them. Each scene of scenes:test is queried with
its three expressions, and with two negative expressions that match no object: one with a color that is absent, and one
with a color that is present but a shape that no object of that color has.
"""

import argparse
import itertools
import random
from typing import NamedTuple

import numpy as np
from scipy import stats

import refseg_jax
from refseg_jax.data.records import Record
from refseg_jax.data.synthetic import scenes
from refseg_jax.structures import masks
from refseg_jax.structures.requests import Request, SegmentOptions

SCORE_BIN_EDGES = (0, 0.5, 0.6, 0.7, 0.8, 1)
NEGATIVE_KINDS = ("absent color", "absent shape")


class Measurements(NamedTuple):
    """The scores that a model gives on the test scenes."""

    scores: np.ndarray  # [expressions], of the true expressions
    ious: np.ndarray  # [expressions]
    negative_scores: np.ndarray  # [scenes, 2], in the order of `NEGATIVE_KINDS`


def make_negative_expressions(scene_index: int) -> list[str]:
    """Return an expression of each of `NEGATIVE_KINDS` for the test scene `scene_index`."""
    objects, _ = scenes.generate_scene("test", scene_index)
    rng = random.Random(scene_index)
    colors = [scene_object.color for scene_object in objects]
    absent_color = rng.choice([color for color in scenes.COLORS if color not in colors])
    present_color = rng.choice(colors)
    present_shapes = {scene_object.shape for scene_object in objects if scene_object.color == present_color}
    absent_shape = rng.choice([shape for shape in scenes.SHAPES if shape not in present_shapes])
    noun = rng.choice(["shape", rng.choice(list(scenes.SHAPES))])
    return [f"the {absent_color} {noun}", f"the {present_color} {absent_shape}"]


def measure_scores(run_directory: str) -> Measurements:
    """Run the model in `run_directory` on the true and the negative expressions of every test scene."""
    dataset = scenes.Scenes("test")

    def make_request(scene_index: int) -> Request[Record]:
        record = dataset.read_record(scene_index)
        texts = [expression.text for expression in record.expressions]
        return Request(record.open_image(), texts + make_negative_expressions(scene_index), record)

    segmenter = refseg_jax.load(run_directory).segmenter
    scores, ious, negative_scores = [], [], []
    for response in segmenter.segment(map(make_request, range(dataset.record_count)), SegmentOptions()):
        record = response.metadata
        for expression, prediction in zip(record.expressions, response.predictions, strict=False):
            target_rle = record.objects[expression.targets[0]].rle
            assert target_rle is not None
            intersection, union = masks.compute_overlap(prediction.rle, target_rle)
            scores.append(prediction.score)
            ious.append(intersection / union)
        negative_scores.append([prediction.score for prediction in response.predictions[len(record.expressions) :]])
    return Measurements(np.array(scores), np.array(ious), np.array(negative_scores))


def compute_auroc(positive_scores: np.ndarray, negative_scores: np.ndarray) -> float:
    """Return the probability that one of `positive_scores` [n] exceeds one of `negative_scores` [m]."""
    return stats.mannwhitneyu(positive_scores, negative_scores).statistic / len(positive_scores) / len(negative_scores)


def print_run_summary(run_directory: str, measurements: Measurements) -> None:
    """Print how well the scores in `measurements` rank the IoUs, and separate true from negative expressions."""
    scores, ious, negative_scores = measurements
    columns = [f"Spearman {stats.spearmanr(scores, ious).statistic:.2f}, mean score {scores.mean():.2f}"]
    for kind, kind_scores in zip(NEGATIVE_KINDS, negative_scores.T, strict=True):
        columns.append(f"{kind}: mean {kind_scores.mean():.2f}, AUROC {compute_auroc(scores, kind_scores):.2f}")
    print(f"{run_directory}: {' | '.join(columns)}")


def print_score_bins(measurements: Measurements) -> None:
    """Print the fraction of each kind of expression in each score bin, and the mIoU of the true expressions in it."""
    true_bins = np.digitize(measurements.scores, SCORE_BIN_EDGES[1:-1])
    negative_bins = np.digitize(measurements.negative_scores, SCORE_BIN_EDGES[1:-1])
    print("score", "true expressions", "their mIoU", *NEGATIVE_KINDS, sep=" | ")
    for bin_index, (low, high) in enumerate(itertools.pairwise(SCORE_BIN_EDGES)):
        in_bin = true_bins == bin_index
        columns = [f"{low} to {high}", f"{in_bin.mean():.1%}", f"{measurements.ious[in_bin].mean():.2f}"]
        columns += [f"{fraction:.0%}" for fraction in (negative_bins == bin_index).mean(axis=0)]
        print(*columns, sep=" | ")


def main() -> None:
    """Print a summary of each run on the command line, then the table of all of them pooled."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", help="run directories or model directories")
    measurements = []
    for run_directory in parser.parse_args().runs:
        measurements.append(measure_scores(run_directory))
        print_run_summary(run_directory, measurements[-1])
    print_score_bins(Measurements(*(np.concatenate(arrays) for arrays in zip(*measurements, strict=True))))


if __name__ == "__main__":
    main()
