"""Reading clips and writing MP4 files."""

import wave
from fractions import Fraction

import av
import numpy as np
import pytest
from helpers.videos import (
    FPS,
    corrupt_packet,
    make_noise_frames,
    make_quadrant_image,
    remux_clip,
    write_clip,
    write_numbered_clip,
)
from PIL import ExifTags, Image

from refseg_jax.errors import UserError
from refseg_jax.io.video_files import open_clip, open_mp4_writer


def assert_images_close(actual, expected):
    """Assert equality up to compression artifacts."""
    assert np.shape(actual) == expected.shape
    assert np.median(np.abs(np.asarray(actual, int) - expected).max(-1)) <= 4


def assert_clip_is_rejected(path, message, fps=None):
    with pytest.raises(UserError, match=message) as error:
        open_clip(path, fps)
    assert str(path) in str(error.value)


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.parametrize("quarter_turns", range(4))
def test_the_display_matrix_is_applied(tmp_path, quarter_turns, is_mirrored):
    def set_rotation(stream):
        stream.set_display_rotation(90 * quarter_turns, hflip=is_mirrored)

    [frame] = open_clip(write_clip(tmp_path / "a.mov", [make_quadrant_image()], configure_stream=set_rotation)).frames
    rotated = np.rot90(make_quadrant_image(), quarter_turns)
    assert_images_close(frame.image, np.fliplr(rotated) if is_mirrored else rotated)


def test_non_square_pixels_are_stretched(tmp_path):
    def set_aspect_ratio(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    path = write_clip(tmp_path / "a.mp4", [make_quadrant_image(32, 48)], configure_stream=set_aspect_ratio)
    [frame] = open_clip(path).frames
    assert_images_close(frame.image, make_quadrant_image(32, 64))


def test_metadata_that_is_not_utf_8_is_ignored(tmp_path):
    def set_title(stream):
        stream.metadata.update(title="Cafe X")

    path = write_clip(tmp_path / "a.avi", [make_quadrant_image()], configure_stream=set_title)
    content = path.read_bytes()
    assert b"Cafe X" in content
    path.write_bytes(content.replace(b"Cafe X", "Café X".encode("latin-1")))
    [frame] = open_clip(path).frames
    assert_images_close(frame.image, make_quadrant_image())


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.h264", "a.flv", "a.avi", "take 1: 100%d.MOV"])
def test_each_container_yields_every_frame_from_time_zero(tmp_path, name):
    clip = open_clip(write_clip(tmp_path / name, [make_quadrant_image()] * 12))
    frames = list(clip.frames)
    assert clip.frame_count == 12
    assert [frame.name for frame in frames[9:11]] == ["00009", "00010"]
    np.testing.assert_allclose([frame.time for frame in frames], np.arange(12) / FPS, atol=1e-3)


def test_time_is_continuous_across_concatenated_recordings(tmp_path):
    recording = write_clip(tmp_path / "a.ts", [make_quadrant_image()] * 10).read_bytes()
    (tmp_path / "b.ts").write_bytes(recording + recording)
    np.testing.assert_allclose([frame.time for frame in open_clip(tmp_path / "b.ts").frames], np.arange(20) / FPS)


def test_odd_sizes_and_a_variable_frame_rate_are_written_in_a_browser_compatible_format(tmp_path):
    times_ms = [0, 30, 70, 500, 520, 560]
    clip = open_clip(write_clip(tmp_path / "a.mkv", [make_quadrant_image(33, 47)] * 6, times_ms))
    with open_mp4_writer(tmp_path / "b.mp4", clip.fps) as write_frame:
        for frame in clip.frames:
            write_frame(frame.image, frame.time)
    with av.open(str(tmp_path / "b.mp4")) as container:
        frames = list(container.decode(video=0))
        assert (container.streams[0].codec_context.name, frames[0].format.name) == ("h264", "yuv420p")
        assert container.duration / av.time_base == pytest.approx(0.6, abs=0.02)
        assert_images_close(frames[3].to_image(), make_quadrant_image(34, 48))
    assert [round(1000 * frame.time) for frame in frames] == times_ms
    content = (tmp_path / "b.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")  # the index precedes the frames


def test_a_directory_is_read_in_natural_order_with_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(make_quadrant_image())).save(tmp_path / "f10.JPG", exif=exif, quality=95)
    Image.fromarray(make_quadrant_image(20, 10)).save(tmp_path / "f2.png")
    for ignored_name in ("._f2.png", "notes.txt", "paper.pdf"):
        (tmp_path / ignored_name).write_text("not a frame")
    first, second = open_clip(tmp_path, fps=5).frames
    assert (first.name, first.time, first.image.size) == ("f2", 0, (10, 20))
    assert (second.name, second.time) == ("f10", 0.2)
    assert_images_close(second.image, make_quadrant_image())


