"""The first stage: each raw file is parsed once, into chunks that later stages read by column."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.cells import Tokens
from xcrossnet_rec.columns.base import Parsed
from xcrossnet_rec.data.executors.base import Executor
from xcrossnet_rec.data.executors.threads import spread
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.read.blocks import MAX_COLUMNS, PendingBlock, refuse_absent
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.read.formats import read_blocks, split_file
from xcrossnet_rec.data.row_parser import ParsedBlock, ParsedRows, RowParser
from xcrossnet_rec.data.store.columns import (
    column_key,
    read_columns,
    read_rows,
    write_columns,
    write_rows,
)
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.storage import read_json, write_json
from xcrossnet_rec.tasks.outcomes import Outcomes

SPLITS = ("train", "valid", "test")
PIECE_BYTES = 256 * 2**20
"""A larger file is cut into pieces of this size, whatever the engine, if its format allows."""


@dataclass(frozen=True)
class Chunk:
    """Consecutive clean rows of one source: `data.train`, `data.valid` or `data.test`."""

    folder: Workspace
    name: str
    source: str
    file: int  # among those of all sources
    rows: int
    positives: int
    rows_before: int  # within the source
    positives_before: int
    first: float  # the earliest time, where times are read
    last: float
    derived: Collection[str] = ()  # the columns that a later stage makes
    pending: tuple[Outcomes, float] | None = None  # tasks with a delay, and the log's last time
    is_held_back: bool = False  # by the run that is continued. Such rows are all trained on

    @property
    def row_numbers(self) -> NDArray[np.int64]:
        """Rows are known by their place in the source, so no choice depends on the chunks."""
        return np.arange(self.rows_before, self.rows_before + self.rows)

    @property
    def derived_file(self) -> str:
        return f"{self.name}.derived"

    def extra(self, name: str) -> Any:
        return read_columns(self.folder, f"{self.name}.rows", [name])[name]

    def column(self, name: str) -> Parsed:
        file = self.derived_file if name in self.derived else f"{self.name}.rows"
        return read_columns(self.folder, file, [column_key(name)])[column_key(name)]

    def read(self, names: Sequence[str]) -> ParsedRows:
        """Labels that are still pending are missing."""
        own = [name for name in names if name not in self.derived]
        rows = read_rows(self.folder, f"{self.name}.rows", own)
        rows.columns.update({name: self.column(name) for name in names if name in self.derived})
        if self.pending and rows.targets is not None and rows.times is not None:
            outcomes, now = self.pending
            return replace(rows, targets=outcomes.without_pending(rows.targets, now - rows.times))
        return rows

    def assign(self, splits: NDArray[np.int8]) -> None:
        """Take each row's index in `SPLITS`, or -1 to leave it out."""
        rows = {split: np.flatnonzero(splits == at) for at, split in enumerate(SPLITS)}
        write_columns(self.folder, f"{self.name}.splits", rows)

    def rows_of(self, split: str) -> Any:
        return read_columns(self.folder, f"{self.name}.splits", [split])[split]


@dataclass(frozen=True)
class Staged:
    chunks: list[Chunk]
    skipped: int
    first_fault: str | None
    distinct: Counter[str]  # by column, its distinct values summed over the chunks
    matched: Counter[str]  # by side table, the rows that it has a row for
    remarks: dict[str, dict[str, int]]  # by column, how often each thing of note was seen
    header: set[str]  # the columns of all files


