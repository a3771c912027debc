"""Parsing a form, against the encoders of two HTTP clients and the bodies of others."""

import pytest

pytest.importorskip("fastapi", reason="needs pip install '.[serve]'")

import httpx
import urllib3
from hypothesis import given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from refseg_jax.serving.form_data import FormField, parse_form_data

CONTENT_TYPE = "multipart/form-data; boundary=boundary"
FIELD = b'--boundary\r\nContent-Disposition: form-data; name="a"\r\n\r\n'
CONTENTS = st.lists(st.sampled_from([b"\r\n", b"--", b"bound", b"\xff"]) | st.binary(max_size=4)).map(b"".join)
FILE_NAMES = st.text("ab; =é图", min_size=1)


@given(content=CONTENTS, file_name=FILE_NAMES, texts=st.lists(st.text(), max_size=3))
def test_fields_of_httpx_and_urllib3_are_recovered(content, file_name, texts):
    expected = [*(FormField("text", text, None) for text in texts), FormField("file", content, file_name)]
    request = httpx.Request("POST", "/", data={"text": texts}, files={"file": (file_name, content)})
    assert parse_form_data(request.read(), request.headers["content-type"], 4) == expected
    fields = [*(("text", text) for text in texts), ("file", (file_name, content))]
    assert parse_form_data(*urllib3.encode_multipart_formdata(fields), 4) == expected


@pytest.mark.parametrize(
    ("headers", "file_name"),
    [
        (b"Content-Type: image/png\r\ncontent-disposition: form-data; name=a; filename=b; filename*=utf-8''b", "b"),
        (rb'Content-Disposition: form-data; filename="b \"; name=\"c"; Name="a"', 'b "; name="c'),
        (rb'Content-Disposition: form-data; name="a"; filename="C:\images\b.png"', "b.png"),
        (b'Content-Disposition: form-data; name="a"; filename="caf\xe9"', "caf\ufffd"),
        (b'Content-Disposition: form-data; name="a"; filename=""', ""),
    ],
)
def test_header_variants_a_preamble_and_an_epilogue_are_accepted(headers, file_name):
    body = b"preamble\r\n--x y\r\n" + headers + b"\r\n\r\ncontent\r\n--x y--epilogue"
    content_type = 'multipart/form-data; charset=utf-8; boundary="x y"'
    assert parse_form_data(body, content_type, 1) == [FormField("a", b"content", file_name)]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        pytest.param(b"", "Unexpected end", id="empty"),
        pytest.param(FIELD + b"text\r\n--boundary", "Unexpected end", id="truncated"),
        pytest.param((FIELD + b"text\r\n") * 3 + b"--boundary--", "count exceeded", id="many fields"),
        pytest.param(FIELD + bytes(2**20 + 1) + b"\r\n--boundary--", "text field has more", id="long text"),
        pytest.param(
            b"--boundary\r\n" + bytes(2**13) + FIELD + b"\r\n--boundary--", "header length exceeded", id="long header"
        ),
        pytest.param(FIELD + b"caf\xe9\r\n--boundary--", "utf-8", id="text that is not UTF-8"),
        pytest.param(b"--boundary\r\n\r\ntext\r\n--boundary--", "Missing Content-Disposition", id="no header"),
    ],
)
def test_a_malformed_body_is_rejected_with_its_cause(body, cause):
    with pytest.raises(HTTPException, match=f"^400: .*{cause}"):
        parse_form_data(body, CONTENT_TYPE, 2)
