"""Where a training step's time goes: a split that is always taken, and a trace on request."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor, nn, profiler

from xcrossnet_rec.cluster.world import World

T = TypeVar("T")
Part = Literal["data", "tables", "communication", "dense"]

_UNTRACED_STEPS, _TRACED_STEPS = 5, 5  # the first steps build the pipeline and DDP's buckets


class Stopwatch:
    """Charges every moment of training to one part of the step. It stands still in between.

    On a GPU it reads events on the main stream without waiting for them, so work that other
    streams hide costs nothing, and the wait for data counts only while the GPU is idle.
    """

    def __init__(self, world: World) -> None:
        self.steps = 0
        self.exchange: Part = "communication" if world.size > 1 else "tables"
        """What TorchRec does around its kernels, which on a lone rank sends nothing."""
        self._milliseconds = dict.fromkeys(get_args(Part), 0.0)
        self._part: Part | None = None
        self._marks: deque[tuple[Part | None, Any]] = deque()
        on_gpu = world.device.type == "cuda"
        self._stream = torch.cuda.current_stream(world.device) if on_gpu else None

    def switch(self, part: Part) -> None:
        """If it is running, charge the time from now on to `part`."""
        if self._part not in (None, part):
            self._mark(part)

    @contextmanager
    def running(self, part: Part | None) -> Iterator[None]:
        """Start with `part`, or stand still for `None`, and go back afterwards."""
        former = self._part
        self._mark(part)
        try:
            yield
        finally:
            self._mark(former)

    def call(self, part: Part, function: Callable[..., T], *arguments: Any) -> T:
        """Charge a call to `part`, and with it the last step of its result's backward pass."""
        if torch.compiler.is_compiling() or (former := self._part) is None:
            return function(*arguments)
        self.switch(part)
        result = function(*arguments)
        self.switch(former)
        if isinstance(result, Tensor) and result.grad_fn is not None:
            result.grad_fn.register_prehook(lambda _: self.switch(part))
            result.grad_fn.register_hook(lambda *_: self.switch(former))
        return result

    def watch(self, module: nn.Module, part: Part) -> None:
        """Treat every call of `module` as `call` does."""
        forward = module.forward
        module.forward = lambda *given, **named: self.call(part, lambda: forward(*given, **named))

    def switch_at_gradient(self, values: Tensor, part: Part) -> None:
        """Switch when the backward pass reaches `values`."""
        if self._part is not None and values.requires_grad:
            values.register_hook(lambda _: self.switch(part))

    def milliseconds_a_step(self) -> dict[str, float]:
        """Each part's mean. Empty if no step was taken."""
        if self._stream is not None:
            self._stream.synchronize()
            self._settle()
        return {
            part: total / self.steps for part, total in self._milliseconds.items() if self.steps
        }

    def _mark(self, part: Part | None) -> None:
        if self._stream is None:
            mark: Any = _HostEvent()
        else:
            mark = self._stream.record_event(torch.cuda.Event(enable_timing=True))
        self._part = part
        self._marks.append((part, mark))
        self._settle()

    def _settle(self) -> None:
        while len(self._marks) > 1 and self._marks[1][1].query():
            part, start = self._marks.popleft()
            if part is not None:
                self._milliseconds[part] += start.elapsed_time(self._marks[0][1])


class _HostEvent:
    """The part of a CUDA event's interface that the stopwatch uses."""

    def __init__(self) -> None:
        self._time = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_HostEvent") -> float:
        return 1000 * (end._time - self._time)


@contextmanager
def tracing(path: Path | None, steps: int) -> Iterator[Callable[[], None]]:
    """Trace a few of the coming `steps` into `path`, if given. Call the result after each."""
    if path is None:
        yield lambda: None
        return
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports its start and stop
    path.parent.mkdir(exist_ok=True)
    traced = min(_TRACED_STEPS, steps)
    untraced = min(_UNTRACED_STEPS, steps - traced)

    def action(step: int) -> profiler.ProfilerAction:
        actions, last = profiler.ProfilerAction, untraced + traced - 1
        if untraced <= step <= last:
            return actions.RECORD_AND_SAVE if step == last else actions.RECORD
        return actions.WARMUP if step == untraced - 1 else actions.NONE

    with profiler.profile(
        schedule=action,
        on_trace_ready=lambda trace: trace.export_chrome_trace(str(path)),
        record_shapes=True,
    ) as trace:
        yield trace.step
