"""Creation of a dataset from unlabelled images and phrases."""

import contextlib
import functools
import hashlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

from PIL import Image

from refseg_jax.data.records import Record
from refseg_jax.data.storage.schema import MANIFEST_NAME
from refseg_jax.errors import UserError
from refseg_jax.inference.result import Result
from refseg_jax.io.images import IMAGE_SUFFIXES, open_image
from refseg_jax.io.manifests import is_manifest, read_manifest
from refseg_jax.structures.masks import Rle

from ..annotations.images import read_source_image
from ..annotations.negatives import LabelPool
from ..annotations.records import LabeledObject, build_labeled_record
from ..chunked_job import LOCK_FILE_NAME, ChunkedJob, Shard
from ..issues import SKIPPED, IssueLog
from ..readers.paths import list_files
from ..writer.dataset_writer import write_dataset
from ..writer.jobs import Job, make_user_source
from ..writer.replacement import check_output_directory
from .labelling_model import LabellingModel

IGNORED_FILE = "ignored: a file without an image suffix"
UNSEEN_PHRASE = "kept: a phrase that the model found in no image"
UNCERTAIN_PHRASE = "dropped: a phrase that the model found, but below --min-presence or --min-score"
THUMBNAIL_DIRECTORY_NAMES = {"@eaDir", "@__thumb"}  # where network drives keep small copies of each image


class AutolabelOptions(NamedTuple):
    """The settings that, with the images and the model, determine the dataset."""

    phrases: tuple[str, ...]
    min_presence: float  # a phrase that is found with a lower presence is neither a target nor absent
    min_score: float  # instances with a lower score are removed
    max_negatives: int  # the most absent expressions per image
    val_fraction: float | None  # None selects the default


class ImageLabels(TypedDict, total=False):
    """The result for one image: either its `error`, or the other keys."""

    error: str  # why the image is unreadable
    image_hash: str
    uncertain_phrases: list[str]  # found by the model, but below a threshold
    instances: list[tuple[str, list[float], str | None]]  # the phrase, the box, and the RLE counts if there is a mask


