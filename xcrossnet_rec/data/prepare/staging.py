"""The first stage: each raw file is parsed once, into chunks that later stages read by column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import accumulate, count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.arrays import MappedArrays, write_arrays
from xcrossnet_rec.columns.base import Parsed
from xcrossnet_rec.columns.cells import Tokens
from xcrossnet_rec.data.cleaning import Cleaner, CleanRows
from xcrossnet_rec.data.executors.base import Executor
from xcrossnet_rec.data.executors.threads import spread
from xcrossnet_rec.data.read.blocks import PendingBlock, refuse_absent
from xcrossnet_rec.data.read.files import InputFile
from xcrossnet_rec.data.read.formats import read_blocks
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.storage import read_json, write_json

SPLITS = ("train", "valid", "test")
_EXTRAS = ("targets", "weights", "groups", "times")


@dataclass(frozen=True)
class Chunk:
    """Consecutive clean rows of one source: `data.train`, `data.valid` or `data.test`."""

    path: Path
    source: str
    rows: int
    positives: int
    rows_before: int  # within the source
    positives_before: int

    @property
    def row_numbers(self) -> NDArray[np.int64]:
        """Rows are known by their place in the source, so no choice depends on the chunks."""
        return np.arange(self.rows_before, self.rows_before + self.rows)

    def extra(self, name: str) -> Any:
        return MappedArrays(self.path)[name]

    def column(self, name: str) -> Parsed:
        return _column(MappedArrays(self.path), name)

    def read(self, names: Sequence[str]) -> CleanRows:
        arrays = MappedArrays(self.path)
        extras = [arrays["labels"][:, None], *map(arrays.get, _EXTRAS[1:])]
        return CleanRows(self.rows, {name: _column(arrays, name) for name in names}, *extras)

    def assign(self, splits: NDArray[np.int8]) -> None:
        """Store each row's index in `SPLITS`, or -1 to leave it out."""
        write_arrays(self.path.with_suffix(".splits"), {"splits": splits})

    def rows_of(self, split: str) -> NDArray[np.int64]:
        splits = MappedArrays(self.path.with_suffix(".splits"))["splits"]
        return np.flatnonzero(splits == SPLITS.index(split))


def _column(arrays: MappedArrays, name: str) -> Parsed:
    if (numbers := arrays.get(f"numbers/{name}")) is not None:
        return np.asarray(numbers)
    return Tokens(*(arrays.get(f"{part.name}/{name}") for part in fields(Tokens)))


@dataclass(frozen=True)
class Staged:
    chunks: list[Chunk]
    skipped: int
    first_fault: str | None


def stage(
    executor: Executor,
    folder: Path,
    sources: dict[str, list[InputFile]],
    cleaners: dict[str, Cleaner],
    block_bytes: int,
    check_unchanged: Callable[[InputFile], None],
) -> Staged:
    """Processes take a file each, and a process's threads share the blocks of its files."""

    def stage_file(task: tuple[str, int, InputFile]) -> list[dict[str, Any]]:
        source, number, file = task
        cleaner, unchanged = cleaners[source], partial(check_unchanged, file)
        paths = (folder / f"{source}-{number}-{at}" for at in count())
        blocks = zip(read_blocks(file, cleaner.request(block_bytes)), paths, strict=False)
        try:
            return spread(lambda block: _stage_block(*block, cleaner, unchanged), blocks)
        finally:
            unchanged()

    files = [(source, *pair) for source in sources for pair in enumerate(sources[source])]
    results = executor.map(stage_file, files, stage="read")
    notes = [note for result in results for note in result]
    first_fault = next((note["first_fault"] for note in notes if note["skipped"]), None)
    chunks = []
    for source in sources:
        own = [note for note in notes if note["name"].startswith(source) and note["rows"]]
        if not own:
            why = f" All were skipped as bad, first {first_fault}" if first_fault else ""
            raise UserError(f"data.{source} holds no rows ({sources[source][0].name}).{why}")
        refuse_absent([note["absent"] for note in own], f"data.{source}")
        cleaners[source].schema.check_spellings([note["labels"] for note in own], f"data.{source}")
        rows, positives = ([note[key] for note in own] for key in ("rows", "positives"))
        before = (accumulate(counts, initial=0) for counts in (rows, positives))
        for note, *counts in zip(own, rows, positives, *before, strict=False):
            chunks.append(Chunk(folder / f"{note['name']}.arrow", source, *counts))
    return Staged(chunks, sum(note["skipped"] for note in notes), first_fault)


def _stage_block(
    pending: PendingBlock, path: Path, cleaner: Cleaner, check_unchanged: Callable[[], None]
) -> dict[str, Any]:
    note_path = path.with_suffix(".json")
    if not note_path.exists():  # else an interrupted run got this far
        cleaned = cleaner.clean(pending())
        rows = cleaned.rows
        arrays = {name: getattr(rows, name) for name in ("labels", *_EXTRAS[1:])}
        for name, column in rows.columns.items():
            parts = vars(column) if isinstance(column, Tokens) else {"numbers": column}
            arrays |= {f"{part}/{name}": array for part, array in parts.items()}
        arrays = {name: array for name, array in arrays.items() if array is not None}
        write_arrays(path.with_suffix(".arrow"), arrays)
        check_unchanged()
        note = {
            "name": path.name,
            "rows": rows.size,
            "positives": int(np.count_nonzero(arrays["labels"])),
            "skipped": cleaned.skipped,
            "first_fault": cleaned.first_fault,
            "absent": cleaned.absent,
            "labels": cleaned.label_spellings,
        }
        write_json(note_path, note)
    return dict(read_json(note_path))
