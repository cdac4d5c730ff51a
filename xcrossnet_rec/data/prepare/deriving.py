"""Make the histories and counters, one partition of the keys at a time.

Each chunk's rows are shuffled by key. Polars answers a partition's rows from its events, and the
answers are shuffled back to their chunks. What the partitions end on becomes the encoder's state.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from xcrossnet_rec.cells import BadCells
from xcrossnet_rec.data.derive import timeline
from xcrossnet_rec.data.derive.derivations import Derivation, id_input
from xcrossnet_rec.data.derive.side_table import (
    KEY,
    NO_KEY,
    Header,
    SideTable,
    combine,
    hash_tokens,
    key_columns,
    key_part_names,
)
from xcrossnet_rec.data.derive.state import AT_CUTOFF, EVENTS, LATEST, state_name
from xcrossnet_rec.data.derive.timeline import IDENTITY, MOMENT, TIME, VALUE
from xcrossnet_rec.data.derive.watermark import Watermark
from xcrossnet_rec.data.encoder import part_name
from xcrossnet_rec.data.executors.engines import Executor, until_cancelled
from xcrossnet_rec.data.executors.workspace import Shuffle, Workspace
from xcrossnet_rec.data.prepare.inputs import InputFiles, StoredEncoder
from xcrossnet_rec.data.prepare.splitting import Splitter
from xcrossnet_rec.data.prepare.staging import Chunk
from xcrossnet_rec.data.store.cache import digest
from xcrossnet_rec.data.store.columns import column_key, write_columns
from xcrossnet_rec.data.store.dataset import StateStatistics
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.frames import to_arrow
from xcrossnet_rec.hashing import key_starts

PARTITION_ROWS = 1_000_000
MAX_PARTITIONS = 1024
_OVERLAP = 0.05  # of the training rows may be later than the first held-out one
_ROW, _HELD_OUT, _TOTALS = "row", "held_out", "totals"


def derive_columns(
    executor: Executor,
    inputs: InputFiles,
    chunks: Sequence[Chunk],
    splitter: Splitter,
    parent: StoredEncoder | None,
    work: Workspace,
    entry: Workspace,
) -> StateStatistics:
    """Give each chunk its derived columns, and the entry's encoder their state."""
    ends = np.array(executor.map(partial(_ends, splitter), chunks, stage="cut-off"))
    cutoff = float(min(ends[:, 0].max() + 1, ends[:, 1].min()))
    counted_files = _without_copies(inputs, entry)
    counted = [chunk for chunk in chunks if chunk.file in counted_files]
    first, end = min(chunk.first for chunk in counted), max(chunk.last for chunk in counted) + 1
    rows = sum(chunk.rows for chunk in counted)
    parts = min(rows // PARTITION_ROWS + 1, MAX_PARTITIONS)

    keys = [one.by for one in inputs.derivations]  # columns of the same key share one shuffle
    row_starts = np.cumsum([0, *(chunk.rows for chunk in chunks[:-1])])
    columns = []
    for at, one in enumerate(inputs.derivations):
        earlier = None
        if parent and (name := state_name(one.column.name)) in parent.spec.side_tables:
            earlier = parent.folder, part_name(EVENTS, parent.spec.side_tables.index(name))
        columns.append(
            _DerivedColumn(
                one,
                position=len(inputs.side_tables) + at,
                watermark=Watermark.of(first, end, rows, one.lag, earlier),
                cutoff=cutoff,
                rows=Shuffle(work / f"rows-{keys.index(one.by)}", KEY, key_starts(parts)),
                answers=Shuffle(work / f"answers-{at}", _ROW, row_starts),
                work=work / f"state-{at}",
            )
        )

    numbered = list(enumerate(chunks))
    send = partial(_send_rows, columns, splitter, counted_files)
    late, training, old = np.sum(executor.map(send, numbered, stage="partition"), axis=0)
    if late > _OVERLAP * training:
        raise UserError(
            f"Histories and counters need a split by time, but {late / training:.0%} of the "
            "training rows are later than the first validation or test row. Give those splits "
            "the latest days, or unset data.valid and data.test and set data.split.by=time."
        )
    tasks = list(product(range(len(columns)), range(parts)))
    executor.map(lambda task: columns[task[0]].answer(task[1]), tasks, stage="derive")
    executor.map(lambda column: column.store_state(entry / "encoder"), columns, stage="state")
    executor.map(partial(_gather, columns, splitter, inputs.data.format), numbered, stage="gather")
    end = max(column.watermark.end for column in columns)
    return StateStatistics(cutoff=cutoff, end=end, old_rows=int(old))


@dataclass(frozen=True)
class _DerivedColumn:
    derivation: Derivation
    position: int  # among the encoder's side tables
    watermark: Watermark
    cutoff: float
    rows: Shuffle  # from the chunks to the partitions
    answers: Shuffle  # and back
    work: Workspace

    @property
    def partitions(self) -> int:
        return len(self.rows.starts)

    @property
    def _kind(self) -> type[timeline.Timeline]:
        return timeline.HistoryTimeline if self.derivation.item else timeline.CounterTimeline

    @property
    def _cutoffs(self) -> dict[str, float]:
        return {AT_CUTOFF: self.cutoff, LATEST: self.watermark.end}

    def answer(self, part: int) -> None:
        """Answer one partition's rows, and keep its share of the state."""
        one, events = self.derivation, self._events(part)
        if one.has_prior:
            self.work.write_table(f"{_TOTALS}-{part}", to_arrow(timeline.by_second(events)))
        known = self._kind(events, one)
        del events  # a hot key's are large

        def answers() -> Iterator[pa.Table]:
            for rows in self._runs(part, _ROW, _HELD_OUT):
                times, held_out = rows[TIME].to_numpy(), rows[_HELD_OUT].to_numpy()
                moments = pl.Series(MOMENT, one.moments(times, held_out, self.cutoff))
                questions = timeline.in_order(rows.select(KEY, _ROW, moments), MOMENT)
                yield from (table.select([_ROW, VALUE]) for table in known.answers(questions))

        self.answers.send(part, answers())
        self.work.write_table(f"{EVENTS}-{part}", to_arrow(known.compacted(self.watermark.horizon)))
        for name, cutoff in self._cutoffs.items():
            self.work.write_table(f"{name}-{part}", known.state(cutoff - one.delay))

    def _events(self, part: int) -> pl.DataFrame:
        kind = self._kind
        carried, held = self.watermark.carried_events(part, self.partitions), list[pl.DataFrame]()
        for rows in self._runs(
            part, *key_part_names(len(self.derivation.by)), IDENTITY, str(self.position)
        ):
            if carried is not None:
                carried = self.watermark.without_repeats(carried, rows)
            held = [kind.condensed(pl.concat(held), self.watermark.horizon)] if held else []
            held.append(kind.events_of(rows, str(self.position)).filter(pl.col(KEY) != NO_KEY))
        return pl.concat(held if carried is None else [carried, *held])

    def _runs(self, part: int, *columns: str) -> Iterator[pl.DataFrame]:
        """Yield a partition's rows: all at once, unless a hot key makes it large."""
        run, held = list[pa.Table](), 0
        for table in until_cancelled(self.rows.receive(len(self.answers.starts), part)):
            if held > 1.5 * PARTITION_ROWS:
                yield pl.DataFrame(pa.concat_tables(run))
                run, held = [], 0
            run.append(table.select([KEY, *columns, TIME]))
            held += len(table)
        yield pl.DataFrame(pa.concat_tables(run))

    def store_state(self, encoder: Workspace) -> None:
        """Join the partitions' shares into the column's three side tables."""
        one = self.derivation
        if one.has_prior:
            shares = map(pl.DataFrame, self._shares(_TOTALS))
            seconds = reduce(lambda a, b: timeline.by_second(a.merge_sorted(b, TIME)), shares)
            self.work.write_table(_TOTALS, to_arrow(timeline.overall_sums(seconds, one)))
        header = Header(keys=one.by, notes=self.watermark.notes)
        with encoder.write(part_name(EVENTS, self.position)) as path:
            SideTable.write(path, header, next(self._shares(EVENTS)).schema, self._shares(EVENTS))
        for name, cutoff in self._cutoffs.items():
            served = partial(self._served, cutoff - one.delay)
            none = next(self._shares(name))[:0]
            nothing = [] if one.item else {timeline.COUNT: 0.0, VALUE: 0.0}
            (defaults,) = served(
                pa.table({VALUE: pa.array([nothing], none[VALUE].type)})
            ).to_pylist()
            header = Header(keys=one.by, defaults=defaults, cutoff=cutoff)
            with encoder.write(part_name(name, self.position)) as path:
                SideTable.write(path, header, served(none).schema, map(served, self._shares(name)))

    def _shares(self, name: str) -> Iterator[pa.Table]:
        return (self.work.read_table(f"{name}-{part}") for part in range(self.partitions))

    def _served(self, moment: float, state: pa.Table) -> pa.Table:
        cells = self.cells(state[VALUE], np.full(len(state), moment))
        return state.drop_columns(VALUE).append_column(self.derivation.column.source, cells)

    def cells(self, answers: pa.ChunkedArray, moments: Any) -> Any:
        """Turn answers into the column's raw cells. A mean needs `store_state` first."""
        if self.derivation.item:
            return answers
        overall = pl.DataFrame(self.work.read_table(_TOTALS)) if self.derivation.has_prior else None
        return timeline.counter_cells(answers, moments, overall, self.derivation)


def _ends(splitter: Splitter, chunk: Chunk) -> tuple[float, float]:
    """Return the times of a chunk's last training row and of its first held-out one."""
    times, held_out = chunk.extra("times"), splitter.splits(chunk) > 0
    return float(times[~held_out].max(initial=-1e18)), float(times[held_out].min(initial=1e18))


def _without_copies(inputs: InputFiles, entry: Workspace) -> frozenset[int]:
    """Number the files that count. A copy of an earlier file adds nothing."""
    files = [file for source in inputs.sources.values() for file in source]
    contents = [(digest(file, entry.folder.parent), *file.partitions.items()) for file in files]
    return frozenset({content: at for at, content in reversed([*enumerate(contents)])}.values())


def _send_rows(
    columns: Sequence[_DerivedColumn],
    splitter: Splitter,
    counted_files: Collection[int],
    numbered: tuple[int, Chunk],
) -> list[int]:
    """Shuffle a chunk's rows by each key. Count the late, the training and the old ones."""
    (number, chunk), derivations = numbered, [column.derivation for column in columns]
    ids = {source: id_input(source).name for one in derivations for source in one.ids}
    rows = chunk.read([*ids.values(), *(x.name for one in derivations for x in one.numbers)])
    times: Any = rows.times
    hashes = {source: hash_tokens(rows.columns[ids[source]]) for source in sorted(ids)}
    whose = [] if rows.groups is None else [rows.groups.view(np.uint64)]
    held_out, old = splitter.splits(chunk) > 0, np.zeros(rows.size, bool)
    shared = {
        TIME: times,
        IDENTITY: combine([times.view(np.uint64), *whose, *hashes.values()]),
        _ROW: columns[0].answers.starts[number] + np.arange(rows.size),
        _HELD_OUT: held_out,
    }
    for by in dict.fromkeys(one.by for one in derivations):
        table = key_columns([hashes[source] for source in by]) | shared
        for column in (sharing := [column for column in columns if column.derivation.by == by]):
            old |= (known := times < column.watermark.counted_before)
            new = ~known & (chunk.file in counted_files)
            table[str(column.position)] = column.derivation.cells(rows.columns, rows.targets, new)
        sharing[0].rows.send(number, [pa.table(table)])
    return [int(one.sum()) for one in (~held_out & (times > columns[0].cutoff), ~held_out, old)]


def _gather(
    columns: Sequence[_DerivedColumn], splitter: Splitter, format: Any, numbered: tuple[int, Chunk]
) -> None:
    """Put a chunk's answers in the order of its rows, and parse them as any cells are."""
    (number, chunk), parsed = numbered, {}
    times, held_out = chunk.extra("times"), splitter.splits(chunk) > 0
    for one in until_cancelled(columns):
        answers = pa.concat_tables(one.answers.receive(one.partitions, number))
        places = np.empty(chunk.rows, np.intp)  # each row has one answer, so nothing need be sorted
        places[answers[_ROW].to_numpy() - one.answers.starts[number]] = np.arange(chunk.rows)
        ordered = answers[VALUE].take(places)
        cells = one.cells(ordered, one.derivation.moments(times, held_out, one.cutoff))
        column = one.derivation.column
        try:
            parsed[column_key(column.name)] = column.parse(cells, format)
        except BadCells as fault:
            cause = f"a value made from the log {fault.reason}"
            raise UserError(f"data.columns.{column.name}: {cause}.") from None
    write_columns(chunk.folder, chunk.derived_file, parsed)
