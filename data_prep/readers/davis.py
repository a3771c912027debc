"""The reader for Ref-DAVIS17: the videos of DAVIS 2017, with four sets of expressions.

Each frame is a record. `evaluation/metrics/davis.py` depends on the order of the objects in an evaluation record.
"""

import functools
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from refseg_jax.data.records import AnnotatedObject, Expression, Record
from refseg_jax.errors import UserError, add_error_context
from refseg_jax.io.images import open_image_header, wrap_image_errors
from refseg_jax.structures import masks

from ..annotations.builder import AnnotationBuilder
from ..annotations.images import SourceImage, read_source_image
from ..annotations.mask_files import IGNORE_LABEL
from ..annotations.records import build_record
from ..annotations.texts import parse_text
from ..issues import IssueLog
from ..writer.jobs import Job, JobSource
from .paths import list_files, read_text_file

ANNOTATORS = ("annot1", "annot1_full_video", "annot2", "annot2_full_video")
VIDEO_NAME_CORRECTIONS = {"clasic-car": "classic-car", "dog-scale": "dogs-scale", "motor-bike": "motorbike"}
LINE_PATTERN = re.compile(r"([\w.-]+) (\d+) (.+)")  # video, object id, expression
QUOTES = '"“”\x93\x94'  # the last two are Windows' curly quotes, decoded as Latin-1

Descriptions = dict[str, dict[int, str]]  # one annotator's expressions, by video name and object id


class _Video(NamedTuple):
    name: str
    expressions: list[tuple[int, str, str]]  # object id, annotator, text
    described_directory: Path  # holds the masks whose object ids the expressions use
    scored_directory: Path  # holds the masks that J and F are measured against
    scored_object_ids: list[int]


def read_davis(source: Path, issues: IssueLog) -> JobSource:
    """Return a job for each frame. `source` is the directory `DAVIS` or its parent.

    `davis_text_annotations` must be inside `DAVIS` or next to it.
    """
    root = _select_existing([source / "DAVIS" / "JPEGImages", source / "JPEGImages"])[0].parent
    text_parents = (source, root, root.resolve().parent)
    text_directory = _select_existing([parent / "davis_text_annotations" for parent in text_parents])[0]
    mask_roots = _select_existing([root / "Annotations" / "480p", root / "Annotations_unsupervised" / "480p"])
    split_lists = _select_existing([root / "ImageSets" / "2017" / f"{split}.txt" for split in ("train", "val")])
    videos = [(path.stem, name) for path in split_lists for name in dict.fromkeys(read_text_file(path).split())]
    text_paths = _select_existing([text_directory / f"Davis17_{annotator}.txt" for annotator in ANNOTATORS])
    descriptions = {path: _read_descriptions(path) for path in text_paths}

    described_names = set[str]().union(*descriptions.values())
    for name in sorted(described_names - {name.lower() for _, name in videos}):
        issues.add_issue("dropped: the expressions of a video that no split lists", name)

    jobs = []
    for split, name in videos:
        with issues.skip_invalid():
            frame_directory = root / "JPEGImages" / "480p" / name
            frame_paths = [] if "/" in name else list_files(frame_directory, ".jpg")
            if not frame_paths:
                raise UserError(f"{frame_directory} is not a video directory with .jpg frames")
            video = _read_video(name, frame_paths, mask_roots, descriptions, issues)
            load_record = _load_training_record if split == "train" else _load_evaluation_record
            jobs += [Job(split, functools.partial(load_record, video, path)) for path in frame_paths]
    return JobSource(jobs, len(jobs), source_name="davis")


def _select_existing(paths: Sequence[Path]) -> list[Path]:
    existing_paths = [path for path in paths if path.exists()]
    if not existing_paths:
        raise UserError(f"{paths[0]} does not exist: docs/guides/ref-davis.md shows the layout of Ref-DAVIS17")
    return existing_paths


def _read_descriptions(path: Path) -> Descriptions:
    # The second annotator's files were published in Latin-1.
    content = path.read_text("latin-1") if "annot2" in path.name else read_text_file(path)
    descriptions: Descriptions = {}
    for line_number, line in enumerate(io.StringIO(content, newline=None), 1):
        if not line.strip():
            continue
        with add_error_context(f"{path}, line {line_number}"):
            match = LINE_PATTERN.fullmatch(" ".join(line.split()))
            text = parse_text(match[3].strip(QUOTES)) if match else ""
            if not match or not text:
                raise UserError(f'expected a video, an object id and an "expression", got {line.strip()!r:.80}')
            video_name = VIDEO_NAME_CORRECTIONS.get(match[1].lower(), match[1].lower())
            object_id = int(match[2])
            if descriptions.setdefault(video_name, {}).setdefault(object_id, text) != text:
                raise UserError(f"object {object_id} of {video_name} has another expression above: remove one")
    return descriptions


