"""The same cell gives the same encoding, whichever way it comes in."""

import csv
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from tests.data.logs import save
from tests.serving.running import running_server
from xcrossnet_rec import export_bundle, load, predict, train

# Hashed and untrained, so that any two different encodings give different scores.
COLUMNS = {
    "price": "number",
    "item": {"kind": "category", "hash_size": 4001},
    "tags": {"kind": "list", "hash_size": 4001},
    "seen": {"kind": "sequence", "target": "item", "max_length": 2},
    "ages": {"kind": "sequence", "beside": "past", "hash_size": 4001},
    "past": {
        "kind": "sequence",
        "target": "item",
        "max_length": 3,
        "newest_first": True,
        "padding": 0,
    },
    "cover": {"kind": "vector", "length": 2},
    "when": "timestamp",
}
PLAIN = {
    "price": 1.5,
    "item": "a",
    "tags": ["a"],
    "seen": ["a"],
    "ages": [1],
    "past": [1],
    "cover": [20.5, 1.0],
    "when": None,
}

WORDS = ["a", "é", "e\u0301", " b ", "007", "7.0", "2.50", "True", "NA", "1.2345678E7", "12e45678"]
numbers = st.floats(-1e15, 1e15) | st.sampled_from([2.5, 7.0, 1e-7, 12345678.0])
# A column of a typed file has one type, so each example draws one for its ids.
ids = st.sampled_from(
    [st.sampled_from(WORDS), st.integers(-(2**62), 2**62), numbers, st.booleans()]
)
times = st.sampled_from(["2024-03-17T14:05:00Z", "17.03.2024 09:00", "1700000000123", "20240317"])


