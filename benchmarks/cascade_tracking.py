"""Compare cascade's tracking with frame-by-frame prediction, on Ref-DAVIS17 or on generated clips with distractors.

python benchmarks/cascade_tracking.py davis data/davis
python benchmarks/cascade_tracking.py clips instances.json IMAGES [--clips 6] [--seed 0]

A generated clip has two or three copies of one COCO object, which pass each other in front of a photograph of another
scene. In every third clip the leftmost copy leaves the frame.
"""

import argparse
import collections
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageOps

import refseg_jax
from refseg_jax.evaluation.metrics.davis import compute_video_metrics, format_video_metrics
from refseg_jax.inference.segmenter import Segmenter
from refseg_jax.io.images import open_image
from refseg_jax.runtime.process import set_up_process
from refseg_jax.structures.boxes import compute_area, compute_iou
from refseg_jax.structures.requests import Request, SegmentOptions

MODES = {"frame by frame": False, "tracking": True}
FRAME_SIZE, FRAME_COUNT, OBJECT_SIZE = (640, 480), 14, 170
CATEGORIES = {"dog", "cat", "horse", "cow", "sheep", "zebra", "elephant", "bear", "bird", "bus", "teddy bear"}


class GeneratedClip(NamedTuple):
    """A clip, with the boxes [frames, objects, 4] of its objects, clipped to the frame."""

    frames: list[Image.Image]
    boxes: np.ndarray
    category: str


def evaluate_davis(segmenter: Segmenter, args: argparse.Namespace) -> None:
    """Print J and F on the `val` split of a dataset that `refseg-prep davis` wrote."""
    dataset = refseg_jax.open_dataset(args.dataset, "val")
    for mode, track in MODES.items():
        ids, predictions = [], []
        records = map(dataset.read_examples, range(dataset.record_count))
        for _, frames in itertools.groupby(records, lambda examples: examples[0].id.partition("/")[0]):
            requests = (
                Request(examples[0].record.open_image(), [example.expression for example in examples], examples)
                for examples in frames
            )
            for response in segmenter.segment(requests, SegmentOptions(track=track)):
                ids += [example.id for example in response.metadata]
                predictions += response.predictions
        print(f"{mode}: {format_video_metrics(compute_video_metrics(dataset, ids, predictions))}")


def cut_out_object(image: Image.Image, annotation: dict[str, Any]) -> Image.Image:
    """Return the object of a COCO `annotation` in `image` as RGBA, with a longer side of `OBJECT_SIZE`."""
    alpha = Image.new("L", image.size)
    ImageDraw.Draw(alpha).polygon(annotation["segmentation"][0], fill=255)
    cutout = Image.merge("RGBA", [*image.split(), alpha]).crop(alpha.getbbox())
    return ImageOps.contain(cutout, (OBJECT_SIZE, OBJECT_SIZE))


def generate_clips(args: argparse.Namespace) -> Iterator[GeneratedClip]:
    """Yield `args.clips` clips, which are determined by `args.seed`."""
    content, rng = json.loads(args.annotations.read_bytes()), np.random.default_rng(args.seed)
    names = {category["id"]: category["name"] for category in content["categories"]}
    paths = {image["id"]: args.images / image["file_name"] for image in content["images"]}
    annotations = [item for item in content["annotations"] if names[item["category_id"]] in CATEGORIES]
    background_ids = sorted(paths.keys() - {item["image_id"] for item in annotations})
    annotations = [
        item
        for item in annotations
        if not item["iscrowd"] and len(item["segmentation"]) == 1 and min(item["bbox"][2:]) >= OBJECT_SIZE
    ]
    for clip_index in range(args.clips):
        annotation = annotations[rng.integers(len(annotations))]
        cutout = cut_out_object(open_image(paths[annotation["image_id"]]), annotation)
        background = open_image(paths[rng.choice(background_ids)]).resize(FRAME_SIZE).filter(ImageFilter.BoxBlur(2))
        object_count = 2 + clip_index % 2
        starts = np.array([(0.16, 0.24), (0.84, 0.5), (0.5, 0.78)][:object_count])
        ends = np.array([(1.4 if clip_index % 3 == 2 else 0.84, 0.26), (0.16, 0.5), (0.6, 0.78)][:object_count])
        frames, boxes = [], []
        for time in np.linspace(0, 1, FRAME_COUNT):
            frame = background.copy()
            for centre in (starts + time * (ends - starts) + rng.normal(0, 0.004, starts.shape)) * FRAME_SIZE:
                sprite = cutout.rotate(rng.normal(0, 3), Image.Resampling.BILINEAR, expand=True)
                sprite = sprite.crop(sprite.getbbox())
                corner = (centre - np.divide(sprite.size, 2)).astype(int)
                frame.paste(sprite, tuple(corner), sprite)
                boxes.append(np.clip([*corner, *(corner + sprite.size)], 0, FRAME_SIZE * 2))
            frames.append(frame)
        yield GeneratedClip(frames, np.reshape(boxes, (FRAME_COUNT, -1, 4)), names[annotation["category_id"]])


