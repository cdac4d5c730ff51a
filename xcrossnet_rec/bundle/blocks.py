"""Score files block by block, on this machine's cores or on a cluster's."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from xcrossnet_rec.bundle.network import Scores
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.bundle.scorer import RawScorer
from xcrossnet_rec.data.executors.engines import Executor
from xcrossnet_rec.data.read.blocks import Block
from xcrossnet_rec.data.read.files import Source
from xcrossnet_rec.data.row_parser import ParsedRows, RowParser
from xcrossnet_rec.data.scoring_input import (
    BlockNotes,
    Pending,
    checked,
    parse_block,
    pending_blocks,
)
from xcrossnet_rec.errors import UserError

_BLOCK_BYTES = 2**21


@dataclass(frozen=True)
class ScoredBlock:
    rows: ParsedRows  # their labels and times, without their features
    kept: pa.Table
    scores: Scores


class BlockScorer:
    """Scores the blocks of files. In another process it opens the model again, with `reopen`."""

    def __init__(
        self, model: RawScorer, reopen: Callable[[], RawScorer], labelled: bool, keep: Sequence[str]
    ) -> None:
        self._model, self._reopen, self._id = model, reopen, model.id
        self._labelled, self._keep = labelled, keep

    def __getstate__(self) -> dict[str, Any]:
        return {
            key: value for key, value in vars(self).items() if key not in ("_model", "_row_parser")
        }

    @cached_property
    def _model(self) -> RawScorer:
        if (model := self._reopen()).id != self._id:
            raise UserError(
                "A worker found another model at that path. Keep the model on storage that all "
                "nodes share, and do not replace it while it scores."
            )
        return model

    @cached_property
    def _row_parser(self) -> RowParser:
        return self._model.reader.row_parser(self._labelled)

    def __call__(self, pending: Pending) -> list[tuple[ScoredBlock, BlockNotes]]:
        parse, every_row = pending
        block, reader = parse(), self._model.reader
        names = [name for name in block.header if name not in self._keep]
        names += reader.known.intersection(block.table.column_names).difference(block.lacking)
        reader.spelling.refuse_slips([dict.fromkeys(names)], None, "The input")
        pending = lambda: self._with_stored_columns(block), every_row
        return [
            (ScoredBlock(replace(rows, columns={}), kept, self._model.score_parsed(rows)), notes)
            for rows, kept, notes in parse_block(self._row_parser, self._keep, pending)
        ]

    def _with_stored_columns(self, block: Block) -> Block:
        """Add the stored columns that are to be kept, unless one changes with time."""
        reader, present = self._model.reader, block.table.column_names
        stored = [name for name in self._keep if name in reader.keys and name not in present]
        if not stored or reader.timed & reader.with_keys(stored):
            return block
        table, _ = reader.tables.fill(block.table, stored, locate=block.locate)
        return replace(block, table=table)

    def blocks(self, source: Source, executor: Executor) -> Iterator[ScoredBlock]:
        """Yield the scored blocks in order."""
        pending = pending_blocks(self._row_parser, source, self._keep, _BLOCK_BYTES)
        early = 0
        parts = chain.from_iterable(executor.stream(self, pending))
        for block in checked(self._row_parser.schema, source, parts):
            early += rows_within_state(self._model.reader, block.rows, refuse=self._labelled)
            yield block
        if early:
            logging.getLogger("xcrossnet_rec").warning(
                f"Warning: {early:,} rows {_within(self._model.reader)}"
            )


def rows_within_state(reader: RowReader, rows: ParsedRows, *, refuse: bool) -> int:
    """How many rows are older than the model's histories and counters, which know their outcome."""
    if (cutoff := reader.tables.cutoff) is None:
        return 0
    times = np.full(rows.size, np.nan) if rows.times is None else rows.times
    if refuse and not (times >= cutoff).all():
        undated = f"Some rows have no '{reader.time}', and so count as ones that"
        subject = "Some rows" if (times < cutoff).any() else undated
        raise UserError(
            f"{subject} {_within(reader)} Give later rows. A run's cut-off is the end of its "
            "training rows, and a bundle's the end of all its rows."
        )
    return int((times < cutoff).sum())


def _within(reader: RowReader) -> str:
    cutoff = datetime.fromtimestamp(reader.tables.cutoff or 0, UTC)
    return (
        f"are older than the model's cut-off, {cutoff:%Y-%m-%d %H:%M:%S}. Its histories and "
        "counters hold those rows' outcomes, which flatters their scores."
    )
