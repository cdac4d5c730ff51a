"""A synthetic log with every kind of history and counter, and `prepare`'s values for its rows."""

from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest

from tests.data.logs import config, save
from xcrossnet_rec import prepare
from xcrossnet_rec.bundle.recommending.recommender import Recommender
from xcrossnet_rec.bundle.request import ScoringRequest
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.cells import Tokens
from xcrossnet_rec.data.derive.state import shipped_tables
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.prepare import deriving

START, HOUR, DAY = 1_700_006_400, 3_600, 86_400
ITEMS = [{"item": item, "seller": f"s{item % 3}", "price": 2.5 * item} for item in range(8)]
LIKED = {"by": "user", "item": "item", "where": "label"}
DERIVED = {
    "liked": {"kind": "sequence", "target": "item", "max_length": 3, "from_log": LIKED},
    "from": {"kind": "sequence", "beside": "liked", "from_log": LIKED | {"item": "seller"}},
    "shown": {"kind": "counter", "by": "item"},
    "rate": {"kind": "counter", "by": "item", "of": "label"},
    "busy": {"kind": "counter", "by": "seller", "window": "9h"},
    "lately": {"kind": "counter", "by": ["user", "seller"], "of": "spent", "window": "2d"},
    "fading": {"kind": "counter", "by": "user", "of": "label", "half_life": "1d", "smoothing": 2},
    "age": {"kind": "counter", "by": ["user", "seller"], "age": True},
    "kept": {"kind": "counter", "by": "item", "of": "returned", "half_life": "2d"},
}
EVERYONE = [{"user": f"u{user}", "item": item} for user in range(1, 7) for item in range(9)]
COLUMNS = {"item": "category", "seller": "category", "price": "number", **DERIVED}


def make_log(seed, days=6, rows=150):
    """Many rows share a time, those of one user too. No two are alike."""
    random = np.random.default_rng(seed)
    places = np.sort(random.choice(days * 12 * 6 * 8, rows, replace=False))
    return [
        {
            "time": START + int(place) // 48 * 2 * HOUR,
            "user": f"u{place // 8 % 6}" if place // 8 % 6 else None,
            "item": int(place) % 8,
            "device": "ab"[place % 2],
            "spent": None if random.random() < 0.2 else int(random.integers(100)) / 4,
            "label": int(random.random() < 0.5),
            "returned": int(random.random() < 0.3),
        }
        for place in places
    ]


def market_config(folder, log, lag="2h", **data):
    """All of `log` is trained on. A few rows of its last moment validate."""
    folder = Path(mkdtemp(dir=folder))
    times = sorted({row["time"] for row in log})
    valid = [row for row in log if row["time"] >= times[-3]]
    data = {"lag": lag, "group": "user", "item": "item", **data}
    data |= {"valid": save(folder / "valid.csv", valid), "min_count": 1}
    data["split"] = {"by": "time", "time": "time", "test": 0}
    data["labels"] = {"label": "binary", "returned": {"kind": "binary", "delay": "6h"}}
    data["joins"] = [{"files": save(folder / "items.csv", ITEMS), "key": "item"}]
    return config(folder, save(folder / "train.csv", log[: -len(valid)]), COLUMNS, **data)


def model_of(prepared):
    """It has the state that a bundle would, and no network."""
    encoder = Encoder.load(prepared.encoder_path)
    reader = RowReader(encoder.spec.reading, shipped_tables(encoder.folder, encoder.side_tables))
    return Recommender("", reader, encoder.features, None, (), None, {})


def _raw_cells(columns):
    def cells(column):
        if not isinstance(column, Tokens):
            return [None if np.isnan(one) else one for one in column.tolist()]
        items = np.array(column.values.to_pylist(), object)[column.codes]
        return [list(one) for one in np.split(items, np.cumsum(column.lengths)[:-1])]

    each = zip(*(cells(columns[name]) for name in DERIVED), strict=True)
    return [dict(zip(DERIVED, row, strict=True)) for row in each]


def state_of(model, rows=EVERYONE):
    """Return the raw histories and counters that a model gives these rows."""
    return _raw_cells(model.reader.parse({k: [x[k] for x in rows] for k in rows[0]}, "{}").columns)


def cell(model, name, **row):
    return state_of(model, [{"user": "u1"} | row])[0][name]


def assert_same_state(model, other):
    for found, wanted in zip(state_of(model), state_of(other), strict=True):
        assert found == {
            name: pytest.approx(one, rel=1e-5) if isinstance(one, float) else one
            for name, one in wanted.items()
        }


def prepared_cells(settings):
    """Return each training row's histories and counters, as raw cells."""
    found, run = [], deriving.derive_columns

    def watched(executor, merge, *others):
        result = run(executor, merge, *others)
        for chunk in (one for one in merge.chunks["split"] if one.source == "train"):
            found.extend(_raw_cells(chunk.read(list(DERIVED)).columns))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deriving, "derive_columns", watched)
        prepare(settings)
    return found


def bare(row):
    return {name: row[name] for name in ("time", "user", "item")}


def features(model, rows):
    """Return all that the network would get for these rows, as lists."""
    encoded = model.encode(ScoringRequest.of_rows(model.reader, rows))
    return {
        key: [one.flat().tolist() for one in map(values.__getitem__, np.c_[: len(values)])]
        if hasattr(values, "lengths")
        else pytest.approx(values.tolist(), rel=1e-4, abs=1e-5)
        for key, values in encoded.items()
        if not key.startswith("\0")
    }


def assert_same_features(model, rows, other, other_rows):
    found, wanted = features(model, rows), features(other, other_rows)
    assert len(found) >= len(COLUMNS) and found.keys() == wanted.keys()
    for key, values in found.items():
        assert getattr(values, "expected", values) == wanted[key], key


def replay(log, start, lag, post):
    """Yield the positions of each moment's rows, having posted the events that are `lag` older."""
    posted = start
    for time in sorted({row["time"] for row in log[start:]}):
        due = sum(row["time"] < time and row["time"] <= time - lag for row in log)
        if due > posted:
            post(log[posted:due])
            posted = due
        if posted > start:  # before that, the bundle knows more than training did
            yield [at for at, row in enumerate(log) if row["time"] == time]


def first_of_day(log, day):
    return sum(row["time"] < START + day * DAY for row in log)
