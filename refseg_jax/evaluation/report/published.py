"""The results in the PolyFormer and PCAN papers, and when an evaluation is comparable to them."""

from typing import Any, NamedTuple

from ...data.dataset import Dataset
from ...data.storage.stored_dataset import StoredDataset, list_split_files
from ..metrics.davis import get_annotators

# The size of each complete split, by benchmark and split. The rows of `PERCENTAGES` have their columns in this order.
EXPRESSION_COUNTS = {
    ("RefCOCO (UNC)", "val"): 10_834,
    ("RefCOCO (UNC)", "testA"): 5_657,
    ("RefCOCO (UNC)", "testB"): 5_095,
    ("RefCOCO+ (UNC)", "val"): 10_758,
    ("RefCOCO+ (UNC)", "testA"): 5_726,
    ("RefCOCO+ (UNC)", "testB"): 4_889,
    ("RefCOCOg (UMD)", "val"): 4_896,
    ("RefCOCOg (UMD)", "test"): 9_602,
    ("RefCOCOg (Google)", "val"): 9_536,
}
CITATIONS = {"polyformer": "the PolyFormer paper, tables 1 and 2", "native": "the PCAN paper, table 1"}
PERCENTAGES: dict[str, dict[str, dict[str, list[float]]]] = {  # by protocol, model and metric
    "polyformer": {
        "PolyFormer-B": {
            "miou": [75.96, 77.09, 73.22, 70.65, 74.51, 64.64, 69.36, 69.88],
            "oiou": [74.82, 76.64, 71.06, 67.64, 72.89, 59.33, 67.76, 69.05],
            "box_precision@0.5": [89.73, 91.73, 86.03, 83.73, 88.60, 76.38, 84.46, 84.96],
        },
        "PolyFormer-L": {
            "miou": [76.94, 78.49, 74.83, 72.15, 75.71, 66.73, 71.15, 71.17],
            "oiou": [75.96, 78.29, 73.25, 69.33, 74.56, 61.87, 69.20, 70.19],
            "box_precision@0.5": [90.38, 92.89, 87.16, 84.98, 89.77, 77.97, 85.83, 85.91],
        },
    },
    "native": {
        "PCAN, ResNet-50": {"oiou": [69.51, 71.64, 64.18, 58.25, 63.68, 48.89, 59.98, 60.80, 57.49]},
        "PCAN, Swin-B": {"oiou": [73.71, 76.26, 70.47, 64.01, 70.01, 54.81, 64.43, 65.68, 62.76]},
    },
}
# PolyFormer's table 3: J&F, J and F on the 30 validation videos of Ref-DAVIS17, over its 4 sets of expressions.
VIDEO_PERCENTAGES = {"PolyFormer-B": [60.9, 56.6, 65.2], "PolyFormer-L": [61.5, 57.2, 65.8]}


VIDEO_COUNT, ANNOTATOR_COUNT = 30, 4


class PublishedResults(NamedTuple):
    """What one paper reports on one split of a benchmark."""

    benchmark: str  # with its split, such as "RefCOCO (UNC) val"
    expression_count: int  # the number of expressions in the complete split
    citation: str
    metrics_by_model: dict[str, dict[str, float]]  # each in [0, 1]


def find_published_results(dataset: Dataset, protocol: str) -> PublishedResults | None:
    """Return the results that a paper reports for the benchmark, partition and split of `dataset` under `protocol`.

    Returns None if neither paper reports any, or if `dataset` has other labels than the benchmark.
    """
    if not isinstance(dataset, StoredDataset) or dataset.model_labels:
        return None
    key = (_identify_benchmark(dataset), dataset.split)
    if key not in EXPRESSION_COUNTS:
        return None
    column = list(EXPRESSION_COUNTS).index(key)
    metrics_by_model = {}
    for model_name, rows in PERCENTAGES[protocol].items():
        metrics = {metric: row[column] / 100 for metric, row in rows.items() if column < len(row)}
        if metrics:
            metrics_by_model[model_name] = metrics
    if not metrics_by_model:
        return None
    return PublishedResults(" ".join(key), EXPRESSION_COUNTS[key], CITATIONS[protocol], metrics_by_model)


def find_published_video_results(metrics: dict[str, Any]) -> dict[str, list[float]]:
    """Return `VIDEO_PERCENTAGES` if `metrics` covers the complete Ref-DAVIS17 benchmark, or else an empty dict."""
    is_complete = metrics.get("videos") == VIDEO_COUNT and len(get_annotators(metrics)) == ANNOTATOR_COUNT
    return VIDEO_PERCENTAGES if is_complete else {}


def _identify_benchmark(dataset: StoredDataset) -> str:
    """Return the benchmark's name with its partition, which is inferred from the stored splits, or "" if unknown."""
    splits = set(list_split_files(dataset.directory))
    match dataset.source_name:
        case "refcoco" if splits & {"testA", "testB"}:
            return "RefCOCO (UNC)"
        case "refcoco+":
            return "RefCOCO+ (UNC)"
        case "refcocog" if "test" in splits:
            return "RefCOCOg (UMD)"
        case "refcocog" if splits == {"train", "val"}:
            return "RefCOCOg (Google)"
        case _:
            return ""
