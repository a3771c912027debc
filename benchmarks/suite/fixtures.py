"""The models and datasets that the cases run. Each is generated on first use, without a download."""

import contextlib
import functools
import io
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import filelock
import numpy as np
import skimage.data
from PIL import Image
from refseg_jax.data_prep.cli import main as prepare_dataset
from tokenizers import Tokenizer, models

from refseg_jax import open_dataset
from refseg_jax.data.dataset import Dataset
from refseg_jax.data.tokenization import build_word_tokenizer
from refseg_jax.models.polyformer.config import PolyFormerConfig
from refseg_jax.models.registry import build_processor

from .model_configs import make_model_config
from .processes import CPU_ONLY, call_in_subprocess
from .workload import EXPRESSION, OUTPUT_TOKEN_COUNT, Workload

IMAGE_SIZE = 640, 480  # the most common size in COCO
WORDS = EXPRESSION.split()

type LengthSampler = Callable[[], tuple[int, int]]  # returns the word count and the vertex count of an example


def make_tokenizer() -> Tokenizer:
    """Return a tokenizer with one token per word, known or not, as BERT's has for nearly all of RefCOCO's words."""
    tokenizer = build_word_tokenizer([build_processor(PolyFormerConfig()).format_prompt(EXPRESSION)])
    # Training treats a WordPiece vocabulary as pretrained, and keeps it fixed.
    tokenizer.model = models.WordPiece(tokenizer.get_vocab(), unk_token="[UNK]")
    return tokenizer


def make_jpeg() -> bytes:
    """Return the JPEG file that the cases with a single image read."""
    buffer = io.BytesIO()
    Image.fromarray(skimage.data.coffee()).resize(IMAGE_SIZE).save(buffer, "JPEG", quality=92)
    return buffer.getvalue()


def get_model_directory(workload: Workload, preset: str) -> Path:
    """Return the directory of the model of `preset` with random weights."""

    def write_model(directory: Path) -> None:
        if preset == "cascade_base":
            call_in_subprocess(
                "suite.random_cascade:write_random_cascade", workload.is_tiny, directory, environment=CPU_ONLY
            )
        else:
            config = make_model_config(preset, workload.is_tiny)
            call_in_subprocess("suite.random_models:write_random_model", config, directory, environment=CPU_ONLY)

    return _generate_once(workload.directory / (f"{preset}_tiny" if workload.is_tiny else preset), write_model)


def get_uniform_dataset(workload: Workload, image_count: int, expressions_per_image: int) -> Dataset:
    """Return a dataset in which every expression has 9 words, and every target `OUTPUT_TOKEN_COUNT` tokens."""
    lengths = len(WORDS), OUTPUT_TOKEN_COUNT - 3  # the other tokens are the box's two corners and the end token
    return _get_dataset(workload, "uniform", image_count, expressions_per_image, lambda: lengths)


def get_realistic_dataset(workload: Workload) -> Dataset:
    """Return `workload.data`, or else a generated dataset that resembles RefCOCO.

    The generated lengths have RefCOCO's medians and 90th percentiles: 3 and 6 words, 33 and 82 vertices.
    """
    rng = np.random.default_rng(0)

    def sample_lengths() -> tuple[int, int]:
        return max(1, round(rng.lognormal(1.1, 0.55))), max(3, round(rng.lognormal(3.5, 0.7)))

    return open_dataset(workload.data) if workload.data else _get_dataset(workload, "realistic", 48, 7, sample_lengths)


def _generate_once(directory: Path, write_directory: Callable[[Path], None]) -> Path:
    with filelock.FileLock(f"{directory}.lock"):  # cases run in parallel
        if not directory.exists():
            write_directory(directory)
    return directory


def _get_dataset(
    workload: Workload, kind: str, image_count: int, expressions_per_image: int, sample_lengths: LengthSampler
) -> Dataset:
    def write_dataset(directory: Path) -> None:
        images: list[dict] = []
        annotations: list[dict] = []
        with tempfile.TemporaryDirectory(dir=workload.directory) as source, contextlib.redirect_stdout(io.StringIO()):
            for image_id in range(image_count):
                # The comment gives repeated images distinct content hashes.
                _load_image(workload, image_id).save(Path(source, f"{image_id}.jpg"), quality=92, comment=str(image_id))
                images.append({"id": image_id, "file_name": f"{image_id}.jpg"})
                for object_index in range(expressions_per_image):
                    annotation = _make_annotation(object_index, *sample_lengths())
                    annotations.append({"id": len(annotations), "image_id": image_id, **annotation})
            labels_path = Path(source, "labels.json")
            labels_path.write_text(json.dumps({"images": images, "annotations": annotations}))
            prepare_dataset(["coco", str(labels_path), str(directory), "--val-fraction", "0"])

    name = f"{kind}_{image_count}_{expressions_per_image}" + (f"_{workload.data.name}" if workload.data else "")
    return open_dataset(_generate_once(workload.directory / name, write_dataset))


def _make_annotation(object_index: int, word_count: int, vertex_count: int) -> dict[str, list]:
    """Return the COCO fields of an ellipse. Objects with one expression are one answer, so the word order varies."""
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    ring = (0.4 + 0.03 * object_index + 0.3 * np.stack([np.cos(angles), np.sin(angles)], axis=1)) * IMAGE_SIZE
    expression = " ".join(np.resize(np.roll(WORDS, object_index), word_count))
    return {"segmentation": [ring.ravel().tolist()], "expressions": [expression]}


def _load_image(workload: Workload, index: int) -> Image.Image:
    """Return an image of `workload.data`, or else a random crop of a sample image, at `IMAGE_SIZE`."""
    if workload.data:
        dataset = open_dataset(workload.data)
        return dataset.read_record(index % dataset.record_count).open_image().resize(IMAGE_SIZE)
    samples = _load_sample_images()
    image = samples[index % len(samples)]
    crop = (np.random.default_rng(index).uniform([0, 0, 0.7, 0.7], [0.3, 0.3, 1, 1]) * (image.size * 2)).tolist()
    return image.resize(IMAGE_SIZE, Image.Resampling.BILINEAR, tuple(crop))


@functools.cache
def _load_sample_images() -> list[Image.Image]:
    return [Image.fromarray(getattr(skimage.data, name)()) for name in ("astronaut", "chelsea", "coffee", "rocket")]
