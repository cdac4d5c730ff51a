"""Carry a derived column's events over a warm start, from one run to the next."""

from dataclasses import dataclass
from typing import Self

import polars as pl
import pyarrow as pa

from xcrossnet_rec.data.derive.side_table import SideTable
from xcrossnet_rec.data.derive.timeline import IDENTITY, TIME
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.hashing import key_range

ALLOWED_LATENESS = 3 * 86_400
"""Beyond the lag, how far back the state keeps single events, so that they may be given again."""
_NEVER = -1e18


@dataclass(frozen=True)
class Watermark:
    """How much of the log a derived column knows, over a whole lineage. Times are in seconds."""

    first: float
    end: float
    rows: float
    horizon: float
    """Events from before this are merged."""
    counted_before: float = _NEVER
    """The earlier run's horizon. New rows from before it are taken to be counted already."""
    carried: tuple[Workspace, str] | None = None
    """The file of the earlier run's events."""

    @classmethod
    def of(
        cls, first: float, end: float, rows: float, lag: int, earlier: tuple[Workspace, str] | None
    ) -> Self:
        """Cover new rows from `first` up to `end`. If they are the whole log, start afresh."""
        own = cls(first, end, rows, end - lag - ALLOWED_LATENESS)
        theirs = _open(earlier).header.notes if earlier else own.notes
        if first <= theirs["first"] and end >= theirs["end"] and rows >= theirs["rows"]:
            return own
        return cls(
            first=min(first, theirs["first"]),
            end=max(end, theirs["end"]),
            rows=rows + theirs["rows"],
            horizon=max(own.horizon, theirs["horizon"]),
            counted_before=theirs["horizon"],
            carried=earlier,
        )

    @property
    def notes(self) -> dict[str, float]:
        """Return what is stored with the events, for the next run."""
        return {key: getattr(self, key) for key in ("first", "end", "rows", "horizon")}

    def carried_events(self, part: int, parts: int) -> pl.DataFrame | None:
        if self.carried is None:
            return None
        events = _open(self.carried)
        batches = events.between(*key_range(part, parts))
        return pl.DataFrame(pa.Table.from_batches(batches, events.table.schema))

    def without_repeats(self, carried: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
        """Drop the events that `rows` give again, since their labels may be out of date."""
        again = pl.col(IDENTITY).is_in(rows[IDENTITY].implode())
        return carried.filter(~again | (pl.col(TIME) < self.counted_before))


def _open(file: tuple[Workspace, str]) -> SideTable:
    return SideTable.open(file[0].read(file[1]))
