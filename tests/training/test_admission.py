"""The rules by which an id map gives out rows, with no table behind it."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from sklearn.utils import murmurhash3_32

from tests.training.made_up import keys_of
from xcrossnet_rec.columns.id_map import FORGOTTEN, FREE, IdMap
from xcrossnet_rec.embedding.admission import IdMapShard
from xcrossnet_rec.hashing import fingerprints_of


def count(shard, keys):
    return shard.answer(keys, counting=True)


def find(shard, keys):
    return shard.answer(keys, counting=False).rows


def steps(number, size=200, seed=0, drift=20):
    random = np.random.default_rng(seed)
    return [keys_of(random.zipf(1.1, size) % 10**6 + drift * step) for step in range(number)]


def test_an_ids_key_and_bucket_are_stored_and_so_never_change():
    high, low = murmurhash3_32("auser-7"), murmurhash3_32("user-7", positive=True)
    keys = fingerprints_of(pa.array(["user-7"]))
    assert keys.tolist() == [key := high * 2**32 + low]
    assert count(IdMapShard(1000, 1), keys).rows.tolist() == [key % 1000 // 32 * 32 + 1]


def test_with_room_an_id_gets_its_row_in_the_step_of_its_last_needed_sighting():
    shard, seen, held = IdMapShard(20_000, min_count=3), Counter(), {}
    for keys in steps(30):
        rows, fresh, evicted = count(shard, keys)
        seen.update(keys.tolist())
        assert (rows > 0).tolist() == [seen[key] >= 3 for key in keys.tolist()]
        found = {key: row for key, row in zip(keys.tolist(), rows.tolist(), strict=True) if row}
        assert sorted(fresh) == sorted(found[key] for key in found.keys() - held.keys())
        assert all(held.setdefault(key, row) == row for key, row in found.items())
        assert evicted == 0
    assert len(held) > 50


@pytest.mark.parametrize(("capacity", "min_count"), [(1, 1), (33, 1), (100, 2), (512, 1)])
def test_no_two_ids_share_a_row_and_every_change_of_hands_is_reported(capacity, min_count):
    shard, owners, evictions, admissions = IdMapShard(capacity, min_count), {}, 0, 0
    for keys in steps(80):
        rows, fresh, evicted = count(shard, keys)
        admissions, evictions = admissions + len(fresh), evictions + evicted
        owners = {row: key for row, key in owners.items() if row not in fresh}
        for key, row in zip(keys[rows > 0].tolist(), rows[rows > 0].tolist(), strict=True):
            assert owners.setdefault(row, key) == key
        assert (IdMap(shard.arrays["ids"], capacity).find(keys) == rows).all()
    ids = shard.arrays["ids"].ravel()
    assert len(set(ids[:capacity]) - {FREE}) == capacity == admissions - evictions
    assert not ids[capacity:].any() and evictions > 0


def test_neither_the_ranks_nor_the_order_of_a_batch_changes_anything():
    whole, shards = IdMapShard(200, 2), [IdMapShard(200, 2, rank, 3) for rank in range(3)]
    for keys in steps(60):
        count(whole, keys)
        owners = keys % 200 // (32 * shards[0].buckets_a_rank)
        for rank, shard in enumerate(shards):
            count(shard, keys[owners == rank][::-1].copy())
    for name, array in whole.arrays.items():
        assert (np.concatenate([shard.arrays[name] for shard in shards]) == array).all()


def test_ids_in_use_outlast_a_flood_of_others_and_idle_ones_lose_their_rows():
    shard, regular, idle = IdMapShard(256, 1), keys_of(np.arange(50)), keys_of(np.arange(50, 100))
    rows = count(shard, np.tile(np.append(regular, idle), 100))[0][:50]
    for step in range(1, 201):
        count(shard, np.append(regular, keys_of(np.arange(100) + 100 * step)))
        assert (find(shard, regular) == rows).all()
        assert step > 50 or find(shard, idle).all()  # their many sightings count for a while
    assert not find(shard, idle).any()


def test_a_hidden_id_gets_no_row_and_a_forgotten_one_begins_again():
    shard, keys = IdMapShard(64, 2), keys_of(np.arange(3))
    rows, *_ = count(shard, np.array([FREE, FREE, *keys[:2], *keys]))
    assert (rows > 0).tolist() == [False, False, True, True, True, True, False]
    assert IdMap(shard.arrays["ids"], 64).find(np.array([FREE])).tolist() == [0]
    assert shard.forget(keys[1:]).tolist() == [rows[3]]
    assert not any(np.isin(keys[1:], array).any() for array in shard.arrays.values())
    assert shard.arrays["ids"].ravel()[rows[3] - 1] == FORGOTTEN
    assert count(shard, keys)[0].tolist() == [rows[2], 0, 0]
