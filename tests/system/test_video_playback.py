"""The overlay video, in a browser."""

import pytest
from helpers.browser import open_page
from helpers.fake_segmenter import FakeSegmenter
from helpers.videos import make_noise_frames, write_clip

from refseg_jax.inference.predictor import Predictor
from refseg_jax.inference.video import segment_clip
from refseg_jax.io.video_files import open_clip


@pytest.mark.slow
def test_a_browser_plays_the_overlay_to_its_end(tmp_path):
    clip = open_clip(write_clip(tmp_path / "a.mkv", make_noise_frames(4), [0, 40, 200, 240]))
    directory = segment_clip(Predictor(FakeSegmenter()), clip, ["red circle", "the left square"], tmp_path)
    (directory / "page.html").write_text('<video src="overlay.mp4" muted autoplay></video>')
    with open_page(directory.as_uri()) as page:
        page.goto((directory / "page.html").as_uri())
        page.wait_for_function("document.querySelector('video').ended")
        size_and_duration = page.locator("video").evaluate("v => [v.videoWidth, v.videoHeight, v.duration]")
    assert size_and_duration == pytest.approx([48, 34, 0.28], abs=0.04)
