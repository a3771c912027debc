"""The routes behind the demo page. `tests/system/test_serving.py` drives the page in a browser."""

import base64
import re
from pathlib import Path

import pytest

pytest.importorskip("fastapi", reason="needs pip install '.[serve]'")

from helpers.fake_segmenter import make_plural_prediction
from helpers.serving import PNG, BatchSegmenter, ServerThread, make_png
from PIL import Image

from refseg_jax.inference.predictor import Predictor
from refseg_jax.inference.result import Result
from refseg_jax.io.file_names import FileNameAllocator
from refseg_jax.serving import demo_page

IMAGE = Image.new("RGB", (80, 60))


@pytest.fixture(scope="module")
def server():
    with ServerThread() as server:
        yield server


def list_summary_texts(prediction, expression):
    summary = demo_page.format_summary(Result.from_prediction(prediction, expression, IMAGE))
    return [text for text in re.split("<[^>]*>", summary) if text]


def test_summary_lists_the_instances_and_escapes_the_expression():
    prediction = make_plural_prediction([[1, 2, 11, 12], [40, 10, 60, 30]], [0.4, 0.8], IMAGE, presence=0.9)
    assert list_summary_texts(prediction, "<b>dogs") == [
        "&lt;b&gt;dogs",
        "Score 0.80 · presence 0.90 · 2 instances",
        "Score 0.80 · box 40, 10, 60, 30",
        "Score 0.40 · box 1, 2, 11, 12",
    ]


def test_summary_says_when_nothing_is_found():
    prediction = make_plural_prediction([], [], IMAGE, presence=0.1)
    assert list_summary_texts(prediction, "dog") == ["dog", "not found", " · presence 0.10"]


def test_downloads_are_the_files_that_predict_writes(server, tmp_path):
    Predictor(BatchSegmenter()).predict(PNG, "../the cup").save_files(FileNameAllocator(tmp_path), Path("a.png"))
    files = server.post(PNG, ["../the cup"], "/demo/segment").json()["files"]
    actual = {name: base64.b64decode(content) for name, content in files.items()}
    assert actual == {path.name: path.read_bytes() for path in tmp_path.iterdir()}


@pytest.mark.parametrize("size", [(1, 1), (70_000, 1), (1, 3000)])
def test_images_of_any_shape_are_shown(server, size):
    assert server.post(make_png(*size), [], "/demo/preview").status_code == 200
    assert server.post(make_png(*size), ["cup"], "/demo/segment").status_code == 200


def test_page_loads_only_from_its_own_server(server):
    response = server.client.get("/")
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert not re.search("https?://", response.text)
    image_paths = re.findall(r'<img src="([^"]+)"', response.text)
    assert [server.client.get(path).content[:4] for path in image_paths] == [PNG[:4]] * 6
    assert server.client.get("/demo/examples/6.png").status_code == 404
