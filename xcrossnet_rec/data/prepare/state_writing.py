"""From the partitions of one derived column to its state in the encoder."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from xcrossnet_rec.cells import as_array
from xcrossnet_rec.data.derive.carrying import Coverage
from xcrossnet_rec.data.derive.derivations import Derivation
from xcrossnet_rec.data.derive.side_table import KEY, NO_KEY, Header, SideTable
from xcrossnet_rec.data.derive.state import AT_CUTOFF, EVENTS, LATEST
from xcrossnet_rec.data.derive.timeline import (
    COUNT,
    IDENTITY,
    TIME,
    VALUE,
    Floats,
    Overall,
    Sums,
    Timeline,
)
from xcrossnet_rec.data.encoder import part_name
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.store.columns import (
    open_batches,
    read_columns,
    write_batches,
    write_columns,
)

_TOTALS = "totals"


@dataclass(frozen=True)
class StateWriter:
    derivation: Derivation
    coverage: Coverage
    cutoff: float
    partitions: int
    work: Workspace
    encoder: Workspace
    position: int  # among the encoder's side tables

    @property
    def _cutoffs(self) -> dict[str, float]:
        return {AT_CUTOFF: self.cutoff, LATEST: self.coverage.end}

    def add(self, part: int, timeline: Timeline, totals: Sequence[pa.Table]) -> None:
        """Keep what one partition ends on. `totals` are its events `by_second`."""
        self._write(f"{EVENTS}-{part}", timeline.compacted(self.coverage.horizon))
        keys = [x for x in timeline.events.column_names if x not in (TIME, IDENTITY, VALUE, COUNT)]
        for name, cutoff in self._cutoffs.items():
            moment = cutoff - self.derivation.delay
            known = timeline.events.select(keys).take(
                timeline.starts[timeline.times[timeline.starts] < moment]
            )
            values = timeline.values(known[KEY].to_numpy(), np.full(len(known), moment))
            self._write(f"{name}-{part}", known.append_column(VALUE, values))
        if self.derivation.has_prior:
            self._write(f"{_TOTALS}-{part}", by_second(totals))

    def finish(self) -> None:
        by, parts = self.derivation.by, range(self.partitions)
        if self.derivation.has_prior:
            totals = self._read(f"{_TOTALS}-0")
            for part in parts[1:]:
                totals = by_second([totals, self._read(f"{_TOTALS}-{part}")])
            one_key = totals.append_column(KEY, pa.array(np.full(len(totals), NO_KEY)))
            overall = Sums(one_key, self.derivation.fading)
            write_columns(self.work, _TOTALS, {"times": overall.times, "running": overall.running})
        no_events = self._read(f"{EVENTS}-0")[:0]
        with self.encoder.write(part_name(EVENTS, self.position)) as path:
            events = (self._read(f"{EVENTS}-{part}") for part in parts)
            SideTable.write(
                path, Header(keys=by, notes=self.coverage.notes), no_events.schema, events
            )
        unknown = self.derivation.timeline(no_events).values(np.full(1, NO_KEY), np.zeros(1))
        for name, cutoff in self._cutoffs.items():
            (defaults,) = self._served(pa.table({VALUE: unknown}), cutoff).to_pylist()
            schema = self._served(self._read(f"{name}-0")[:0], cutoff).schema
            tables = (self._served(self._read(f"{name}-{part}"), cutoff) for part in parts)
            with self.encoder.write(part_name(name, self.position)) as path:
                SideTable.write(
                    path, Header(keys=by, defaults=defaults, cutoff=cutoff), schema, tables
                )

    def cells(self, values: pa.Array, moments: Floats) -> pa.Array:
        """The raw cells that a timeline's values at these moments come to. Needs `finish`."""
        overall = None
        if self.derivation.has_prior:
            stored = read_columns(self.work, _TOTALS, ["times", "running"])
            timeline = Overall(**stored, fading=self.derivation.fading)
            overall = timeline.values(np.full(len(moments), NO_KEY), moments)
        return self.derivation.finished(values, overall)

    def _served(self, table: pa.Table, cutoff: float) -> pa.Table:
        moments = np.full(len(table), cutoff - self.derivation.delay)
        cells = self.cells(as_array(table[VALUE]), moments)
        return table.drop_columns(VALUE).append_column(self.derivation.column.source, cells)

    def _write(self, name: str, table: pa.Table) -> None:
        batch = pa.record_batch(list(map(as_array, table.columns)), schema=table.schema)
        write_batches(self.work, name, [batch])

    def _read(self, name: str) -> pa.Table:
        with open_batches(self.work, name) as reader:
            return reader.read_all()


def by_second(tables: Sequence[pa.Table]) -> pa.Table:
    """The events of all keys, with those of each second added up."""
    events = pa.concat_tables(table.select([TIME, VALUE, COUNT]) for table in tables)
    times, seconds = np.unique(events[TIME].to_numpy(), return_inverse=True)
    sums = {
        x: np.bincount(seconds, events[x].to_numpy()).astype(np.float64) for x in (VALUE, COUNT)
    }
    return pa.table({TIME: times, **sums})
