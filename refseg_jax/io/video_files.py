"""Reads frames from a video file or a directory of images, and writes frames to an MP4 file, one at a time."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc
from PIL import Image, ImageOps

from ..errors import UserError, add_error_context
from .images import IMAGE_SUFFIXES, open_image, open_image_header, wrap_image_errors
from .video_colors import convert_frame_to_rgb
from .video_decoding import Timeline, decode_stream, holds_frame

DEFAULT_FPS = 24
_OUTPUT_TIME_BASE = Fraction(1, 90_000)  # in seconds; the frame duration at each common rate is a multiple of it


class Frame(NamedTuple):
    """One decoded frame of a clip."""

    name: str  # the stem of its mask files
    time: float  # in seconds from the first frame, even if that one is skipped
    image: Image.Image  # RGB, as displayed


@dataclasses.dataclass(frozen=True)
class Clip:
    """A video whose frames can be iterated once."""

    name: str
    frames: Iterator[Frame]  # decoded lazily
    frame_count: int  # including the frames that cannot be decoded
    fps: float  # the average frame rate
    skipped_frames: dict[str, str] = dataclasses.field(default_factory=dict)  # causes by name; `frames` fills it


def open_clip(path: Path, fps: float | None = None) -> Clip:
    """Open a video file or a directory of frames. Errors that can be detected without decoding are raised here.

    Args:
        path: A local video file, or a directory whose images are read in natural order.
        fps: The frame rate of a directory. The default is `DEFAULT_FPS`. It must be None for a video file.
    """
    if path.is_dir():
        return _open_frame_directory(path, fps or DEFAULT_FPS)
    with _open_video_stream(path) as (container, stream):
        if fps:
            raise UserError(f"--fps applies only to a directory of frames; {path} has its own timestamps")
        fps = float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS)
        timeline = _scan_packets(path, container, stream, fps)
    skipped_frames: dict[str, str] = {}
    frames = _require_frames(_decode_frames(path, timeline, skipped_frames), path)
    return Clip(path.stem, frames, len(timeline.times), fps, skipped_frames)


def _open_frame_directory(directory: Path, fps: float) -> Clip:
    paths = [
        path
        for path in sorted(directory.iterdir())
        if not path.name.startswith(".") and path.suffix.lower() in IMAGE_SUFFIXES
    ]
    if not paths:
        raise UserError(f"{directory} contains no images")
    paths.sort(key=_get_natural_sort_key)
    paths_by_stem: dict[str, Path] = {}
    for path in paths:
        first_path = paths_by_stem.setdefault(path.stem.casefold(), path)
        if first_path != path:
            raise UserError(f"{directory} has both {first_path.name} and {path.name}: keep one file for each frame")
    if not any(map(_has_image_header, paths)):
        raise UserError(f"{directory} contains no readable images")
    skipped_frames: dict[str, str] = {}
    frames = _require_frames(_read_frames(paths, fps, skipped_frames), directory)
    return Clip(directory.resolve().name, frames, len(paths), fps, skipped_frames)


def _has_image_header(path: Path) -> bool:
    with contextlib.suppress(UserError), wrap_image_errors(path), open_image_header(path):
        return True
    return False


def _read_frames(paths: list[Path], fps: float, skipped_frames: dict[str, str]) -> Iterator[Frame]:
    for index, path in enumerate(paths):
        try:
            image = open_image(path)
        except UserError as error:
            skipped_frames[path.stem] = str(error)
        else:
            yield Frame(path.stem, index / fps, image)


def _require_frames(frames: Iterator[Frame], path: Path) -> Iterator[Frame]:
    """Yield `frames`, and raise `UserError` if there are none."""
    is_empty = True
    for frame in frames:
        is_empty = False
        yield frame
    if is_empty:
        raise UserError(f"none of the frames of {path} could be decoded")


def _get_natural_sort_key(path: Path) -> list[int | str]:
    """Return a key that compares digit sequences as numbers, so that `2.jpg` sorts before `10.jpg`."""
    return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", path.stem.casefold())]


@contextlib.contextmanager
def _open_video_stream(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yield the container and its first video stream, and convert FFmpeg's errors to `UserError`."""
    try:
        # Neither the file's name nor a playlist's content may make FFmpeg access the network.
        with av.open(f"file:{path}", container_options={"protocol_whitelist": "file"}) as container:
            streams = [
                stream for stream in container.streams.video if not stream.disposition & Disposition.attached_pic
            ]
            if not streams or container.format.name == "tty":  # FFmpeg renders a text file as a "tty" video
                raise UserError(f"{path} contains no video stream")
            yield container, streams[0]
    except av.InvalidDataError, av.EOFError:
        raise UserError(f"{path} is not a video, or is corrupt or truncated") from None
    except av.FFmpegError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None