def count_events(predictions: list[Any], boxes: np.ndarray) -> collections.Counter[str]:
    """Count the switches between the objects of `boxes` [frames, objects, 4], and the frames on the first object."""
    ious = compute_iou(np.array([prediction.box for prediction in predictions])[:, None], boxes)
    object_indices = np.where(ious.max(1) >= 0.5, ious.argmax(1), -1)
    matched_indices = object_indices[object_indices >= 0]
    if not matched_indices.size:
        return collections.Counter({"expressions that are never on an object": 1})
    is_visible = compute_area(boxes[:, matched_indices[0]]) > 0
    is_found = np.array([prediction.found for prediction in predictions])
    counts = {
        "switches": np.count_nonzero(np.diff(matched_indices)),
        "frames with the first object in view": is_visible.sum(),
        "of which on it": (object_indices == matched_indices[0]).sum(),
        "frames with it out of view": (~is_visible).sum(),
        "of which not found": (~is_visible & ~is_found).sum(),
    }
    return collections.Counter({name: int(count) for name, count in counts.items()})


def evaluate_clips(segmenter: Segmenter, args: argparse.Namespace) -> None:
    """Print the counts of `count_events`, summed over two expressions for each generated clip."""
    totals = {mode: collections.Counter[str]() for mode in MODES}
    for clip in generate_clips(args):
        expressions = [f"the {clip.category}", f"the {clip.category} on the left"]
        for mode, track in MODES.items():
            requests = (Request(frame, expressions, None) for frame in clip.frames)
            responses = list(segmenter.segment(requests, SegmentOptions(needs_masks=False, track=track)))
            for predictions in zip(*(response.predictions for response in responses), strict=True):
                totals[mode].update(count_events(list(predictions), clip.boxes))
    for mode, counts in totals.items():
        print(f"{mode}: {', '.join(f'{name} {count}' for name, count in counts.items())}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="cascade-base", help="a cascade model (default: cascade-base)")
    commands = parser.add_subparsers(required=True)
    davis_parser = commands.add_parser("davis", help="J&F on Ref-DAVIS17")
    davis_parser.add_argument("dataset", type=Path, help="the output of `refseg-prep davis`")
    davis_parser.set_defaults(evaluate=evaluate_davis)
    clips_parser = commands.add_parser("clips", help="switches between distractors on generated clips")
    clips_parser.add_argument("annotations", type=Path, help="COCO JSON with polygons")
    clips_parser.add_argument("images", type=Path, help="the directory of its images")
    clips_parser.add_argument("--clips", type=int, default=6, help="the number of clips (default: 6)")
    clips_parser.add_argument("--seed", type=int, default=0, help="selects the objects and backgrounds (default: 0)")
    clips_parser.set_defaults(evaluate=evaluate_clips)
    arguments = parser.parse_args()
    set_up_process()
    arguments.evaluate(refseg_jax.load(arguments.model).segmenter, arguments)
