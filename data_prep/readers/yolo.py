"""The reader for YOLO, which has one text file per image, with a class and a polygon or a box on each line."""

import functools
import itertools
import re
from collections.abc import Collection, Iterable
from pathlib import Path

from refseg_jax.data.records import Record
from refseg_jax.errors import UserError
from refseg_jax.io.images import IMAGE_SUFFIXES

from ..annotations.images import read_source_image
from ..annotations.negatives import LabelPool
from ..annotations.records import LabeledObject, build_labeled_record
from ..issues import IssueLog
from ..writer.jobs import Job
from .paths import canonicalize_path, find_image_by_stem, list_files, read_text_file
from .split_names import infer_split
from .yolo_lines import build_object, get_class_name, have_track_ids, read_class_labels, read_label_lines
from .yolo_metadata import lists_training_images, read_class_names, read_config, read_split_assignments

NON_LABEL_FILE_PATTERN = re.compile(
    r"(classes|labels|readme.*|license|requirements|(autosplit_)?(train|val|valid|validation|trainval|test))\.txt",
    re.IGNORECASE,
)
RUN_OUTPUT_PATTERN = re.compile(r"(^|/)runs/(detect|segment|obb|pose|track)/")  # where Ultralytics saves predictions
UNLISTED_LABELS = "ignored: a label file whose image is in no split of the data.yaml"
MISSING_LABELS = "dropped: an image without a label file; an empty one would mark it as having no object"


def read_yolo(source: Path, image_directory: Path | None, issues: IssueLog, max_negatives: int) -> list[Job]:
    """Return a job for each label file, with up to `max_negatives` classes that it lacks as absent expressions.

    `source` is the dataset's directory or its data.yaml.
    """
    if not source.exists():
        raise UserError(f"{source} does not exist")
    root, config = read_config(source)
    text_paths = list_files(root, ".txt")
    if not text_paths:
        raise UserError(f"{root} contains no .txt label file")
    text_paths = _exclude_predictions(text_paths, root, issues) or text_paths
    label_paths = [path for path in text_paths if _is_in_labels_directory(path.parent, root)] or text_paths
    matches = _match_images(label_paths, root, image_directory, issues)
    image_paths = {path: image_path for path, image_path in matches.items() if image_path}
    image_directories = sorted({path.parent for path in image_paths.values()})
    _log_unlabeled_images(image_directories, image_paths.values(), issues)

    split_lists = {path.stem: path.name for path in text_paths if path.parent == root and path not in image_paths}
    roots = [root, image_directory] if image_directory else [root]
    assignments = read_split_assignments(split_lists | config, roots, image_directories, issues)
    is_exhaustive = lists_training_images(config, roots) and "train" in assignments.values()
    split_lookup = _SplitLookup(assignments, root, is_exhaustive)
    for path, image_path in matches.items():
        if image_path is None:
            with issues.skip_invalid():
                directories = _list_image_directories(path.parent, root, image_directory)
                _check_unmatched_file(path, directories, split_lookup, issues)
    splits = {path: split_lookup.find_split(path, image_path) for path, image_path in image_paths.items()}
    if is_exhaustive:
        for path in [path for path, split in splits.items() if split is None]:
            issues.add_issue(UNLISTED_LABELS, path)
            del image_paths[path]

    label_directories = dict.fromkeys(path.parent for path in image_paths)
    class_names = {directory: read_class_names(config, directory, root) for directory in label_directories}
    negatives = _select_negatives(image_paths, class_names, max_negatives) if max_negatives else {}
    has_keypoints = "kpt_shape" in config
    is_tracked = not has_keypoints and have_track_ids(image_paths)
    jobs = []
    for label_path, image_path in image_paths.items():
        name = label_path.relative_to(root).as_posix()
        labels = class_names[label_path.parent], negatives.get(label_path, [])
        load_record = functools.partial(_load_record, label_path, image_path, name, *labels, has_keypoints, is_tracked)
        jobs.append(Job(splits[label_path], load_record, image_path.name))
    return jobs


class _SplitLookup:
    """Finds the split of an image. With `is_exhaustive`, only the `assignments` can put an image in `train`."""

    def __init__(self, assignments: dict[Path, str], root: Path, is_exhaustive: bool) -> None:
        self._assignments = assignments
        self._root = root
        self._is_exhaustive = is_exhaustive
        self._assigned_splits = set(assignments.values())
        self._assigned_parents = {path.parent for path in assignments if not path.is_dir()}
        self._canonicalize_directory = functools.cache(canonicalize_path)

    def find_split(self, label_path: Path, image_path: Path) -> str | None:
        """Return the split that is assigned to `image_path`, or else the one that the label's directories name."""
        if split := self._find_assigned_split(image_path):
            return split
        split = infer_split(label_path.relative_to(self._root).parent.parts)
        return None if self._is_exhaustive and split in self._assigned_splits else split

    def includes_directory(self, directory: Path) -> bool:
        """Return whether the images in `directory` may belong to the dataset."""
        if not self._is_exhaustive or self._canonicalize_directory(directory) in self._assigned_parents:
            return True
        return self._find_assigned_split(directory) is not None

    def _find_assigned_split(self, path: Path) -> str | None:
        canonical_path = canonicalize_path(path)
        linking_directories = map(self._canonicalize_directory, path.parents)  # a split may contain symbolic links
        for candidate in itertools.chain([canonical_path], canonical_path.parents, linking_directories):
            if candidate in self._assignments:
                return self._assignments[candidate]
        return None


