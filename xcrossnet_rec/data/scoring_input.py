"""Streaming files of any size through a fitted encoder."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from xcrossnet_rec.config.format import FormatConfig
from xcrossnet_rec.data.cleaning import Cleaner, CleanRows, Schema
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.data.read.blocks import Block, PendingBlock, refuse_absent
from xcrossnet_rec.data.read.files import InputFile, Source, list_files, source_name
from xcrossnet_rec.data.read.formats import is_blank, read_blocks
from xcrossnet_rec.errors import UserError

T = TypeVar("T")
Pending = tuple[PendingBlock, bool]
"""A block, and whether even its empty rows are examples."""

_BLOCK_BYTES = 4 * 2**20


@dataclass(frozen=True)
class BlockNotes:
    """What can be judged only over all blocks."""

    origin: str
    size: int
    label_spellings: dict[str, list[str]]
    absent: list[str]
    remarks: dict[str, dict[str, int]]


def read_clean(
    cleaner: Cleaner, source: Source, keep: Sequence[str] = ()
) -> Iterator[tuple[CleanRows, pa.Table]]:
    """Canonical inputs in order, a few megabytes at a time, with the `keep` columns as stored."""
    pending = pending_blocks(cleaner, source, keep)
    blocks = (part for one in pending for part in clean_block(cleaner, keep, one))
    return checked(cleaner.schema, source, (((rows, kept), notes) for rows, kept, notes in blocks))


def pending_blocks(
    cleaner: Cleaner, source: Source, keep: Sequence[str] = (), block_bytes: int = _BLOCK_BYTES
) -> Iterator[Pending]:
    request = cleaner.request(block_bytes, keep)
    files = list(_list_by_name(source, request.format))
    if all(is_blank(file, request.format) for file in files):
        raise UserError(f"{files[0].name} is empty. Check that whatever writes it has finished.")
    for file in files:
        for pending in read_blocks(file, request):
            yield pending, file.type != "text" and not cleaner.labelled


def clean_block(
    cleaner: Cleaner, keep: Sequence[str], pending: Pending
) -> Iterator[tuple[CleanRows, pa.Table, BlockNotes]]:
    """Clean a block part by part, in any thread or process."""
    parse, every_row = pending
    for part in cleaner.parts(parse(), _BLOCK_BYTES):
        yield _clean_part(cleaner, keep, part, every_row)


def _clean_part(
    cleaner: Cleaner, keep: Sequence[str], block: Block, every_row: bool
) -> tuple[CleanRows, pa.Table, BlockNotes]:
    lacking = [name for name in keep if name not in block.table.column_names]
    block = block.filled(keep)
    block.require(keep)
    cleaned = cleaner.clean(block, every_row=every_row)
    remarks = dict(cleaned.remarks)
    if cleaned.skipped:
        remarks[""] = remarks.get("", {}) | {"bad rows are left out": cleaned.skipped}
    notes = BlockNotes(
        block.origin, cleaned.rows.size, cleaned.label_spellings, cleaned.absent + lacking, remarks
    )
    return cleaned.rows, block.table.select(list(dict.fromkeys(keep))).take(cleaned.kept), notes


def checked(schema: Schema, source: Source, results: Iterable[tuple[T, BlockNotes]]) -> Iterator[T]:
    """The results of the blocks that have rows."""
    spellings: list[dict[str, list[str]]] = []
    absent: list[list[str]] = []
    remarks: Counter[tuple[str, str]] = Counter()
    for result, notes in results:
        spellings += [notes.label_spellings] * (notes.label_spellings not in spellings)
        schema.check_spellings(spellings, notes.origin)
        for column, counts in notes.remarks.items():
            remarks.update({(column, remark): count for remark, count in counts.items()})
        if notes.size:
            absent.append(notes.absent)
            yield result
    refuse_absent(absent, source_name(source))
    for (column, remark), count in remarks.items():
        place = f"column {column!r}: " if column else ""
        logging.getLogger("xcrossnet_rec").warning(f"Warning: {place}{count:,} {remark}.")


def _list_by_name(source: Source, format: FormatConfig) -> Iterator[InputFile]:
    """A name that says what a file holds outranks the type that was set for the training files.

    An older model's reading rules say how its cells are read, and not which files can be.
    """
    for file in list_files(source, format.model_copy(update={"type": "auto", "rules": 2})):
        silent = not {"csv", "tsv", "txt"} & set(file.path.split("."))
        is_open = silent and file.type == "text" and format.type != "auto"
        yield replace(file, type=format.type) if is_open else file


def read_for_scoring(
    encoder: Encoder, source: Source, need_labels: bool = False, keep: Sequence[str] = ()
) -> Iterator[tuple[Rows, pa.Table]]:
    """Encoded rows in order, with the `keep` columns.

    Without labels there is one row for each input row, or an error. With them, the rows are those
    that `prepare` would keep, before any down-sampling.
    """
    for rows, kept in read_clean(encoder.cleaner(labelled=need_labels), source, keep):
        yield encoder.transform(rows), kept
