"""Histories and counters against a plain reference, on synthetic rows."""

import shutil
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.logs import config, contents, save, scored
from xcrossnet_rec import UserError, prepare
from xcrossnet_rec.cells import Tokens
from xcrossnet_rec.data.derive import timeline
from xcrossnet_rec.data.derive.state import shipped_tables
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.prepare import deriving
from xcrossnet_rec.data.read.blocks import table_block
from xcrossnet_rec.data.row_parser import RowParser

START, HOUR, DAY, TICK = 1_700_006_400, 3_600, 86_400, 1e-6
LIKED = {"by": "user", "item": "item", "where": "label"}
DERIVED = {
    "liked": {"kind": "sequence", "target": "item", "max_length": 3, "from_log": LIKED},
    "shown": {"kind": "counter", "by": "item"},
    "rate": {"kind": "counter", "by": "item", "of": "label"},
    "lately": {"kind": "counter", "by": ["user", "item"], "of": "spent", "window": "2d"},
    "fading": {"kind": "counter", "by": "user", "of": "label", "half_life": "1d", "smoothing": 2},
    "age": {"kind": "counter", "by": "item", "age": True},
}
COLUMNS = {"time": "timestamp", "item": "category", **DERIVED}


def make_log(seed, days=8, rows=120):
    """Many rows share an hour, but no two of one user do: their order would be a convention."""
    random = np.random.default_rng(seed)
    places = np.sort(random.choice(days * 8 * 6, rows, replace=False))
    return [
        {
            "time": START + int(place) // 6 * 3 * HOUR,
            "user": f"u{place % 6}" if place % 6 else None,
            "item": int(random.zipf(1.6)) % 7,
            "spent": None if random.random() < 0.2 else int(random.integers(100)) / 4,
            "label": int(random.random() < 0.5),
        }
        for place in places
    ]


def expected(log, row, moment):
    """What `row` knows, from the rows before `moment`."""
    past = sorted((one for one in log if one["time"] < moment), key=lambda one: one["time"])

    def own(events, keys):
        return [one for one in events if all(one[key] == row[key] for key in keys)]

    def mean(keys, of, smoothing, weight):
        events = [x for x in past if x[of] is not None and None not in map(x.get, keys)]
        count, total, all_count, all_total = (
            sum(weight(moment - x["time"]) * (x[of] if summed else 1) for x in some)
            for some in (own(events, keys), events)
            for summed in (False, True)
        )
        return (
            (total + smoothing * all_total / all_count) / (count + smoothing)
            if all_count
            else np.nan
        )

    return {
        "liked": [str(x["item"]) for x in own(past, ["user"]) if x["label"] and x["user"]][-3:],
        "shown": len(own(past, ["item"])),
        "rate": mean(["item"], "label", 10, lambda age: 1),
        "lately": mean(["user", "item"], "spent", 10, lambda age: age <= 2 * DAY),
        "fading": mean(["user"], "label", 2, lambda age: 0.5 ** (age / DAY)),
        "age": moment - min((x["time"] for x in own(past, ["item"])), default=moment),
    }


def as_dicts(columns):
    def cells(column):
        if not isinstance(column, Tokens):
            return column.tolist()
        items = np.array(column.values.to_pylist(), object)[column.codes]
        return [list(one) for one in np.split(items, np.cumsum(column.lengths)[:-1])]

    parts = zip(*(cells(columns[name]) for name in DERIVED), strict=True)
    return [dict(zip(DERIVED, part, strict=True)) for part in parts]


def assert_same(found, wanted):
    assert len(found) == len(wanted)
    for one, other in zip(found, wanted, strict=True):
        assert one["liked"] == other["liked"]
        numbers = [[row[name] for name in list(DERIVED)[1:]] for row in (one, other)]
        assert numbers[0] == pytest.approx(numbers[1], rel=1e-6, abs=2e-6, nan_ok=True)


def derive(folder, files, partition_rows=10**6, **data):
    """The prepared data, and each row's derived values in the order of the files."""
    folder, found, run = Path(mkdtemp(dir=folder)), [], deriving.derive_columns

    def watched(executor, merge, *others):
        result, chunks = run(executor, merge, *others), merge.chunks["split"]
        found.extend(row for x in chunks for row in as_dicts(x.read(list(DERIVED)).columns))
        return result

    paths = [save(folder / f"{at}.parquet", rows) for at, rows in enumerate(files)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deriving, "derive_columns", watched)
        patch.setattr(deriving, "PARTITION_ROWS", partition_rows)
        patch.setattr("xcrossnet_rec.data.prepare.pieces.MOST_FILES", 1)  # a chunk for each file
        return prepare(config(folder, paths, COLUMNS, **{"split": {"by": "time"}, **data})), found