def _exclude_predictions(paths: list[Path], root: Path, issues: IssueLog) -> list[Path]:
    predictions = {path for path in paths if RUN_OUTPUT_PATTERN.search(path.relative_to(root).as_posix())}
    if len(predictions) < len(paths):
        for directory in sorted({path.parent for path in predictions}):
            issues.add_issue("ignored: a directory of saved predictions", directory)
    return [path for path in paths if path not in predictions]


def _is_in_labels_directory(directory: Path, root: Path) -> bool:
    return any(part.lower() == "labels" for part in directory.relative_to(root).parts)


def _match_images(
    label_paths: list[Path], root: Path, image_directory: Path | None, issues: IssueLog
) -> dict[Path, Path | None]:
    """Return the image of each label file, or None if it has none."""
    image_paths = {}
    for path in label_paths:
        with issues.skip_invalid():
            directories = _list_image_directories(path.parent, root, image_directory)
            image_paths[path] = find_image_by_stem(path.stem, directories)
    return image_paths


def _check_unmatched_file(
    path: Path, image_directories: list[Path], split_lookup: _SplitLookup, issues: IssueLog
) -> None:
    """Raise `UserError` if `path`, which has no image in `image_directories`, contains labels of the dataset."""
    if NON_LABEL_FILE_PATTERN.fullmatch(path.name):
        return
    if not any(map(split_lookup.includes_directory, image_directories)):
        issues.add_issue(UNLISTED_LABELS, path)
    elif read_text_file(path).strip():
        raise UserError(
            f"{path}: {image_directories[0]} has no image called {path.stem}; give the image directory with --images"
        )


def _list_image_directories(label_directory: Path, root: Path, image_directory: Path | None) -> list[Path]:
    """Return the directories that may contain the images for `label_directory`, most likely first."""
    if image_directory:
        subdirectories = [part for part in label_directory.relative_to(root).parts if part.lower() != "labels"]
        mirrored = image_directory.joinpath(*subdirectories)
        return [mirrored, mirrored / "images", image_directory]
    parts = (label_directory if _is_in_labels_directory(label_directory, root) else label_directory.resolve()).parts
    label_indices = [index for index, part in enumerate(parts) if part.lower() == "labels"]
    siblings = []
    if label_indices:  # by convention, the last "labels" in the path becomes "images"
        index = label_indices[-1]
        siblings = [Path(*parts[:index], name, *parts[index + 1 :]) for name in ("images", "Images", "")]
    return [*siblings, label_directory, label_directory / "images"]


def _log_unlabeled_images(directories: list[Path], labeled_paths: Collection[Path], issues: IssueLog) -> None:
    all_paths = {path for directory in directories for path in directory.iterdir()}
    for path in sorted(all_paths.difference(labeled_paths)):
        if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."):
            issues.add_issue(MISSING_LABELS, path)


def _select_negatives(
    label_paths: Iterable[Path], class_names: dict[Path, dict[str, str]], max_count: int
) -> dict[Path, list[str]]:
    """Return up to `max_count` classes that each of `label_paths` lacks, given the `class_names` of each directory.

    The candidates are the classes that occur in files with the same class names. An unused class may not be labeled.
    """
    keys = {directory: frozenset(names.values()) for directory, names in class_names.items()}
    groups: dict[frozenset[str], dict[Path, set[str]]] = {}  # the classes in each file, by all class names
    for path in label_paths:
        if (labels := read_class_labels(path, class_names[path.parent])) is not None:
            groups.setdefault(keys[path.parent], {})[path] = labels
    negatives: dict[Path, list[str]] = {}
    for group in groups.values():
        pool = LabelPool(itertools.chain.from_iterable(group.values()))
        negatives |= {path: pool.select_negatives(path.name, labels, max_count) for path, labels in group.items()}
    return negatives


def _load_record(
    label_path: Path,
    image_path: Path,
    name: str,
    class_names: dict[str, str],
    negatives: list[str],
    has_keypoints: bool,
    is_tracked: bool,
    issues: IssueLog,
) -> Record | None:
    lines = read_label_lines(label_path)
    image = read_source_image(image_path)
    builder = image.make_builder(issues)
    labeled_objects: list[LabeledObject] = []
    for line_number, (class_field, *fields) in lines.items():
        with issues.guard_annotation(f"{label_path}: line {line_number}"):
            class_name = get_class_name(class_field, class_names)
            target = build_object(fields[:4] if has_keypoints else fields, builder, is_tracked)
            labeled_objects.append((target, [class_name]))
    return build_labeled_record(image, name, labeled_objects, issues, negatives=negatives)
