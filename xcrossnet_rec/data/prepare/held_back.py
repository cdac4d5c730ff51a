"""Train a warm start on the rows that its parent held back from `data.train`.

They lie parsed in the encoder's folder, so a child needs neither its parent's files nor its cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.cells import Tokens
from xcrossnet_rec.data.derive.side_table import combine, hash_cells, hash_tokens
from xcrossnet_rec.data.encoder import HELD_BACK
from xcrossnet_rec.data.executors.engines import Executor
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.prepare.encoding import trimmed
from xcrossnet_rec.data.prepare.inputs import StoredEncoder
from xcrossnet_rec.data.prepare.splitting import Splitter
from xcrossnet_rec.data.prepare.staging import Chunk
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.row_parser import ParsedRows, Schema
from xcrossnet_rec.data.store.columns import read_rows, write_rows


@dataclass(frozen=True)
class HeldBack:
    parent: StoredEncoder
    schema: Schema
    chunks: Sequence[Chunk]  # of the new files
    splitter: Splitter

    def stage(self, executor: Executor) -> list[Chunk]:
        """Stage the parent's rows beside the new ones, as chunks that are all for training."""
        names = [name for name in self.parent.folder.names() if name.startswith(HELD_BACK)]
        (sizes,) = executor.map(self._write, [names], stage="held-back rows") if names else ([],)
        starts = np.cumsum([self.splitter.rows, *sizes]).tolist()
        like = replace(self.chunks[0], source="train", derived=(), pending=None, is_held_back=True)
        return [
            replace(like, name=name, rows=size, rows_before=start)
            for name, size, start in zip(names, sizes, starts, strict=False)
            if size
        ]

    def _write(self, names: Sequence[str]) -> list[int]:
        """Rows that are given again must not be both trained on and held out."""
        inputs, sizes, judged = [one.name for one in self.parent.spec.reading.inputs], [], None
        for name in names:
            rows = read_rows(self.parent.folder, name, inputs)
            by_time = rows.times is not None and self.splitter.cut.is_by_time
            judged = self._held_out(by_time) if judged is None else judged
            rows = rows.take(np.flatnonzero(~np.isin(self._identities(rows, by_time), judged)))
            write_rows(self.chunks[0].folder, f"{name}.rows", self._widened(rows))
            sizes.append(rows.size)
        return sizes

    def _held_out(self, by_time: bool) -> NDArray[np.uint64]:
        inputs, found = [one.name for one in self.parent.spec.reading.inputs], []
        for chunk in self.chunks:
            if len(at := np.flatnonzero(self.splitter.splits(chunk))):
                found.append(self._identities(chunk.read(inputs).take(at), by_time))
        return np.concatenate([np.zeros(0, np.uint64), *found])

    def _identities(self, rows: ParsedRows, by_time: bool) -> NDArray[np.uint64]:
        """A row is known by its time or else by its cells, so even with a corrected label."""
        parts = [np.zeros(rows.size, np.uint64)]
        for cells in (
            rows.columns[x.name]
            for x in self.parent.spec.reading.inputs
            if x.width is None and not x.derivation
        ):
            parts.append(hash_tokens(cells) if isinstance(cells, Tokens) else _bits(cells))
        if not by_time or rows.times is None:
            return combine(parts)
        return np.where(np.isfinite(rows.times), _bits(rows.times), combine(parts))

    def _widened(self, rows: ParsedRows) -> ParsedRows:
        """Columns and tasks that were added since are missing in these rows."""
        schema, empty = self.schema, pa.nulls(rows.size, pa.string())
        added = [one for one in schema.inputs if one.name not in rows.columns]
        before = [plain_name(task.name) for task in self.parent.spec.reading.tasks]
        known = dict(zip(before, np.asarray(rows.targets).T, strict=True))
        unknown = np.full(rows.size, np.nan, np.float32)
        weights = np.ones(rows.size, np.float32) if rows.weights is None else rows.weights
        is_same = schema.item == self.parent.spec.reading.item
        items = rows.items if is_same else np.zeros(rows.size, np.int64)
        return ParsedRows(
            rows.size,
            rows.columns | {one.name: one.parse(empty, schema.format) for one in added},
            np.stack([known.get(plain_name(task.name), unknown) for task in schema.tasks], axis=1),
            weights if schema.weight else None,
            np.zeros(rows.size, np.int64) if schema.group else None,  # training reads none
            items=items if schema.item else None,
        )


def forget_rows(folder: Path, schema: Schema, key: str, ids: Sequence[Any]) -> int:
    """Remove an encoder's rows with these values of the column `key`, or all if it is not kept."""
    unwanted = hash_cells(pa.array(list(map(str, ids)), pa.string()), schema.format)
    place, removed = Workspace(str(folder)), 0
    for path in sorted(folder.glob(f"{HELD_BACK}*")):
        rows = read_rows(place, path.name, [one.name for one in schema.inputs])
        columns = [
            rows.columns[x.name] for x in schema.inputs if x.source == key and not x.is_jagged
        ]
        keys: list[Any] = [hash_tokens(one) for one in columns if isinstance(one, Tokens)]
        keys += [np.asarray(rows.groups).view(np.uint64)] if schema.group == key else []
        kept = np.flatnonzero(~np.isin(keys[0], unwanted)) if keys else np.zeros(0, np.int64)
        if len(kept) < rows.size:
            write_rows(place, path.name, trimmed(rows.take(kept)))
            removed += rows.size - len(kept)
    return removed


def _bits(numbers: object) -> NDArray[np.uint64]:
    return np.ascontiguousarray(numbers, np.float64).view(np.uint64)
