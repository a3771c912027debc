"""`refseg serve` with a real model, as a separate process that a browser and other clients use."""

import concurrent.futures
import contextlib
import dataclasses
import http.client
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("fastapi", reason="needs pip install '.[serve]'")

import httpx
import numpy as np
from helpers import tiny_models
from helpers.browser import HOSTILE_EXPRESSIONS, open_page, save_screenshot
from helpers.serving import FORM_HEADERS, ServerThread, encode_form, read_response
from PIL import ExifTags, Image
from pillow_heif import register_heif_opener

import refseg_jax
from refseg_jax.io.images import encode_png
from refseg_jax.models.bundle import save_model
from refseg_jax.structures import masks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:words that are not in the model's vocabulary")]

GUIDE_PATH = Path(__file__).parents[2] / "docs" / "guides" / "serving.md"
TOKEN = "0123456789abcdef"
# Runs `refseg` in a process that blocks and reports any network access other than to the loopback interface.
LOOPBACK_ONLY_MAIN = """
import sys
def block_external_hosts(event, args):
    host = args[0] if event in ("socket.getaddrinfo", "socket.gethostbyname") else None
    if event in ("socket.connect", "socket.bind") and isinstance(args[1], tuple):
        host = args[1][0]
    if host not in (None, "127.0.0.1", "::1", "localhost"):
        print("EXTERNAL_HOST", event, host, flush=True)
        raise OSError("external hosts are blocked")
sys.addaudithook(block_external_hosts)
from refseg_jax.cli import main
main()
"""


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    config = dataclasses.replace(tiny_models.PCAN, text=dataclasses.replace(tiny_models.TEXT, positions=32))
    model = tiny_models.make_untrained_model(config)
    directory = tmp_path_factory.mktemp("demo") / "<b>model"  # the page must escape this name
    save_model(model._replace(params=tiny_models.perturb_parameters(model.params)), directory)
    return directory


@pytest.fixture(scope="module")
def predictor(model_directory):
    return refseg_jax.load(model_directory)


