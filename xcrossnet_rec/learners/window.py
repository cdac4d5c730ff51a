"""The rows that a blend's trees are fitted to: a run's own, and then those of the runs before."""

from math import exp
from typing import Any
from zipfile import BadZipFile
from zlib import error as BadCompression

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.data.derive.side_table import combine
from xcrossnet_rec.data.encoder import EncoderSpec
from xcrossnet_rec.data.layout import Layout, Rows
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.store.dataset import Prepared
from xcrossnet_rec.errors import DamagedFile
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.storage import replacing


def renew_window(new: Rows, data: Prepared, run: RunFolder, limit: int) -> Rows:
    """Keep up to `limit` rows in `run`, the `new` first, with what trees read of them."""
    parent, count = RunFolder(run.parent), len(data.layout.fields)
    weights = np.ones(len(new), np.float32) if new.weights is None else new.weights
    lengths = new.lengths[:count]
    rows = Rows(new.dense, new.ids[: lengths.sum()], lengths, new.targets, weights)
    if len(new) < limit and parent.tree_rows.exists():
        before, now = EncoderSpec.load(parent.encoder), EncoderSpec.load(data.encoder_path)
        old = _in_layout(_read(parent), before.layout, data)
        # A row that stood twice would lend its own label to its cross-fitted features.
        steady = [at for at, one in enumerate(now.dense) if one in before.dense]
        is_kept = ~np.isin(_identities(old, steady, data), _identities(rows, steady, data))
        rows = _followed_by(rows, old, is_kept).cut(0, limit)
    arrays = {key: getattr(rows, key) for key in ("dense", "ids", "lengths", "targets", "weights")}
    with replacing(run.tree_rows) as scratch, scratch.open("wb") as file:
        np.savez_compressed(file, **arrays)
    return rows


def _read(run: RunFolder) -> Rows:
    try:
        with np.load(run.tree_rows) as stored:
            return Rows(**stored)
    except (BadZipFile, BadCompression, EOFError, TypeError, ValueError) as error:
        raise DamagedFile(
            f"{run.tree_rows} is damaged: {error}. Delete it, and run again to fit the trees "
            "without the earlier days."
        ) from None


def _in_layout(old: Rows, before: Layout, data: Prepared) -> Rows:
    """Bring rows of the layout `before` up to date. A column or task added since is missing."""
    layout, size = data.layout, len(old)
    assert old.targets is not None and old.weights is not None
    values = dict(zip(before.dense, old.dense.T, strict=True))
    dense = np.zeros((size, len(layout.dense)), np.float32)
    for at, name in enumerate(layout.dense):
        dense[:, at] = values.get(name, 0)
    labels = dict(zip(map(plain_name, before.outcomes.names), old.targets.T, strict=True))
    targets = np.empty((size, len(layout.tasks)), np.float32)
    for at, name in enumerate(layout.outcomes.names):
        targets[:, at] = labels.get(plain_name(name), np.nan)
    # Under another down-sampling rate, an old negative stands for more or fewer of today's.
    factor = np.float32(exp(layout.logit_offset - before.logit_offset))
    weights = np.where(targets[:, 0] == 0, factor * old.weights, old.weights)

    fields = dict(zip((field.name for field in before.fields), _fields(old), strict=True))
    ids, lengths = [], []
    for field in layout.fields:
        own, sizes = fields.get(field.name, (np.zeros(size, np.int64), np.ones(size, np.int32)))
        ids.append(_without_fresh(own, field.table, data))  # whose former values were evicted
        lengths.append(sizes)
    return Rows(dense, np.concatenate(ids), np.stack(lengths), targets, weights)


def _identities(rows: Rows, dense: list[int], data: Prepared) -> NDArray[np.uint64]:
    """Hash each row, as far as the parent would have encoded it alike."""
    parts: list[NDArray[Any]] = [rows.dense[:, at] for at in dense]
    parts.append(np.isnan(np.asarray(rows.labels)))  # it may come back with a label that matured
    for field, (ids, lengths) in zip(data.layout.fields, _fields(rows), strict=True):
        owners = np.repeat(np.arange(len(rows)), lengths)
        parts.append(np.bincount(owners, _without_fresh(ids, field.table, data), len(rows)))
    return combine([part.astype(np.float64).view(np.uint64) for part in parts])


def _followed_by(new: Rows, old: Rows, is_kept: NDArray[np.bool_]) -> Rows:
    ids = [
        np.append(first, then[np.repeat(is_kept, lengths)])
        for (first, _), (then, lengths) in zip(_fields(new), _fields(old), strict=True)
    ]
    dense, targets, weights = (
        np.concatenate([getattr(new, key), getattr(old, key)[is_kept]])
        for key in ("dense", "targets", "weights")
    )
    lengths = np.hstack([new.lengths, old.lengths[:, is_kept]])
    return Rows(dense, np.concatenate(ids), lengths, targets, weights)


def _without_fresh(ids: NDArray[np.int64], table: str, data: Prepared) -> NDArray[np.int64]:
    return np.where(np.isin(ids, data.fresh_rows(table)), 0, ids)


def _fields(rows: Rows) -> list[tuple[np.ndarray, np.ndarray]]:
    """List each field's ids and lengths."""
    return list(zip(rows.ids_by_feature(), rows.lengths, strict=True))