def served(prepared, rows, latest=True):
    encoder = Encoder.load(prepared.encoder_path)
    side = shipped_tables(encoder.folder, encoder.side_tables) if latest else encoder.side_tables
    row_parser = RowParser(encoder.spec.reading, side)
    block = table_block(pa.Table.from_pylist(rows), row_parser.request(0).columns, "rows")
    return as_dicts(row_parser.parse(block, every_row=True).rows.columns)


def split_rows(log):
    """Which rows a cut by time holds out, and the cut-off."""
    order = np.argsort([row["time"] for row in log], kind="stable")
    border = len(log) - 2 * round(len(log) / 10)
    cutoff = min(log[order[border - 1]]["time"] + TICK, log[order[border]]["time"])
    return np.isin(np.arange(len(log)), order[border:]), cutoff


@settings(max_examples=5, deadline=None)
@given(
    seed=st.integers(0, 999),
    lag=st.sampled_from([0, 3 * HOUR, DAY]),
    partition_rows=st.sampled_from([10**6, 45]),
)
def test_values_equal_a_row_by_row_reference(tmp_path_factory, seed, lag, partition_rows):
    log = make_log(seed)
    np.random.default_rng(seed).shuffle(log)
    folder = tmp_path_factory.mktemp("log")
    prepared, found = derive(folder, [log[:50], log[50:]], partition_rows, lag=f"{lag}s")
    held_out, cutoff = split_rows(log)
    moments = np.where(
        held_out, cutoff, [min(x["time"] - lag + TICK * (lag > 0), cutoff) for x in log]
    )
    assert_same(found, [expected(log, *pair) for pair in zip(log, moments, strict=True)])
    asked = [*log[:20], {"time": START, "user": "new", "item": 99}]
    end = max(row["time"] for row in log) + TICK
    assert (prepared.statistics.state.cutoff, prepared.statistics.state.end) == (cutoff, end)
    for latest, moment in ((False, cutoff), (True, end)):
        assert_same(served(prepared, asked, latest), [expected(log, row, moment) for row in asked])


