"""List the kinds of task by the names that `data.labels` gives them."""

from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny

from xcrossnet_rec.tasks.base import Task
from xcrossnet_rec.tasks.binary import BinaryTask
from xcrossnet_rec.tasks.next_item import NextItemTask
from xcrossnet_rec.tasks.number import NumberTask

KINDS: dict[str, type[Task]] = {
    "binary": BinaryTask,
    "number": NumberTask,
    "next_item": NextItemTask,
}


def task_class(kind: Any) -> type[Task]:
    if kind not in KINDS:
        raise ValueError(f"there is no kind of label '{kind}'. Known: {', '.join(KINDS)}")
    return KINDS[kind]


def _as_its_kind(task: Any) -> Any:
    return task_class(task.get("kind")).model_validate(task) if isinstance(task, dict) else task


AnyTask = Annotated[SerializeAsAny[Task], BeforeValidator(_as_its_kind)]
"""The type of a field that stores a task of any kind."""
