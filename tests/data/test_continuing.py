"""`train.init_from`: the encoder's side. A cache entry holds `encoder/` just as a run does."""

import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.data.logs import COLUMNS, contents, listed, make_rows, prepared_from, save, vocabulary
from xcrossnet_rec import UserError
from xcrossnet_rec.columns.vocabulary import Admission, IdStatistics, Vocabulary
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.store.dataset import Prepared
from xcrossnet_rec.hashing import text_keys


def day(folder, ads, parent=None, **data):
    """Prepare a day whose training rows show these ads, a letter each."""
    path = save(folder / "day.csv", [{"label": at % 2, "ad": ad} for at, ad in enumerate(ads)])
    data |= {"valid": path, "split": {"test": 0}, "init_from": parent and parent.path}
    return prepared_from(folder, path, {"ad": "category"}, **data)


def test_counts_carry_forward_and_the_stalest_is_evicted(tmp_path):
    data = {"min_count": 3, "max_size": 4}
    first = day(tmp_path, "aaaaabbbbr", **data)
    assert vocabulary(first, "ad") == {"a": 1, "b": 2}
    second = day(tmp_path, "bcccr", first, **data)
    assert vocabulary(second, "ad") == {"a": 1, "b": 2, "c": 3}
    assert second.fresh_rows("ad").tolist() == [3]
    third = day(tmp_path, "rc", second, **data)
    assert vocabulary(third, "ad") == {"r": 1, "b": 2, "c": 3}
    assert third.fresh_rows("ad").tolist() == [1]
    (drift,) = third.statistics.drift
    assert (drift.added, drift.evicted, drift.oov_rate) == (1, 1, 0.5)
    assert next(third.parent_valid.batches(9)).ids.tolist() == [0, 3]
    assert next(third.splits["valid"].batches(9)).ids.tolist() == [1, 3]
    # A kept value's frequency feature stays what the weights were trained on.
    table = pa.table({"ad": ["b", "unseen"]})
    rows = [listed([Encoder.load(one.encoder_path).encode(table)]) for one in (first, third)]
    assert rows[0] == rows[1]


@given(
    days=st.lists(st.text("abcdefghij", max_size=15), min_size=1, max_size=5),
    min_count=st.integers(1, 3),
    max_size=st.none() | st.integers(2, 6),
    max_waiting=st.sampled_from([1, 99]),
)
def test_admission(days, min_count, max_size, max_waiting):
    current, history, totals, last_seen = Vocabulary.empty(), IdStatistics.empty(), Counter(), {}
    letters = dict(zip(text_keys(pa.array(list("abcdefghij"))).tolist(), "abcdefghij", strict=True))

    def texts_of(keys):
        return pa.array([letters[key] for key in keys.tolist()], pa.large_string())

    for generation, ads in enumerate(days):
        counted = np.unique(text_keys(pa.array(list(ads), pa.string())), return_counts=True)
        before = current.values.to_pylist()
        rule = Admission(min_count, max_size, max_waiting, generation)
        current, history = rule.apply(current, history, counted, texts_of)
        totals.update(ads)
        last_seen |= dict.fromkeys(ads, generation)
        after = current.values.to_pylist()
        assert len(before) <= len(after) <= (max_size or 11)
        assert current.find(text_keys(current.values[1:])).tolist() == list(range(1, len(after)))
        assert all(after.index(value) == before.index(value) for value in {*before} & {*after})
        assert history.fresh_rows.tolist() == [at for at, x in enumerate(after) if x not in before]
        assert len(history.keys) <= len(after) - 1 + max_waiting
        if max_waiting == 99:
            eligible = {*before[1:], *(ad for ad in ads if totals[ad] >= min_count)}
            merits = sorted(((last_seen[ad], totals[ad]) for ad in eligible), reverse=True)
            chosen = sorted(((last_seen[ad], totals[ad]) for ad in after[1:]), reverse=True)
            assert chosen == merits[: max_size and max_size - 1]


def test_transforms_are_frozen_and_the_latest_rows_validate(tmp_path):
    columns = COLUMNS | {"city": {"kind": "category", "hash_size": 50}}
    data = {"weight": "n", "negative_sampling": {"positive_rate": 0.5}}
    rows = [row | {"n": at} for at, row in enumerate(make_rows(200))]
    parent = prepared_from(tmp_path, rows, columns, **data)
    rows = [row | {"n": at, "price": at or None} for at, row in enumerate(make_rows(100, seed=1))]
    rows[0]["when"] = None
    child = prepared_from(tmp_path, rows, columns, init_from=parent.path, **data)
    before, after = (Encoder.load(one.encoder_path).spec for one in (parent, child))
    assert (after.dense, after.fields) == (before.dense, before.fields)
    assert child.layout.logit_offset == parent.layout.logit_offset < 0
    assert len(child.fresh_rows("city")) == 0
    assert child.statistics.drift[0].parent_missing_rate > child.statistics.drift[0].missing_rate
    shutil.rmtree(parent.path)
    splits = contents(Prepared.open(child.path))
    latest = sorted(range(1, 100), key=lambda at: rows[at]["when"])[-10:]
    assert [row[3] for row in splits["valid"]] == sorted(latest)
    assert "test" not in splits


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"user": "number"}, "'user' had kind category and now has number"),
        ({"user": {"kind": "category", "hash_size": 9}}, "'user' had hash_size 0 and now has 9"),
        ({"user": {"kind": "category", "max_size": 2}}, "'user' has .* rows already"),
    ],
)
def test_a_schema_change_is_refused(change, message, tmp_path):
    parent = prepared_from(tmp_path, make_rows(50))
    with pytest.raises(UserError, match=message):
        prepared_from(tmp_path, make_rows(50), COLUMNS | change, init_from=parent.path)
