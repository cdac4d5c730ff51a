"""Sharing out tasks among threads, and among processes that have only a folder in common.

The locks are `flock`s, which the system lets go when their holder dies.
"""

import fcntl
import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

T = TypeVar("T")

Report = Callable[[str, int, int], None]
"""Told a stage's name, how many of its tasks are finished, and how many it has."""


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[BinaryIO | None]:
    """Yield the locked file, or without `wait` None if another holds it."""
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, mode if wait else mode | fcntl.LOCK_NB)
        except BlockingIOError:
            held = None
        else:
            held = file
        yield held


def _once(task: Callable[[], Any], file: BinaryIO) -> Any:
    """The result that a locked file holds. An empty or torn one means the task is still to do."""
    file.seek(0)
    try:
        return json.loads(file.read())["result"]
    except ValueError:
        pass
    text = json.dumps({"result": task()})
    file.truncate(0)
    file.write(text.encode())
    return json.loads(text)["result"]


class Crew:
    """This process's threads. A task's result is a file in `folder`, so it is done once."""

    def __init__(self, folder: Path, workers: int | None, report: Report | None = None) -> None:
        self.folder, self._report = folder, report or (lambda *_: None)
        # One more than the cores, since at any time one may be waiting for the disk.
        self._workers = workers or min(len(os.sched_getaffinity(0)) + 1, 8)
        self._running = threading.Semaphore(self._workers)
        self._in_hand = threading.Semaphore(self._workers + 1)
        self._stopping = threading.Event()

    def share(self, stage: str, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """Every task's JSON result: first do those that nobody holds, then wait for the rest."""
        folder = self.folder / stage
        folder.mkdir(parents=True, exist_ok=True)
        results: dict[int, Any] = {}

        def attempt(number: int, wait: bool) -> None:
            with locked(folder / str(number), wait=wait) as file:
                if file:
                    results[number] = _once(tasks[number], file)
            self._report(stage, len(results), len(tasks))

        self._report(stage, 0, len(tasks))
        for wait in (False, True):
            left = [number for number in range(len(tasks)) if number not in results]
            with ThreadPoolExecutor(self._workers) as threads:
                try:
                    for future in [threads.submit(attempt, number, wait) for number in left]:
                        future.result()
                except BaseException:
                    self._stopping.set()
                    threads.shutdown(cancel_futures=True)
                    raise
        return [results[number] for number in range(len(tasks))]

    def checked(self, items: Iterable[T]) -> Iterator[T]:
        """Iterate within a task, but give up once another has failed or the user has."""
        for item in items:
            if self._stopping.is_set():
                raise CancelledError
            yield item

    def spread(self, jobs: Iterable[Callable[[], T]]) -> list[T]:
        """Within a task, run jobs on the idle cores. Few are drawn ahead: each holds a block."""

        def run(job: Callable[[], T]) -> T:
            try:
                with self._running:
                    return job()
            finally:
                self._in_hand.release()

        results: list[T] = []
        futures: deque[Future[T]] = deque()
        with ThreadPoolExecutor(self._workers) as threads:
            for job in self.checked(jobs):
                self._in_hand.acquire()
                futures.append(threads.submit(run, job))
                while futures and futures[0].done():
                    results.append(futures.popleft().result())
            return results + [future.result() for future in futures]
