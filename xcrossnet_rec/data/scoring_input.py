"""Streaming files of any size through a fitted encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa

from xcrossnet_rec.config.format import FormatConfig
from xcrossnet_rec.data.cleaning import Cleaner, CleanRows
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.data.read.blocks import refuse_absent
from xcrossnet_rec.data.read.files import InputFile, Source, list_files
from xcrossnet_rec.data.read.formats import read_blocks

_BLOCK_BYTES = 4 * 2**20


def read_clean(
    cleaner: Cleaner, source: Source, keep: Sequence[str] = ()
) -> Iterator[tuple[CleanRows, pa.Table]]:
    """Canonical inputs in order, a few megabytes at a time, with the `keep` columns as stored."""
    request = cleaner.request(_BLOCK_BYTES, keep)
    spellings: list[dict[str, list[str]]] = []
    absent: list[list[str]] = []
    for file in _list_by_name(source, request.format):
        for pending in read_blocks(file, request):
            block = pending()
            lacking = [name for name in keep if name not in block.table.column_names]
            block = block.filled(keep)
            block.require(keep)
            cleaned = cleaner.clean(block, every_row=file.type != "text" and not cleaner.labelled)
            spellings += [cleaned.label_spellings] * (cleaned.label_spellings not in spellings)
            cleaner.schema.check_spellings(spellings, block.origin)
            if cleaned.rows.size:
                absent.append(cleaned.absent + lacking)
                yield cleaned.rows, block.table.select(list(dict.fromkeys(keep))).take(cleaned.kept)
    refuse_absent(absent, str(source))


def _list_by_name(source: Source, format: FormatConfig) -> Iterator[InputFile]:
    """A name that says what a file holds outranks the type that was set for the training files."""
    for file in list_files(source, format.model_copy(update={"type": "auto"})):
        silent = file.type == "text" and not {"csv", "tsv", "txt"} & set(file.path.split("."))
        yield replace(file, type=format.type) if silent and format.type != "auto" else file


def read_for_scoring(
    encoder: Encoder, source: Source, need_labels: bool = False, keep: Sequence[str] = ()
) -> Iterator[tuple[Rows, pa.Table]]:
    """Encoded rows in order, with the `keep` columns.

    Without labels there is one row for each input row, or an error. With them, the rows are those
    that `prepare` would keep, before any down-sampling.
    """
    for rows, kept in read_clean(encoder.cleaner(labelled=need_labels), source, keep):
        yield encoder.transform(rows), kept
