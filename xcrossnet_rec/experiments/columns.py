"""Map a model's inputs back to the user's columns, and encoded values back to words."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.layout import Rows

_LIST_ITEMS_SHOWN = 5


@dataclass
class ExplainedColumn:
    """A feature, with the places of all the dense values and fields that are made from it."""

    name: str
    dense: list[int] = field(default_factory=list)
    fields: list[int] = field(default_factory=list)  # among the fields, then the sequences
    vectors: list[str] = field(default_factory=list)
    is_number: bool = False  # whether its first dense value rises with the cell


def columns_of(encoder: Encoder) -> list[ExplainedColumn]:
    spec = encoder.spec
    columns = {name: ExplainedColumn(name) for name in spec.definitions}
    for at, sparse in enumerate(spec.id_fields):
        columns[sparse.input].fields.append(at)
    for at, value in enumerate(spec.dense):
        columns[value.input].dense.append(at)
        columns[value.input].is_number |= value.is_number
    for vector in spec.vectors:
        columns[vector.input].vectors.append(vector.name)
    return [one for one in columns.values() if one.dense or one.fields or one.vectors]


def ids_by_field(rows: Rows) -> list[NDArray[np.int64]]:
    return np.split(rows.ids, rows.lengths.sum(axis=1).cumsum()[:-1])


def describe_cell(encoder: Encoder, column: ExplainedColumn, row: Rows) -> str:
    """Describe what the model sees of one row's cell."""
    if column.is_number:
        return describe_number(encoder, column.dense[0], float(row.dense[0, column.dense[0]]))
    ids = ids_by_field(row)
    words = [describe_id(encoder, at, int(one)) for at in column.fields for one in ids[at]]
    shown = ", ".join(words[:_LIST_ITEMS_SHOWN]) + ", ..." * (len(words) > _LIST_ITEMS_SHOWN)
    return shown or ("(a vector)" if column.vectors else "(empty)")


def describe_number(encoder: Encoder, at: int, value: float) -> str:
    """Describe the raw number that a dense value stands for."""
    transform = encoder.spec.dense[at]
    if not encoder.spec.missing_rates[transform.input]:  # then no value stands for a missing one
        transform = transform.model_copy(update={"missing": np.nan})
    return transform.describe(value, encoder.vocabularies)


def describe_id(encoder: Encoder, at: int, row: int) -> str:
    """Describe the raw value that a row of a field's table stands for."""
    return encoder.spec.id_fields[at].describe(row, encoder.vocabularies)