class AutolabelJob(ChunkedJob[ImageLabels]):
    """Runs a model on each image below `image_directory`, and writes the dataset `output_directory`."""

    def __init__(
        self,
        image_directory: Path,
        output_directory: Path,
        model: LabellingModel,
        options: AutolabelOptions,
        overwrite: bool,
    ) -> None:
        self._output_directory, self._model, self._options = output_directory, model, options
        self._overwrite, self._issues = overwrite, IssueLog(skip_bad=True)
        self._paths = _find_images(image_directory, self._issues)
        self._names = [path.relative_to(image_directory).as_posix() for path in self._paths]
        # Sizes instead of modification times, so that a copy of the images on another machine gives the same job.
        images = [(name, _get_file_size(path)) for name, path in zip(self._names, self._paths, strict=True)]
        self._fingerprint = _compute_fingerprint(model.fingerprint, images, tuple(options))
        chunk_name = _compute_fingerprint(
            model.fingerprint, images, options.phrases, options.min_presence, options.min_score
        )
        resolved_directory = output_directory.resolve()
        work_directory = resolved_directory.with_name(f".{resolved_directory.name}.autolabel")
        super().__init__(str(output_directory), work_directory / chunk_name, len(self._paths))

    def compute_results(self, image_indices: Sequence[int]) -> Iterator[ImageLabels]:
        """Yield the instances of all phrases in each image."""
        pending: dict[int, ImageLabels] = {}

        def read_images() -> Iterator[tuple[Image.Image, int]]:
            for index in image_indices:
                path = self._paths[index]
                try:
                    source = read_source_image(path)
                    image = open_image(source.encoded, upright=source.upright, name=str(path))
                except UserError as error:
                    pending[index] = {"error": str(error)}
                else:
                    pending[index] = {"image_hash": hashlib.sha256(source.encoded).hexdigest()}
                    yield image, index

        predictor = self._model.predictor
        outputs = predictor.predict_with_metadata(read_images(), self._options.phrases, with_attention=False)
        for index in image_indices:
            # An unreadable image has no output, so this stops at the next readable image or at the end.
            while not pending.get(index, {}).keys() & {"error", "instances"} and (output := next(outputs, None)):
                results, output_index = output
                pending[output_index].update(self._select_labels(results))
            yield pending.pop(index)

    def _select_labels(self, results: Sequence[Result]) -> ImageLabels:
        """Return the instances in one image's `results` that reach both thresholds, and the uncertain phrases."""
        options, emits_masks = self._options, self._model.predictor.capabilities.emits_masks
        labels = ImageLabels(instances=[], uncertain_phrases=[])
        for phrase, result in zip(options.phrases, results, strict=True):
            instances = [instance for instance in result.instances if instance.score >= options.min_score]
            if instances and (result.presence is None or result.presence >= options.min_presence):
                for instance in instances:
                    counts = instance.rle["counts"] if emits_masks else None
                    labels["instances"].append((phrase, instance.box.tolist(), counts))
            elif result.found:
                labels["uncertain_phrases"].append(phrase)
        return labels

    def is_stored(self) -> bool:
        """Return whether the output is this job's dataset. Any other content raises `UserError`, unless replaceable."""
        manifest_path = self._output_directory / MANIFEST_NAME
        manifest = read_manifest(manifest_path, "dataset") if is_manifest(manifest_path, "dataset") else {}
        if manifest.get("autolabel_fingerprint") == self._fingerprint:
            return True
        check_output_directory(self._output_directory, self._overwrite)
        return False

    def format_stored_message(self) -> str:
        """Return a line that says how to recompute the stored labels."""
        return f"{self.name} already has these labels; to recompute them, remove it"

    def store_results(self, results: Iterable[ImageLabels]) -> None:
        """Write the dataset, and print its summary."""
        options, issues = self._options, self._issues
        readable_images = []
        for path, name, labels in zip(self._paths, self._names, results, strict=True):
            if "error" in labels:
                issues.add_issue(SKIPPED, labels["error"])
            else:
                readable_images.append((path, name, labels, {phrase for phrase, *_ in labels["instances"]}))
        occurrences = [phrase for *_, found_phrases in readable_images for phrase in found_phrases]
        if not occurrences:
            shutil.rmtree(self.chunk_directory)
            self._remove_work_directory()
            if not readable_images:
                raise UserError(f"no image is readable: {issues.locations[SKIPPED][0]}")
            raise UserError(
                f"{self._model.name} found none of the phrases in any image: try other words or lower thresholds"
            )
        for phrase in sorted(set(options.phrases) - set(occurrences)):
            issues.add_issue(UNSEEN_PHRASE, phrase)

        pool, jobs = LabelPool([*options.phrases, *occurrences]), []
        for path, name, labels, found_phrases in readable_images:
            negatives = pool.select_negatives(
                name, [*found_phrases, *labels["uncertain_phrases"]], options.max_negatives
            )
            for phrase in labels["uncertain_phrases"]:
                issues.add_issue(UNCERTAIN_PHRASE, f"{name}: {phrase}")
            jobs.append(Job(None, functools.partial(_load_record, path, name, labels, negatives), path.name))
        source = make_user_source(jobs, options.val_fraction, issues)
        source = source._replace(
            model_labels=f"all labels by {self._model.name}", autolabel_fingerprint=self._fingerprint
        )
        print(write_dataset(source, self._output_directory, issues, overwrite=self._overwrite))

    def run_shard(self, shard: Shard) -> bool:
        """Compute the missing chunks of `shard`, and return whether the dataset is written."""
        is_stored = super().run_shard(shard)
        if is_stored:
            self._remove_work_directory()
        return is_stored

    def _remove_work_directory(self) -> None:
        """Remove the directory next to the dataset, unless it has the chunks of another job."""
        work_directory = self.chunk_directory.parent
        with contextlib.suppress(OSError):
            if [path.name for path in work_directory.iterdir()] == [LOCK_FILE_NAME]:
                (work_directory / LOCK_FILE_NAME).unlink()
            work_directory.rmdir()


def _find_images(directory: Path, issues: IssueLog) -> list[Path]:
    """Return the sorted image files at any depth below `directory`, and log its other files in `issues`."""
    image_paths = []
    for path in list_files(directory, ""):
        if not THUMBNAIL_DIRECTORY_NAMES.isdisjoint(path.relative_to(directory).parts):
            continue
        if path.suffix.lower() in IMAGE_SUFFIXES:
            image_paths.append(path)
        else:
            issues.add_issue(IGNORED_FILE, path)
    if not image_paths:
        raise UserError(f"found no images in {directory} or its subdirectories")
    return image_paths


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0  # a symbolic link may be broken


def _compute_fingerprint(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def _load_record(path: Path, name: str, labels: ImageLabels, negatives: list[str], issues: IssueLog) -> Record | None:
    image = read_source_image(path)
    if hashlib.sha256(image.encoded).hexdigest() != labels["image_hash"]:
        raise UserError(f"{path} has changed since it was labelled")
    builder = image.make_builder(issues)
    labeled_objects: list[LabeledObject] = []
    for phrase, box, counts in labels["instances"]:
        with issues.guard_annotation(f"{name}: {phrase}"):
            if counts is None:
                target = builder.build_from_box(box)
            else:
                target = builder.build_from_mask(Rle(size=[image.height, image.width], counts=counts))
            labeled_objects.append((target, [phrase]))
    return build_labeled_record(image, name, labeled_objects, issues, negatives=negatives)
