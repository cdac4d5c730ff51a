"""The history and counters that `init` proposes for a log with a user, an item and a time."""

from collections.abc import Sequence
from typing import Any

from xcrossnet_rec.tasks.base import Task

MAX_ATTRIBUTES, MAX_OUTCOMES = 3, 3


def propose(
    user: str, item: str, item_attributes: Sequence[str], tasks: Sequence[Task]
) -> dict[str, dict[str, Any]]:
    """Entries for `data.columns`. `item_attributes` are categories such as the item's author."""
    main, attributes = tasks[0], item_attributes[:MAX_ATTRIBUTES]
    history = {"by": user, "item": item} | ({"where": main.name} if main.is_event else {})
    columns: dict[str, dict[str, Any]] = {
        f"{item}_history": {"kind": "sequence", "target": item, "from_log": history}
    }
    for key in (item, user):
        columns[f"{key}_count"] = {"kind": "counter", "by": [key]}
    means = [([key], task) for task in tasks[:MAX_OUTCOMES] for key in (item, user)]
    means += [([attribute], main) for attribute in attributes]
    for keys, task in means:
        name = "_".join([*keys, task.name, "rate" if task.is_event else "mean"])
        columns[name] = {"kind": "counter", "by": keys, "of": task.name}
    return columns