@st.composite
def tables(draw):
    one = draw(ids)
    cells = {
        "price": numbers,
        "item": one,
        "tags": st.lists(one, max_size=3),
        "seen": st.lists(one, max_size=3),
        "ages": st.lists(st.integers(0, 3), min_size=4, max_size=5),
        "past": st.lists(st.sampled_from([0, 0, 1, 2]), min_size=4, max_size=5),
        "cover": st.lists(numbers, min_size=2, max_size=2),
        "when": times,
    }
    row = st.fixed_dictionaries({name: st.none() | cell for name, cell in cells.items()})
    return [
        {"id": at} | {name: row[name] for name in cells}
        for at, row in enumerate(draw(st.lists(row, min_size=1, max_size=4)))
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routes")
    rows = [
        PLAIN | {"label": at % 2, "when": 17 * 10**8, "price": at, "cover": [at, 1.0]}
        for at in range(40)
    ]
    data = {"train": save(folder / "rows.parquet", rows), "cache": folder / "cache"}
    config = {
        "data": data | {"columns": COLUMNS, "buckets": "none"},
        "model": {"name": "dnn", "hidden": [16]},
        "train": {"max_steps": 0, "table_init_std": 0.1, "threads": 1},
        "sharding": {"type": "none"},
    }
    train(config, folder / "run", quiet=True)
    export_bundle(folder / "run", folder / "bundle")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with running_server(folder / "bundle") as server:
        yield server


@pytest.fixture(scope="module")
def models(folder):
    return load(folder / "run"), load(folder / "bundle", threads=1)


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(rows[0])
        for row in rows:
            writer.writerow(
                "|".join(map(str, cell)) if isinstance(cell, list) else cell
                for cell in row.values()
            )


def scores_of(folder, name):
    predict(folder / "bundle", folder / name, folder / "out.parquet")
    return parquet.read_table(folder / "out.parquet")["probability"].to_numpy()


@settings(max_examples=30, phases=[Phase.generate])  # shrinking takes minutes
@given(tables())
def test_every_route_reads_a_cell_alike(folder, server, models, rows):
    run, bundle = models
    table = pa.Table.from_pylist(rows)
    parquet.write_table(table, folder / "new.parquet")
    (folder / "new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    write_csv(folder / "new.csv", rows)
    routes = {name: scores_of(folder, name) for name in ("new.parquet", "new.jsonl", "new.csv")}
    routes["http"] = server.client.post("/predict", json={"rows": rows}).json()["probabilities"]
    frames = {"arrow": table, "polars": pl.from_arrow(table), "dicts": rows}
    frames["pandas"] = pd.DataFrame(rows, dtype=object)
    routes |= {name: bundle.predict(frame) for name, frame in frames.items()}
    for name, scores in routes.items():
        np.testing.assert_allclose(scores, run.predict(rows), atol=1e-6, err_msg=name)


@pytest.mark.parametrize(
    ("past", "ages"),
    [
        ([1, 2, 0, 0], [0, 5, 0, 0]),
        ([0, 0, 0, 0, 1, 2], [9, 9, 9, 9, 0, 5]),
        ("0.0|1|2|0", "0|0|5|0"),
        ([0, 1, 2], [0, 5]),
    ],
)
def test_padding_is_no_item(models, past, ages):
    rows = [PLAIN | {"past": past, "ages": ages}]
    for model in models:
        bare, shifted = model.predict([PLAIN | {"past": [1, 2], "ages": x} for x in ([0, 5], [5])])
        assert abs(bare - shifted) > 1e-5
        assert model.predict(rows) == pytest.approx([bare], abs=1e-6)


def test_a_typed_float_is_its_shortest_spelling(folder, server, models):
    line = json.dumps(PLAIN).replace('"item": "a"', '"item": 2.50')
    (folder / "new.jsonl").write_text(line)
    answer = server.client.post("/predict", content=f'{{"rows": [{line}]}}').json()
    shortest, longer = models[0].predict([PLAIN | {"item": text} for text in ("2.5", "2.50")])
    assert abs(shortest - longer) > 1e-4
    assert [*answer["probabilities"], *scores_of(folder, "new.jsonl")] == pytest.approx(
        [shortest] * 2, abs=1e-6
    )


def test_a_rows_own_cell_beats_the_context_in_any_case(server, models):
    row = {name: PLAIN[name] for name in PLAIN if name != "price"} | {"Price": 9}
    answer = server.client.post("/predict", json={"rows": [row], "context": {"price": 20}}).json()
    own, contexts = models[0].predict([PLAIN | {"price": 9}, PLAIN | {"price": 20}])
    assert abs(own - contexts) > 1e-4
    assert answer["probabilities"] == pytest.approx([own], abs=1e-6)


def test_a_sequence_and_the_one_beside_it_may_come_from_different_places(folder, models, tmp_path):
    pair = {"past": [0, 1, 2, 0], "ages": [9, 0, 5, 9]}
    others = {name: cell for name, cell in PLAIN.items() if name not in pair}
    expected = models[0].predict([PLAIN | pair])
    for stored in ([], ["past"], ["ages"], ["past", "ages"]):
        items = pa.Table.from_pylist([{"item": "a"} | {name: pair[name] for name in stored}])
        path = tmp_path / f"bundle-{'-'.join(stored)}"
        bundle = load(export_bundle(folder / "bundle", path, items=items, key="item").path)
        given = {name: cell for name, cell in pair.items() if name not in stored}
        for own in ({}, given, dict(list(given.items())[:1])):
            found = bundle.predict([{"item": "a"} | own] * 2, others | given)
            assert found == pytest.approx([*expected] * 2, abs=1e-6), (stored, own)


def test_export_says_that_the_bare_graph_reads_exponents_otherwise(folder, models, tmp_path):
    rows = [PLAIN | {"item": text, "label": 0} for text in ("12345678", "1.2345678E7")]
    for model in models:
        assert len(set(model.predict(rows).round(6))) == 1
    holdout = save(tmp_path / "holdout.parquet", rows)
    (limit,) = export_bundle(folder / "run", tmp_path / "bundle", holdout=holdout).graph_limits
    assert "model.onnx does not read '1.2345678E7' in 'item'" in limit
