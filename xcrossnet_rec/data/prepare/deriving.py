"""The stages that make histories and counters, in bounded memory and on any executor.

Rows are dealt into partitions by key. Each partition is put in order of time, and answers its
rows' questions. The partitions' ends become the state, and each chunk gathers its answers.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.cells import BadCells, as_array
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.data.derive.carrying import Coverage
from xcrossnet_rec.data.derive.derivations import Derivation, id_input
from xcrossnet_rec.data.derive.side_table import (
    KEY,
    combine,
    hash_tokens,
    key_columns,
    partition_borders,
)
from xcrossnet_rec.data.derive.state import EVENTS, state_name
from xcrossnet_rec.data.derive.timeline import IDENTITY, TIME, Timeline
from xcrossnet_rec.data.encoder import EncoderSpec, part_name
from xcrossnet_rec.data.executors.base import Executor
from xcrossnet_rec.data.executors.threads import until_cancelled
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.prepare.splitting import Splitter
from xcrossnet_rec.data.prepare.staging import Chunk
from xcrossnet_rec.data.prepare.state_writing import StateWriter, by_second
from xcrossnet_rec.data.store.columns import column_key, open_batches, write_batches, write_columns
from xcrossnet_rec.data.store.dataset import StateStatistics
from xcrossnet_rec.errors import UserError

PARTITION_ROWS = 1_000_000
MAX_PARTITIONS = 1024
_VALUES_AT_A_TIME = 8_000_000  # counters and items of histories
_OVERLAP = 0.05  # of the training rows may be later than the first held-out one
_ROW, _HELD_OUT = "row", "held_out"


def derive_columns(
    executor: Executor,
    derivations: Sequence[Derivation],
    chunks: Sequence[Chunk],
    counted_files: Collection[int],
    splitter: Splitter,
    format: FormatConfig,
    work: Workspace,
    encoder: Workspace,
    first_position: int,
    parent: tuple[EncoderSpec, Workspace] | None,
) -> StateStatistics:
    """Give each chunk its derived columns, and the encoder its state from `first_position` on."""

    def ends_of(chunk: Chunk) -> tuple[float, float]:
        times, held_out = chunk.extra("times"), splitter.splits(chunk) > 0
        return float(times[~held_out].max(initial=-1e18)), float(times[held_out].min(initial=1e18))

    last_training, first_held_out = zip(
        *executor.map(ends_of, chunks, stage="cut-off"), strict=True
    )
    cutoff = min(max(last_training) + 1, min(first_held_out))
    counted = [chunk for chunk in chunks if chunk.file in counted_files]
    first, end = min(chunk.first for chunk in counted), max(chunk.last for chunk in counted) + 1
    rows = sum(chunk.rows for chunk in counted)
    partitions = min(rows // PARTITION_ROWS + 1, MAX_PARTITIONS)
    states, groups = [], dict[tuple[str, ...], dict[str, StateWriter]]()
    for at, one in enumerate(derivations):
        earlier = None
        if parent and (name := state_name(one.column.name)) in parent[0].side_tables:
            earlier = parent[1], part_name(EVENTS, parent[0].side_tables.index(name))
        coverage = Coverage.of(first, end, rows, one.lag, earlier)
        states.append(
            StateWriter(
                one,
                coverage,
                cutoff,
                partitions,
                work / f"state-{at}",
                encoder,
                first_position + at,
            )
        )
        groups.setdefault(one.by, {})[str(at)] = states[-1]

    job = Deriving(
        list(groups.values()), chunks, counted_files, splitter, format, work, cutoff, partitions
    )
    late, training, old = np.sum(executor.map(job.deal, range(len(chunks)), stage="partition"), 0)
    if late > _OVERLAP * training:
        raise UserError(
            f"Histories and counters need a split by time, but {late / training:.0%} of the "
            "training rows are later than the first validation or test row. Give those splits "
            "the latest days, or unset data.valid and data.test and set data.split.by=time."
        )
    executor.map(job.answer, list(product(range(len(groups)), range(partitions))), stage="derive")
    executor.map(StateWriter.finish, states, stage="state")
    executor.map(job.gather, range(len(chunks)), stage="gather")
    return StateStatistics(
        cutoff=cutoff, end=max(x.coverage.end for x in states), old_rows=int(old)
    )


@dataclass(frozen=True)
class Deriving:
    groups: Sequence[Mapping[str, StateWriter]]
    """Columns that go by the same key share their partitions, in which they have these names."""
    chunks: Sequence[Chunk]
    counted_files: Collection[int]
    splitter: Splitter
    format: FormatConfig
    work: Workspace
    cutoff: float
    partitions: int

    def deal(self, number: int) -> list[int]:
        """Write a chunk's rows as a batch for each partition. Count the late and the old."""
        chunk = self.chunks[number]
        derivations = [state.derivation for group in self.groups for state in group.values()]
        ids = {source: id_input(source).name for one in derivations for source in one.ids}
        rows = chunk.read([*ids.values(), *(x.name for one in derivations for x in one.numbers)])
        times: Any = rows.times
        hashes = {source: hash_tokens(rows.columns[ids[source]]) for source in sorted(ids)}
        whose = [] if rows.groups is None else [rows.groups.view(np.uint64)]
        held_out, old = self.splitter.splits(chunk) > 0, np.zeros(rows.size, bool)
        shared = {
            TIME: times,
            # Tells a row that is given again, and orders one second's rows whatever their files.
            IDENTITY: combine([times.view(np.uint64), *whose, *hashes.values()]),
            _ROW: np.arange(rows.size, dtype=np.int32),
            _HELD_OUT: held_out,
        }
        for at, group in enumerate(self.groups):
            cells = {}
            for name, state in group.items():
                old |= (known := times < state.coverage.counted_before)
                known |= chunk.file not in self.counted_files
                cells[name] = state.derivation.cells(rows, ~known)
            keys = key_columns([hashes[source] for source in state.derivation.by])
            order = np.argsort(keys[KEY])
            batch = pa.record_batch(keys | shared | cells).take(order)
            borders = partition_borders(keys[KEY][order], self.partitions)
            write_batches(self.work, f"rows-{at}-{number}", (batch[a:b] for a, b in borders))
        return [int(one.sum()) for one in (~held_out & (times > self.cutoff), ~held_out, old)]

    def _dealt(self, group: int, part: int, columns: Any = None) -> Iterator[pa.RecordBatch]:
        for number in until_cancelled(range(len(self.chunks))):
            with open_batches(self.work, f"rows-{group}-{number}", columns) as reader:
                batch = reader.get_batch(part)
            yield batch

    def _stretches(self, group: int, part: int) -> Iterator[tuple[float, float, list[Any]]]:
        """A start, a stop and each chunk's rows between them.

        There is one such stretch of time, unless a common key makes the partition large.
        """
        most = 1.5 * PARTITION_ROWS + 16 * len(self.chunks)
        whole = next(_runs(self._dealt(group, part), most))
        if sum(map(len, whole)) <= most:  # so the run did not end early
            yield -np.inf, np.inf, whole
            return
        del whole
        times = (batch[TIME].to_numpy() for batch in self._dealt(group, part, [TIME]))
        sample = np.sort(np.concatenate([one[::16].copy() for one in times]))
        count = int(16 * len(sample) / most) + 1
        inner = np.unique(sample[np.arange(1, count) * len(sample) // count])
        for start, stop in pairwise([-np.inf, *inner, np.inf]):
            yield start, stop, [_during(batch, start, stop) for batch in self._dealt(group, part)]

    def answer(self, task: tuple[int, int]) -> None:
        """Write a batch for each stretch and chunk, and then this partition's part of the state."""
        states, part = self.groups[task[0]], task[1]
        timelines: dict[str, Timeline] = {}
        totals: dict[str, list[pa.Table]] = {name: [] for name in states}

        def advance(name: str, rows: pa.Table, start: float, stop: float) -> None:
            one, coverage = states[name].derivation, states[name].coverage
            events = one.events(rows.drop_columns(list(states)), rows[name])
            if name in timelines:
                horizon = min(start - one.lag, self.cutoff - one.delay, coverage.horizon)
                earlier = timelines.pop(name).compacted(horizon)
            else:
                earlier = coverage.carried_events(part, self.partitions)
            if earlier is not None:
                events = _ordered(
                    pa.concat_tables([coverage.without_repeats(earlier, rows), events])
                )
            timelines[name] = one.timeline(events)
            if one.has_prior:
                totals[name].append(by_second([_during(events, start, stop)]))

        def ask(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            """Many chunks at once and in order of key, so that the timelines are read in order."""
            asked = pa.Table.from_batches(batches)
            order = np.argsort(asked[KEY].to_numpy(), kind="stable")
            keys, times, held_out = (asked[x].to_numpy()[order] for x in (KEY, TIME, _HELD_OUT))
            values = {
                name: timelines[name].values(
                    keys, state.derivation.moments(times, held_out, self.cutoff)
                )
                for name, state in states.items()
            }
            answered, ends = pa.record_batch(values), np.cumsum([*map(len, batches)])
            for batch, own in zip(batches, np.split(_inverse(order), ends[:-1]), strict=True):
                yield answered.take(own).append_column(_ROW, batch[_ROW])

        def answers() -> Iterator[pa.RecordBatch]:
            row_values = sum(state.derivation.items + 1 for state in states.values())
            for start, stop, asking in self._stretches(*task):
                rows = _ordered(pa.Table.from_batches(asking).drop_columns([_ROW, _HELD_OUT]))
                for name in states:
                    advance(name, rows, start, stop)
                for batches in _runs(asking, _VALUES_AT_A_TIME / row_values):
                    yield from ask(batches)

        write_batches(self.work, f"answers-{task[0]}-{part}", answers())
        for name, state in states.items():
            state.add(part, timelines[name], totals[name])

    def gather(self, number: int) -> None:
        chunk, columns = self.chunks[number], {}
        times, held_out = chunk.extra("times"), self.splitter.splits(chunk) > 0
        for at, group in enumerate(self.groups):
            batches: list[pa.RecordBatch] = []
            for part in until_cancelled(range(self.partitions)):
                with open_batches(self.work, f"answers-{at}-{part}") as reader:
                    own = range(number, reader.num_record_batches, len(self.chunks))
                    batches += map(reader.get_batch, own)
            answers = pa.Table.from_batches(batches)
            order = _inverse(answers[_ROW].to_numpy())
            for name, state in group.items():
                column, moments = (
                    state.derivation.column,
                    state.derivation.moments(times, held_out, self.cutoff),
                )
                cells = state.cells(as_array(answers[name]).take(order), moments)
                try:
                    columns[column_key(column.name)] = column.parse(cells, self.format)
                except BadCells as fault:
                    cause = f"a value made from the log {fault.reason}"
                    raise UserError(f"data.columns.{column.name}: {cause}.") from None
        write_columns(chunk.folder, chunk.derived_file, columns)


def _runs(batches: Iterable[pa.RecordBatch], rows: float) -> Iterator[list[pa.RecordBatch]]:
    """Consecutive batches, until they have more than so many rows."""
    run, held = [], 0
    for batch in batches:
        run.append(batch)
        if (held := held + len(batch)) > rows:
            yield run
            run, held = [], 0
    if run:
        yield run


def _inverse(order: NDArray[np.integer]) -> NDArray[np.int64]:
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order))
    return places


def _ordered(events: pa.Table) -> pa.Table:
    order = [KEY, TIME, IDENTITY]
    return events.take(
        pl.DataFrame(events.select(order)).select(pl.arg_sort_by(order)).to_series().to_numpy()
    )


def _during(rows: Any, start: float, stop: float) -> Any:
    times = rows[TIME].to_numpy()
    within = (times >= start) & (times < stop)
    return rows if within.all() else rows.filter(within)
