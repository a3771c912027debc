"""Decides which requests the server accepts: by token, by `Host` header and by the origin of a browser's request."""

import base64
import hmac
import ipaddress
import os
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..errors import UserError
from .responses import make_error_response

TOKEN_VARIABLE = "REFSEG_TOKEN"
MIN_TOKEN_LENGTH = 16
HEALTH_PATH = "/health"  # needs no token, because a load balancer's probe has none


def choose_token(address: str) -> str | None:
    """Return the token for a server that listens on the IP `address`.

    It is the value of `TOKEN_VARIABLE`. Without that variable, it is None on loopback and random on any other address.
    """
    token = os.environ.get(TOKEN_VARIABLE)
    if token is None:
        return None if is_loopback(address) else secrets.token_urlsafe(24)
    if len(token) < MIN_TOKEN_LENGTH or not all("!" <= character <= "~" for character in token):
        raise UserError(f"{TOKEN_VARIABLE} must have at least {MIN_TOKEN_LENGTH} ASCII characters, without spaces")
    return token


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address. Other names are not resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class AccessMiddleware:
    """Rejects a request before its body is read.

    Args:
        app: The application that gets the accepted requests.
        token: The secret that clients must send. If it is None, the `Host` header must name the loopback interface
            instead. Otherwise a web site could point its own domain at 127.0.0.1 and call the server (DNS rebinding).
    """

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        rejection = self._find_rejection(scope) if scope["type"] == "http" else None
        await (rejection or self._app)(scope, receive, send)

    def _find_rejection(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if scope["method"] not in ("GET", "HEAD") and _is_cross_origin(headers):
            return make_error_response(403, "the request comes from a web page of another origin")
        if self._token is None:
            if not is_loopback(_parse_host_name(headers)):
                return make_error_response(
                    403, f"the Host header must be localhost or a loopback address, unless {TOKEN_VARIABLE} is set"
                )
        elif scope["path"] != HEALTH_PATH and not hmac.compare_digest(_parse_token(headers), self._token.encode()):
            return make_error_response(
                401,
                "the token is missing or wrong: send the header 'Authorization: Bearer TOKEN'",
                {"WWW-Authenticate": 'Basic realm="refseg", Bearer realm="refseg"'},  # a browser prompts for Basic
            )
        return None


def _is_cross_origin(headers: Headers) -> bool:
    """Return whether a browser sent the request for a page of another origin. Other clients send neither header."""
    if "sec-fetch-site" in headers:  # unlike `Host`, a reverse proxy does not change it
        return headers["sec-fetch-site"] not in ("same-origin", "none")
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")


def _parse_host_name(headers: Headers) -> str:
    """Return the `Host` header without its port, which a tunnel may change, or "" if it is malformed."""
    try:
        return urlsplit(f"//{headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _parse_token(headers: Headers) -> bytes:
    """Return the bearer token or the password of the `Authorization` header, or b"" if it has neither."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        try:
            return base64.b64decode(credentials).partition(b":")[2]
        except ValueError:
            return b""
    return credentials.strip().encode() if scheme.lower() == "bearer" else b""
