"""Taking requests in: a bounded body, then a bounded queue, or else a quick refusal."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from fastapi import Request, Response
from starlette.requests import ClientDisconnect

from xcrossnet_rec.serving.messages import Refusal
from xcrossnet_rec.serving.settings import ServerSettings

_SMALL_BODY = 8192  # bytes. Scoring so little is quicker than handing it to a thread.
_AT_ONCE = 2  # so that one large request does not hold up all the others
_BODIES_HELD = 4  # of the largest size
_LONGEST_WAIT = 1.0  # seconds. An answer that starts later is of little use to a ranker.


class Admission:
    """One worker's queue. Only the event loop's thread changes its counts."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._threads = ThreadPoolExecutor(_AT_ONCE, "scoring")
        self._queued = self._bytes_held = 0

    async def answer(self, request: Request, work: Callable[[bytes], Response]) -> Response:
        """What `work` makes of the request's body."""
        if request.headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "Compressed bodies are not read. Send it uncompressed.")
        self._limit_body(int(request.headers.get("content-length", 0)))
        chunks, size = [], 0
        try:
            async for chunk in request.stream():
                chunks.append(chunk)
                size += len(chunk)
                self._bytes_held += len(chunk)
                self._limit_body(size)
                # Small requests still get in while slow uploads hold the room.
                is_full = self._bytes_held > _BODIES_HELD * self._settings.max_body_bytes
                if is_full and size > _SMALL_BODY:
                    raise _busy()
            chunks = [b"".join(chunks)]
            return await self._in_turn(work, chunks[0])
        except ClientDisconnect:
            raise Refusal(400, "The client left before it had sent the body.") from None
        finally:
            self._bytes_held -= size

    async def _in_turn(self, work: Callable[[bytes], Response], body: bytes) -> Response:
        if self._queued >= self._settings.max_queue:
            raise _busy()
        latest = time.monotonic() + _LONGEST_WAIT

        def start() -> Response:
            if time.monotonic() > latest:
                raise _busy()
            return work(body)

        self._queued += 1
        try:
            if len(body) > _SMALL_BODY:
                return await asyncio.get_running_loop().run_in_executor(self._threads, start)
            await asyncio.sleep(0)  # lets all requests that have arrived be counted first
            return start()
        finally:
            self._queued -= 1

    def _limit_body(self, size: int) -> None:
        if size > (limit := self._settings.max_body_bytes):
            raise Refusal(413, f"The body passes {limit:,} bytes. Split it (--max-body-mb).")


def _busy() -> Refusal:
    return Refusal(503, "The server is busy. Try again, or give it more --workers.")
