"""HTTP connections that drop a stalled client, which uvicorn's own would keep for ever."""

import asyncio
import json
from typing import Any

from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)

_SLOWEST_BYTES_A_SECOND = 10_000
_SECONDS_WHEN_STOPPING = 2.0
_MAX_HEADER_BYTES = 1 << 16


class TimedConnection(HttpToolsProtocol):
    """A client has `seconds` in hand while the server waits for it to send or to read.

    Each byte that it moves earns a little back, so a trickle runs out as silence does.
    """

    def __init__(self, *arguments: Any, seconds: float, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._seconds = seconds
        self._unanswered: list[RequestResponseCycle] = []
        self._header_bytes: int | None = None  # None: no headers are arriving
        self._unread = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._due = self.loop.time() + self._seconds
        self._timer = self.loop.call_later(self._seconds, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests
            cycle.disconnected = True
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._earn(len(data))
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        if (self._header_bytes or 0) > _MAX_HEADER_BYTES:
            self._drop(431, f"The headers pass {_MAX_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._header_bytes = 0
        self._restart()

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()
        self._unanswered.append(self.cycle)

    def on_response_complete(self) -> None:
        del self._unanswered[:1]
        self._unread = self.transport.get_write_buffer_size()
        self._restart()
        super().on_response_complete()

    def shutdown(self) -> None:
        self._seconds = min(self._seconds, _SECONDS_WHEN_STOPPING)
        self._timer.cancel()
        self._check()
        super().shutdown()

    def _restart(self) -> None:
        self._due = self.loop.time() + self._seconds

    def _earn(self, moved: int) -> None:
        earned = self._due + moved / _SLOWEST_BYTES_A_SECOND
        self._due = min(earned, self.loop.time() + self._seconds)

    def _check(self) -> None:
        unread = self.transport.get_write_buffer_size()
        self._earn(max(0, self._unread - unread))
        self._unread = unread
        if self._unanswered and not self._unanswered[0].more_body and not unread:
            self._restart()  # it is the client that waits
        left = self._due - self.loop.time()
        self._timer = self.loop.call_later(max(left, 0.05), self._check)
        if left <= 0:
            self._drop(408, "The request came too slowly (--client-seconds).")

    def _drop(self, status: int, message: str) -> None:
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            self.transport.abort()  # `close` would wait for the client to read
            return
        if self._unanswered or self._header_bytes is not None:
            body = json.dumps({"error": message}).encode()
            headers = b"content-type: application/json\r\nconnection: close\r\n"
            headers += b"content-length: %d\r\n\r\n" % len(body)
            self.transport.write(STATUS_LINE[status] + headers + body)
        for cycle in self._unanswered:
            cycle.disconnected = True
        self.transport.close()
