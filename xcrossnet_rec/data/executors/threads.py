"""This process's threads, which share a stage with any other process that has the same folder."""

import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from xcrossnet_rec.data.executors.base import Block, Report, Result
from xcrossnet_rec.locks import locked

_current: ContextVar["Threads | None"] = ContextVar("executor", default=None)


class Threads:
    """A block's result is a file in `folder`, locked by whoever works on it."""

    def __init__(
        self, folder: Path = Path(), workers: int | None = None, report: Report | None = None
    ) -> None:
        self._folder, self._report = folder, report or (lambda *_: None)
        # One more than the cores, since at any time one may be waiting for the disk.
        self._workers = workers or min(len(os.sched_getaffinity(0)) + 1, 8)
        self._running = threading.Semaphore(self._workers)
        self._in_hand = threading.Semaphore(self._workers + 1)
        self.cancelled = threading.Event()

    def map(
        self, function: Callable[[Block], Any], blocks: Sequence[Block], *, stage: str
    ) -> list[Any]:
        folder = self._folder / stage
        folder.mkdir(parents=True, exist_ok=True)
        results: dict[int, Any] = {}

        def attempt(number: int, wait: bool) -> None:
            _current.set(self)
            with locked(folder / str(number), wait=wait) as file:
                if file:
                    results[number] = _once(function, blocks[number], file)
            self._report(stage, len(results), len(blocks))

        self._report(stage, 0, len(blocks))
        for wait in (False, True):  # first the blocks that nobody holds, then the rest
            left = [number for number in range(len(blocks)) if number not in results]
            with ThreadPoolExecutor(self._workers) as threads:
                try:
                    for future in [threads.submit(attempt, number, wait) for number in left]:
                        future.result()
                except BaseException:
                    self.cancelled.set()
                    threads.shutdown(cancel_futures=True)
                    raise
        return [results[number] for number in range(len(blocks))]

    def stream(
        self, function: Callable[[Block], Result], blocks: Iterable[Block]
    ) -> Iterator[Result]:
        def run(block: Block) -> Result:
            try:
                with self._running:
                    return function(block)
            finally:
                self._in_hand.release()

        futures: deque[Future[Result]] = deque()
        with ThreadPoolExecutor(self._workers) as threads:
            for block in until_cancelled(blocks):
                self._in_hand.acquire()
                futures.append(threads.submit(run, block))
                while futures and (futures[0].done() or len(futures) > 2 * self._workers):
                    yield futures.popleft().result()
            yield from (future.result() for future in futures)


def spread(function: Callable[[Block], Result], blocks: Iterable[Block]) -> list[Result]:
    """Within a mapped function, apply another on this process's idle threads, if it has any."""
    threads = _current.get()
    return list(threads.stream(function, blocks) if threads else map(function, blocks))


def until_cancelled(items: Iterable[Block]) -> Iterator[Block]:
    """Iterate within a mapped function, but give up once another has failed or the user has."""
    threads = _current.get()
    for item in items:
        if threads and threads.cancelled.is_set():
            raise CancelledError
        yield item


def _once(function: Callable[[Block], Any], block: Block, file: IO[bytes]) -> Any:
    """The result that a locked file holds. An empty or torn one means the block is still to do."""
    file.seek(0)
    try:
        return json.loads(file.read())["result"]
    except ValueError:
        pass
    text = json.dumps({"result": function(block)})
    file.truncate(0)
    file.write(text.encode())
    return json.loads(text)["result"]
