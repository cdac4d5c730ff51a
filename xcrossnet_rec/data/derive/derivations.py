"""The columns that are made of the log: which rows count for each, and what they come to."""

from collections.abc import Sequence
from math import ceil
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.columns.category import Category
from xcrossnet_rec.columns.counter import Counter
from xcrossnet_rec.columns.number.kind import Number
from xcrossnet_rec.columns.sequence import FromLog
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.data.derive.side_table import KEY, NO_KEY
from xcrossnet_rec.data.derive.timeline import COUNT, VALUE, Fading, Floats, Items, Sums, Timeline
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.row_parser import ParsedRows
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.settings import seconds

SMOOTHING = 10.0


def id_input(source: str) -> Category:
    """How a key or an item is read. The name is none that a feature could have."""
    return Category(kind="category", name=f"\0id/{source}", source=source)


class Derivation:
    """One derived column."""

    has_prior = False
    """Whether `finished` needs the same sums over all keys."""
    fading = Fading(0, 0)
    items = 0
    """The most that a cell holds."""

    def __init__(self, column: Any, by: Sequence[str], outcome: str | None, data: DataConfig):
        self.column, self.by, self.ids = column, tuple(by), tuple(by)
        names = [plain_name(task.name) for task in data.tasks]
        name = plain_name(outcome) if outcome else None
        self._task = names.index(name) if name in names else None
        self.numbers: tuple[Number, ...] = ()
        """What must be read beside the labels and `ids`."""
        if outcome is not None and self._task is None:
            self.numbers = (Number(kind="number", name=f"\0number/{outcome}", source=outcome),)
        self.delay = 0 if self._task is None else ceil(data.tasks[self._task].delay or 0)
        self.lag = max(seconds(data.lag), self.delay, 1)  # rows of one second never see each other
        for key in (key for key in by if plain_name(key) in names):
            raise UserError(
                f"data.columns.{column.name} goes by '{key}', a label, which no request will "
                "hold. Take it out of `by`."
            )

    def moments(self, times: Floats, held_out: NDArray[np.bool_], cutoff: float) -> Floats:
        """Each row knows the events from before its moment. Held-out rows share the cut-off."""
        return np.minimum(np.where(held_out, np.inf, times - self.lag + 1), cutoff - self.delay)

    def _outcomes(self, rows: ParsedRows) -> NDArray[np.float32]:
        if self._task is not None:
            assert rows.targets is not None
            return rows.targets[:, self._task]
        numbers: Any = rows.columns[self.numbers[0].name] if self.numbers else np.ones(rows.size)
        return np.asarray(numbers, np.float32)

    def cells(self, rows: ParsedRows, new: NDArray[np.bool_]) -> pa.Array:
        """What each row adds, and null if it does not count or is not `new`."""
        raise NotImplementedError

    def events(self, keyed: pa.Table, cells: Any) -> pa.Table:
        counts = np.asarray(cells.is_valid()) & (keyed[KEY].to_numpy() != NO_KEY)
        return keyed.append_column(VALUE, cells).filter(counts)

    def timeline(self, events: pa.Table) -> Timeline:
        raise NotImplementedError

    def finished(self, values: pa.Array, overall: pa.Array | None) -> pa.Array:
        """A timeline's values as the column's raw cells. `overall` is the same for all keys."""
        return values


class HistoryDerivation(Derivation):
    def __init__(self, column: Any, data: DataConfig) -> None:
        rule: FromLog = column.derivation
        super().__init__(column, rule.by, rule.where, data)
        self.ids, self._item = (*rule.by, rule.item), id_input(rule.item).name
        self.items = column.max_length

    def cells(self, rows: ParsedRows, new: NDArray[np.bool_]) -> pa.Array:
        items: Any = rows.columns[self._item]
        counts = new & (self._outcomes(rows) > 0)
        return items.values.cast(pa.large_string()).take(pa.array(items.codes, mask=~counts))

    def timeline(self, events: pa.Table) -> Timeline:
        return Items(events, self.items)


class CounterDerivation(Derivation):
    def __init__(self, column: Counter, data: DataConfig) -> None:
        super().__init__(column, column.by, column.of, data)
        self.has_prior = column.of is not None
        self.fading = Fading(seconds(column.window or "0"), seconds(column.half_life or "0"))
        self._smoothing = SMOOTHING if column.smoothing is None else column.smoothing

    def cells(self, rows: ParsedRows, new: NDArray[np.bool_]) -> pa.Array:
        return pa.array(np.where(new, self._outcomes(rows), np.float32(np.nan)), from_pandas=True)

    def events(self, keyed: pa.Table, cells: Any) -> pa.Table:
        events = super().events(keyed, cells.cast(pa.float64()))
        return events.append_column(COUNT, pa.array(np.ones(len(events))))

    def timeline(self, events: pa.Table) -> Timeline:
        return Sums(events, self.fading)

    def finished(self, values: pa.Array, overall: pa.Array | None) -> pa.Array:
        counts, totals = (one.to_numpy() for one in values.flatten())
        if overall is None:
            return pa.array(counts.astype(np.float32))
        all_counts, all_totals = (one.to_numpy() for one in overall.flatten())
        with np.errstate(invalid="ignore", divide="ignore"):  # missing while nothing is known
            means = (totals + self._smoothing * all_totals / all_counts) / (
                counts + self._smoothing
            )
        return pa.array(means.astype(np.float32), mask=~np.isfinite(means))


_BY_RULE: dict[type, Any] = {FromLog: HistoryDerivation, Counter: CounterDerivation}


def derivations_of(data: DataConfig) -> list[Derivation]:
    columns = [column for column in data.features.values() if column.derivation]
    derivations = [_BY_RULE[type(column.derivation)](column, data) for column in columns]
    made = [plain_name(column.source) for column in columns]
    others = [one.source for one in data.features.values() if not one.derivation]
    others += [name for one in derivations for name in (*one.ids, *(x.source for x in one.numbers))]
    for column, source in zip(columns, made, strict=True):
        if made.count(source) > 1 or source in map(plain_name, others):
            raise UserError(
                f"data.columns.{column.name} is made from the log as '{column.source}', which "
                "another column reads or makes too. Give it a name of its own."
            )
    return derivations
