"""A Ray task for each block, on any of a cluster's nodes."""

import json
import os
import pickle
import socket
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any, Self

import pyarrow as pa
import ray
from ray import cloudpickle
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import xcrossnet_rec
from xcrossnet_rec.data.executors.base import Block, Report, Result
from xcrossnet_rec.data.executors.ray_session import session
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.locks import locked
from xcrossnet_rec.watchdog import waiting

RETRIES = 5
"""How often a block is tried again, after its worker or its node is lost."""
_QUEUED = 4096  # of a stage's blocks: enough for an autoscaler to see the demand


class RayTasks:
    """Ray starts with the first block that is still to do, and stops on leaving the `with`."""

    def __init__(self, work: Workspace | None, workers: int | None, report: Report | None) -> None:
        self._work, self._workers, self._report = work, workers, report or (lambda *_: None)
        self._stack, self._has_started = ExitStack(), False

    def __enter__(self) -> Self:
        if self._work and not self._work.is_remote:  # one process drives, and the others wait
            self._work.folder.mkdir(parents=True, exist_ok=True)
            self._stack.enter_context(locked(self._work.folder / "ray.lock"))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def map(
        self, function: Callable[[Block], Any], blocks: Sequence[Block], *, stage: str
    ) -> list[Any]:
        assert self._work, "only `stream` works with no workspace"
        kept = self._work / stage
        results = _stored_results(kept)
        left = ((at, block) for at, block in enumerate(blocks) if at not in results)
        self._report(stage, len(results), len(blocks))
        if len(results) < len(blocks):
            submit = self._submitter(partial(_keep_result, function, kept))
            running: list[Any] = []
            try:
                while running := running + list(map(submit, islice(left, _QUEUED - len(running)))):
                    with waiting():
                        done, running = ray.wait(running)
                    results.update(map(_result, done))
                    self._report(stage, len(results), len(blocks))
            finally:
                _cancel(running)
        return [results[at] for at in range(len(blocks))]

    def stream(
        self, function: Callable[[Block], Result], blocks: Iterable[Block]
    ) -> Iterator[Result]:
        submit, running = self._submitter(function), deque[Any]()
        ahead = 2 * int(ray.cluster_resources().get("CPU", 1))
        try:
            for block in blocks:
                running.append(submit(block))
                if len(running) > ahead:
                    yield _result(running.popleft())
            while running:
                yield _result(running.popleft())
        finally:
            _cancel(running)

    def _submitter(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        if not self._has_started:
            self._stack.enter_context(session(self._workers))
            self._stack.callback(self._drop_copies)
            self._has_started = True
            self._check_nodes()
        # Pickled by hand, since Ray would hand arrays over read-only, and unpickle for each task.
        packed = ray.put(cloudpickle.dumps(function))
        return lambda block: _task.remote(packed, cloudpickle.dumps(block))

    def _check_nodes(self) -> None:
        """Each node must run this release, and see the workspace."""
        probe = f"probe-{uuid.uuid4().hex}"
        if self._work:
            with self._work.write(probe) as path:
                path.touch()
        for task in _on_each_node(
            partial(_check_node, xcrossnet_rec.__version__, self._work), probe
        ):
            with suppress(_LostWorker):  # its blocks will go to the others
                _result(task)

    def _drop_copies(self) -> None:
        is_copied = self._work and self._work.is_remote
        if is_copied and (tasks := _on_each_node(Workspace.forget, self._work)):
            ray.wait(tasks, num_returns=len(tasks), timeout=30)


class _LostWorker(UserError):
    exit_status = os.EX_TEMPFAIL


def _run(packed: bytes, block: bytes) -> bytes:
    """In a worker, which has one core to itself."""
    os.environ.setdefault("POLARS_MAX_THREADS", "1")
    pa.set_cpu_count(1)
    try:
        return cloudpickle.dumps((_unpacked(packed)(pickle.loads(block)), None))
    except (UserError, OSError) as error:  # as a value, or Ray would wrap it in a traceback
        return cloudpickle.dumps((None, error))


_task = ray.remote(max_retries=RETRIES)(_run)
_unpacked = lru_cache(maxsize=1)(pickle.loads)  # a function may keep what it has loaded


def _result(task: Any) -> Any:
    try:
        with waiting():
            result, error = pickle.loads(ray.get(task))
    except RayTaskError as failure:
        if "No module named" not in str(failure):
            raise
        raise UserError(
            f"A Ray worker failed with: {str(failure).strip().splitlines()[-1]}. Install the same "
            "packages on every node."
        ) from None
    except RayError as failure:
        cause = "ran out of memory" if isinstance(failure, OutOfMemoryError) else "were lost"
        raise _LostWorker(
            f"Ray's workers {cause}, again and again ({type(failure).__name__}). Give each more "
            "memory, or lower data.chunk_mb. Run again to go on from what was finished."
        ) from None
    if error:
        raise error
    return result


def _cancel(tasks: Iterable[Any]) -> None:
    for task in tasks if ray.is_initialized() else ():
        ray.cancel(task)


def _on_each_node(function: Callable[[Any], Any], block: Any) -> list[Any]:
    packed = cloudpickle.dumps(function), cloudpickle.dumps(block)
    working = (node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU"))
    places = (NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in working)
    return [_task.options(num_cpus=0, scheduling_strategy=at).remote(*packed) for at in places]


def _check_node(version: str, work: Workspace | None, probe: str) -> None:
    node = f"The Ray node {socket.gethostname()}"
    if xcrossnet_rec.__version__ != version:
        raise UserError(
            f"{node} has xcrossnet-rec {xcrossnet_rec.__version__}, and this machine {version}. "
            "Install the same on every node."
        )
    if work and not work.exists(probe):
        raise UserError(
            f"{node} does not see {work.location}. Put data.cache in an object store, or on "
            "storage that all nodes share, at the same path."
        )


def _keep_result(
    function: Callable[[Any], Any], kept: Workspace, numbered: tuple[int, Any]
) -> tuple[int, Any]:
    """Stored by the worker, so that it outlives the driver, and in the form that `Threads` has."""
    text = json.dumps({"result": function(numbered[1])})
    with kept.write(str(numbered[0])) as path:
        path.write_text(text)
    return numbered[0], json.loads(text)["result"]


def _stored_results(kept: Workspace) -> dict[int, Any]:
    results = {}

    def load(name: str) -> None:
        with kept.open(name) as file:
            text = file.read()
        with suppress(ValueError):  # empty or torn, as a killed thread leaves it
            results[int(name)] = json.loads(text)["result"]

    with ThreadPoolExecutor(16) as threads:
        list(threads.map(load, filter(str.isdigit, kept.names())))
    return results
