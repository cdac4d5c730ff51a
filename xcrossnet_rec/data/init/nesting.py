"""Find the list that holds a line's events, and the lists that hold named values."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.cells import as_array, as_lists, holds_lists
from xcrossnet_rec.columns.recognition import ITEM_NAME, Cells, is_named
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.config.derive import PivotConfig
from xcrossnet_rec.data.init.sampling import Sample
from xcrossnet_rec.data.read.blocks import lies_in, plain_name
from xcrossnet_rec.errors import UserError

NAMES_COLUMN = re.compile(
    r"(property|prop|attribute|attr|feature|field|variable|metric|param|parameter)"
    r"(_?(name|key|id|code))?|key|name"
)
VALUES_COLUMN = re.compile(r"(\w+_)?(value|val)(_\w+)?")
_WRITTEN_LABELS = r"^(\[.*\]|[^|]*(\|[^|]*)+)$"


def unnested(sample: Sample, labels: Sequence[str], given: DataConfig) -> Sample:
    """Reshape the sample as the config will say. `labels` are as the user named them."""
    for record in (*given.explode, *(pivot.names for pivot in given.pivot)):
        if not any(lies_in(name, [record]) for name in sample.names):
            raise UserError(
                f"{sample.files[0].name} has no list {record!r}. Correct data.explode or "
                f"data.pivot: its columns are {', '.join(map(repr, sample.names[:20]))}."
            )
    explode = (
        given.explode if "explode" in given.model_fields_set else _events(sample, labels, given)
    )
    pivots = given.pivot
    if "pivot" not in given.model_fields_set:
        pivots = tuple(one for one in _pivots(sample, given) if not lies_in(one.names, explode))
    return sample.reshaped(explode, pivots, given.format) if explode or pivots else sample


def _events(sample: Sample, labels: Sequence[str], given: DataConfig) -> tuple[str, ...]:
    """Name the list of records that holds the label or else the item, or all lists as long."""
    name = next((x for x in sample.names if plain_name(x) in map(plain_name, labels[:1])), None)
    if not labels:
        items = [x for x in sample.names if is_named(ITEM_NAME, x) or x == given.item]
        are_listed = all(_is_listed(sample.cells(x, given.format)) for x in items)
        name = items[0] if items and are_listed else None
    if name is None or not _is_listed(sample.cells(name, given.format)):
        return ()
    lengths = _lengths(sample, name, given)

    def lines_up(other: str) -> bool:
        cells = sample.cells(other, given.format)
        if not (cells.fault or cells.stored_as_lists or cells.share(r"^\[|\|")):
            return False
        theirs = _lengths(sample, other, given)
        return bool(((theirs == lengths) | (theirs < 0) | (lengths < 0)).all())

    parallel = list(filter(lines_up, sample.names))
    for dot in re.finditer(r"\.", name):
        record = name[: dot.start()]
        fields = (x for x in sample.names if lies_in(x, [record]))
        if all(x in parallel or not sample.cells(x, given.format).counts.any() for x in fields):
            return (record,)
    return tuple(parallel)


def _is_listed(cells: Cells) -> bool:
    """Written lists must come in more forms than a label has classes."""
    return cells.stored_as_lists or (cells.share(_WRITTEN_LABELS) > 0.3 and len(cells.present) > 10)


def _lengths(sample: Sample, name: str, given: DataConfig) -> NDArray[np.int64]:
    lists = (as_lists(part, given.format, "|") for part in sample.column(name))
    return np.concatenate([one.value_lengths().fill_null(-1) for one in lists], dtype=np.int64)


def _pivots(sample: Sample, given: DataConfig) -> Iterator[PivotConfig]:
    """Yield the lists of records that have nothing but a name and a value."""
    for name in sample.names:
        record, _, field = name.rpartition(".")
        if not (record and NAMES_COLUMN.fullmatch(plain_name(field))):
            continue
        values = [x for x in sample.names if lies_in(x, [record]) and x != name]
        fields = [plain_name(x[len(record) + 1 :]).replace(".", "_") for x in values]
        are_lists = any(holds_lists(as_array(part)) for part in sample.column(name))
        if are_lists and values and all(map(VALUES_COLUMN.fullmatch, fields)):
            # GA4 keeps the time at which a user's property was set among its values.
            kept = [x for x in values if not sample.cells(x, given.format).is_named_as_time]
            yield PivotConfig(names=name, values=tuple(kept or values))
