"""The token, and the protection against other web sites in a browser on the server's machine."""

import base64

import pytest

pytest.importorskip("fastapi", reason="needs pip install '.[serve]'")

from helpers.serving import TIMEOUT_SECONDS, ServerThread

from refseg_jax.errors import UserError
from refseg_jax.serving.access import TOKEN_VARIABLE, choose_token

TOKEN = "0123456789:abcdef"


@pytest.fixture(scope="module")
def open_server():
    with ServerThread() as server:
        yield server


@pytest.fixture(scope="module")
def token_server():
    with ServerThread(token=TOKEN) as server:
        assert server.is_ready.wait(TIMEOUT_SECONDS)
        yield server


def format_basic_credentials(password):
    return "Basic " + base64.b64encode(f"user:{password}".encode()).decode()


def test_only_a_loopback_address_has_no_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    assert [choose_token(address) for address in ("127.0.0.1", "::1")] == [None, None]
    tokens = {choose_token(address) for address in ("0.0.0.0", "::", "192.0.2.1")}
    assert list(map(len, tokens)) == [32] * 3
    monkeypatch.setenv(TOKEN_VARIABLE, TOKEN)
    assert choose_token("127.0.0.1") == choose_token("0.0.0.0") == TOKEN


@pytest.mark.parametrize("token", ["", "short", f"{TOKEN}\n", f"{TOKEN}é"])
def test_an_unusable_token_is_rejected(token, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, token)
    with pytest.raises(UserError, match="at least 16 ASCII characters"):
        choose_token("127.0.0.1")


@pytest.mark.parametrize(
    ("authorization", "status_code"),
    [
        (f"Bearer {TOKEN}", 200),
        (f"bearer {TOKEN}", 200),
        (format_basic_credentials(TOKEN), 200),
        (f"Bearer {TOKEN[:-1]}", 401),
        (f"Bearer {TOKEN}0", 401),
        (format_basic_credentials(""), 401),
        (TOKEN, 401),
        ("Basic a", 401),
        (b"Basic \xff", 401),
        (b"Bearer \xff", 401),
    ],
)
def test_the_token_is_checked(token_server, authorization, status_code):
    headers = {"Authorization": authorization, "Host": "server.example"}
    assert token_server.post(headers=headers).status_code == status_code


def test_every_route_but_health_needs_the_token(token_server):
    for path in ("/", "/openapi.json", "/demo/examples/0.png", "/health/"):
        assert token_server.client.get(path).status_code == 401
    for path in ("/v1/segment", "/demo/segment", "/demo/preview"):
        assert token_server.post(path=path).status_code == 401
    assert token_server.client.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("headers", "status_code"),
    [
        ({"Host": "localhost:9000"}, 200),
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Host": "site.example", "Origin": "http://site.example", "Sec-Fetch-Site": "same-origin"}, 403),
        ({"Host": "127.0.0.1.site.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "https://site.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:3000"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
    ],
)
def test_other_host_names_and_origins_are_rejected(open_server, headers, status_code):
    response = open_server.post(headers=headers)
    assert response.status_code == status_code
    assert "access-control-allow-origin" not in response.headers


def test_cached_credentials_do_not_authorize_another_origin(token_server):
    headers = {"Authorization": format_basic_credentials(TOKEN), "Origin": "https://site.example"}
    assert token_server.post(headers=headers).status_code == 403
