"""Streaming files of any size through a fitted encoder."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from xcrossnet_rec.data.cleaning import Cleaner, CleanRows, refuse_third_label
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.files import Source, list_files
from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.data.reading import read_blocks

_BLOCK_BYTES = 4 * 2**20


def read_clean(
    cleaner: Cleaner, source: Source, keep: Sequence[str] = ()
) -> Iterator[tuple[CleanRows, pa.Table]]:
    """Canonical inputs in order, a few megabytes at a time, with the `keep` columns as stored."""
    request = cleaner.request(_BLOCK_BYTES, keep)
    # A file's name says what it is, even if the training files' names did not.
    by_name = list_files(source, request.format.model_copy(update={"type": "auto"}))
    spellings: set[str] = set()
    for named, configured in zip(by_name, list_files(source, request.format), strict=True):
        silent = named.type == "text" and not {"csv", "tsv", "txt"} & set(named.path.split("."))
        for pending in read_blocks(configured if silent else named, request):
            block = pending()
            block.require(keep)
            cleaned = cleaner.clean(block)
            spellings |= cleaned.label_spellings
            refuse_third_label(spellings, block.origin)
            if cleaned.rows.size:
                yield cleaned.rows, block.table.select(list(dict.fromkeys(keep))).take(cleaned.kept)


def read_for_scoring(
    encoder: Encoder, source: Source, need_labels: bool = False, keep: Sequence[str] = ()
) -> Iterator[tuple[Rows, pa.Table]]:
    """Encoded rows in order, with the `keep` columns.

    Without labels there is one row for each input row, or an error. With them, the rows are those
    that `prepare` would keep, before any down-sampling.
    """
    for rows, kept in read_clean(encoder.cleaner(labelled=need_labels), source, keep):
        yield encoder.transform(rows), kept
