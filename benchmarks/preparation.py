"""Time `refseg-prep` on generated sources of the size of RefCOCO and of Visual Genome.

    python benchmarks/preparation.py DIRECTORY [--scale 0.05] [--only refcoco]

The prepared datasets are kept in DIRECTORY/big_refcoco and DIRECTORY/big_vg. At full size, this needs 8 GB of disk.
"""

import argparse
import contextlib
import io
import json
import pickle
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from PIL import Image

WORDS = np.array(["the", "left", "right", "man", "woman", "dog", "in", "red", "blue", "small", "on", "table", "top"])
OBJECTS_PER_IMAGE, VERTICES_PER_OBJECT, SENTENCES_PER_REF = 10, 40, 2.84  # as in RefCOCO
REGIONS_PER_IMAGE = 46.3  # as in Visual Genome


def make_jpeg(width: int, height: int, rng: np.random.Generator) -> bytes:
    """Return a JPEG of noise. At 640×480 pixels, the file is about as large as one of COCO's."""
    noise = rng.integers(0, 256, (height // 3, width // 3, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(noise).resize((width, height)).save(buffer, "JPEG", quality=78)
    return buffer.getvalue()


def add_jpeg_comment(jpeg: bytes, image_id: int) -> bytes:
    """Return `jpeg` with `image_id` in a comment segment, which gives the file a distinct content hash."""
    return jpeg[:2] + b"\xff\xfe\x00\x0c" + b"%010d" % image_id + jpeg[2:]


def make_phrases(rng: np.random.Generator) -> list[str]:
    """Return 5,000 random phrases of 1 to 8 words."""
    return [" ".join(rng.choice(WORDS, rng.integers(1, 9))) for _ in range(5000)]


def make_polygon(rng: np.random.Generator) -> np.ndarray:
    """Return a roughly circular polygon [VERTICES_PER_OBJECT, 2] inside an image of 640×480 pixels."""
    angles = np.linspace(0, 2 * np.pi, VERTICES_PER_OBJECT, endpoint=False)
    radii = rng.uniform(60, 150) * rng.uniform(0.8, 1, (VERTICES_PER_OBJECT, 1))
    center = rng.uniform(150, (490, 330))
    return (center + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1)).round(2)


def write_refcoco(root: Path, image_count: int) -> int:
    """Write `image_count` images in RefCOCO's layout under `root`, and return the number of expressions.

    On average, an image has 7.1 expressions, which refer to 2.5 of its objects.
    """
    rng = np.random.default_rng(0)
    jpeg, phrases = make_jpeg(640, 480, rng), make_phrases(rng)
    (root / "images").mkdir()
    (root / "refcoco").mkdir()
    images, annotations = [], []
    refs: list[dict] = []
    sentence_count = 0
    for image_id in range(image_count):
        (root / "images" / f"{image_id}.jpg").write_bytes(add_jpeg_comment(jpeg, image_id))
        images.append({"id": image_id, "file_name": f"{image_id}.jpg", "width": 640, "height": 480})
        split = "train" if image_id < 0.85 * image_count else "val" if image_id < 0.925 * image_count else "test"
        for object_index in range(OBJECTS_PER_IMAGE):
            annotation_id = OBJECTS_PER_IMAGE * image_id + object_index
            polygon = make_polygon(rng)
            bbox = np.concatenate([polygon.min(axis=0), np.ptp(polygon, axis=0)]).round(2).tolist()
            annotations.append(
                {"id": annotation_id, "image_id": image_id, "bbox": bbox, "segmentation": [polygon.ravel().tolist()]}
            )
            if object_index < 2 + image_id % 2:
                sentence_ids = range(sentence_count, round((len(refs) + 1) * SENTENCES_PER_REF))
                sentence_count = sentence_ids.stop
                sentences = [{"sent_id": index, "sent": phrases[index % len(phrases)]} for index in sentence_ids]
                refs.append({"ann_id": annotation_id, "image_id": image_id, "split": split, "sentences": sentences})
    (root / "refcoco" / "instances.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    (root / "refcoco" / "refs(unc).p").write_bytes(pickle.dumps(refs, protocol=2))
    return sentence_count


def write_visual_genome(root: Path, image_count: int) -> int:
    """Write `image_count` small images in Visual Genome's layout under `root`, and return the number of regions.

    Every second image has a COCO id.
    """
    rng = np.random.default_rng(0)
    jpeg, phrases = make_jpeg(96, 72, rng), make_phrases(rng)
    (root / "VG_100K").mkdir()
    images = []
    region_count = 0
    with (root / "region_descriptions.json").open("w") as file:  # written incrementally, to limit memory use
        for image_id in range(1, image_count + 1):
            (root / "VG_100K" / f"{image_id}.jpg").write_bytes(add_jpeg_comment(jpeg, image_id))
            coco_id = image_id if image_id % 2 else None
            images.append({"image_id": image_id, "width": 96, "height": 72, "coco_id": coco_id})
            regions = []
            new_region_count = round(image_id * REGIONS_PER_IMAGE) - region_count
            for x, y, width, height in rng.integers(4, 40, (new_region_count, 4)).tolist():
                phrase = phrases[region_count % len(phrases)]
                region = {"region_id": region_count, "image_id": image_id, "phrase": phrase}
                regions.append(region | {"x": x, "y": y, "width": width, "height": height})
                region_count += 1
            file.write(("[" if image_id == 1 else ",") + json.dumps({"regions": regions, "id": image_id}))
        file.write("]")
    (root / "image_data.json").write_text(json.dumps(images))
    return region_count


class Source(NamedTuple):
    """A generated source of annotations."""

    format_name: str  # the subcommand of `refseg-prep` that reads it
    write: Callable[[Path, int], int]
    image_count: int  # at full size


SOURCES = {
    "refcoco": Source("refer", write_refcoco, 20_000),
    "vg": Source("visual-genome", write_visual_genome, 108_000),
}


def measure_command(command: list[str]) -> tuple[float, float, int]:
    """Run `command`, and return its wall seconds, its CPU seconds, and the peak total RSS of its processes in bytes."""
    start_time = time.monotonic()
    start_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak_bytes = 0
    process = psutil.Popen(command, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak_bytes = max(peak_bytes, sum(member.memory_info().rss for member in [process, *process.children()]))
        time.sleep(0.1)
    if process.returncode:
        sys.exit(process.returncode)
    end_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_seconds = end_usage.ru_utime + end_usage.ru_stime - start_usage.ru_utime - start_usage.ru_stime
    return time.monotonic() - start_time, cpu_seconds, peak_bytes


def time_preparation(name: str, directory: Path, scale: float) -> None:
    """Generate `SOURCES[name]` at `scale` times its full size, prepare it in `directory`, and print the costs."""
    source = SOURCES[name]
    dataset_directory = directory / f"big_{name}"
    executable = str(Path(sys.executable).with_name("refseg-prep"))
    with tempfile.TemporaryDirectory(dir=directory) as source_directory:
        expression_count = source.write(Path(source_directory), round(source.image_count * scale))
        command = [executable, source.format_name, source_directory, str(dataset_directory), "--overwrite"]
        seconds, cpu_seconds, peak_bytes = measure_command(command)
    dataset_bytes = sum(path.stat().st_size for path in dataset_directory.rglob("*"))
    print(
        f"{name}: {expression_count:,} expressions in {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), "
        f"peak memory {peak_bytes / 1e9:.2f} GB; per expression {1000 * seconds / expression_count:.3f} ms "
        f"({1000 * cpu_seconds / expression_count:.3f} ms of CPU) and {dataset_bytes / expression_count / 1000:.2f} kB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="where the prepared datasets are written")
    parser.add_argument("--scale", type=float, default=1.0, help="a multiplier of the number of images (default: 1)")
    parser.add_argument("--only", choices=SOURCES, help="time only this source")
    args = parser.parse_args()
    args.directory.mkdir(parents=True, exist_ok=True)
    for source_name in [args.only] if args.only else SOURCES:
        time_preparation(source_name, args.directory, args.scale)