def _scan_packets(path: Path, container: InputContainer, stream: av.VideoStream, fps: float) -> Timeline:
    """List the frames without decoding them, and reject a truncated file, for which FFmpeg reports no error."""
    timeline = Timeline(container, fps)
    frame_count, end_time, is_last_packet_corrupt = 0, 0.0, False
    for packet in container.demux():
        if not packet.size:
            continue
        if packet.stream is stream and holds_frame(packet):
            timeline.add_packet(packet)
            frame_count += 1
        is_last_packet_corrupt = packet.is_corrupt
        timestamp = packet.dts if packet.pts is None else packet.pts
        if timestamp is not None:
            end_time = max(end_time, float((timestamp + (packet.duration or 0)) * packet.time_base))
    tolerance = max(0.25, 2 / fps)
    if is_last_packet_corrupt or end_time + tolerance < _get_header_duration(container, stream, fps):
        raise UserError(
            f"{path} is truncated: it ends after {frame_count} frames. "
            "Copy it again, or recover those frames with `ffmpeg -i OLD -c copy NEW.mkv`"
        )
    if not frame_count:
        raise UserError(f"{path} contains no frames")
    timeline.compute_frame_times()
    return timeline


def _get_header_duration(container: InputContainer, stream: av.VideoStream, fps: float) -> float:
    """Return the duration in the file's header, in seconds, or 0 for a format whose duration FFmpeg estimates."""
    if container.format.name.startswith(("mov", "matroska", "flv")):
        return (container.duration or 0) / av.time_base
    return stream.frames / fps if container.format.name == "avi" else 0


def _decode_frames(path: Path, timeline: Timeline, skipped_frames: dict[str, str]) -> Iterator[Frame]:
    with _open_video_stream(path) as (container, stream):
        pixel_aspect_ratio = stream.sample_aspect_ratio or 1  # some cameras store non-square pixels
        for index, time, frame in decode_stream(container, stream, timeline):
            name = f"{index:05d}"
            if frame is None:
                skipped_frames[name] = "it is corrupt, or depends on a missing frame"
                continue
            with add_error_context(path):
                pixels = convert_frame_to_rgb(frame, round(frame.width * pixel_aspect_ratio))
            yield Frame(name, time, Image.fromarray(_apply_display_matrix(pixels, frame)))


def _apply_display_matrix(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Rotate and mirror `pixels` [height, width, 3] for display. Phones store frames in the sensor's orientation."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    x_from_x, y_from_x, _, x_from_y, y_from_y, *_ = np.frombuffer(matrix, np.int32)
    x_scale, y_scale = x_from_x, y_from_y
    if abs(x_from_y) > abs(x_from_x):
        pixels = pixels.swapaxes(0, 1)
        x_scale, y_scale = x_from_y, y_from_x
    if y_scale < 0:
        pixels = pixels[::-1]
    if x_scale < 0:
        pixels = pixels[:, ::-1]
    return pixels


@contextlib.contextmanager
def open_mp4_writer(path: Path, fps: float) -> Iterator[Callable[[Image.Image, float], None]]:
    """Yield a function `write_frame(image, time)` that appends an RGB image, at `time` seconds, to the file `path`.

    Later images are scaled and padded to the size of the first. `fps` is the nominal frame rate. So that browsers
    can play it, the file is H.264 with 4:2:0 chroma, which needs an even width and height, and starts with its index.
    """
    with av.open(f"file:{path}", "w", "mp4", container_options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), {"preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.pix_fmt, encoder.time_base = "yuv420p", _OUTPUT_TIME_BASE
        encoder.colorspace, encoder.color_range = Colorspace.ITU709, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        encoder.max_b_frames = 0  # with B-frames, a file with a variable frame rate reports a wrong duration
        frame_size, timestamp = None, -1

        def write_frame(image: Image.Image, time: float) -> None:
            nonlocal frame_size, timestamp
            if frame_size is None:
                frame_size = image.size
                encoder.width = image.width + image.width % 2
                encoder.height = image.height + image.height % 2
            if image.size != frame_size:
                image = ImageOps.pad(image, frame_size)
            pixels = np.pad(np.asarray(image), [(0, image.height % 2), (0, image.width % 2), (0, 0)], "edge")
            frame = av.VideoFrame.from_ndarray(pixels).reformat(
                format=encoder.pix_fmt, dst_colorspace=encoder.colorspace, dst_color_range=encoder.color_range
            )
            timestamp = max(round(time / _OUTPUT_TIME_BASE), timestamp + 1)  # must increase strictly
            frame.pts, frame.time_base = timestamp, _OUTPUT_TIME_BASE
            container.mux(stream.encode(frame))

        yield write_frame
        container.mux(stream.encode())  # flushes the encoder
