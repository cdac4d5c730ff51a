"""A table of state under deltas reads as the whole table does."""

import numpy as np
import pyarrow as pa

from xcrossnet_rec.bundle.recommending.user_lists import UserLists
from xcrossnet_rec.data.derive.side_table import KEY, Header, SideTable, layered, layers_of
from xcrossnet_rec.export import compaction
from xcrossnet_rec.export.state_deltas import layers_for

KEYS = np.arange(1, 60, dtype=np.uint64) * np.uint64(2**58)


def table_of(state, cutoff):
    rows = [(key, one) for key, own in sorted(state.items()) for one in own]
    columns = {KEY: pa.array([key for key, _ in rows], pa.uint64())}
    columns["items"] = pa.array([one for _, one in rows], pa.large_list(pa.int64()))
    return SideTable.of(Header(keys=("user",), cutoff=cutoff), pa.table(columns))


def test_keys_that_change_come_and_go_read_as_in_the_whole_table(monkeypatch):
    monkeypatch.setattr(compaction, "SMALLEST_SNAPSHOT", 0)
    monkeypatch.setattr(compaction, "LARGEST_SHARE", 2)
    draw, lengths = np.random.default_rng(0), set()
    for most_rows in (1, 3):
        state = {int(key): [[1]] for key in KEYS[::2]}
        served = table_of(state, 0).table
        for step in range(1, 40):
            touched = draw.choice(KEYS, draw.integers(5)).tolist()
            for key in touched:
                sizes = draw.integers(3, size=draw.integers(most_rows + 1))
                state[key] = [draw.integers(9, size=size).tolist() for size in sizes]
            whole, before = table_of(state, step), len(layers_of(served))
            layers = layers_for(whole.table, served)
            assert len(layers) <= before or set(layers[-1][KEY].to_pylist()) <= set(touched)
            ours = SideTable(served := layered(layers))
            lengths.add(len(layers))

            asked = draw.choice(KEYS, 40)
            assert ours.header == whole.header and ours.table.equals(whole.table)
            (found, is_found), (expected, is_known) = (x.lookup([asked]) for x in (ours, whole))
            assert found.equals(expected) and (is_found == is_known).all()
            held = {
                int(key): batch.filter(batch[KEY].to_numpy() == key)["items"].to_pylist()
                for places, batch in ours.batches_of(asked)
                for key in asked[places]
            }
            assert all(held.get(key, []) == state.get(key, []) for key in asked.tolist())
            if most_rows == 1:
                lists, plain = UserLists(ours, "items"), UserLists(whole, "items")
                assert lists.users.tolist() == plain.users.tolist()
                assert lists.every().items.tolist() == plain.every().items.tolist()
                assert lists.of(asked)[1].flat().tolist() == plain.of(asked)[1].flat().tolist()
    assert lengths == set(range(1, compaction.MOST_DELTAS + 2))
