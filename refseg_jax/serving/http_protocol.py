"""The HTTP parser of a connection: httptools, which is faster than h11, with two abilities that only h11 has."""

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 2**16


class HttpProtocol(HttpToolsProtocol):
    """Limits the size of the headers, and passes a connection that starts with an `Upgrade` header to h11.

    httptools would buffer headers of any size. It also drops the body of a request that offers an upgrade, and
    Java's `HttpClient` offers HTTP/2 by default.
    """

    _is_new_connection = True
    _header_byte_count = 0  # received since the last byte of a body or the end of a request, so it covers trailers too

    def data_received(self, data: bytes | memoryview) -> None:
        if self._is_new_connection:
            self._is_new_connection = False
            if b"\r\nupgrade:" in bytes(data).partition(b"\r\n\r\n")[0].lower():
                self._switch_to_h11(bytes(data))
                return
        self._header_byte_count += len(data)
        super().data_received(data)
        if self._header_byte_count > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers exceed {MAX_HEADER_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._header_byte_count = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_byte_count = 0
        super().on_message_complete()

    def _switch_to_h11(self, data: bytes) -> None:
        self.connections.discard(self)
        protocol = H11Protocol(self.config, self.server_state, self.app_state, self.loop)
        self.transport.set_protocol(protocol)
        protocol.connection_made(self.transport)
        protocol.data_received(data)
