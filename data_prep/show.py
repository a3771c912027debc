"""An HTML page of a dataset's examples and statistics, for inspecting its annotations."""

import collections
from pathlib import Path

import jinja2
import numpy as np
from PIL import Image

from refseg_jax.data.records import Example
from refseg_jax.data.storage.stored_dataset import StoredDataset, list_split_files
from refseg_jax.errors import UserError
from refseg_jax.io import files
from refseg_jax.runtime.counts import format_count
from refseg_jax.visualization.overlays import GROUND_TRUTH_COLOR, draw_overlay, encode_jpeg_data_url

from .writer.replacement import is_dataset_page
from .writer.summary import SUMMARY_FILE_NAME

TILE_IMAGE_SIZE = 640  # in pixels: twice the displayed size, for high-density screens
TEXT_SAMPLE_SIZE = 20_000
FREQUENT_TEXT_COUNT = 8


def write_page(dataset_directory: Path, output_path: Path, example_count: int, only_split: str | None = None) -> None:
    """Write a self-contained page to `output_path`, with `example_count` examples of `only_split` or of each split."""
    if output_path.exists() and output_path.read_bytes() and not is_dataset_page(output_path):
        raise UserError(f"{output_path} already exists, and `refseg-prep show` did not write it: choose another --out")
    statistics, tiles_by_split = {}, {}
    for split in [only_split] if only_split else list_split_files(dataset_directory):
        dataset = StoredDataset(dataset_directory, split)
        statistics[split] = _compute_statistics(dataset)
        original_dataset = (
            StoredDataset(dataset_directory, split, with_model_masks=False) if dataset.mask_store else None
        )
        tiles_by_split[split] = [
            _render_tile(dataset[index], _get_label_origin(dataset, original_dataset, index))
            for index in _sample_indices(dataset, example_count)
        ]
    summary_path = dataset.content_directory / SUMMARY_FILE_NAME
    template = jinja2.Template(Path(__file__).with_name("show.html.jinja").read_text("utf-8"), autoescape=True)
    page = template.render(
        name=dataset_directory.name or dataset_directory.resolve().name,
        statistics=statistics,
        tiles_by_split=tiles_by_split,
        summary=summary_path.read_text("utf-8").splitlines() if summary_path.exists() else [],
    )
    with files.write_atomically(output_path) as temporary_path:
        temporary_path.write_text(page, "utf-8", "backslashreplace")


def _sample_indices(dataset: StoredDataset, count: int) -> list[int]:
    """Return a deterministic sample of `count` example indices, from as many different images as possible."""
    rng = np.random.default_rng(0)
    record_lengths = np.diff(dataset.record_offsets)
    candidates = []  # the rank within its image, and the index
    for record_index in np.sort(rng.permutation(dataset.record_count)[:count]):
        indices = dataset.record_offsets[record_index] + rng.permutation(record_lengths[record_index])
        candidates += list(enumerate(indices))
    return sorted(int(index) for _, index in sorted(candidates)[:count])


def _compute_statistics(dataset: StoredDataset) -> dict[str, str]:
    sample = np.random.default_rng(0).choice(len(dataset), min(len(dataset), TEXT_SAMPLE_SIZE), replace=False)
    texts = [dataset.get_id_and_text(index)[1] for index in sorted(sample.tolist())]
    frequent_texts = collections.Counter(texts).most_common(FREQUENT_TEXT_COUNT)
    has_polygons = dataset.table["rings"] > 0
    is_present = dataset.target_counts > 0
    return {
        "Images": f"{dataset.record_count:,}",
        "Expressions": f"{len(dataset):,}",
        "Plural expressions": f"{(dataset.target_counts > 1).sum():,}",
        "Absent expressions": f"{(~is_present).sum():,}",
        "Box-only expressions": f"{(is_present & ~has_polygons).sum():,}",
        "Model-labelled": dataset.model_labels or "–",
        "Expressions per image*": _format_percentiles(np.diff(dataset.record_offsets)),
        "Targets*": _format_percentiles(dataset.target_counts[is_present]),
        "Words*": _format_percentiles(np.array([len(text.split()) for text in texts])),
        "Parts*": _format_percentiles(dataset.table["rings"][has_polygons]),
        "Vertices*": _format_percentiles(dataset.table["vertices"][has_polygons]),
        "Most frequent": ", ".join(f"{text:.40} ({count / len(texts):.1%})" for text, count in frequent_texts),
    }


def _format_percentiles(values: np.ndarray) -> str:
    if not len(values):
        return "–"
    return " / ".join(f"{value:,.0f}" for value in np.percentile(values, [50, 90, 100]))


def _get_label_origin(dataset: StoredDataset, original_dataset: StoredDataset | None, index: int) -> str:
    """Return which labels of the example at `index` a model made. `original_dataset` lacks the added masks."""
    if "autolabel_fingerprint" in dataset.manifest:
        return "model-labelled"
    if original_dataset and original_dataset.table["rings"][index] != dataset.table["rings"][index]:
        return "model-labelled mask"
    return ""


def _render_tile(example: Example, label_origin: str) -> dict[str, str]:
    record = example.record
    details = [example.id, f"{record.width}×{record.height}"]
    if example.label not in ("", example.expression):
        details.append(example.label)
    if len(example.targets) != 1:
        details.append(format_count(len(example.targets), "object") if example.is_present else "no target")
    if example.is_present:
        details.append(format_count(len(example.polygons), "part") if example.polygons else "box-only")
    if example.holes:
        details.append(format_count(len(example.holes), "hole"))
    if label_origin:
        details.append(label_origin)
    url = encode_jpeg_data_url(_draw_targets(example))
    return {"url": url, "expression": example.expression, "details": " · ".join(details)}


def _draw_targets(example: Example) -> Image.Image:
    """Return the resized image of `example`, with the mask of all targets and the box and polygons of each."""
    record = example.record
    rings = [ring for target in example.targets for ring in target.parts + target.holes]
    overlay = draw_overlay(record.open_image(), None, example.mask, rings, GROUND_TRUTH_COLOR, TILE_IMAGE_SIZE)
    scale = TILE_IMAGE_SIZE / max(record.width, record.height)
    for target in example.targets:
        overlay = draw_overlay(overlay, target.box * scale, None, [], GROUND_TRUTH_COLOR)
    return overlay
