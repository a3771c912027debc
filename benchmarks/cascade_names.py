"""Query each object that is the only one of its category by the category's name, with OWL-ViT as the baseline.

python benchmarks/cascade_names.py instances.json IMAGES [--model MODEL] [--max-images N]

A name that is not found counts as a miss. The bare name gives several instances if the model sees several, and then
its first instance is scored.
"""

import argparse
import collections
import itertools
import json
from pathlib import Path

import numpy as np
from tqdm import tqdm

import refseg_jax
from refseg_jax.io.coco_fields import parse_bbox
from refseg_jax.io.images import open_image
from refseg_jax.models.cascade.segmenter import CascadeSegmenter
from refseg_jax.models.owlvit.proposals import score_proposals
from refseg_jax.runtime.process import set_up_process
from refseg_jax.structures.boxes import compute_area, compute_iou

SMALL_AREA = 0.02  # in fractions of the image


def read_unique_objects(path: Path) -> dict[str, dict[str, np.ndarray]]:
    """Return, by image file and category name, the box [4] of each object that is alone in its category."""
    content = json.loads(path.read_bytes())
    names = {category["id"]: category["name"] for category in content["categories"]}
    filenames = {image["id"]: image["file_name"] for image in content["images"]}
    groups, unique_objects = collections.defaultdict(list), collections.defaultdict[str, dict](dict)
    for annotation in content["annotations"]:
        groups[annotation["image_id"], annotation["category_id"]].append(annotation)
    for (image_id, category_id), annotations in groups.items():
        if len(annotations) == 1 and not annotations[0].get("iscrowd"):
            unique_objects[filenames[image_id]][names[category_id]] = np.array(parse_bbox(annotations[0]["bbox"]))
    return unique_objects


def compare_boxes(args: argparse.Namespace) -> None:
    """Print the box P@0.5 of `args.model` and of OWL-ViT alone, on all objects and on the small ones."""
    segmenter = refseg_jax.load(args.model).segmenter
    assert isinstance(segmenter, CascadeSegmenter)
    extractor, rows = segmenter.extractor, []
    unique_objects = sorted(read_unique_objects(args.annotations).items())
    for filename, boxes in tqdm(list(itertools.islice(unique_objects, args.max_images)), leave=False):
        image = open_image(args.images / filename)
        batch = extractor.encode_images([image])  # so both systems share one pass of the detector
        proposals = batch.images[0].proposals
        for name, pixel_box in boxes.items():
            target = pixel_box / (image.size * 2)
            detector_box = proposals.boxes[
                score_proposals(proposals, extractor.detector.embed_queries([name])).argmax()
            ]
            row = {"area": compute_area(target), "OWL-ViT's best box": compute_iou(detector_box, target) >= 0.5}
            answers = segmenter.answer_expressions(batch, [0, 0], extractor.encode_texts([name, f"the {name}"]))
            for title, answer in zip(("NAME", "the NAME"), answers, strict=True):
                is_correct = compute_iou(answer.boxes[0], target) >= 0.5
                row[f"{title!r}"] = is_correct and answer.found
                row[f"{title!r}, without rejection"] = is_correct
                row[f"{title!r} is found"] = answer.found
            rows.append(row)
    areas = np.array([row.pop("area") for row in rows])
    for title, selected in {
        "all objects": areas > 0,
        f"under {SMALL_AREA:.0%} of the image": areas < SMALL_AREA,
    }.items():
        print(f"{title} ({selected.sum()}): box P@0.5, or the fraction that is found")
        for column in rows[0]:
            print(f"  {column}: {np.array([row[column] for row in rows])[selected].mean():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path, help="COCO JSON that labels every object")
    parser.add_argument("images", type=Path, help="the directory of its images")
    parser.add_argument("--model", default="cascade-base", help="a cascade model (default: cascade-base)")
    parser.add_argument("--max-images", type=int, help="use only the first images, by file name (default: all)")
    set_up_process()
    compare_boxes(parser.parse_args())
