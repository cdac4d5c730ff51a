"""Find the user, item, time and position columns, and set what follows from them."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.cells.times import parse_times
from xcrossnet_rec.columns.recognition import ID_SUFFIX, ITEM_NAME, Cells, Decision, Holds, is_named
from xcrossnet_rec.columns.timestamp.kind import ANOTHER_MOMENT
from xcrossnet_rec.data.derive.proposals import propose
from xcrossnet_rec.data.init.draft import Draft
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.settings import seconds
from xcrossnet_rec.tasks.base import Task

_USER = re.compile(
    rf"(\w+_)?uid|(user_)?(user|customer|member|visitor|viewer|buyer|account|reviewer|listener|player){ID_SUFFIX}"
)
_POSITION = re.compile(
    r"((display|ad|page|list|feed|slot|banner|result|impression)_)?(position|pos|rank|slot)(_(in|on)_\w+)?"
)


def _named(pattern: re.Pattern[str], columns: Sequence[Cells]) -> list[Cells]:
    return [one for one in columns if one.named and is_named(pattern, one.name)]


def _in_the_log(draft: Draft, *contents: Holds) -> list[Cells]:
    return [cells for cells in draft.holding(*contents) if cells.name not in draft.joined_by]


def find_user(draft: Draft) -> str | None:
    """Set `data.group`, if one column is clearly the user."""
    if "group" in draft.given.model_fields_set:
        group = plain_name(draft.given.group or "")
        return next((name for name in draft.cells if plain_name(name) == group), None)
    users = [one for one in _named(_USER, _in_the_log(draft, Holds.ID)) if len(one.present) >= 5]
    if len(users) != 1:
        return None
    draft.data["group"] = user = users[0].name
    draft.findings["Group"] = f"{user!r}: rankings are also judged within each of its values"
    return user


def find_item(draft: Draft, user: str | None) -> str | None:
    """Find the item by its name, or else as a history's target, or else as a side table's key."""
    if draft.given.item:
        item = plain_name(draft.given.item)
        return next((name for name in draft.cells if plain_name(name) == item), None)
    categories = [one for one in _in_the_log(draft, Holds.ID) if one.name != user]
    targets = {draft.settings(one.name).get("target") for one in draft.holding(Holds.IDS)}
    for candidates in (
        _named(ITEM_NAME, categories),
        [one for one in categories if one.name in targets],
        [one for one in categories if one.name in draft.joined_by.values()],
    ):
        if candidates:
            return max(candidates, key=lambda cells: len(cells.present)).name
    return None


def find_time(draft: Draft) -> tuple[str, NDArray[np.float64]] | None:
    """Find the column that says when each row happened, and its sampled seconds."""
    named = draft.given.split.time
    candidates = [
        cells
        for cells in _in_the_log(draft, Holds.TIME)
        if (cells.name == named if named else not ANOTHER_MOMENT.search(cells.name.lower()))
        and cells.counts.sum() == len(cells.codes)
    ]
    if not candidates:
        return None
    cells = max(candidates, key=lambda cells: len(cells.present))
    parse = partial(parse_times, pattern=draft.settings(cells.name).get("format"))
    return cells.name, cells.parsed(parse, draft.format).take(cells.codes)


def cut_by_time(
    draft: Draft, name: str, times: NDArray[np.float64], targets: NDArray[np.float32]
) -> None:
    """Split by time if possible, since a model is used on later rows than it learnt from."""
    split = draft.given.split
    draft.data["split"] = {"time": name}
    if "by" in split.model_fields_set:
        return
    shares = np.array([1 - split.valid - split.test, 1 - split.test])
    parts = np.split(targets[np.argsort(times, kind="stable")], (shares * len(times)).astype(int))
    have_both_labels = (len(np.unique(one[~np.isnan(one)])) > 1 for one in parts if len(one))
    if draft.given.valid or all(have_both_labels):
        draft.data["split"] = {"by": "time", "time": name}
        draft.findings["Split"] = f"by {name!r}: the latest rows validate and test"
    else:
        draft.findings["Split"] = f"at random: cut by {name!r}, a split would have one label only"


def propose_fixed_position(draft: Draft) -> None:
    """Serve the position as a constant: it explains clicks, but is unknown before ranking."""
    for cells in _named(_POSITION, _in_the_log(draft, Holds.ID, Holds.AMOUNT)):
        if cells.share(r"^\d{1,3}$") == 1:
            top = min(map(int, cells.present.to_pylist()))
            reason = f"seems to be the place on the page, so candidates are ranked as if at {top}"
            draft.revise(cells.name, draft.settings(cells.name) | {"serve_as": top}, reason)


def propose_derived(
    draft: Draft, user: str, item: str, times: NDArray[np.float64], tasks: Sequence[Task]
) -> None:
    """Add a history and counters, but only with `--join` or `data.lag`: they hold state."""
    given, title = draft.given, "History and counters"
    by = draft.data["split"].get("by", given.split.by)
    if not (draft.data.get("joins") or "lag" in given.model_fields_set):
        draft.findings[title] = "none. To have them made from the log, add data.lag=1d"
    elif by != "time" and not (given.valid and (given.test or not given.split.test)):
        draft.findings[title] = "none, since they need a split by time"
    elif np.nanmax(times) - np.nanmin(times) < 2 * seconds(given.lag):
        draft.findings[title] = (
            f"none: the log is too short for a lag of {given.lag}. Lower data.lag"
        )
    else:
        attributes = [one for one in draft.holding(Holds.ID) if one.name not in (user, item)]
        attributes = [one for one in attributes if _describes(one, draft.cells[item])]
        attributes.sort(key=lambda cells: -len(cells.present))
        columns = propose(user, item, [one.name for one in attributes], tasks)
        for name in (name for name in columns if name not in draft.cells):
            draft.decisions[name] = Decision(columns[name], "made from the log's earlier rows")
        draft.data["lag"] = given.lag
        draft.findings[title] = f"by {user!r} and {item!r}, from rows at least {given.lag} old"


def _describes(attribute: Cells, item: Cells) -> bool:
    """Tell whether each item keeps one value of the attribute, as a book does its author."""
    pairs = np.unique(item.codes.astype(np.int64) * len(attribute.texts) + attribute.codes)
    repeats = len(item.codes) - len(item.texts)
    return len(attribute.present) > 1 and len(pairs) - len(item.texts) <= 0.01 * repeats
