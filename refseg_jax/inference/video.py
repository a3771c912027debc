"""Segments every frame of a clip, and writes an overlay video, masks and JSON lines."""

import contextlib
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from PIL import Image
from tqdm import tqdm

from ..errors import UserError
from ..io import files
from ..io.file_names import FileNameAllocator, sanitize_name
from ..io.images import encode_png, mask_to_image
from ..io.video_files import Clip, open_mp4_writer
from ..structures.label_maps import MAX_LABELS
from ..visualization.video_frames import FrameAnnotation, draw_label_map, draw_video_frame
from .result import Result

if TYPE_CHECKING:
    from .predictor import Predictor

SKIPPED_FRAMES_FILENAME = "skipped_frames.json"
PROGRESS_LINE_SECONDS = 60  # the interval of the lines that replace the progress bar in a log


def segment_clip(
    predictor: Predictor,
    clip: Clip,
    expressions: Sequence[str],
    output_directory: Path,
    min_score: float = 0.0,
    *,
    track: bool = True,
) -> Path:
    """Segment `expressions` in each frame. Only two or three batches of frames are in memory at a time.

    Args:
        predictor: A model that predicts masks.
        clip: The frames, which are consumed.
        expressions: At most `MAX_LABELS` phrases.
        output_directory: Gets a new subdirectory, named after the clip, which appears atomically on success.
        min_score: A result with a lower score is empty.
        track: Whether a model that can track follows one object for each expression. Otherwise each frame is
            predicted independently.

    Returns:
        The subdirectory, with `overlay.mp4`, `predictions.jsonl`, `masks/` and, for several expressions, `labels/`.
        If any frames could not be decoded, `skipped_frames.json` lists them.
    """
    if len(expressions) > MAX_LABELS:
        raise UserError(f"a video can have at most {MAX_LABELS} expressions, got {len(expressions)}")
    inputs = ((frame.image, (frame.name, frame.time)) for frame in clip.frames)
    track = track and predictor.capabilities.tracks_objects
    outputs = predictor.predict_with_metadata(
        inputs, expressions, min_score=min_score, track=track, with_attention=False
    )
    with (
        _reserve_directory_name(output_directory, clip.name) as clip_directory,
        files.write_atomically(clip_directory) as scratch_directory,
    ):
        scratch_directory.mkdir()
        with (
            open_mp4_writer(scratch_directory / "overlay.mp4", clip.fps) as write_frame,
            (scratch_directory / "predictions.jsonl").open("w", encoding="ascii") as predictions_file,
            tqdm(outputs, total=clip.frame_count, unit=" frames", leave=False, disable=None) as progress,
        ):
            next_line_time = monotonic() + PROGRESS_LINE_SECONDS
            for frame_count, (results, (frame_name, time)) in enumerate(progress, 1):
                annotations = [FrameAnnotation(result.expression, result) for result in results]
                write_frame(draw_video_frame(results[0].image, annotations), time)
                _save_masks(results, scratch_directory, frame_name)
                for result in results:
                    record = {"frame": frame_name, "time": round(time, 6)} | result.to_json()
                    predictions_file.write(json.dumps(record) + "\n")
                if progress.disable and monotonic() >= next_line_time:
                    print(f"{clip.name}: {frame_count:,} of {clip.frame_count:,} frames", file=sys.stderr)
                    next_line_time = monotonic() + PROGRESS_LINE_SECONDS
        if clip.skipped_frames:
            files.write_json(scratch_directory / SKIPPED_FRAMES_FILENAME, clip.skipped_frames)
    return clip_directory


@contextlib.contextmanager
def _reserve_directory_name(parent: Path, name: str) -> Iterator[Path]:
    """Yield an unused path in `parent`, based on `name`. A marker file reserves it against concurrent processes."""
    marker_path = FileNameAllocator(parent).create_file(".unfinished", name)
    try:
        yield marker_path.with_suffix("")
    finally:
        marker_path.unlink()


def _save_masks(results: Sequence[Result], directory: Path, frame_name: str) -> None:
    """Write one frame's binary mask for each expression and, if there are several, their label map."""
    file_name = f"{frame_name}.png"
    for number, result in enumerate(results, 1):
        mask_directory = directory / "masks" / f"{number}_{sanitize_name(result.expression)}"
        _save_png(mask_to_image(result.mask), mask_directory / file_name)
    if len(results) > 1:
        _save_png(draw_label_map(results), directory / "labels" / file_name)


def _save_png(image: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_png(image))
