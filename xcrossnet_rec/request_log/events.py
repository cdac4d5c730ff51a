"""Turn posted events into the log's pending records."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any
from uuid import uuid4

import numpy as np
from pydantic_core import to_json

from xcrossnet_rec.bundle.events import OWN_ID
from xcrossnet_rec.bundle.rows import BadRows, blamed_on_rows
from xcrossnet_rec.bundle.spelling import Row
from xcrossnet_rec.cells import BadCells
from xcrossnet_rec.columns.encoder import quoted_cell
from xcrossnet_rec.data import served
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.request_log.columns import LogColumns, iso_time
from xcrossnet_rec.request_log.folder import Record
from xcrossnet_rec.request_log.pages import impression_id, item_keys
from xcrossnet_rec.request_log.request_id import RequestId
from xcrossnet_rec.tasks.binary import BinaryTask


def event_records(columns: LogColumns, rows: Sequence[Row], now: int) -> list[Record]:
    """Read posted events, or raise `BadRows`. Those with no time of their own are dated `now`."""
    for at in (at for at, row in enumerate(rows) if not isinstance(row, dict)):
        raise BadRows(f"events[{at}] is not an object of column names and values.")
    with blamed_on_rows():
        given = [columns.spelling.respelled(x, f"events[{at}]") for at, x in enumerate(rows)]
    ids = [RequestId.parse(row.get(served.REQUEST_ID)) for row in rows]
    # A model with no item's column knows a candidate only by its place in the answer.
    key = columns.item or served.POSITION
    cells = [
        (row if columns.item is None else own).get(key)
        for row, own in zip(rows, given, strict=True)
    ]
    keys = item_keys(cells, f"events[{{}}], column '{key}',")
    for at in (at for at, id in enumerate(ids) if id and not keys[at]):
        raise BadRows(f"events[{at}] has a request_id but no '{key}'. Say which item it is for.")
    happened, times = _settle_labels(columns, given), _times(columns, given)
    columns.without_bad_cells(given)

    records = []
    for row, own, id, key_of, positive, time in zip(
        rows, given, ids, keys, happened, times, strict=True
    ):
        is_named = any(own.get(x) is not None for x in columns.event_ids)
        if id:
            name, known_by = str(id), to_json([str(id), key_of, sorted(positive)])
            own |= dict.fromkeys(columns.event_ids, impression_id(name, key_of))
        else:  # with neither an id nor a time, nothing tells a repeat from a second event
            known_by = (
                to_json(sorted(row.items())) if is_named or time is not None else uuid4().bytes
            )
        identity = blake2b(known_by, digest_size=8).hexdigest()
        shared = columns.blank | {
            x: y for x, y in own.items() if x in columns.read and y is not None
        }
        shared[columns.time.source] = iso_time(id.micros if id else now if time is None else time)
        shared |= {served.REQUEST_ID: name} if id else {}
        record = {"id": name if id else identity, "closes": id and id.closes, "keys": [key_of]}
        record |= {"identity": int(identity, 16), "time": columns.time.source, "own": {}}
        record |= {"shared": shared, "by": key, "is_click": columns.main in positive}
        outcomes = [x for x in columns.outcomes if own.get(x) is not None]
        records.append(record | {"outcomes": outcomes, "positive": positive})
    return records


def as_logged(columns: LogColumns, row: Row, record: Record) -> Row:
    """Return an event that names a request, with the time, id and labels of its row in the log."""
    names = [columns.time.source, *columns.tasks, *record["outcomes"], *columns.event_ids]
    replaced, own = set(map(plain_name, names)), {name: record["shared"][name] for name in names}
    own[OWN_ID] = impression_id(record["id"], record["keys"][0])
    own |= {served.CLICKED: True} if record["is_click"] else {}
    return {name: cell for name, cell in row.items() if plain_name(name) not in replaced} | own


def _settle_labels(columns: LogColumns, rows: list[dict[str, Any]]) -> list[list[str]]:
    """Spell the rows' labels alike, fill in those that they imply, and list the positive ones."""
    happened: list[list[str]] = [[] for _ in rows]
    for name, task in columns.tasks.items():
        try:
            targets = columns.targets(name, [row.get(name) for row in rows]).tolist()
        except BadCells as fault:
            at = int(fault.rows.argmax())
            cell = quoted_cell(rows[at][name])
            raise BadRows(f"events[{at}], column '{name}': {cell} {fault.reason}.") from None
        is_plain = isinstance(task, BinaryTask) and not (task.positive or task.negative)
        for row, own, target in zip(rows, happened, targets, strict=True):
            if target != target:
                row.pop(name, None)
            elif is_plain:
                row[name] = int(target)
            own += [name] * (target > 0)
    for row, own in zip(rows, happened, strict=True):
        if row.keys().isdisjoint(columns.tasks) and columns.tasks[columns.main].is_event:
            own.append(columns.main)  # an event that says nothing else is a click
        for name in own:  # which grows, since a purchase implies the click that it comes after
            if (after := columns.tasks[name].after) and after not in row and after not in own:
                own.append(after)
            row.setdefault(name, columns.positive(name))
    return happened


def _times(columns: LogColumns, rows: Sequence[Row]) -> list[int | None]:
    name = columns.time.source
    try:
        seconds = columns.time.parse([row.get(name) for row in rows], columns.format)
    except BadCells as fault:
        at = int(fault.rows.argmax())
        cell = quoted_cell(rows[at][name])
        raise BadRows(f"events[{at}], column '{name}': {cell} {fault.reason}.") from None
    return [None if x != x else int(x) for x in np.round(seconds * 1e6).tolist()]