@dataclass(frozen=True)
class Staging:
    folder: Workspace
    row_parser: Callable[[str], RowParser]  # by source. It maps files, so each task makes one
    block_bytes: int
    check_unchanged: Callable[[InputFile], None]

    def run(self, executor: Executor, sources: Mapping[str, list[InputFile]]) -> Staged:
        """Processes take a piece of a file each, and a process's threads share its blocks."""
        files = [(source, file) for source in sources for file in sources[source]]
        pieces = executor.map(self._spans, files, stage="cut files")
        tasks = [(at, *files[at], span) for at, spans in enumerate(pieces) for span in spans]
        notes = [x for found in executor.map(self._stage_piece, tasks, stage="read") for x in found]
        first_fault = next((note["first_fault"] for note in notes if note["skipped"]), None)
        chunks = []
        for source in sources:
            own = [
                note
                for note in notes
                if note["chunk"]["source"] == source and note["chunk"]["rows"]
            ]
            if not own:
                why = f" All were skipped as bad, first {first_fault}" if first_fault else ""
                raise UserError(f"data.{source} holds no rows ({sources[source][0].name}).{why}")
            refuse_absent([note["absent"] for note in own], f"data.{source}")
            self.row_parser(source).schema.check_spellings(
                [x["labels"] for x in own], f"data.{source}"
            )
            rows = positives = 0
            for note in own:
                chunks.append(
                    Chunk(
                        self.folder, **note["chunk"], rows_before=rows, positives_before=positives
                    )
                )
                rows, positives = rows + chunks[-1].rows, positives + chunks[-1].positives
        distinct, matched = (
            sum((Counter(note[x]) for note in notes), Counter[str]())
            for x in ("distinct", "matched")
        )
        remarks: dict[str, Any] = {}
        for column, counts in (pair for note in notes for pair in note["remarks"].items()):
            remarks.setdefault(column, Counter()).update(counts)
        skipped = sum(note["skipped"] for note in notes)
        header = {name for note in notes for name in note["header"]}
        return Staged(chunks, skipped, first_fault, distinct, matched, remarks, header)

    def _spans(self, task: tuple[str, InputFile]) -> list[Any]:
        request = self.row_parser(task[0]).request(self.block_bytes)
        spans = (piece.span for piece in split_file(task[1], request, PIECE_BYTES))
        return [span and (span.start, span.stop) for span in spans]

    def _stage_piece(self, task: tuple[int, str, InputFile, Any]) -> list[dict[str, Any]]:
        number, source, file, span = task
        file = replace(file, span=range(*span)) if span else file
        row_parser = self.row_parser(source)

        def stage_block(block: tuple[int, PendingBlock]) -> Any:
            name = f"{number}-{span[0] if span else 0}-{block[0]}"
            note_path = self.folder.folder / f"{name}.json"
            # An interrupted run may have got this far. A note here says nothing of an object store.
            if self.folder.is_remote or not note_path.exists():
                notes = []
                for at, part in enumerate(row_parser.parts(block[1](), self.block_bytes)):
                    notes.append(
                        note := self._store(f"{name}-{at}", row_parser, row_parser.parse(part))
                    )
                    note["header"] = [*part.header[: MAX_COLUMNS + 1], *file.partitions]
                    note["chunk"] |= {"name": f"{name}-{at}", "source": source, "file": number}
                self.check_unchanged(file)
                write_json(note_path, notes)
            return read_json(note_path)

        try:
            blocks = enumerate(read_blocks(file, row_parser.request(self.block_bytes)))
            return [note for notes in spread(stage_block, blocks) for note in notes]
        finally:
            self.check_unchanged(file)

    def _store(self, name: str, row_parser: RowParser, parsed: ParsedBlock) -> dict[str, Any]:
        rows = parsed.rows
        assert rows.targets is not None
        positive = row_parser.schema.tasks[0].is_positive(rows.targets[:, 0])
        write_rows(self.folder, f"{name}.rows", rows, positive=positive.astype(np.uint8))
        times = np.zeros(1) if rows.times is None or not rows.size else rows.times
        return {
            "chunk": {
                "rows": rows.size,
                "positives": int(positive.sum()),
                "first": float(times.min()),
                "last": float(times.max()),
            },
            "skipped": parsed.skipped,
            "first_fault": parsed.first_fault,
            "absent": parsed.absent,
            "labels": parsed.label_spellings,
            "matched": parsed.matched,
            "remarks": parsed.remarks,
            "distinct": {x: len(c.keys) for x, c in rows.columns.items() if isinstance(c, Tokens)},
        }
