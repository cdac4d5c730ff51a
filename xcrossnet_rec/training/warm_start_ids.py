"""Warm-start the id maps of tables with a `capacity`, from a parent's maps or its vocabularies."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.cluster.world import World
from xcrossnet_rec.columns.id_map import BUCKET, FORGOTTEN, FREE, IdKeys, bucket_count
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.layout import Layout
from xcrossnet_rec.runs.checkpoint import transfer
from xcrossnet_rec.runs.checkpoint.stored import StoredCheckpoint, table_key
from xcrossnet_rec.training.engine import Engine

Moves = Mapping[str, NDArray[np.int64]]
"""For each row of a table whose ids change places, the parent's row. A free one has row 0."""


def moved_tables(before: Layout, after: Layout) -> list[str]:
    """List the tables that had a vocabulary or another capacity."""
    return [
        table
        for table in after.dynamic
        if table in before.tables
        and (table not in before.dynamic or before.tables[table] != after.tables[table])
    ]


def copy_id_maps(
    engine: Engine, world: World, parent: Layout, checkpoint: StoredCheckpoint, encoder: Path
) -> Moves:
    """Give the parent's ids their rows again. Call it on every rank."""
    moved = moved_tables(parent, engine.layout)
    if kept := [x for x in engine.layout.dynamic if x in parent.dynamic and x not in moved]:
        transfer.load(engine.id_map_state(kept), checkpoint, world)

    def move(table: str) -> NDArray[np.int64]:
        if table in parent.dynamic:
            ids, counts = (checkpoint.whole(table_key(table, x)).ravel() for x in ("ids", "counts"))
        else:
            ids, counts = _of_vocabulary(Encoder.load(encoder), table)
        return _adopt(engine, table, ids, counts)

    return world.agree(lambda: {table: move(table) for table in moved})


def _of_vocabulary(encoder: Encoder, table: str) -> tuple[IdKeys, NDArray[np.int64]]:
    """Return the key and the count of each row from row 1 on."""
    vocabulary, history = encoder.vocabularies[table], encoder.history(table)
    counts = np.zeros(len(vocabulary), np.int64)
    counts[vocabulary.find(history.keys)] = history.counts
    return vocabulary.id_keys()[1:], counts[1:]


def _adopt(
    engine: Engine, table: str, ids: IdKeys, counts: NDArray[np.integer]
) -> NDArray[np.int64]:
    """Fill each bucket with its most frequent ids, and return where each row comes from."""
    shard = engine.store.id_maps.shards[table]
    held = np.flatnonzero((ids != FREE) & (ids != FORGOTTEN))
    buckets = ids[held] % shard.capacity // BUCKET
    order = np.lexsort((-counts[held], buckets))
    held, buckets = held[order], buckets[order]
    places = np.arange(len(held)) - buckets.searchsorted(buckets)
    slots = buckets * BUCKET + places
    fits = (places < BUCKET) & (slots < shard.capacity)

    sources = np.zeros(bucket_count(shard.capacity) * BUCKET, np.int64)
    sources[slots[fits]] = held[fits] + 1
    own = sources.reshape(-1, BUCKET)[shard.first :][: len(shard.arrays["ids"])]
    most = np.iinfo(shard.arrays["counts"].dtype).max
    shard.arrays["ids"][:] = np.append(FREE, ids)[own]
    shard.arrays["counts"][:] = np.append(0, counts.clip(1, most))[own]
    engine.store.id_maps.totals[table][:] = fits.sum(), 0
    return np.append(0, sources[: shard.capacity])
