"""Make the histories and counters, one partition of the keys at a time.

Each chunk's rows are shuffled by key. Polars answers a partition's rows from its events, and the
answers are shuffled back to their chunks. A history travels as a place in its partition's sorted
items, and is spelled out only in the state. What the partitions end on becomes that state.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import product
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from xcrossnet_rec.arrays import spans
from xcrossnet_rec.cells import BadCells, Tokens, as_array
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
)
from xcrossnet_rec.data.derive.state import AT_CUTOFF, EVENTS, LATEST, state_name
from xcrossnet_rec.data.derive.timeline import IDENTITY, MOMENT, TIME, VALUE
from xcrossnet_rec.data.derive.watermark import Watermark
from xcrossnet_rec.data.encoder import part_name
from xcrossnet_rec.data.executors.engines import Executor, scan, until_cancelled
from xcrossnet_rec.data.executors.workspace import Shuffle, Workspace
from xcrossnet_rec.data.prepare.inputs import InputFiles, StoredEncoder
from xcrossnet_rec.data.prepare.splitting import Splitter
from xcrossnet_rec.data.prepare.staging import Chunk
from xcrossnet_rec.data.store.cache import digest
from xcrossnet_rec.data.store.columns import column_key, read_columns, write_columns
from xcrossnet_rec.data.store.dataset import StateStatistics
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.frames import to_arrow
from xcrossnet_rec.hashing import key_starts, text_keys

PARTITION_ROWS = 1_000_000
MAX_PARTITIONS = 1024
_OVERLAP = 0.05  # of the training rows may be later than the first held-out one
_ROW, _HELD_OUT, _TOTALS, _ITEMS = "row", "held_out", "totals", "items"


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
    histories = [column for column in columns if column.derivation.item]
    executor.map(lambda column: column.store_items(chunks), histories, stage="items")
    tasks = list(product(dict.fromkeys(keys), range(parts)))
    executor.map(lambda task: _answer(columns, *task), tasks, stage="derive")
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

    def store_items(self, chunks: Sequence[Chunk]) -> None:
        """Keep the text of each item that the history may hold, by its key."""

        def items() -> Iterator[pa.Table]:
            for chunk in chunks:
                tokens: Any = chunk.column(id_input(str(self.derivation.item)).name)
                yield pa.table({KEY: tokens.keys, VALUE: tokens.values})
            for part in range(self.partitions) if self.watermark.carried else ():
                carried: Any = self.watermark.carried_events(part, self.partitions)
                texts = as_array(to_arrow(carried.select(VALUE).unique())[VALUE])
                yield pa.table({KEY: text_keys(texts), VALUE: texts})

        found = to_arrow(scan(items()).unique(KEY).sort(KEY).collect(engine="streaming"))
        tokens = Tokens(as_array(found[VALUE]), found[KEY].to_numpy(), np.zeros(0, np.uint32))
        write_columns(self.work, _ITEMS, {_ITEMS: tokens})

    def _stored(self, name: str) -> Any:
        return read_columns(self.work, name, [_ITEMS])[_ITEMS]

    def answer(self, part: int, runs: Callable[[], Iterator[pl.DataFrame]]) -> None:
        """Answer one partition's rows, and keep its share of the state."""
        one, events = self.derivation, self._events(part, runs())
        known = self._kind(events, one)
        del events  # a hot key's are large

        def answers() -> Iterator[pa.Table]:
            # Apart, the moments of training rows and of held-out ones ascend as their times do.
            for run, held_out in ((run, x) for run in runs() for x in (False, True)):
                rows = run.select(KEY, _ROW, TIME).filter(run[_HELD_OUT] == held_out)
                moments = one.moments(rows[TIME].to_numpy(), np.array(held_out), self.cutoff)
                found = known.answers(rows.select(KEY, pl.Series(MOMENT, moments)))
                yield to_arrow(rows.select(_ROW, found))

        self.answers.send(part, answers())
        kept = to_arrow(known.compacted(self.watermark.horizon))
        states = {x: known.state(cutoff - one.delay) for x, cutoff in self._cutoffs.items()}
        if one.item:
            items: Tokens = self._stored(_ITEMS)
            codes = items.keys.searchsorted(known.events[VALUE].to_numpy()).astype(np.uint32)
            write_columns(self.work, f"{_ITEMS}-{part}", {_ITEMS: codes})
            kept = _with_values(kept, items.values.take(items.keys.searchsorted(kept[VALUE])))
            for name, state in states.items():
                starts, lengths = (x.to_numpy() for x in state[VALUE].flatten())
                texts = items.values.take(codes[spans(starts, lengths)])
                lists = pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), texts)
                states[name] = _with_values(state, lists)
        for name, table in {EVENTS: kept, **states}.items():
            self.work.write_table(f"{name}-{part}", table)

    def events_of(self, rows: pl.DataFrame) -> pl.DataFrame:
        return self._kind.events_of(rows, str(self.position)).filter(pl.col(KEY) != NO_KEY)

    def _events(self, part: int, runs: Iterator[pl.DataFrame]) -> pl.DataFrame:
        kind = self._kind
        carried, held = self.watermark.carried_events(part, self.partitions), list[pl.DataFrame]()
        for rows in runs:
            if carried is not None:
                carried = self.watermark.without_repeats(carried, rows)
            held = [kind.condensed(pl.concat(held), self.watermark.horizon)] if held else []
            held.append(self.events_of(rows))
        if carried is not None and self.derivation.item:
            keys = text_keys(as_array(to_arrow(carried)[VALUE]))
            carried = carried.with_columns(pl.Series(VALUE, keys))
        if carried is not None:
            self.add_to_prior(f"carried-{part}", carried)
        held = held if carried is None else [carried, *held]
        return timeline.in_order(pl.concat(held), TIME) if held[1:] else held[0]

    def add_to_prior(self, name: str, events: pl.DataFrame) -> None:
        if self.derivation.has_prior:
            (self.work / "prior").write_table(name, to_arrow(timeline.by_second(events)))

    def store_state(self, encoder: Workspace) -> None:
        """Join the partitions' shares into the column's three side tables."""
        one = self.derivation
        if one.has_prior:
            shares = map((self.work / "prior").read_table, (self.work / "prior").names())
            seconds = timeline.by_second(pl.DataFrame(pa.concat_tables(shares)))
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
        cells = state[VALUE]
        if not self.derivation.item:
            cells = self._counts(cells, np.full(len(state), moment))
        return state.drop_columns(VALUE).append_column(self.derivation.column.source, cells)

    def _counts(self, answers: pa.ChunkedArray, moments: Any) -> pa.Array:
        """Turn a counter's answers into its raw cells. A mean needs `store_state` first."""
        overall = pl.DataFrame(self.work.read_table(_TOTALS)) if self.derivation.has_prior else None
        return timeline.counter_cells(answers, moments, overall, self.derivation)

    def gather(self, number: int, moments: Any, format: Any) -> Any:
        """Put a chunk's answers in the order of its rows, and parse them as any cells are."""
        shares, parse = (
            list(self.answers.receive(self.partitions, number)),
            self.derivation.column.parse,
        )
        answers = pa.concat_tables(shares)
        places = np.empty(len(moments), np.intp)  # each row has one answer, so nothing is sorted
        places[answers[_ROW].to_numpy() - self.answers.starts[number]] = np.arange(len(moments))
        if not self.derivation.item:
            return parse(self._counts(answers[VALUE].take(places), moments), format)
        runs = [[x.to_numpy() for x in share[VALUE].flatten()] for share in shares]
        codes = [self._stored(f"{_ITEMS}-{at}")[spans(*run)] for at, run in enumerate(runs)]
        lengths = np.concatenate([lengths for _, lengths in runs])
        items = replace(self._stored(_ITEMS), codes=np.concatenate(codes), lengths=lengths)
        items = items.take(places).trimmed()
        alone = parse(
            pa.LargeListArray.from_arrays(np.arange(len(items.keys) + 1), items.values), format
        )
        return replace(alone, codes=alone.codes.take(items.codes), lengths=items.lengths)