def _read_video(
    name: str,
    frame_paths: Sequence[Path],
    mask_roots: Sequence[Path],
    descriptions: dict[Path, Descriptions],
    issues: IssueLog,
) -> _Video:
    expressions = []
    for path, videos in descriptions.items():
        if name.lower() not in videos:
            raise UserError(f"{path} has no expression for the video {name}")
        annotator = path.stem.removeprefix("Davis17_")
        expressions += [(object_id, annotator, text) for object_id, text in videos[name.lower()].items()]

    described_directory, scored_directory = mask_roots[0] / name, mask_roots[-1] / name
    described_ids = {object_id for object_id, _, _ in expressions}
    object_ids = _find_object_ids(described_directory, frame_paths, described_ids)
    if mask_roots[0].parent.name != "Annotations" and object_ids != described_ids:
        raise UserError(
            f"{described_directory} has other objects than the expressions describe: also unpack "
            "DAVIS-2017-trainval-480p.zip, whose Annotations they were written for"
        )
    if missing_ids := described_ids - object_ids:
        raise UserError(
            f"object {min(missing_ids)} of {name} has an expression, but is in no mask of {described_directory}"
        )
    for path, videos in descriptions.items():
        for object_id in sorted(object_ids - videos[name.lower()].keys()):
            issues.add_issue("kept: an object that an annotator did not describe", f"{path.name}: {name} {object_id}")
    if scored_directory != described_directory:
        object_ids = _find_object_ids(scored_directory, frame_paths, set())
    return _Video(name, sorted(expressions), described_directory, scored_directory, sorted(object_ids))


def _find_object_ids(mask_directory: Path, frame_paths: Sequence[Path], expected_ids: set[int]) -> set[int]:
    """Return the object ids of the frames up to the one that completes `expected_ids`. In DAVIS, that is the first."""
    object_ids = set[int]()
    for frame_path in frame_paths:
        object_ids.update(_list_object_ids(_read_label_map(mask_directory, frame_path)))
        if object_ids and object_ids >= expected_ids:
            break
    if not object_ids:
        raise UserError(f"the masks in {mask_directory} are all empty")
    return object_ids


def _list_object_ids(label_map: np.ndarray) -> list[int]:
    return [object_id for object_id in np.unique(label_map).tolist() if object_id not in (0, IGNORE_LABEL)]


def _read_label_map(mask_directory: Path, frame_path: Path) -> np.ndarray:
    """Return uint8 [height, width]: each pixel's object id, 0 or `IGNORE_LABEL`."""
    path = mask_directory / f"{frame_path.stem}.png"
    with wrap_image_errors(path), open_image_header(path) as image:
        mode = image.mode
        label_map = np.asarray(image if mode == "P" else image.convert("L"))
    if mode not in ("P", "L", "LA", "1"):
        raise UserError(f"{path} was converted to {mode}, and has lost its object ids: use the palette PNG")
    if mode != "P" and ((label_map == 0) | (label_map == 255)).all():  # DAVIS 2016 has one object per video
        return label_map // 255
    return label_map


def _load_training_record(video: _Video, frame_path: Path, issues: IssueLog) -> Record | None:
    """Return a record with only the visible objects. That would inflate J and F, so the metric ignores these ids."""
    image, [label_map] = _read_frame(video, frame_path, [video.described_directory])
    builder = image.make_builder(issues)
    object_ids = _list_object_ids(label_map)
    objects = [_build_target(builder, label_map == object_id) for object_id in object_ids]
    expressions = _make_expressions("davis-train", video, frame_path, object_ids)
    return build_record(image, f"{video.name}/{frame_path.name}", objects, expressions, issues)


def _load_evaluation_record(video: _Video, frame_path: Path, issues: IssueLog) -> Record | None:
    """Return a record with every expression, whether or not its object is visible.

    Its objects are the described ones, then the scored ones, then the ignored pixels.
    """
    mask_directories = [video.described_directory, video.scored_directory]
    image, [described_map, scored_map] = _read_frame(video, frame_path, mask_directories)
    builder = image.make_builder(issues)
    object_ids = sorted({object_id for object_id, _, _ in video.expressions})
    objects = [_build_target(builder, described_map == object_id) for object_id in object_ids]
    objects += [_build_mask_object(scored_map == object_id) for object_id in [*video.scored_object_ids, IGNORE_LABEL]]
    expressions = _make_expressions("davis", video, frame_path, object_ids)
    return build_record(image, f"{video.name}/{frame_path.name}", objects, expressions, issues)


def _read_frame(
    video: _Video, frame_path: Path, mask_directories: Sequence[Path]
) -> tuple[SourceImage, list[np.ndarray]]:
    """Return the frame's image, and its label map from each of `mask_directories`."""
    image = read_source_image(frame_path, ids=[f"davis:{video.name}/{frame_path.stem}"])
    label_maps = {directory: _read_label_map(directory, frame_path) for directory in set(mask_directories)}
    for directory, label_map in label_maps.items():
        with add_error_context(directory / f"{frame_path.stem}.png"):
            image.make_builder(IssueLog()).check_mask_size(*label_map.shape)
    return image, [label_maps[directory] for directory in mask_directories]


def _make_expressions(id_prefix: str, video: _Video, frame_path: Path, object_ids: list[int]) -> list[Expression]:
    frame_id = f"{id_prefix}:{video.name}/{frame_path.stem}"
    return [
        Expression(f"{frame_id}/{object_id}/{annotator}", text, (object_ids.index(object_id),))
        for object_id, annotator, text in video.expressions
        if object_id in object_ids
    ]


def _build_target(builder: AnnotationBuilder, mask: np.ndarray) -> AnnotatedObject:
    target = builder.build_from_mask(masks.encode(mask)) if mask.any() else None
    return target or _build_mask_object(mask)


def _build_mask_object(mask: np.ndarray) -> AnnotatedObject:
    """Return an object without polygons, whose `mask` may be empty."""
    rle = masks.encode(mask)
    return AnnotatedObject(masks.compute_bounding_box(rle), rle)
