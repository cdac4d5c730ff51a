"""Lets a signal to any rank stop all of them at the same step."""

import signal
import threading
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

from xcrossnet_rec.cluster.world import World

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Stopped(Exception):
    """Raised on every rank at the same batch."""


class StopRequest:
    def __init__(self, world: World) -> None:
        self._world = world
        self._is_signalled = False
        self._former: dict[signal.Signals, Any] = {}
        self._votes = torch.zeros(1)
        self._counting: dist.Work | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._former = {number: signal.signal(number, self._note) for number in _SIGNALS}
        return self

    def __exit__(self, *_: type[BaseException] | BaseException | TracebackType | None) -> None:
        for number, handler in self._former.items():
            signal.signal(number, handler)

    def check(self) -> None:
        """Call once a batch on every rank. A vote is read a batch later, so none waits for it."""
        if self._world.control is None:
            if self._is_signalled:
                raise Stopped
            return
        if self._counting is not None:
            self._counting.wait()
            if self._votes.item():
                raise Stopped
        self._votes.fill_(self._is_signalled)
        self._counting = dist.all_reduce(self._votes, group=self._world.control, async_op=True)

    def _note(self, number: int, _frame: Any) -> None:
        if self._is_signalled and number == signal.SIGINT and self._world.size == 1:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self._is_signalled = True