@contextlib.contextmanager
def start_server(model_directory, working_directory, **variables):
    """Yield the process and its URL. Then check that it stops cleanly, contacted no other host and left no file."""
    environment = os.environ | {"TMPDIR": str(working_directory)} | variables
    command = [sys.executable, "-c", LOOPBACK_ONLY_MAIN, "serve", str(model_directory)]
    with subprocess.Popen(command, env=environment, cwd=working_directory, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server, re.fullmatch(r"Open (http://127\.0\.0\.1:\d+/) .*\n", server.stdout.readline())[1]
        finally:
            server.terminate()
        output = server.stdout.read()
    assert server.returncode == 0
    assert "EXTERNAL_HOST" not in output
    assert TOKEN not in output
    assert not list(working_directory.iterdir())


@pytest.fixture(scope="module")
def server_url(model_directory, tmp_path_factory):
    with start_server(model_directory, tmp_path_factory.mktemp("server")) as (_, url):
        yield url


def assert_same_result(actual, expected):
    assert actual["expression"] == expected.expression
    np.testing.assert_allclose(actual["box"], expected.box, atol=1e-3)
    np.testing.assert_array_equal(masks.decode(actual["segmentation"]), expected.mask)


def submit_expression(page, expect, expression):
    """Submit `expression`, download the result's files, and return their paths by suffix."""
    page.get_by_label("Expression").fill(expression)
    page.get_by_role("button", name="Segment").click()
    expect(page.locator("#summary h3")).to_have_text(expression)
    links = page.locator("#downloads a[download]")
    expect(links).to_have_count(3)
    paths = {}
    for link in links.all():
        with page.expect_download() as download:
            link.click()
        file_name = download.value.suggested_filename
        assert re.fullmatch(r"\w+(\.mask)?\.\w+", file_name)
        paths[Path(file_name).suffix] = download.value.path()
    return paths


def test_downloads_from_the_page_match_the_python_api(model_directory, predictor, server_url, tmp_path):
    expect = pytest.importorskip("playwright.sync_api").expect
    image = Image.fromarray(refseg_jax.open_dataset("scenes", "val")[0].image[:, :48])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.rotate(90, expand=True).save(tmp_path / "rotated.JPG", exif=exif)
    register_heif_opener()
    image.save(tmp_path / "phone.heic")
    (tmp_path / "<b>corrupt.jpg").write_text("not an image")

    with open_page(server_url) as page:
        page.get_by_role("button", name="Segment").click()
        expect(page.locator("#summary")).to_contain_text("upload an image")
        expect(page.get_by_text(str(model_directory))).to_be_visible()
        page.locator("#upload").set_input_files(tmp_path / "<b>corrupt.jpg")
        expect(page.locator("#summary")).to_contain_text("<b>corrupt.jpg is not an image")
        for name, expressions in {"rotated.JPG": ["the red shape"], "phone.heic": HOSTILE_EXPRESSIONS}.items():
            page.locator("#upload").set_input_files(tmp_path / name)
            expect(page.locator("#preview img")).to_have_js_property("naturalWidth", 640)  # in portrait orientation
            for expression in expressions:
                downloads = submit_expression(page, expect, expression)
                expected = predictor.predict(tmp_path / name, expression)
                assert expected.mask.any()
                assert_same_result(json.loads(downloads[".json"].read_bytes()), expected)
                np.testing.assert_array_equal(np.array(Image.open(downloads[".png"])) > 0, expected.mask)
                assert Image.open(downloads[".jpg"]).size == image.size
        expect(page.locator("#summary")).to_contain_text("not in the model's vocabulary")
        example = page.locator("#examples button").last
        example.click()
        expect(page.locator("#summary h3")).to_have_text(example.inner_text())
        expect(page.locator("#downloads a").first).to_contain_text("scene_")
        save_screenshot(page, "demo")


def test_the_page_works_with_the_token_as_its_password():
    expect = pytest.importorskip("playwright.sync_api").expect
    with ServerThread(token=TOKEN) as server, open_page("about:blank") as blank_page:
        page = blank_page.context.browser.new_page(http_credentials={"username": "any", "password": TOKEN})
        page.goto(server.url)
        page.get_by_role("button", name="the spoon").click()
        expect(page.locator("#summary")).to_contain_text("box 0, 0, 600, 9")


def test_32_concurrent_clients_get_the_results_of_the_python_api(predictor, server_url):
    scenes = refseg_jax.open_dataset("scenes", "val")
    pairs = [(encode_png(Image.fromarray(scenes[n].image[:, : 64 + n])), scenes[n].expression) for n in range(32)]
    with (
        httpx.Client(base_url=server_url, headers=FORM_HEADERS, timeout=300, trust_env=False) as client,
        concurrent.futures.ThreadPoolExecutor(32) as executor,
    ):
        bodies = [encode_form(content, [expression]) for content, expression in pairs]
        responses = list(executor.map(lambda body: client.post("/v1/segment", content=body), bodies))
    for response, expected in zip(responses, predictor.predict_batch(pairs), strict=True):
        [actual] = response.json()["results"]
        assert_same_result(actual, expected)


def test_the_clients_in_the_guide_work(server_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    Image.new("RGB", (40, 30)).save("photo.jpg")
    guide = GUIDE_PATH.read_text().replace("http://127.0.0.1:8000/", server_url)
    namespace = {}
    exec(re.search(r"```py\n(.*?)```", guide, re.DOTALL)[1], namespace)
    assert namespace["mask"].shape == (30, 40)
    if shutil.which("curl"):
        command = re.search(r"```console\n\$ (curl .*)", guide)[1]
        assert len(json.loads(subprocess.check_output(command, shell=True))["results"]) == 2


def test_sigterm_stops_the_server_after_it_answers_an_accepted_request(model_directory, tmp_path):
    body = encode_form()
    headers = FORM_HEADERS | {"Authorization": f"Bearer {TOKEN}", "Content-Length": str(len(body))}
    with start_server(model_directory, tmp_path, REFSEG_TOKEN=TOKEN) as (server, url):
        connection = http.client.HTTPConnection("127.0.0.1", httpx.URL(url).port, timeout=300)
        connection.request("POST", "/v1/segment", body[:100], headers)
        assert httpx.get(url, trust_env=False).status_code == 401  # the server has now read the earlier headers too
        server.terminate()
        connection.send(body[100:])
        assert read_response(connection)[0] == 200
        server.wait(300)


def test_the_server_imports_no_jax():
    script = "import sys, refseg_jax.cli.serve, refseg_jax.serving.server; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
