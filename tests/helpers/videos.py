"""Small video files."""

from fractions import Fraction

import av
import numpy as np

FPS = 25
QUADRANT_COLORS = np.array([[(220, 30, 30), (30, 200, 30)], [(30, 30, 220), (230, 230, 40)]], np.uint8)


def make_quadrant_image(height=32, width=48):
    """Return uint8 [height, width, 3] with a color for each quadrant, so that all its rotations and flips differ."""
    return QUADRANT_COLORS[np.arange(height) * 2 // height][:, np.arange(width) * 2 // width]


def make_noise_frames(frame_count, height=33, width=47):
    """Return `frame_count` seeded random images, each uint8 [height, width, 3]."""
    return list(np.random.default_rng(0).integers(256, size=(frame_count, height, width, 3), dtype=np.uint8))


def remux_clip(source, destination, edit_packet):
    """Copy the video packets of `source` to `destination`, and return that path.

    `edit_packet(index, content)` returns a packet's new bytes, or None to drop the packet.
    """
    with av.open(str(source)) as reader, av.open(str(destination), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        for index, packet in enumerate(packet for packet in reader.demux(video=0) if packet.size):
            if content := edit_packet(index, bytes(packet)):
                edited = av.Packet(content)
                edited.pts, edited.dts, edited.duration = packet.pts, packet.dts, packet.duration
                edited.time_base, edited.is_keyframe, edited.stream = packet.time_base, packet.is_keyframe, stream
                writer.mux(edited)
    return destination


def write_numbered_clip(path, frame_count=30, b_frames=0):
    """Write a clip with a keyframe every 10 frames, in which frame `i` has the gray level `8 * i`."""

    def configure_stream(stream):
        stream.codec_context.options = {
            "x264-params": f"keyint=10:min-keyint=10:scenecut=0:bframes={b_frames}:b-adapt=0:qp=5"
        }

    frames = [np.full((32, 48, 3), 8 * index, np.uint8) for index in range(frame_count)]
    return write_clip(path, frames, configure_stream=configure_stream)


def corrupt_packet(path, packet_index):
    """Overwrite one video packet of the file `path` with bytes that no decoder accepts."""
    with av.open(str(path)) as container:
        packet = [bytes(packet) for packet in container.demux(video=0)][packet_index]
    content = path.read_bytes()
    assert content.count(packet) == 1
    path.write_bytes(content.replace(packet, b"\xff" * len(packet)))


def write_clip(path, frames, times_ms=None, *, configure_stream=None, container_options=None):
    """Encode `frames` as H.264 in the container that the suffix of `path` selects, and return `path`.

    Args:
        path: The file to write.
        frames: Images of one size, each uint8 [height, width, 3].
        times_ms: Each frame's time in milliseconds. The default is a constant rate of `FPS`.
        configure_stream: Called with the video stream before encoding starts.
        container_options: FFmpeg's options for the container.
    """
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream("libx264", FPS)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt = "yuv444p" if encoder.height % 2 or encoder.width % 2 else "yuv420p"
        encoder.time_base = Fraction(1, 1000 if times_ms else FPS)
        if configure_stream:
            configure_stream(stream)
        times_ms = times_ms or [index * 1000 // FPS for index in range(len(frames))]
        for pixels, time_ms in zip(frames, times_ms, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = time_ms, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
