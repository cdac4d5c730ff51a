"""Find the keys whose histories or counters have changed, and make a delta of their rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from xcrossnet_rec.columns.vocabulary import locate
from xcrossnet_rec.data.derive.side_table import (
    KEY,
    REMOVED,
    Hashes,
    SideTable,
    key_part_names,
    layered,
    layers_of,
)
from xcrossnet_rec.data.derive.state import state_name
from xcrossnet_rec.export.compaction import files_kept, room_for_deltas


def as_deltas(
    tables: Mapping[str, pa.Table], served: Mapping[str, pa.Table]
) -> dict[str, pa.Table]:
    """Return the side tables, with each one of state as a delta wherever that is smaller."""
    return {
        name: layered(layers_for(table, served[name]))
        if name in served and name.startswith(state_name(""))
        else table
        for name, table in tables.items()
    }


def layers_for(table: pa.Table, served: pa.Table) -> list[pa.Table]:
    """Return a snapshot and deltas that hold `table`. All but the last are layers of `served`."""
    new, old, layers = SideTable(table), SideTable(served), layers_of(served)
    is_alike = new.schema == old.schema and new.header.defaults == old.header.defaults
    if not is_alike or room_for_deltas(layers[0].nbytes) < 0:
        return [new.table]
    digests = _digests(new.table)
    delta = _delta(new, digests, layers)
    if not len(delta) and new.header == old.header:
        return layers
    if not (kept := files_kept([one.nbytes for one in (*layers, delta)])):
        return [new.table]
    return [*layers[:kept], delta if kept == len(layers) else _delta(new, digests, layers[:kept])]


def _delta(new: SideTable, digests: tuple[Hashes, Hashes], layers: Sequence[pa.Table]) -> pa.Table:
    old = SideTable(layered(layers))
    (keys, ours), (former, theirs) = digests, _digests(old.table)
    places, found = locate(keys, former)
    found[found] = ours[found] == theirs[places[found]]
    changed = new.rows_of(keys[~found])

    gone = old.rows_of(former[~locate(former, keys)[1]])
    gone = gone.take(np.unique(gone[KEY].to_numpy(), return_index=True)[1])
    # What they held goes. Their keys' parts stay, since `forget` finds a row by them.
    names = {KEY, *key_part_names(len(new.keys))}
    blank = new.defaults(new.schema.names).take(np.zeros(len(gone), np.intp))
    gone = pa.table([(gone if x in names else blank)[x] for x in new.schema.names], changed.schema)

    rows = pa.concat_tables([changed, gone])
    rows = rows.append_column(REMOVED, [(np.arange(len(rows)) >= len(changed)).astype(np.uint8)])
    return rows.take(np.argsort(rows[KEY].to_numpy(), kind="stable")).combine_chunks()


def _digests(table: pa.Table) -> tuple[Hashes, Hashes]:
    """Return the distinct keys, and a hash of each one's rows, which holds within this process."""
    keys = table[KEY].to_numpy()
    if not len(keys):
        return keys, keys
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    within = np.arange(len(keys)) - starts.repeat(np.diff(starts, append=len(keys)))
    hashes = pl.DataFrame(table).with_columns(__within__=within).hash_rows().to_numpy()
    return keys[starts], np.add.reduceat(hashes, starts)