def test_on_live_state_held_out_rows_see_what_training_rows_do(tmp_path):
    log = [row | {"time": START + (row["time"] - START) // 100} for row in make_log(2)]
    _, found = derive(tmp_path, [log], lag="5m")
    assert_same(found, [expected(log, row, row["time"] - 300 + TICK) for row in log])


def test_a_hot_key_is_read_in_runs_and_merged_by_time(tmp_path, monkeypatch):
    log = [row | {"item": 1} for row in make_log(1, days=30, rows=300)]
    merged, condensed = [], timeline.CounterTimeline.condensed

    def watched(events):
        fewer = condensed(events)
        merged.append(len(events) - len(fewer))
        return fewer

    monkeypatch.setattr(timeline.CounterTimeline, "condensed", staticmethod(watched))
    (in_runs, found), (whole, wanted) = (
        derive(tmp_path, [log[at::6] for at in range(6)], rows) for rows in (60, 10**6)
    )
    assert sum(merged) > 0
    assert_same(found, wanted)
    assert_same(served(in_runs, log), served(whole, log))


def test_time_decay_counts_all_rows_of_a_second_and_outlasts_many_half_lives(tmp_path):
    log = [
        row | {"time": START + at % 7 * 300 * DAY + at % 3, "user": "u1", "item": at}
        for at, row in enumerate(make_log(7, days=30, rows=400))
    ]
    found = derive(tmp_path, [log], lag="0")[1]
    held_out, cutoff = split_rows(log)
    moments = np.where(held_out, cutoff, [min(row["time"], cutoff) for row in log])
    wanted = [expected(log, *pair)["fading"] for pair in zip(log, moments, strict=True)]
    assert [row["fading"] for row in found] == pytest.approx(
        wanted, rel=1e-6, abs=2e-6, nan_ok=True
    )


@settings(max_examples=3, deadline=None)
@given(seed=st.integers(0, 999), first_changed=st.integers(30, 90))
def test_no_later_row_changes_an_earlier_one(tmp_path_factory, seed, first_changed):
    log, folder = make_log(seed), tmp_path_factory.mktemp("log")
    others = (
        {**other, "time": row["time"]} for row, other in zip(log, make_log(seed + 1), strict=True)
    )
    changed = log[:first_changed] + list(others)[first_changed:]
    changed[first_changed - 1] = log[first_changed - 1] | {
        "label": 1 - log[first_changed - 1]["label"]
    }
    before, after = (derive(folder, [rows], lag="0")[1] for rows in (log, changed))
    assert str(before[:first_changed]) == str(after[:first_changed])
    assert str(before) != str(after)


def test_down_sampling_and_a_copied_file_change_no_state(tmp_path):
    log = make_log(2)
    whole = derive(tmp_path, [log[:60], log[60:]])[0]
    sampled = derive(tmp_path, [log[60:], log[:60], log[60:]], negative_sampling={"keep": 0.3})[0]
    assert_same(served(sampled, log), served(whole, log))


def as_run(prepared):
    return shutil.copytree(prepared.encoder_path, prepared.path.parent / "run/encoder").parent


def test_a_continued_day_sees_what_the_whole_log_would_show_it(tmp_path):
    log = make_log(3, days=10, rows=300)
    days = [[row for row in log if (row["time"] - START) // DAY == day] for day in range(10)]
    prepared = derive(tmp_path, [[row for day in (*days[:5], *days[6:8]) for row in day]])[0]
    for day in (5, 8, 9):
        prepared, found = derive(tmp_path, [days[day]], 100, init_from=as_run(prepared))
        training = [row for row in days[day] if row["time"] < prepared.statistics.state.cutoff]
        wanted = [expected(log, row, row["time"] - DAY + TICK) for row in training]
        assert_same(found[: len(training)], wanted)
        assert not prepared.statistics.warnings()
    final = [expected(log, row, log[-1]["time"] + TICK) for row in log[::9]]
    assert_same(served(prepared, log[::9]), final)


def test_one_early_row_among_the_validation_rows_does_not_move_the_cut_off(tmp_path):
    log = make_log(8, rows=200)
    later = [row for row in log if row["time"] >= START + 6 * DAY]
    valid = save(tmp_path / "valid.csv", [log[0] | {"time": START - 400 * DAY}, *later])
    training = log[: -len(later)]
    prepared, found = derive(tmp_path, [training], valid=valid, split={"by": "time", "test": 0})
    assert prepared.statistics.state.cutoff == training[-1]["time"] + TICK
    assert found[len(training)]["shown"] == 0


def test_a_delayed_label_counts_only_once_it_is_known(tmp_path):
    log = [row | {"click": at % 2} for at, row in enumerate(make_log(4))]
    labels = {"click": "binary", "label": {"kind": "binary", "delay": "2d"}}
    prepared, found = derive(tmp_path, [log], labels=labels, lag="0")
    training, last = log[:80], log[-1]["time"]
    wanted = [expected(log, row, row["time"] - 2 * DAY + TICK)["rate"] for row in training]
    assert [row["rate"] for row in found[:80]] == pytest.approx(wanted, nan_ok=True)
    targets = np.concatenate([next(x.batches(999)).targets for x in prepared.splits.values()])
    assert np.isnan(targets).sum(axis=0).tolist() == [
        0,
        sum(last - x["time"] < 2 * DAY for x in log),
    ]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    log = make_log(5)
    return derive(tmp_path_factory.mktemp("shop"), [log])[0], log


def test_bare_rows_are_scored_as_the_held_out_ones_were_encoded(shop, tmp_path):
    prepared, log = shop
    assert scored(prepared, save(tmp_path / "test.jsonl", log[-12:])) == contents(prepared)["test"]


def test_a_given_value_overrides_the_stored_one(shop):
    prepared, log = shop
    row = next(row for row in log if row["user"] and row["label"])
    given = [row | {"liked": ["x"], "shown": "7"}, row | {"liked": None}, row | {"liked": []}]
    (stored,), found = served(prepared, [row]), served(prepared, given)
    assert stored["liked"]
    assert_same(found, [stored | {"liked": ["x"], "shown": 7}, stored, stored | {"liked": []}])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"split": {"by": "stratified"}},
            "liked is made from the log, so it needs a split by time",
        ),
        ({"columns": {"item": "category", **DERIVED}}, "name the time's column"),
        ({"valid": "same", "split": {"test": 0}}, r"need a split by time, but 9\d% of the"),
        ({"columns": COLUMNS | {"spent": DERIVED["shown"]}}, "another column reads or makes"),
        ({"columns": {"time": "timestamp", "spent": DERIVED["shown"]}}, "The log has a column"),
        ({"columns": COLUMNS | {"x": {"kind": "counter", "by": "label"}}}, "'label', a label"),
        ({"columns": COLUMNS | {"x": {"kind": "counter", "by": "shop"}}}, "no column 'shop'"),
        ({"lag": "soon"}, "a number and a unit"),
    ],
)
def test_what_would_leak_or_mislead_is_refused(tmp_path, change, message):
    path = save(tmp_path / "log.csv", make_log(6))
    change = {key: path if value == "same" else value for key, value in change.items()}
    with pytest.raises(UserError, match=message):
        prepare(config(tmp_path, path, **{"columns": COLUMNS, "split": {"by": "time"}, **change}))
