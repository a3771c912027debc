"""Input at the documented limits is accepted, and input over them is rejected."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from helpers.fake_segmenter import FakeSegmenter
from helpers.label_files import prepare_examples, write_coco, write_file, write_image
from helpers.refer_files import make_dataset
from helpers.tiny_models import POLYFORMER, make_untrained_model

from refseg_jax import UserError, open_dataset
from refseg_jax.inference.predictor import Predictor
from refseg_jax.training.training_data import warn_truncated_expressions


@pytest.mark.parametrize("side", [14_000, 100_000])
def test_image_over_the_pixel_limit_is_rejected(tmp_path, side):
    png = write_image(tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    write_file(tmp_path / "a.png", png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    with pytest.raises(SystemExit, match="has over 179 megapixels"):
        prepare_examples("coco", write_coco(tmp_path / "a.json"), tmp_path / "out")


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        ({"segmentation": [[1, 1, 2, 2] * 500_001]}, "over 1,000,000 vertices"),
        ({"expressions": ["a " * 501]}, "500 words"),
    ],
)
def test_annotation_over_the_vertex_or_word_limit_is_rejected(tmp_path, annotation, message):
    write_image(tmp_path / "a.png")
    with pytest.raises(SystemExit, match=message):
        prepare_examples("coco", write_coco(tmp_path / "a.json", [annotation]), tmp_path / "out")


def test_object_with_thousands_of_parts_is_rasterized(tmp_path):
    write_image(tmp_path / "a.png", size=(400, 200))
    squares = [[x, y, x + 1, y, x + 1, y + 1, x, y + 1] for x in range(0, 400, 4) for y in range(0, 200, 4)]
    labels_path = write_coco(tmp_path / "a.json", [{"segmentation": squares}], width=400, height=200)
    [example] = prepare_examples("coco", labels_path, tmp_path / "out")["train"]
    assert example.mask[::4, ::4].sum() == example.mask.sum() == 5000


def test_empty_and_truncated_expressions_are_reported(tmp_path, capsys):
    def set_word_counts(_, refs):
        for sentence, word_count in zip(refs[2]["sentences"], (0, 14, 15), strict=True):
            sentence["sent"] = "a " * word_count

    dataset = open_dataset(make_dataset(tmp_path / "dataset", edit=set_word_counts))
    assert "1 × kept: an empty expression" in capsys.readouterr().out
    warn_truncated_expressions(make_untrained_model(POLYFORMER), [dataset])
    assert ": 1, such as refcoco:202" in capsys.readouterr().out


@pytest.mark.parametrize("text", ["?!", "…", "。", "\u200b", "\ufeff", "\0"])
def test_expression_without_a_word_is_rejected(text):
    with pytest.raises(UserError, match="must have a word"):
        Predictor(FakeSegmenter()).predict(np.zeros((4, 4, 3), np.uint8), text)


def test_results_before_an_unreadable_image_are_returned():
    results = Predictor(FakeSegmenter()).predict_each([np.zeros((4, 5, 3), np.uint8), Path("missing.jpg")], ["red"])
    assert next(results)[0].mask.shape == (4, 5)
    with pytest.raises(UserError, match=r"missing\.jpg"):
        next(results)
