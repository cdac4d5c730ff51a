"""Describe the columns that are made of the log: what each reads, and which rows count for it."""

from collections.abc import Mapping
from math import ceil
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.columns.category import Category
from xcrossnet_rec.columns.number.kind import Number
from xcrossnet_rec.columns.sequence import FromLog
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.settings import seconds

SMOOTHING = 10.0

Floats = NDArray[np.float64]


def id_input(source: str) -> Category:
    """Say how a key or an item is read. The name is none that a feature could have."""
    return Category(kind="category", name=f"\0id/{source}", source=source)


class Derivation:
    """A history or a counter. Durations are in seconds, and 0 where they do not apply."""

    item: str | None = None
    """The column whose values a history lists."""
    items = 0
    """The most that a history holds."""
    has_prior = False
    """Whether it is a mean, which is smoothed towards that of all keys."""
    window, half_life, smoothing = 0, 0, 0.0

    def __init__(self, column: Any, data: DataConfig) -> None:
        rule = column.derivation
        if isinstance(rule, FromLog):
            outcome, self.item, self.items = rule.where, rule.item, column.max_length
        else:
            outcome, self.has_prior = rule.of, rule.of is not None
            self.window, self.half_life = (seconds(x or "0") for x in (rule.window, rule.half_life))
            self.smoothing = SMOOTHING if rule.smoothing is None else rule.smoothing
        self.column, self.by = column, tuple(rule.by)
        self.ids = (*self.by, *filter(None, [self.item]))
        labels = [plain_name(task.name) for task in data.tasks]
        name = plain_name(outcome) if outcome else None
        self._task = labels.index(name) if name in labels else None
        self.numbers: tuple[Number, ...] = ()
        """What must be read beside the labels and `ids`."""
        if outcome is not None and self._task is None:
            self.numbers = (Number(kind="number", name=f"\0number/{outcome}", source=outcome),)
        self.delay = 0 if self._task is None else ceil(data.tasks[self._task].delay or 0)
        self.lag = max(seconds(data.lag), self.delay, 1)  # rows of one second never see each other
        for key in (key for key in self.by if plain_name(key) in labels):
            raise UserError(
                f"data.columns.{column.name} goes by '{key}', a label, which no request will "
                "hold. Take it out of `by`."
            )

    def moments(self, times: Floats, held_out: NDArray[np.bool_], cutoff: float) -> Floats:
        """Each row knows the events from before its moment. Held-out rows share the cut-off."""
        return np.minimum(np.where(held_out, np.inf, times - self.lag + 1), cutoff - self.delay)

    def cells(self, columns: Mapping[str, Any], targets: Any, new: NDArray[np.bool_]) -> pa.Array:
        """Return each row's amount or item's key, and null if it does not count or is not `new`."""
        if self._task is not None:
            outcomes = targets[:, self._task]
        else:
            outcomes = columns[self.numbers[0].name] if self.numbers else np.ones(len(new))
        if self.item is None:
            return pa.array(np.where(new, outcomes, np.nan).astype(np.float32), from_pandas=True)
        items, counts = columns[id_input(self.item).name], new & (outcomes > 0)
        return pa.array(items.keys.take(items.codes), mask=~counts)


def derivations_of(data: DataConfig) -> list[Derivation]:
    columns = [column for column in data.features.values() if column.derivation]
    derivations = [Derivation(column, data) for column in columns]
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
