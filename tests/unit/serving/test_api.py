"""The routes of the JSON API, and their responses to invalid input."""

import io
import json
import socket
import struct
import tempfile
import urllib.error
import urllib.request
import zlib

import pytest

pytest.importorskip("fastapi", reason="needs pip install '.[serve]'")

import httpx
from helpers.browser import HOSTILE_EXPRESSIONS
from helpers.serving import FORM_HEADERS, PNG, BatchSegmenter, ServerThread, encode_form, make_png, read_response
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from refseg_jax.errors import UserError
from refseg_jax.inference.predictor import Predictor
from refseg_jax.io.images import MAX_PIXELS
from refseg_jax.serving import responses
from refseg_jax.serving.http_protocol import MAX_HEADER_BYTES
from refseg_jax.serving.limits import Limits

IMAGE_FIELD = ("image", ("a.png", PNG))
EXPRESSION_FIELD = ("expression", (None, "cup"))


@pytest.fixture(scope="module")
def server():
    with ServerThread(max_upload_mb=2, max_megapixels=50, max_expressions=16) as server:
        yield server


def declare_png_size(width, height):
    """Return a small PNG file whose header declares the given size."""
    chunk = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:]


def test_results_equal_those_of_the_python_api(server):
    expressions = ["cup", *HOSTILE_EXPRESSIONS, "cup"]
    expected = [result.to_json() for result in Predictor(BatchSegmenter()).predict(PNG, expressions)]
    assert server.post(PNG, expressions).json() == {"results": expected}


def test_exif_rotation_is_applied(server):
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (40, 30)).save(buffer, "JPEG", exif=exif)
    assert server.post(buffer.getvalue()).json()["results"][0]["segmentation"]["size"] == [40, 30]


def test_openapi_document_describes_the_actual_response(server):
    responses.Results.model_validate_json(server.post().content, strict=True, extra="forbid")
    document = server.client.get("/openapi.json").json()
    assert set(document["paths"]) == {"/v1/segment", "/health"}
    operation = document["paths"]["/v1/segment"]["post"]
    assert operation["requestBody"]["content"]["multipart/form-data"]["schema"]["required"] == ["image", "expression"]
    assert {"200", "413", "422", "429"} <= operation["responses"].keys()
    assert document["components"]["securitySchemes"]["token"]["scheme"] == "bearer"
    assert [server.client.get(path).status_code for path in ("/docs", "/redoc")] == [404, 404]


