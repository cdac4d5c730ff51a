import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tests.data.logs import COLUMNS, listed, make_rows, prepared_from, save, scored
from xcrossnet_rec import UserError
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.prepare import encoding
from xcrossnet_rec.data.store import shards
from xcrossnet_rec.data.store.dataset import Prepared


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """230 rows with two list fields, in shards of several chunks, and what they should be."""
    folder = tmp_path_factory.mktemp("batches")
    path = save(folder / "a.csv", [row | {"n": at} for at, row in enumerate(make_rows(230))])
    columns = {"first": {"kind": "list", "source": "tags", "max_length": 1}, **COLUMNS}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "MAX_SHARDS", 4)
        data = {"valid": path, "split": {"test": 0}, "weight": "n", "chunk_mb": 0.001}
        prepared = prepared_from(folder, path, columns, **data)
    assert 1 < len(prepared.splits["train"].shards) <= 4
    assert listed(prepared.splits["valid"].batches(50)) == scored(prepared, path)
    return prepared.splits["train"], scored(prepared, path)


@settings(max_examples=25)
@given(
    batch_size=st.integers(5, 300),
    world=st.integers(1, 7),
    seed=st.none() | st.integers(0, 9),
    start=st.integers(0, 5),
)
def test_ranks_share_the_same_global_batches(split, batch_size, world, seed, start):
    split, expected = split
    whole = [listed([rows]) for rows in split.batches(batch_size, seed=seed)]
    assert [len(batch) for batch in whole[:-1]] == [batch_size] * (len(whole) - 1)
    assert sorted(row for batch in whole for row in batch) == sorted(expected)
    ranks = [
        split.batches(batch_size, rank=rank, world=world, seed=seed, start=start)
        for rank in range(world)
    ]
    slices = list(zip(*ranks, strict=True))
    assert [listed(step) for step in slices] == whole[start:]
    assert all(np.ptp([len(rows) for rows in step]) <= 1 for step in slices)


@pytest.mark.parametrize("batch_size", [200, 512])
def test_an_epoch_is_a_permutation_wherever_it_starts(sorted_split, batch_size):
    """A batch once went wrong where it ended on the edge of the reader's look-ahead."""

    def weights(**keys):
        return [rows.weights.tolist() for rows in sorted_split.batches(batch_size, seed=1, **keys)]

    whole = weights()
    assert sorted(row for batch in whole for row in batch) == list(range(30_000))
    for start in (1, 5, 41):
        halves = (weights(start=start, rank=rank, world=2) for rank in (0, 1))
        assert [low + high for low, high in zip(*halves, strict=True)] == whole[start:]


def test_targets_vectors_and_sequences_come_back_as_they_went(tmp_path):
    rows = [
        row
        | {"label": None if at % 7 == 0 else row["label"], "cover": [at, -0.5] if at % 3 else None}
        for at, row in enumerate(make_rows(90))
    ]
    path = save(tmp_path / "a.parquet", rows)
    columns = {
        "cover": {"kind": "vector", "length": 2},
        "tags": {"kind": "sequence"},
        "user": "category",
    }
    data = {"labels": {"price": "number", "label": "binary"}, "valid": path}
    prepared = prepared_from(tmp_path, path, columns, **data)
    (stored,) = prepared.splits["valid"].batches(90)
    wanted = np.array([[row["price"], row["label"]] for row in rows], np.float32)
    np.testing.assert_array_equal(stored.targets, wanted)
    encoder = Encoder.load(prepared.encoder_path)
    (sample,) = prepared.parsed_rows("valid")
    for other in (encoder.encode(parquet.read_table(path)), encoder.transform(sample)):
        for name in ("vectors", "ids", "lengths"):
            np.testing.assert_array_equal(getattr(stored, name), getattr(other, name))


def zeroed(data):
    return bytes(len(data))


def one_bit(data):
    return data[:-99] + bytes([data[-99] ^ 4]) + data[-98:]


def shifted(data):
    return data[8:] + data[:8]


@pytest.mark.parametrize(
    ("name", "change"),
    [("rows", zeroed), ("rows", one_bit), ("rows", shifted), ("items", zeroed), ("items", one_bit)],
)
def test_a_damaged_shard_is_never_trained_on(split, tmp_path, monkeypatch, name, change):
    entry = shutil.copytree(split[0].folder.folder.parent, tmp_path / "entry")
    path, opened = entry / f"shards/train-1.{name}", Prepared.open(entry).splits["train"]
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(UserError, match=f"is damaged: .* Delete {entry}"):
        Prepared.open(entry)
    with pytest.raises(UserError, match="is damaged"):
        list(opened.batches(32, seed=0))
    if change is zeroed:  # even in a split too large to read through first
        monkeypatch.setattr(shards, "_CHECKED_BYTES", 1000)
        with pytest.raises(UserError, match="is damaged"):
            Prepared.open(entry)


def test_the_order_follows_seed_and_epoch(split):
    def order(seed, epoch):
        return tuple(next(split[0].batches(230, seed=seed, epoch=epoch)).weights)

    assert order(0, 0) == order(0, 0)
    assert len({order(0, 0), order(0, 1), order(1, 0), order(None, 0)}) == 4


@pytest.fixture(scope="module")
def sorted_split(tmp_path_factory):
    """30,000 rows, all the negatives first, each weighted by its place in the file."""
    folder = tmp_path_factory.mktemp("sorted")
    path = folder / "a.csv"
    path.write_text("label,x,n\n" + "".join(f"{at // 15_000},1,{at}\n" for at in range(30_000)))
    data = {"weight": "n", "chunk_mb": 0.02, "valid": path, "split": {"test": 0}}
    return prepared_from(folder, path, {"x": "category"}, **data).splits["train"]


@pytest.mark.parametrize("batch_size", [250, 3000])
def test_a_sorted_file_is_mixed_in_every_batch(sorted_split, batch_size):
    batches = list(sorted_split.batches(batch_size, seed=3))
    assert sorted(np.concatenate([rows.weights for rows in batches])) == list(range(30_000))
    for rows in batches:
        assert 0.3 < rows.labels.mean() < 0.7
        assert len(np.unique(rows.weights // 3000)) == 10


def test_a_rank_reads_only_its_share_and_closes_its_files(sorted_split, monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: sizes.append(args[1]) or pread(*args))
    before = len(list(Path("/proc/self/fd").iterdir()))
    for _ in sorted_split.batches(2000, rank=1, world=4, seed=0):
        pass
    assert sum(sizes) == sorted_split.rows * sorted_split.format.dtype.itemsize / 4
    assert len(list(Path("/proc/self/fd").iterdir())) <= before
