"""Measure the gain from vertex refinement on real images: python benchmarks/refinement.py instances.json DIRECTORY

Trains `polyformer_small` on 80% of the images, then trains a refiner with everything else frozen. Both models segment
the ground-truth boxes of the other 20%. Further arguments, such as --config.model.refinement.stages=3, are passed to
the refiner's run.
"""

import argparse
import collections
import json
from pathlib import Path

import numpy as np
from refseg_jax.data_prep.cli import main as prepare_dataset

import refseg_jax
from refseg_jax.data.dataset import Dataset
from refseg_jax.main import main as run_training
from refseg_jax.structures import boxes

MIN_OBJECT_AREA = 1000  # in pixels


def prepare_instances(annotations_path: Path, dataset_directory: Path) -> None:
    """Convert the COCO file `annotations_path` to a dataset in which every sufficiently large object is a target.

    An object's expression is its category and a number, because objects with the same expression would be merged.
    """
    content = json.loads(annotations_path.read_text())
    category_names = {category["id"]: category["name"] for category in content["categories"]}
    content["annotations"] = [
        annotation
        for annotation in content["annotations"]
        if not annotation["iscrowd"] and annotation["area"] >= MIN_OBJECT_AREA
    ]
    object_counts = collections.Counter[int]()
    for annotation in content["annotations"]:
        image_id = annotation["image_id"]
        object_counts[image_id] += 1
        annotation["expressions"] = [f"{category_names[annotation['category_id']]} {object_counts[image_id]}"]
    labels_path = dataset_directory.with_suffix(".json")
    labels_path.write_text(json.dumps(content))
    options = [f"--images={annotations_path.parent / 'images'}", "--val-fraction=0.2"]
    prepare_dataset(["coco", str(labels_path), str(dataset_directory), *options])


def train_models(dataset_directory: Path, plain_run: Path, refined_run: Path, refiner_overrides: list[str]) -> None:
    """Train the model without a refiner in `plain_run`, then a refiner on top of it in `refined_run`."""
    common_arguments = [
        "--config=polyformer_small",
        f"--config.data.train={dataset_directory}:train",
        "--config.data.eval=",
        "--config.train.batch_size=16",
        "--config.train.expressions_per_image=4",
        "--config.model.recipe.max_vertices=12",  # short sequences suit a small dataset
        "--config.model.max_tokens=24",
    ]
    run_training([*common_arguments, f"--workdir={plain_run}", "--config.model.recipe.box_weight=0"])
    refiner_arguments = [
        f"--workdir={refined_run}",
        f"--config.train.init_from={plain_run}",
        "--config.model.refinement.passes=2",
        "--config.model.recipe.stage=refinement",
        "--config.train.steps=1000",
    ]
    run_training([*common_arguments, *refiner_arguments, *refiner_overrides])


def compute_ious(run_directory: Path, dataset: Dataset) -> np.ndarray:
    """Return the mask IoU [examples] of the model in `run_directory` on `dataset`, given the ground-truth boxes."""
    model = refseg_jax.load(run_directory)
    ious = []
    for record_index in range(dataset.record_count):
        examples = dataset.read_examples(record_index)
        expressions = [example.expression for example in examples]
        results = model.predict(examples[0].image, expressions, box=[example.box for example in examples])
        for result, example in zip(results, examples, strict=True):
            ious.append((result.mask & example.mask).sum() / (result.mask | example.mask).sum())
    return np.array(ious)


def main() -> None:
    """Prepare the data, train both models, and print their mIoU with that of a filled box as the baseline."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("annotations", type=Path, help="a COCO instances file, next to its `images` directory")
    parser.add_argument("directory", type=Path, help="where the dataset and both runs are written")
    args, refiner_overrides = parser.parse_known_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    dataset_directory, plain_run, refined_run = (args.directory / name for name in ("data", "plain", "refined"))
    if not dataset_directory.exists():
        prepare_instances(args.annotations, dataset_directory)
    train_models(dataset_directory, plain_run, refined_run, refiner_overrides)

    dataset = refseg_jax.open_dataset(dataset_directory, "val")
    plain_ious = 100 * compute_ious(plain_run, dataset)
    refined_ious = 100 * compute_ious(refined_run, dataset)
    box_ious = [100 * np.asarray(example.mask).sum() / boxes.compute_area(example.box) for example in dataset]
    gains = refined_ious - plain_ious
    print(
        f"{len(dataset)} objects. mIoU: filled box {np.mean(box_ious):.1f}, plain {plain_ious.mean():.1f}, "
        f"refined {refined_ious.mean():.1f}"
    )
    print(f"{np.mean(gains > 0):.0%} improve; standard error of the mean gain {gains.std() / len(gains) ** 0.5:.2f}")


if __name__ == "__main__":
    main()
