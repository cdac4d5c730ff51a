"""The stages that make histories and counters, in bounded memory and on any executor.

Rows are dealt into partitions by key. Each partition is put in order of time, and answers its
rows' questions. Each chunk then gathers its answers, and the partitions' ends become the state.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise, product, repeat
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from xcrossnet_rec.columns.cells import BadCells, as_array
from xcrossnet_rec.config.format import FormatConfig
from xcrossnet_rec.data.derive.derivations import Derivation, id_input
from xcrossnet_rec.data.derive.side_table import (
    KEY,
    NO_KEY,
    Header,
    SideTable,
    combine,
    hash_tokens,
    key_columns,
    key_range,
    partition_borders,
)
from xcrossnet_rec.data.derive.state import AT_CUTOFF, EVENTS, LATEST, state_name
from xcrossnet_rec.data.derive.timeline import COUNT, IDENTITY, TIME, VALUE, Floats, Timeline
from xcrossnet_rec.data.encoder import part_name
from xcrossnet_rec.data.executors.base import Executor
from xcrossnet_rec.data.executors.threads import until_cancelled
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.prepare.splitting import Splitter
from xcrossnet_rec.data.prepare.staging import Chunk
from xcrossnet_rec.data.store.columns import column_key, open_batches, write_batches, write_columns
from xcrossnet_rec.data.store.dataset import StateStatistics
from xcrossnet_rec.errors import UserError

PARTITION_ROWS = 1_000_000
MAX_PARTITIONS = 1024
REPEATABLE_SECONDS = 3 * 86_400
"""Beyond the lag, how far back the state keeps single events, so that they may be given again."""
_OVERLAP = 0.05  # of the training rows may be later than the first held-out one
_ROW, _HELD_OUT = "row", "held_out"


@dataclass(frozen=True)
class Deriving:
    derivations: Sequence[Derivation]
    chunks: Sequence[Chunk]
    counted_files: Collection[int]
    """All but those that are copies of earlier ones."""
    splitter: Splitter
    format: FormatConfig
    work: Workspace
    encoder: Workspace
    side_tables: Sequence[str]
    parent: Workspace | None
    """The encoder that is continued, and below the names of its side tables."""
    parent_side_tables: Sequence[str]
    cutoff: float = 0.0

    def run(self, executor: Executor) -> StateStatistics:
        """Give each chunk its derived columns, and the encoder its state."""
        ends = executor.map(self._cutoff_of, self.chunks, stage="cut-off")
        last_training, first_held_out = max(end[0] for end in ends), min(end[1] for end in ends)
        job = replace(self, cutoff=min(last_training + 1, first_held_out))
        numbers = range(len(self.chunks))
        late, training, old = np.sum(executor.map(job._deal, numbers, stage="partition"), axis=0)
        if late > _OVERLAP * training:
            raise UserError(
                f"Histories and counters need a split by time, but {late / training:.0%} of the "
                "training rows are later than the first validation or test row. Give those splits "
                "the latest days, or unset data.valid and data.test and set data.split.by=time."
            )
        tasks = list(product(range(len(self._groups)), range(self._partitions)))
        executor.map(job._answer, tasks, stage="derive")
        executor.map(job._store_state, range(len(self.derivations)), stage="state")
        executor.map(job._gather, numbers, stage="gather")
        return StateStatistics(
            cutoff=job.cutoff, end=max(map(job._end, self.derivations)), old_rows=int(old)
        )

    @cached_property
    def _groups(self) -> list[list[int]]:
        """Derivations that go by the same key share their partitions."""
        groups: dict[tuple[str, ...], list[int]] = {}
        for at, derivation in enumerate(self.derivations):
            groups.setdefault(derivation.by, []).append(at)
        return list(groups.values())

    @cached_property
    def _log(self) -> dict[str, float]:
        chunks = [chunk for chunk in self.chunks if chunk.file in self.counted_files]
        first, last = min(chunk.first for chunk in chunks), max(chunk.last for chunk in chunks)
        return {"first": first, "end": last + 1, "rows": sum(chunk.rows for chunk in chunks)}

    @property
    def _partitions(self) -> int:
        return min(int(self._log["rows"]) // PARTITION_ROWS + 1, MAX_PARTITIONS)

    def _carried(self, derivation: Derivation) -> SideTable | None:
        """The earlier run's events, unless these files hold all of its log again."""
        name = state_name(derivation.column.name)
        if self.parent is None or name not in self.parent_side_tables:
            return None
        path = self.parent.read(part_name(EVENTS, self.parent_side_tables.index(name)))
        events, log = SideTable.open(path), self._log
        theirs = events.header.notes
        covers = log["first"] <= theirs["first"] and all(
            log[x] >= theirs[x] for x in ("end", "rows")
        )
        return None if covers else events

    def _notes(self, derivation: Derivation) -> dict[str, float]:
        """The whole lineage's log, and the horizon before which its events are merged."""
        log, carried = self._log, self._carried(derivation)
        theirs = (
            carried.header.notes if carried is not None else log | {"rows": 0, "horizon": -1e18}
        )
        end = max(log["end"], theirs["end"])
        return {
            "first": min(log["first"], theirs["first"]),
            "end": end,
            "rows": log["rows"] + theirs["rows"],
            "horizon": max(end - derivation.lag - REPEATABLE_SECONDS, theirs["horizon"]),
            "counted_before": theirs["horizon"],
        }

    def _end(self, derivation: Derivation) -> float:
        return self._notes(derivation)["end"]

    def _cutoff_of(self, chunk: Chunk) -> tuple[float, float]:
        times, held_out = chunk.extra("times"), self.splitter.splits(chunk) > 0
        return float(times[~held_out].max(initial=-1e18)), float(times[held_out].min(initial=1e18))

    def _deal(self, number: int) -> list[int]:
        """Write a chunk's rows as a batch for each partition. Count the late and the old."""
        chunk, derivations = self.chunks[number], self.derivations
        ids = {source: id_input(source).name for one in derivations for source in one.ids}
        rows = chunk.read([*ids.values(), *(x.name for one in derivations for x in one.numbers)])
        times: Any = rows.times
        hashes = {source: hash_tokens(rows.columns[name]) for source, name in ids.items()}
        whose = [] if rows.groups is None else [rows.groups.view(np.uint64)]
        held_out = self.splitter.splits(chunk) > 0
        shared = {
            TIME: times,
            # Tells a row that is given again, and orders one second's rows whatever their files.
            IDENTITY: combine([times.view(np.uint64), *whose, *map(hashes.get, sorted(hashes))]),
            _ROW: np.arange(rows.size, dtype=np.int32),
            _HELD_OUT: held_out,
        }
        old = [times < self._notes(one)["counted_before"] for one in derivations]
        for group, members in enumerate(self._groups):
            keys = key_columns([hashes[source] for source in derivations[members[0]].by])
            cells = {}
            for at in members:
                counted = pa.array(
                    np.arange(rows.size), mask=old[at] | (chunk.file not in self.counted_files)
                )
                cells[str(at)] = derivations[at].cells(rows).take(counted)
            order = np.argsort(keys[KEY])
            batch = pa.record_batch(keys | shared | cells).take(order)
            borders = partition_borders(keys[KEY][order], self._partitions)
            write_batches(self.work, f"rows-{group}-{number}", (batch[a:b] for a, b in borders))
        late = ~held_out & (times > self.cutoff)
        return [int(one.sum()) for one in (late, ~held_out, np.any(old, axis=0))]

    def _dealt(self, group: int, part: int, columns: Any = None) -> Iterator[pa.RecordBatch]:
        for number in until_cancelled(range(len(self.chunks))):
            with open_batches(self.work, f"rows-{group}-{number}", columns) as reader:
                batch = reader.get_batch(part)
            yield batch

    def _answer(self, task: tuple[int, int]) -> None:
        """A partition that one common key makes large goes a stretch of time after another."""
        group, part = task
        members = {at: self.derivations[at] for at in self._groups[group]}
        sample = np.concatenate(
            [x[TIME].to_numpy()[::16].copy() for x in self._dealt(*task, [TIME])]
        )
        stretches = int(16 * len(sample) / (1.5 * PARTITION_ROWS + 16 * len(self.chunks))) + 1
        inner = np.unique(np.sort(sample)[np.arange(1, stretches) * len(sample) // stretches])
        timelines: dict[int, Timeline] = {}
        totals: dict[int, list[pa.Table]] = {at: [] for at in members}

        def answers() -> Iterator[pa.RecordBatch]:
            for start, stop in pairwise([-np.inf, *inner, np.inf]):
                asking = [_during(x, start, stop) if len(inner) else x for x in self._dealt(*task)]
                rows = _ordered(pa.Table.from_batches(asking).drop_columns([_ROW, _HELD_OUT]))
                keyed = rows.drop_columns(list(map(str, members)))
                for at, one in members.items():
                    earlier = self._earlier(one, part, timelines.pop(at, None), start, rows)
                    events = one.events(keyed, rows[str(at)])
                    if earlier is not None:
                        events = _ordered(pa.concat_tables([earlier, events]))
                    timelines[at] = one.timeline(events)
                    if one.has_prior:
                        totals[at].append(_by_second([_during(events, start, stop)]))
                for batch in asking:
                    keys, columns = batch[KEY].to_numpy(), {_ROW: batch[_ROW]}
                    for at, one in members.items():
                        moments = one.moments(
                            batch[TIME].to_numpy(), np.asarray(batch[_HELD_OUT]), self.cutoff
                        )
                        columns[str(at)] = timelines[at].values(keys, moments)
                    yield pa.record_batch(columns)

        write_batches(self.work, f"answers-{group}-{part}", answers())
        for at, one in members.items():
            timeline, notes = timelines[at], self._notes(one)
            tables = {EVENTS: timeline.compacted(notes["horizon"])}
            for name, moment in ((AT_CUTOFF, self.cutoff), (LATEST, notes["end"])):
                known = timeline.starts[timeline.times[timeline.starts] < moment - one.delay]
                keys = timeline.events.select(
                    [x for x in timeline.events.column_names if "key" in x]
                ).take(known)
                values = timeline.values(
                    keys[KEY].to_numpy(), np.full(len(known), moment - one.delay)
                )
                tables[name] = keys.append_column(VALUE, values)
            if one.has_prior:
                tables["totals"] = _by_second(totals[at])
            for name, table in tables.items():
                self._write(f"{name}-{at}-{part}", table)

    def _earlier(
        self,
        derivation: Derivation,
        part: int,
        timeline: Timeline | None,
        start: float,
        rows: pa.Table,
    ) -> pa.Table | None:
        """The events of earlier stretches and of the earlier run, less those given again."""
        carried = self._carried(derivation)
        if timeline is not None:
            asked_from = min(start - derivation.lag, self.cutoff - derivation.delay)
            events = timeline.compacted(min(asked_from, self._notes(derivation)["horizon"]))
        elif carried is not None:
            batches = carried.between(*key_range(part, self._partitions))
            events = pa.Table.from_batches(batches, carried.table.schema).replace_schema_metadata()
        else:
            return None
        if carried is None:
            return events
        again = pl.Series(events[IDENTITY]).is_in(pl.Series(rows[IDENTITY]).implode()).to_numpy()
        return events.filter(~again | (events[TIME].to_numpy() < carried.header.notes["horizon"]))

    def _write(self, name: str, table: pa.Table) -> None:
        batch = pa.record_batch(list(map(as_array, table.columns)), schema=table.schema)
        write_batches(self.work, name, [batch])

    def _read(self, name: str) -> pa.Table:
        with open_batches(self.work, name) as reader:
            return reader.read_all()

    def _finished(self, at: int, values: pa.Array, moments: Floats) -> pa.Array:
        derivation, overall = self.derivations[at], None
        if derivation.has_prior:
            totals = self._read(f"totals-{at}")
            distinct, places = np.unique(moments, return_inverse=True)
            timeline = derivation.timeline(
                totals.append_column(KEY, pa.array(np.full(len(totals), NO_KEY)))
            )
            overall = timeline.values(np.full(len(distinct), NO_KEY), distinct).take(places)
        return derivation.finished(values, overall)

    def _store_state(self, at: int) -> None:
        derivation, parts = self.derivations[at], range(self._partitions)
        if derivation.has_prior:
            totals = self._read(f"totals-{at}-0")
            for part in parts[1:]:
                totals = _by_second([totals, self._read(f"totals-{at}-{part}")])
            self._write(f"totals-{at}", totals)
        notes, source = self._notes(derivation), derivation.column.source
        position = self.side_tables.index(state_name(derivation.column.name))
        nothing = derivation.timeline(self._read(f"{EVENTS}-{at}-0")[:0])

        def served(table: pa.Table, moment: float) -> pa.Table:
            cells = self._finished(
                at, as_array(table[VALUE]), np.full(len(table), moment - derivation.delay)
            )
            return table.drop_columns(VALUE).append_column(source, cells)

        for name, moment in ((AT_CUTOFF, self.cutoff), (LATEST, notes["end"]), (EVENTS, None)):
            tables: Any = (self._read(f"{name}-{at}-{part}") for part in parts)
            header, schema = Header(keys=derivation.by, notes=notes), nothing.events.schema
            if moment is not None:
                unknown = pa.table({VALUE: nothing.values(np.full(1, NO_KEY), np.zeros(1))})
                defaults = served(unknown, moment).to_pylist()[0]
                header = Header(keys=derivation.by, defaults=defaults, cutoff=moment)
                schema = served(self._read(f"{name}-{at}-0")[:0], moment).schema
                tables = map(served, tables, repeat(moment))
            with self.encoder.write(part_name(name, position)) as path:
                SideTable.write(path, header, schema, tables)

    def _gather(self, number: int) -> None:
        chunk, columns = self.chunks[number], {}
        times, held_out = chunk.extra("times"), self.splitter.splits(chunk) > 0
        for group, members in enumerate(self._groups):
            batches: list[pa.RecordBatch] = []
            for part in until_cancelled(range(self._partitions)):
                with open_batches(self.work, f"answers-{group}-{part}") as reader:
                    own = range(number, reader.num_record_batches, len(self.chunks))
                    batches += map(reader.get_batch, own)
            answers, order = pa.Table.from_batches(batches), np.empty(chunk.rows, np.int64)
            order[answers[_ROW].to_numpy()] = np.arange(chunk.rows)
            for at in members:
                derivation = self.derivations[at]
                moments = derivation.moments(times, held_out, self.cutoff)
                cells = self._finished(at, as_array(answers[str(at)]).take(order), moments)
                try:
                    columns[column_key(derivation.column.name)] = derivation.column.parse(
                        cells, self.format
                    )
                except BadCells as fault:
                    raise UserError(
                        f"data.columns.{derivation.column.name}: a value made from the log "
                        f"{fault.reason}."
                    ) from None
        write_columns(chunk.folder, chunk.derived_file, columns)


def _ordered(events: pa.Table) -> pa.Table:
    order = [KEY, TIME, IDENTITY]
    return events.take(
        pl.DataFrame(events.select(order)).select(pl.arg_sort_by(order)).to_series().to_numpy()
    )


def _during(rows: Any, start: float, stop: float) -> Any:
    times = rows[TIME].to_numpy()
    return rows.filter((times >= start) & (times < stop))


def _by_second(tables: Sequence[pa.Table]) -> pa.Table:
    """The events of all keys, with those of each second added up."""
    events = pa.concat_tables(table.select([TIME, VALUE, COUNT]) for table in tables)
    times, seconds = np.unique(events[TIME].to_numpy(), return_inverse=True)
    sums = {
        x: np.bincount(seconds, events[x].to_numpy()).astype(np.float64) for x in (VALUE, COUNT)
    }
    return pa.table({TIME: times, **sums})