@pytest.mark.parametrize(
    ("name", "container_options"),
    [("a.mp4", None), ("a.mp4", {"movflags": "+faststart"}), ("a.mkv", None), ("a.flv", None), ("a.avi", None)],
)
def test_a_truncated_file_is_rejected_before_decoding(tmp_path, name, container_options):
    path = write_clip(tmp_path / name, make_noise_frames(50, 32, 48), container_options=container_options)
    assert open_clip(path).frame_count == 50
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert_clip_is_rejected(path, " truncated")


def test_a_file_without_video_is_rejected(tmp_path):
    assert_clip_is_rejected(tmp_path / "missing.mp4", "No such file")
    (tmp_path / "page.mp4").write_text("<html>Not found</html>")
    assert_clip_is_rejected(tmp_path / "page.mp4", "not a video")
    with wave.open(str(tmp_path / "audio.wav"), "w") as audio:
        audio.setparams((1, 1, 8000, 0, "NONE", ""))
        audio.writeframes(bytes(800))
    assert_clip_is_rejected(tmp_path / "audio.wav", "no video stream")
    (tmp_path / "notes.txt").write_text("a line\n" * 500)
    assert_clip_is_rejected(tmp_path / "notes.txt", "no video stream")


def test_fps_is_rejected_for_a_video_file(tmp_path):
    assert_clip_is_rejected(write_clip(tmp_path / "a.mp4", [make_quadrant_image()]), "own timestamps", fps=5)


def test_a_directory_without_images_or_with_duplicate_stems_is_rejected(tmp_path):
    assert_clip_is_rejected(tmp_path, "contains no images")
    for name in ("1.jpg", "1.png"):
        Image.fromarray(make_quadrant_image()).save(tmp_path / name)
    assert_clip_is_rejected(tmp_path, r"both 1\.jpg and 1\.png")


def assert_frames_are_aligned(frames, first_number=0, intact_from=0):
    """Assert that names and times agree, and, from frame `intact_from` of a numbered clip on, the content too."""
    for frame in frames:
        index = int(frame.name)
        assert frame.time == pytest.approx(index / FPS, abs=1e-3)
        if index >= intact_from:
            assert np.mean(frame.image) == pytest.approx(8 * (index + first_number), abs=3)


@pytest.mark.parametrize("b_frames", [0, 2])
@pytest.mark.parametrize("packet_index", [3, 14, 29])
@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_an_undecodable_frame_is_skipped_and_counted(tmp_path, name, packet_index, b_frames):
    path = write_numbered_clip(tmp_path / name, b_frames=b_frames)
    corrupt_packet(path, packet_index)
    clip = open_clip(path)
    frames = list(clip.frames)
    assert 1 <= len(clip.skipped_frames) <= 1 + b_frames
    assert b_frames or list(clip.skipped_frames) == [f"{packet_index:05d}"]
    assert sorted([*clip.skipped_frames, *(frame.name for frame in frames)]) == [f"{i:05d}" for i in range(30)]
    assert_frames_are_aligned(frames, intact_from=packet_index // 10 * 10 + 10)


@pytest.mark.parametrize("b_frames", [0, 2])
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".h264"])
def test_frames_before_the_first_keyframe_are_skipped_and_counted(tmp_path, suffix, b_frames):
    source = write_numbered_clip(tmp_path / "source.ts", b_frames=b_frames)
    clip = open_clip(remux_clip(source, tmp_path / f"a{suffix}", lambda index, content: content if index > 3 else None))
    frames = list(clip.frames)
    skipped_count = 4 if (suffix, b_frames) == (".mp4", 2) else 6  # the muxer's edit list hides two B-frames
    assert (len(frames), list(clip.skipped_frames)) == (20, [f"{index:05d}" for index in range(skipped_count)])
    assert_frames_are_aligned(frames, first_number=10 - skipped_count)


def test_packets_lost_from_a_transport_stream_are_counted(tmp_path):
    source = write_numbered_clip(tmp_path / "source.ts")
    clip = open_clip(remux_clip(source, tmp_path / "a.ts", lambda index, content: None if index in (8, 9) else content))
    assert_frames_are_aligned(list(clip.frames))
    assert (clip.frame_count, list(clip.skipped_frames)) == (30, ["00008", "00009"])


def test_an_unreadable_image_in_a_directory_is_skipped_and_counted(tmp_path):
    (tmp_path / "0.png").write_text("not an image")
    assert_clip_is_rejected(tmp_path, "no readable images")
    for index, pixels in enumerate(make_noise_frames(3), 1):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    (tmp_path / "2.png").write_bytes((tmp_path / "2.png").read_bytes()[:900])
    clip = open_clip(tmp_path, fps=10)
    assert [(frame.name, frame.time) for frame in clip.frames] == [("1", 0.1), ("3", 0.3)]
    assert list(clip.skipped_frames) == ["0", "2"]
