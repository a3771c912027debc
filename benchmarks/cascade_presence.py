"""Measure a model's rejection of absent expressions and its instances of plurals, on a split in the `refer` layout.

python benchmarks/cascade_presence.py refer/refcoco IMAGES [--model MODEL] [--split val]

An absent expression is borrowed from another image of the split, and describes a category that this image lacks.
"""

import argparse
import collections
import json
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment
from tqdm import tqdm

import refseg_jax
from refseg_jax.io.images import open_image
from refseg_jax.io.pickle_file import load_pickle
from refseg_jax.models.cascade.answers import choose_candidate
from refseg_jax.models.cascade.inflection import pluralize_name
from refseg_jax.runtime.process import set_up_process
from refseg_jax.structures.boxes import compute_iou, xywh_to_xyxy
from refseg_jax.structures.prediction import Prediction
from refseg_jax.structures.requests import Request, SegmentOptions

BORROWED_PER_IMAGE = 4  # of each of the two kinds
TRUE, NAMING, BORROWED = "true", "absent, with the category's name", "absent, in any words"
GROUP_TEMPLATES = ("all the {plural}", "{name}")


class Query(NamedTuple):
    """An expression, and the boxes that it is scored against."""

    kind: str
    text: str
    referred_boxes: np.ndarray = np.zeros((0, 4))  # [n, 4]: the targets that have an expression
    category_boxes: np.ndarray = np.zeros((0, 4))  # [m, 4]: all annotated objects of the category


def make_requests(args: argparse.Namespace) -> Iterator[Request[list[Query]]]:
    """Yield a request for each image of the split, with its queries as the metadata."""
    content = json.loads((args.annotations / "instances.json").read_bytes())
    names = {category["id"]: category["name"] for category in content["categories"]}
    filenames = {image["id"]: image["file_name"] for image in content["images"]}
    categories = {annotation["id"]: names[annotation["category_id"]] for annotation in content["annotations"]}
    boxes: dict[int, dict[str, dict[int, np.ndarray]]] = collections.defaultdict(lambda: collections.defaultdict(dict))
    for annotation in content["annotations"]:
        box = xywh_to_xyxy(np.array(annotation["bbox"], float))
        boxes[annotation["image_id"]][categories[annotation["id"]]][annotation["id"]] = box

    refs_path = min(args.annotations.glob("refs(*).p"))
    sentences: dict[int, list] = collections.defaultdict(list)
    for ref in load_pickle(refs_path.read_bytes(), refs_path):
        if ref["split"] == args.split:
            sentences[ref["image_id"]] += [(sentence["sent"], ref["ann_id"]) for sentence in ref["sentences"]]
    phrases = [(text, categories[target]) for group in sentences.values() for text, target in group]

    for image_id, image_sentences in tqdm(sorted(sentences.items()), leave=False, disable=None):
        objects, rng = boxes[image_id], random.Random(image_id)
        queries = [Query(TRUE, text, objects[categories[target]][target][None]) for text, target in image_sentences]
        absent_phrases = [(text, name) for text, name in phrases if name not in objects]
        naming_phrases = [(text, name) for text, name in absent_phrases if f" {name} " in f" {text} "]
        for kind, pool in ((NAMING, naming_phrases), (BORROWED, absent_phrases)):
            queries += [Query(kind, text) for text, _ in rng.sample(pool, min(BORROWED_PER_IMAGE, len(pool)))]
        referred_ids = {target for _, target in image_sentences}
        for name in sorted({categories[target] for target in referred_ids}):
            referred_boxes = np.array([box for target, box in objects[name].items() if target in referred_ids])
            for template in GROUP_TEMPLATES:
                text = template.format(name=name, plural=pluralize_name(name))
                queries.append(Query(template, text, referred_boxes, np.array(list(objects[name].values()))))
        yield Request(open_image(args.images / filenames[image_id]), [query.text for query in queries], queries)


def count_matches(prediction: Prediction, target_boxes: np.ndarray) -> int:
    """Return the largest number of one-to-one pairs of an instance and a target box with an IoU of at least 0.5."""
    boxes = np.reshape([instance.box for instance in prediction.instances], (-1, 4))
    is_match = compute_iou(boxes[:, None], target_boxes) >= 0.5
    return int(is_match[linear_sum_assignment(is_match, maximize=True)].sum())


def print_metrics(results: dict[str, list[tuple[Query, Any]]]) -> None:
    """Print the metrics of the queries and their predictions, which are grouped by kind."""
    for kind in (TRUE, NAMING, BORROWED):
        found_rate = np.mean([prediction.found for _, prediction in results[kind]])
        print(f"{kind} ({len(results[kind])}): accepted {found_rate:.3f}, rejected {1 - found_rate:.3f}")
    boxes = np.array([(prediction.box, choose_candidate(prediction.candidates)[0]) for _, prediction in results[TRUE]])
    targets = np.array([query.referred_boxes for query, _ in results[TRUE]])
    complete, rankers = (compute_iou(boxes, targets) >= 0.5).mean(0)
    print(f"box P@0.5 of the true ones: {complete:.3f}, and {rankers:.3f} for the rankers' box without rejection")

    for template in GROUP_TEMPLATES:
        counts = [
            (
                count_matches(prediction, query.referred_boxes),
                len(query.referred_boxes),
                count_matches(prediction, query.category_boxes),
                len(query.category_boxes),
                len(prediction.instances),
            )
            for query, prediction in results[template]
        ]
        referred_matches, referred_count, matches, object_count, instance_count = np.sum(counts, axis=0)
        print(
            f"{template!r} ({len(counts)}): finds {referred_matches / referred_count:.3f} of {referred_count} referred "
            f"objects and {matches / object_count:.3f} of all {object_count}; precision {matches / instance_count:.3f}"
        )

    pairs = [(prediction.presence, kind == TRUE) for kind in (TRUE, NAMING) for _, prediction in results[kind]]
    presences, is_present = np.array(pairs, float).T
    bins = np.minimum(presences * 5, 4).astype(int)
    for index in np.unique(bins):
        selected = bins == index
        mean, fraction = presences[selected].mean(), is_present[selected].mean()
        print(f"presence near {mean:.2f} ({selected.sum()}): {fraction:.2f} are present")


def evaluate_model(args: argparse.Namespace) -> None:
    """Predict the boxes of every query, and print the metrics."""
    segmenter, results = refseg_jax.load(args.model).segmenter, collections.defaultdict(list)
    for response in segmenter.segment(make_requests(args), SegmentOptions(needs_masks=False)):
        for query, prediction in zip(response.metadata, response.predictions, strict=True):
            results[query.kind].append((query, prediction))
    print_metrics(results)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path, help="the directory of instances.json and refs(*).p")
    parser.add_argument("images", type=Path, help="the directory of the images")
    parser.add_argument("--model", default="cascade-base", help="a cascade model (default: cascade-base)")
    parser.add_argument("--split", default="val", help="the split of the expressions (default: val)")
    set_up_process()
    evaluate_model(parser.parse_args())
