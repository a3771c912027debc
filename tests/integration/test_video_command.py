"""`refseg video` and `segment_clip`."""

import dataclasses
import json
import weakref

import av
import numpy as np
import pytest
from helpers import tiny_models
from helpers.fake_segmenter import FakeSegmenter, make_box_prediction
from helpers.videos import FPS, corrupt_packet, make_noise_frames, make_quadrant_image, write_clip, write_numbered_clip
from PIL import Image

from refseg_jax.cli import main
from refseg_jax.errors import UserError
from refseg_jax.inference import loading
from refseg_jax.inference.predictor import Predictor
from refseg_jax.inference.video import segment_clip
from refseg_jax.io.video_files import Clip, Frame, open_clip
from refseg_jax.structures import masks

EXPRESSIONS = ["red circle", "the left square"]


def predict_random_box(image, expression):
    """Return a box over the center of `image`, with corners and a score that depend on its pixels and `expression`."""
    rng = np.random.default_rng([int(np.asarray(image).sum()), len(expression)])
    corners = np.concatenate([rng.uniform(0, 0.4, 2), rng.uniform(0.6, 1, 2)])
    return make_box_prediction(corners * (image.size * 2), image, score=rng.uniform(0.1, 0.9))


@pytest.fixture
def predictor():
    return Predictor(FakeSegmenter(predict_random_box))


@pytest.fixture(scope="module")
def batching_predictor():
    return tiny_models.make_predictor(tiny_models.make_untrained_model(tiny_models.PCAN), batch_size=4)


def read_records(directory):
    return [json.loads(line) for line in (directory / "predictions.jsonl").read_text().splitlines()]


def test_the_output_for_each_frame_matches_the_python_api(predictor, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "load", lambda *_, **__: predictor)
    path = write_clip(tmp_path / "my.clip.mp4", make_noise_frames(4))

    main(["video", "model", str(path), *EXPRESSIONS, "--out", str(tmp_path / "out")])

    [directory] = (tmp_path / "out").iterdir()
    with av.open(str(path)) as container:
        images = [frame.to_image() for frame in container.decode(video=0)]
    expected_records = []
    for index, results in enumerate(predictor.predict_each(images, EXPRESSIONS)):
        frame_name = f"{index:05d}"
        for result, name in zip(results, ["1_red_circle", "2_the_left_square"], strict=True):
            np.testing.assert_array_equal(Image.open(directory / f"masks/{name}/{frame_name}.png"), result.mask * 255)
            expected_records.append({"frame": frame_name, "time": index / FPS} | result.to_json())
        assert (results[0].mask & results[1].mask).any()
        expected_labels = np.argmax([np.zeros((33, 47)), *(result.mask * (1 + result.score) for result in results)], 0)
        np.testing.assert_array_equal(Image.open(directory / f"labels/{frame_name}.png"), expected_labels)
    assert read_records(directory) == expected_records
    assert open_clip(directory / "overlay.mp4").frame_count == 4


@pytest.mark.parametrize(
    ("tracks_objects", "flags", "expected"), [(True, [], True), (True, ["--no-track"], False), (False, [], False)]
)
def test_tracking_is_the_default_for_a_model_that_supports_it(tmp_path, monkeypatch, tracks_objects, flags, expected):
    segmenter, track_options = FakeSegmenter(predict_random_box), []
    segmenter.capabilities = dataclasses.replace(segmenter.capabilities, tracks_objects=tracks_objects)
    segment = segmenter.segment

    def record_options(requests, options):
        track_options.append(options.track)
        return segment(requests, options)

    monkeypatch.setattr(segmenter, "segment", record_options)
    monkeypatch.setattr(loading, "load", lambda *_, **__: Predictor(segmenter))
    path = write_clip(tmp_path / "clip.mp4", make_noise_frames(2))
    main(["video", "model", str(path), "red", "--out", str(tmp_path / "out"), *flags])
    assert track_options == [expected]


def test_mixed_frame_sizes_and_colliding_expression_names_overwrite_nothing(predictor, tmp_path):
    input_directory, output_directory = tmp_path / "in", tmp_path / "out"
    input_directory.mkdir()
    Image.fromarray(make_quadrant_image(32, 48)).save(input_directory / "1.png")
    Image.fromarray(make_quadrant_image(50, 20)).save(input_directory / "2.png")
    expressions = ["../a/b", "a b", "=左边", "★"]

    unfiltered = segment_clip(predictor, open_clip(input_directory), expressions, output_directory, min_score=0)
    filtered = segment_clip(predictor, open_clip(input_directory), expressions, output_directory, min_score=1)

    assert sorted(output_directory.iterdir()) == [unfiltered, filtered]
    assert [record["expression"] for record in read_records(unfiltered)] == expressions * 2
    assert all(record["found"] for record in read_records(unfiltered))
    assert [Image.open(path).size for path in unfiltered.glob("masks/*/2.png")] == [(20, 50)] * 4
    assert [frame.image.size for frame in open_clip(unfiltered / "overlay.mp4").frames] == [(48, 32)] * 2
    assert {masks.compute_area(record["segmentation"]) for record in read_records(filtered)} == {0}


@pytest.mark.filterwarnings("ignore:words that are not in the model's vocabulary")
@pytest.mark.parametrize("error_type", [KeyboardInterrupt, UserError])
def test_frames_are_released_and_an_interrupted_job_leaves_no_files(batching_predictor, tmp_path, error_type):
    image_references, live_image_counts = [], []

    def generate_frames():
        for index, pixels in enumerate(make_noise_frames(30)):
            image = Image.fromarray(pixels)
            image_references.append(weakref.ref(image))
            live_image_counts.append(sum(reference() is not None for reference in image_references))
            yield Frame(str(index), index / FPS, image)
        assert not (tmp_path / "clip").exists()
        raise error_type

    with pytest.raises(error_type):
        segment_clip(batching_predictor, Clip("clip", generate_frames(), 40, FPS), EXPRESSIONS, tmp_path)
    assert len(live_image_counts) == 30
    assert max(live_image_counts) <= 8
    assert not list(tmp_path.iterdir())


def test_frame_paths_that_the_shell_expanded_are_rejected(tmp_path):
    paths = [tmp_path / "1.png", tmp_path / "2.png"]
    for path in paths:
        Image.fromarray(make_quadrant_image()).save(path)
    with pytest.raises(SystemExit, match="one directory of frames"):
        main(["video", "model", *map(str, paths), "a cup"])


def test_an_undecodable_frame_is_reported_and_the_others_keep_their_names(predictor, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loading, "load", lambda *_, **__: predictor)
    path = write_numbered_clip(tmp_path / "a.mp4", 5)
    corrupt_packet(path, 2)
    main(["video", "model", str(path), "red", "--out", str(tmp_path / "out")])
    assert "skipped 1 of 5 frames" in capsys.readouterr().err
    assert list(json.loads((tmp_path / "out/a/skipped_frames.json").read_text())) == ["00002"]
    expected = [(f"{index:05d}", index / FPS) for index in (0, 1, 3, 4)]
    assert [(record["frame"], record["time"]) for record in read_records(tmp_path / "out/a")] == expected