def _with_values(table: pa.Table, values: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(VALUE), VALUE, values)


def _answer(columns: Sequence[_DerivedColumn], by: tuple[str, ...], part: int) -> None:
    """Answer for all the columns of one key, which share the sorting of its rows."""
    sharing = [column for column in columns if column.derivation.by == by]

    runs, held = [list[pa.Table]()], 0  # just one, unless a hot key makes the partition large
    for table in until_cancelled(sharing[0].rows.receive(len(sharing[0].answers.starts), part)):
        if held > 1.5 * PARTITION_ROWS:
            runs, held = [*runs, []], 0
        runs[-1].append(table)
        held += len(table)

    @lru_cache(1)
    def ordered(run: int) -> pl.DataFrame:
        return timeline.in_order(pl.DataFrame(pa.concat_tables(runs[run])), TIME)

    for column in sharing:
        column.answer(part, lambda: map(ordered, range(len(runs))))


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
        sharing[0].rows.send(number, [sent := pa.table(table)])
        for column in (column for column in sharing if column.derivation.has_prior):
            column.add_to_prior(str(number), column.events_of(pl.DataFrame(sent)))
    return [int(one.sum()) for one in (~held_out & (times > columns[0].cutoff), ~held_out, old)]


def _gather(
    columns: Sequence[_DerivedColumn], splitter: Splitter, format: Any, numbered: tuple[int, Chunk]
) -> None:
    (number, chunk), parsed = numbered, {}
    times, held_out = chunk.extra("times"), splitter.splits(chunk) > 0
    for one in until_cancelled(columns):
        column, moments = one.derivation.column, one.derivation.moments(times, held_out, one.cutoff)
        try:
            parsed[column_key(column.name)] = one.gather(number, moments, format)
        except BadCells as fault:
            cause = f"a value made from the log {fault.reason}"
            raise UserError(f"data.columns.{column.name}: {cause}.") from None
    write_columns(chunk.folder, chunk.derived_file, parsed)
