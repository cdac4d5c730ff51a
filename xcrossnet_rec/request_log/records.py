"""Turn answered requests and posted events into the log's pending records."""

from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
from pydantic_core import from_json, to_json

from xcrossnet_rec.bundle.recommending.recommender import Recommender
from xcrossnet_rec.bundle.recommending.rules import hashes_of
from xcrossnet_rec.bundle.request import ScoringRequest
from xcrossnet_rec.bundle.rows import BadRows, blamed_on_rows
from xcrossnet_rec.bundle.spelling import Row
from xcrossnet_rec.cells import BadCells
from xcrossnet_rec.cells.texts import column_of
from xcrossnet_rec.columns.encoder import quoted_cell
from xcrossnet_rec.data import served
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.request_log.columns import LogColumns, iso_time
from xcrossnet_rec.request_log.folder import AS_GIVEN, Record
from xcrossnet_rec.request_log.request_id import RequestId
from xcrossnet_rec.tasks.binary import BinaryTask

MOST_REQUEST_BYTES = 2**18
"""A longer request is logged without its body."""
_LONGEST_NAME, _LONGEST_EXTRA, _MOST_EXTRAS = 100, 1000, 100
_RESERVED = {served.REQUEST_ID, served.POSITION, *served.NO_FEATURES}


class Served(NamedTuple):
    """An answered request."""

    id: RequestId
    route: str
    model: Recommender
    arm: str | None
    body: bytes
    items: list[dict[str, Any]]


def request_records(columns: LogColumns, pages: Sequence[Served]) -> list[Record]:
    """All the pages are one model's, and none is empty."""
    records = [_request_record(columns, page) for page in pages]
    columns.without_bad_cells(one["shared"] for one in records)
    ids = [x for one in records for x in one["own"].get(columns.item or served.POSITION, ())]
    keys, stored = _keys(ids, "An item"), _stored_cells(columns, pages[0].model, ids)
    start = 0
    for record in records:
        own, rows = record["own"], slice(start, start := start + len(record["own"][served.SCORE]))
        record["keys"] = keys[rows]
        for name, cells in stored.items():
            given = own.get(name) or [record["shared"][name]] * len(record["keys"])
            own[name] = [y if x is None else x for x, y in zip(given, cells[rows], strict=True)]
        for name in columns.event_ids - {served.REQUEST_ID}:
            own[name] = [impression_id(record["id"], key) for key in record["keys"]]
    return records


def impression_id(request_id: str, key: int) -> str:
    return f"{request_id}-{key:016x}"


def _request_record(columns: LogColumns, page: Served) -> Record:
    asked, items, reader = from_json(page.body), page.items, page.model.reader
    context, size = asked.get("context") or {}, len(items)
    shared, extra = columns.spelling.respelled(context, "context"), _extras(columns, context)
    own: dict[str, list[Any]] = {}
    if page.route == "rank":
        shown = [asked["candidates"][one["index"]] for one in items]
        if page.model.has_ranker:
            own = ScoringRequest.of_candidates(reader, context, shown).own
        extras = [_extras(columns, one) if isinstance(one, Mapping) else {} for one in shown]
        for name in list(dict.fromkeys(name for one in extras for name in one))[:_MOST_EXTRAS]:
            own[name] = [one.get(name, extra.get(name)) for one in extras]
            extra[name] = None
    if columns.item and columns.item not in own:
        own[columns.item] = [one.get("item", shared.get(columns.item)) for one in items]
    unknown = {*columns.unwanted, *columns.outcomes, *columns.weights, columns.time.source}
    shared, own = ({k: x for k, x in one.items() if k not in unknown} for one in (shared, own))
    own |= {name: list(range(top, top + size)) for name, top in columns.positions.items()}
    body = page.body.decode() if len(page.body) <= MOST_REQUEST_BYTES else None
    own |= {
        served.POSITION: list(range(1, size + 1)),
        served.CLICKED: [False] * size,
        served.SCORE: [one["score"] for one in items],
        served.PROPENSITY: [one.get("propensity", 1.0) for one in items],
        served.SOURCE: [one.get("source") for one in items],
        served.REQUEST: [body, *[None] * (size - 1)],
    }
    fixed = {name: cell for name, cell in reader.fixed.items() if name in columns.read}
    shared = (
        columns.blank | fixed | shared | extra | {columns.time.source: iso_time(page.id.micros)}
    )
    shared |= {served.REQUEST_ID: str(page.id), served.ROUTE: page.route, served.ARM: page.arm}
    shared[served.BUNDLE] = page.model.id
    record = {"id": str(page.id), "closes": page.id.closes, "time": columns.time.source}
    return record | {"extra": list(extra), "shared": shared, "own": own}


def _extras(columns: LogColumns, row: Row) -> dict[str, Any]:
    """Return the plain cells that this model does not read, and that the next one might."""
    found = {
        name: cell
        for name, cell in row.items()
        if not (columns.spelling.may_spell(name) or plain_name(name) in _RESERVED)
        and 0 < len(name.strip()) <= _LONGEST_NAME
        and not isinstance(cell, dict)
        and len(str(cell)) <= _LONGEST_EXTRA
    }
    return dict(list(found.items())[:_MOST_EXTRAS])


def _stored_cells(columns: LogColumns, model: Recommender, ids: list[Any]) -> dict[str, list[Any]]:
    """Look up what training read from its log, and a request leaves to the catalogue."""
    tables, item = model.reader.tables, columns.item
    if not (wanted := [x for x in columns.read if x != item and tables.needs.get(x) == (item,)]):
        return {}
    found = tables.fill(pa.table({item: column_of(ids)}), wanted)[0]
    return {name: found[name].to_pylist() for name in wanted}


def _keys(ids: list[Any], place: str) -> list[int]:
    return list(hashes_of(ids, place, AS_GIVEN).tolist())


def event_records(columns: LogColumns, rows: Sequence[Row], now: int) -> list[Record]:
    """Read posted events, or raise `BadRows`. Those with no time of their own are dated `now`."""
    with blamed_on_rows():
        given = [columns.spelling.respelled(x, f"events[{at}]") for at, x in enumerate(rows)]
    ids = [RequestId.parse(row.get(served.REQUEST_ID)) for row in rows]
    # A model with no item's column knows a candidate only by its place in the answer.
    key = columns.item or served.POSITION
    cells = [
        (row if columns.item is None else own).get(key)
        for row, own in zip(rows, given, strict=True)
    ]
    keys = _keys(cells, f"events[{{}}], column '{key}',")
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
