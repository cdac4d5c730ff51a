"""Map a model's inputs back to the user's columns, and encoded values back to words."""

from dataclasses import dataclass, field

import numpy as np

from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.layout import Rows

_LIST_ITEMS_SHOWN = 5


@dataclass
class ExplainedColumn:
    """A feature, with the places of all the dense values and fields that are made from it."""

    name: str
    dense: list[int] = field(default_factory=list)
    fields: list[int] = field(default_factory=list)  # among the fields, then the sequences
    has_vector: bool = False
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
        columns[vector.input].has_vector = True
    return [one for one in columns.values() if one.dense or one.fields or one.has_vector]


def describe_cell(encoder: Encoder, column: ExplainedColumn, row: Rows) -> str:
    """Describe what the model sees of one row's cell."""
    if column.is_number:
        number = encoder.spec.dense[column.dense[0]]
        if not encoder.spec.missing_rates[number.input]:  # then no value stands for a missing one
            number = number.model_copy(update={"missing": np.nan})
        return number.describe(float(row.dense[0, column.dense[0]]), encoder.vocabularies)
    ids = row.ids_by_feature()
    words = [describe_id(encoder, at, int(one)) for at in column.fields for one in ids[at]]
    shown = ", ".join(words[:_LIST_ITEMS_SHOWN]) + ", ..." * (len(words) > _LIST_ITEMS_SHOWN)
    return shown or ("(a vector)" if column.has_vector else "(empty)")


def describe_id(encoder: Encoder, at: int, row: int) -> str:
    """Describe the raw value that a row of a field's table stands for."""
    return encoder.spec.id_fields[at].describe(row, encoder.vocabularies)