@pytest.mark.parametrize(
    ("content", "expressions", "status_code", "cause"),
    [
        pytest.param(b"", ["cup"], 422, "a.png is not an image", id="empty file"),
        pytest.param(b"text", ["cup"], 422, "a.png is not an image", id="text file"),
        pytest.param(PNG[:1000], ["cup"], 422, "cannot read the image a.png", id="truncated file"),
        pytest.param(PNG, [], 422, "at least one `expression`", id="no expression"),
        pytest.param(PNG, ["cup", " "], 422, "non-empty", id="blank expression"),
        pytest.param(PNG, ["cup " * 9], 422, "token limit", id="long expression"),
        pytest.param(PNG, ["cup"] * 17, 422, "at most 16 expressions, got 17", id="many expressions"),
        pytest.param(bytes(2**21), ["cup"], 413, "limit of 2 MiB", id="large body"),
        pytest.param(declare_png_size(8000, 7000), ["cup"], 413, "over 50 megapixels", id="many pixels"),
        pytest.param(declare_png_size(10**5, 10**5), ["cup"], 413, "over 50 megapixels", id="decompression bomb"),
        pytest.param(declare_png_size(8000, 6000), ["cup"] * 11, 413, "11 masks of 48.0", id="many mask pixels"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(server, content, expressions, status_code, cause):
    response = server.post(content, expressions)
    assert response.status_code == status_code
    assert cause in response.json()["detail"]
    assert (server.queue.request_count, server.queue.byte_count) == (0, 0)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ([EXPRESSION_FIELD], "one `image` field, got 0"),
        ([IMAGE_FIELD, IMAGE_FIELD, EXPRESSION_FIELD], "one `image` field, got 2"),
        ([IMAGE_FIELD, ("expression", ("a.txt", b"cup"))], "must be a text field"),
        ([IMAGE_FIELD, EXPRESSION_FIELD, ("path", (None, "a.png"))], "unknown field 'path'"),
    ],
)
def test_unexpected_fields_are_rejected(server, fields, cause):
    response = server.client.post("/v1/segment", files=fields)
    assert response.status_code == 422
    assert cause in response.json()["detail"]


def test_paths_and_urls_are_not_opened(server, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    for location in (str(tmp_path / "a.png"), f"{server.url}demo/examples/0.png"):
        for field in [(None, location), ("a.png", location.encode()), (location, b"")]:
            assert server.client.post("/v1/segment", files=[("image", field), EXPRESSION_FIELD]).status_code == 422


def test_malformed_bodies_are_rejected(server):
    assert server.client.post("/v1/segment", json={"expression": "cup"}).status_code == 415
    assert server.client.post("/v1/segment", headers={"Content-Type": "multipart/form-data"}).status_code == 400
    truncated_body = encode_form(PNG, ["cup", "the spoon"])[:-20]
    response = server.client.post("/v1/segment", content=truncated_body, headers=FORM_HEADERS)
    assert response.status_code == 400
    assert "Unexpected end" in response.json()["detail"]


@given(start=st.integers(0, 400), length=st.integers(0, 40), replacement=st.binary(max_size=8))
def test_a_mutated_body_never_causes_a_server_error(server, start, length, replacement):
    body = encode_form(make_png(4, 4))
    body = body[:start] + replacement + body[start + length :]
    assert server.client.post("/v1/segment", content=body, headers=FORM_HEADERS).status_code in (200, 400, 413, 422)


def test_an_oversized_body_is_rejected_before_it_is_sent(server):
    assert read_response(server.start_request(b"", length=10**12))[0] == 413


def test_a_chunked_body_has_the_same_limit(server):
    for content, status_code in [(PNG, 200), (bytes(2**21), 413)]:
        response = server.client.post("/v1/segment", content=iter([encode_form(content)]), headers=FORM_HEADERS)
        assert response.status_code == status_code


@pytest.mark.parametrize("framing", [b"", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"], ids=["header", "trailer"])
def test_an_unterminated_header_is_rejected_at_the_size_limit(server, framing):
    start = f"POST /v1/segment HTTP/1.1\r\nHost: localhost\r\nContent-Type: {FORM_HEADERS['Content-Type']}\r\n"
    with socket.create_connection(("127.0.0.1", server.port), timeout=60) as connection:
        connection.sendall((start.encode() + framing + b"Name: ").ljust(MAX_HEADER_BYTES + 1, b"a"))
        assert connection.recv(100).startswith(b"HTTP/1.1 400")


def test_the_header_limit_applies_to_each_request_of_a_connection(server):
    headers = {"Name": "a" * (MAX_HEADER_BYTES // 2)}
    assert [server.client.get("/openapi.json", headers=headers).status_code for _ in range(3)] == [200] * 3


def test_a_client_that_offers_http_2_gets_its_result(server):
    headers = FORM_HEADERS | {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    response = httpx.post(f"{server.url}v1/segment", content=encode_form(), headers=headers, trust_env=False)
    assert response.json() == server.post().json()
    assert response.status_code == 200


def test_a_client_that_reads_only_after_sending_gets_the_cause(server):
    request = urllib.request.Request(f"{server.url}v1/segment", bytes(2**25), FORM_HEADERS)
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
    assert "limit of 2 MiB" in json.load(caught.value)["detail"]


@pytest.mark.parametrize("path", ["/v1/segment", "/demo/segment", "/demo/preview"])
def test_a_large_upload_creates_no_temporary_file(server, path, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))  # creating a file there would fail
    assert server.post(PNG + bytes(3 * 2**19), path=path).status_code == 200


def test_limits_are_validated():
    assert Limits().max_megapixels * 10**6 == MAX_PIXELS
    with pytest.raises(UserError, match="--max-queue must be positive, got 0"):
        Limits(max_queue=0)
    with pytest.raises(UserError, match="--max-queue-mb must be at least --max-upload-mb"):
        Limits(max_upload_mb=2000)
