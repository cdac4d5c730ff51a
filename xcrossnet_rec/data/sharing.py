"""Sharing out tasks among threads, and among processes that have only a folder in common.

The locks are `flock`s, which the system lets go when their holder dies.
"""

import fcntl
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from xcrossnet_rec.storage import read_json, write_json

T = TypeVar("T")

Report = Callable[[str, int, int], None]
"""Told a stage's name, how many of its tasks are finished, and how many it has."""


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Yield whether the lock is held, which with `wait` it always is."""
    with path.open("a+b") as file:
        try:
            fcntl.flock(
                file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (not wait) * fcntl.LOCK_NB
            )
        except BlockingIOError:
            held = False
        else:
            held = True
        yield held


class Crew:
    """This process's threads. A task's result is a file in `folder`, so it is done once."""

    def __init__(self, folder: Path, workers: int | None, report: Report | None = None) -> None:
        self.folder, self._report = folder, report
        self._workers = workers or min(len(os.sched_getaffinity(0)), 8)
        self._running = threading.Semaphore(self._workers)
        self._in_hand = threading.Semaphore(self._workers + 1)
        self._stopping = threading.Event()

    def share(self, stage: str, tasks: Sequence[Callable[[], Any]]) -> list[Any]:
        """Every task's JSON result: first do those that nobody holds, then wait for the rest."""
        folder = self.folder / stage
        folder.mkdir(parents=True, exist_ok=True)
        results = [folder / f"{number}.json" for number in range(len(tasks))]
        finished: set[Path] = set()

        def attempt(task: Callable[[], Any], result: Path, wait: bool) -> None:
            if not result.exists():
                with locked(result.with_suffix(".lock"), wait=wait) as held:
                    if not held:
                        return
                    if not result.exists():
                        write_json(result, task())
            finished.add(result)
            if self._report:
                self._report(stage, len(finished), len(tasks))

        if self._report:
            self._report(stage, 0, len(tasks))
        for wait in (False, True):
            left = [pair for pair in zip(tasks, results, strict=True) if pair[1] not in finished]
            with ThreadPoolExecutor(self._workers) as threads:
                try:
                    for future in [threads.submit(attempt, *pair, wait) for pair in left]:
                        future.result()
                except BaseException:
                    self._stopping.set()
                    threads.shutdown(cancel_futures=True)
                    raise
        return [read_json(result) for result in results]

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
