"""The executor for each value of `data.engine`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from xcrossnet_rec.data.executors.base import Executor, Report
from xcrossnet_rec.data.executors.threads import Threads
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.install import explained_imports


@contextmanager
def open_executor(
    engine: str,
    work: Workspace | None = None,
    workers: int | None = None,
    report: Report | None = None,
) -> Iterator[Executor]:
    """`work` keeps the results of `map`. `workers` counts for this machine only."""
    if engine == "local":
        yield Threads(work.folder if work else Path(), workers, report)
    elif engine == "ray":
        with explained_imports():
            from xcrossnet_rec.data.executors.ray_tasks import RayTasks
        with RayTasks(work, workers, report) as executor:
            yield executor
    else:
        raise UserError(f"There is no engine '{engine}'. Choose local or ray.")
