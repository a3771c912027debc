"""Runs the application with uvicorn: the listening socket, the handling of connections, and the shutdown."""

import asyncio
import contextlib
import errno
import socket
import time
from collections.abc import Callable
from concurrent.futures import Future

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..errors import UserError
from .api import create_app
from .http_protocol import HttpProtocol
from .request_queue import RequestQueue

DEFAULT_PORTS = range(7860, 7960)
LINGER_SECONDS = 5  # the time for which the rest of a rejected body is read and discarded
SHUTDOWN_GRACE_SECONDS = 5  # the time that transfers get to finish once the queue is empty
KEEP_ALIVE_SECONDS = 75  # above the idle timeouts of common clients and proxies, so that they close first


def open_listener(host: str, port: int | None) -> socket.socket:
    """Return a socket that listens on `host`, at `port` or else at the first free one of `DEFAULT_PORTS`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate_port in DEFAULT_PORTS if port is None else [port]:
        try:
            listener = socket.create_server((host, candidate_port), family=family, backlog=2048)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                continue
            break
        # Connections inherit this. Without it, a response's body waits 40 ms for the acknowledgement of its headers.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    raise UserError(f"cannot listen on {host}:{candidate_port}: choose another --port or --host")


def format_url(listener: socket.socket) -> str:
    """Return the URL of the demo page at `listener`."""
    address, port = listener.getsockname()[:2]
    return f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"


class Server(uvicorn.Server):
    """Serves the model of `queue`. Setting `should_exit`, as uvicorn does on SIGINT and SIGTERM, stops it.

    Args:
        queue: Runs the requests.
        model_name: The name that the demo page shows.
        token: The secret that clients must send, or None for a server on the loopback interface.
    """

    def __init__(self, queue: RequestQueue, model_name: str, token: str | None) -> None:
        config = uvicorn.Config(
            LingeringMiddleware(create_app(queue, model_name, token)),
            http=HttpProtocol,
            ws="none",
            lifespan="off",
            log_config=None,  # the default would reconfigure logging for the whole process
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self.queue = queue

    def serve_until_stopped(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serve on `listener`, and call `on_ready` after the warm-up. If the warm-up fails, raise its exception."""

        def handle_warm_up(warm_up: Future[None]) -> None:
            if warm_up.exception():
                self.should_exit = True
            elif not self.should_exit:
                on_ready()

        self.queue.batcher.warm_up.add_done_callback(handle_warm_up)
        with self.queue.batcher:
            self.run([listener])
        self.queue.batcher.warm_up.result()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Stop listening and answer the queued requests, however long they take. Then close stalled connections."""
        graceful_shutdown = asyncio.create_task(super().shutdown(sockets))
        deadline = time.monotonic() + SHUTDOWN_GRACE_SECONDS
        while not graceful_shutdown.done():
            await asyncio.wait([graceful_shutdown], timeout=0.1)
            if self.queue.request_count:
                deadline = time.monotonic() + SHUTDOWN_GRACE_SECONDS
            if self.force_exit or time.monotonic() > deadline:  # a second Ctrl-C sets `force_exit`
                for connection in list(self.server_state.connections):
                    connection.transport.abort()
        await graceful_shutdown


class LingeringMiddleware:
    """Discards the unread body of a request after its response is sent, before the connection may close.

    Closing a socket with unread data resets it. A client that reads only after it has sent everything, as
    `urllib.request` does, would then get a broken pipe instead of the status and the cause.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_unread_body = scope["method"] == "POST"

        async def receive_message() -> Message:
            nonlocal has_unread_body
            message = await receive()
            has_unread_body = message.get("more_body", False)
            return message

        async def send_message(message: Message) -> None:
            if has_unread_body and message["type"] == "http.response.body" and not message.get("more_body"):
                await send({**message, "more_body": True})  # complete for the client, which has its Content-Length
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        while has_unread_body:
                            await receive_message()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, receive_message, send_message)
