"""Decodes a video stream past its undecodable packets, so that each frame keeps its index and its time in the file."""

import contextlib
from collections.abc import Iterator

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags

MAX_LOST_FRAMES = 250  # in a row; a longer gap in the timestamps is a pause in the recording
MIN_REGULAR_FRACTION = 0.8  # the frame rate counts as constant if this fraction of the intervals equal their median


class Timeline:
    """The display order and the times of a stream's frames, which its packets give without being decoded.

    Call `add_packet` for each packet that holds a frame, and then `compute_frame_times`.

    Attributes:
        has_display_times: Whether every packet has one. Otherwise the display order is taken as the packets' order.
        positions: int [packets], the index of each packet in display order.
        times: float [frames], in display order, in seconds from the first. It includes frames whose packet was lost.
    """

    def __init__(self, container: InputContainer, fps: float) -> None:
        self.has_display_times = container.format.name != "avi"
        self._frame_duration = 1 / fps
        self._has_discontinuities = bool(container.format.flags & Flags.ts_discont.value)
        self._packets: list[tuple[float, float, bool]] = []  # display time, decoding time, and whether a keyframe

    def add_packet(self, packet: av.Packet) -> None:
        """Record the timestamps of the next `packet`."""
        display_time, decoding_time = (
            np.nan if timestamp is None or not packet.time_base else float(timestamp * packet.time_base)
            for timestamp in (packet.pts, packet.dts)
        )
        self.has_display_times &= not np.isnan(display_time)
        self._packets.append((display_time, decoding_time, packet.is_keyframe))

    def compute_frame_times(self) -> None:
        """Compute `positions` and `times`."""
        display_times, decoding_times, is_keyframe = np.array(self._packets).T
        self._packets.clear()
        # Timestamps start at any value, and restart where recordings were concatenated.
        is_restart = (np.diff(display_times, prepend=np.nan) < 0) & (is_keyframe > 0)
        if self._has_discontinuities:
            is_restart |= np.diff(decoding_times, prepend=np.nan) < 0
        if self.has_display_times:
            order = np.lexsort((display_times, is_restart.cumsum()))
            timestamps = display_times[order]
        else:
            order, timestamps = np.arange(len(decoding_times)), decoding_times
        intervals = np.diff(timestamps)
        intervals = np.where(intervals >= 0, intervals, self._frame_duration)
        # A transport stream has no index, so only its timestamps show that packets were lost.
        steps = _count_frame_steps(intervals) if self._has_discontinuities else np.ones(len(intervals), int)
        self.positions = np.append(0, steps.cumsum())[np.argsort(order)]
        self.times = np.append(0, (intervals / steps).repeat(steps).cumsum())


def _count_frame_steps(intervals: np.ndarray) -> np.ndarray:
    """Return how many frames each of `intervals` [n] spans, which is always 1 if the frame rate is variable."""
    if not len(intervals) or not (frame_duration := np.median(intervals)):
        return np.ones(len(intervals), int)
    steps = (intervals / frame_duration).round().astype(int)
    is_multiple = np.abs(intervals / frame_duration - steps) < 0.1
    is_constant_rate = (is_multiple & (steps == 1)).mean() >= MIN_REGULAR_FRACTION
    return np.where(is_constant_rate & is_multiple & (steps > 1) & (steps <= MAX_LOST_FRAMES + 1), steps, 1)


def holds_frame(packet: av.Packet) -> bool:
    """Return whether `packet` is meant to be displayed. An edit list may discard the first packets of a file."""
    return bool(packet.size) and not packet.is_discard


def decode_stream(
    container: InputContainer, stream: av.VideoStream, timeline: Timeline
) -> Iterator[tuple[int, float, av.VideoFrame | None]]:
    """Yield the index, the time in seconds and the content of each frame, which is None if it cannot be decoded."""
    last_position = len(timeline.times) - 1
    rejected_positions = set(np.setdiff1d(np.arange(last_position), timeline.positions).tolist())
    next_index, highest_position, is_frame_per_packet = 0, 0, True

    def get_time(position: int) -> float:
        return float(timeline.times[min(position, last_position)])

    for frame in _decode_packets(container, stream, timeline, rejected_positions):
        position = next_index if frame.pts is None else frame.pts
        highest_position = max(highest_position, position)
        # A packet may also hold one field of an interlaced frame, or a VP8 reference frame that is never displayed.
        is_frame_per_packet &= not frame.interlaced_frame and stream.codec_context.name != "vp8"
        is_position_exact = timeline.has_display_times or frame.key_frame
        index = next_index
        if is_position_exact and (is_frame_per_packet or not next_index):
            # A keyframe is displayed after all earlier packets, and after any later ones that were output before it.
            index = max(index, position if timeline.has_display_times else highest_position)
        else:
            while index in rejected_positions and index != position:
                index += 1
        yield from ((skipped, get_time(skipped), None) for skipped in range(next_index, index))
        yield index, get_time(position if timeline.has_display_times else index), frame
        next_index = index + 1
    for index in range(next_index, last_position + 1):
        if is_frame_per_packet or index in rejected_positions:
            yield index, get_time(index), None


def _decode_packets(
    container: InputContainer, stream: av.VideoStream, timeline: Timeline, rejected_positions: set[int]
) -> Iterator[av.VideoFrame]:
    """Yield the frames, each with its packet's position as `pts`, and add the others to `rejected_positions`."""
    positions = map(int, timeline.positions)
    for packet in container.demux(stream):
        if not packet.size:
            continue
        position = packet.pts = next(positions, None) if holds_frame(packet) else None
        try:
            yield from stream.decode(packet)
        except av.FFmpegError:
            if position is not None:
                rejected_positions.add(position)
    with contextlib.suppress(av.FFmpegError):
        yield from stream.decode()  # flushes the decoder
