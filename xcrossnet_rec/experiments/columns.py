"""From a model's inputs back to the user's columns, and from encoded values back to words."""

import calendar
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.columns.transforms import Bucketed, Calendar, Frequency, Hashed, Ranked, Scaled
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.layout import Rows

MISSING = "(missing)"
_LIST_ITEMS_SHOWN = 5


@dataclass
class Column:
    """A feature, with the places of all the dense values and fields that are made from it."""

    name: str
    kind: str
    dense: list[int] = field(default_factory=list)
    fields: list[int] = field(default_factory=list)


def columns_of(encoder: Encoder) -> list[Column]:
    spec = encoder.spec
    columns = {one.name: Column(one.name, one.kind) for one in spec.reading.inputs}
    inputs = {one.name: one.input for one in spec.fields}
    for at, sparse in enumerate(spec.fields):
        columns[sparse.input].fields.append(at)
    for at, value in enumerate(spec.dense):
        columns[inputs[value.field] if isinstance(value, Frequency) else value.input].dense.append(
            at
        )
    return [column for column in columns.values() if column.dense or column.fields]


def ids_by_field(rows: Rows) -> list[NDArray[np.int64]]:
    return np.split(rows.ids, rows.lengths.sum(axis=1).cumsum()[:-1])


def describe_cell(encoder: Encoder, column: Column, row: Rows) -> str:
    """What the model sees of one row's cell."""
    if column.kind == "number" and column.dense:
        return describe_number(encoder, column.dense[0], float(row.dense[0, column.dense[0]]))
    ids = ids_by_field(row)
    words = [describe_id(encoder, at, int(one)) for at in column.fields for one in ids[at]]
    shown = ", ".join(words[:_LIST_ITEMS_SHOWN]) + ", ..." * (len(words) > _LIST_ITEMS_SHOWN)
    return shown or "(empty)"


def describe_number(encoder: Encoder, at: int, value: float) -> str:
    """The raw number that a dense value stands for."""
    transform = encoder.spec.dense[at]
    if isinstance(transform, Ranked):
        places = np.flatnonzero(np.array(transform.values, np.float32) == np.float32(value))
        return _intervals(transform.edges, places) if len(places) else MISSING
    assert isinstance(transform, Scaled)
    if value == transform.missing == 0 and encoder.spec.missing_rates[transform.input]:
        return MISSING  # with `fill` set, the model sees that number
    scaled = value * transform.std + transform.mean
    if abs(scaled) < 1e-6 * abs(transform.mean):  # float32's rounding of a zero
        scaled = 0.0
    number = _spell(float(np.sign(scaled) * np.expm1(abs(scaled))) if transform.log else scaled)
    if abs(value) < np.float32(transform.clip):
        return number
    return f"{number} or {'more' if value > 0 else 'less'}"


def describe_id(encoder: Encoder, at: int, row: int) -> str:
    """The raw value that a row of a field's table stands for."""
    transform = encoder.spec.fields[at]
    if isinstance(transform, Hashed):
        return f"(hash {row})"
    if isinstance(transform, Bucketed):
        places = np.flatnonzero(np.array(transform.rows) == row)
        is_shared = len(places) and places[-1] - places[0] >= len(places)  # rare buckets, pooled
        if not len(places) or is_shared:
            return "(rare)" if is_shared else MISSING
        return _intervals(transform.edges, places)
    if isinstance(transform, Calendar):
        return _calendar_part(transform.part, row) if row else MISSING
    value = encoder.vocabularies[transform.table].values[row].as_py()
    return "(rare or unseen)" if value is None else value or MISSING


def _intervals(edges: tuple[float, ...], places: NDArray[np.intp]) -> str:
    low, high = int(places[0]) - 1, int(places[-1])
    ends = [f"from {_spell(edges[low])}"] if low >= 0 else []
    ends += [f"below {_spell(edges[high])}"] if high < len(edges) else []
    return ", ".join(ends) or "any"


def _calendar_part(part: str, row: int) -> str:
    if part == "weekday":
        return calendar.day_name[row - 1]
    if part == "month":
        return calendar.month_name[row]
    if part == "weekend":
        return "weekend" if row == 2 else "Monday to Friday"
    return f"{row - 1:02d}:00" if part == "hour" else f"day {row}"


def _spell(number: float) -> str:
    return f"{float(f'{number:.5g}'):,.10g}"
