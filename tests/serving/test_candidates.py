"""A candidate's answer depends on its own cells and the context, and on no other candidate's."""

from contextlib import chdir
from datetime import datetime

import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from tests.data.shop_log import ITEMS, LOG, day, drafted, write
from xcrossnet_rec import export_bundle, load, predict, train

ZONE = "Europe/Zurich"
CONTEXT = {"user_id": 1000, "time": "2024-03-05 23:30", "params": [{"key": "page", "value": "p1"}]}
UNTRAINED, UNLISTED = 150, 999


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Export checks that `model.onnx` has the zone's hours too."""
    listed = [*ITEMS, UNTRAINED]
    items = [
        {"item_id": n, "genre": f"g{n % 2}", "weight": n / 8, "tags": ["a", f"t{n % 3}"]}
        for n in listed
    ]
    ends = {n: day(7) if n == 100 else datetime(2150, 1, 1) for n in listed}
    offers = [{"item_id": n, "since": day(-1), "until": ends[n], "price": n / 4} for n in listed]
    rows = [
        row | {"params": [{"key": "page", "value": f"p{at % 3}"}]}
        for at, row in enumerate(LOG.to_dicts())
    ]
    with chdir(folder := tmp_path_factory.mktemp("shop")):
        joins = [write("items.jsonl", items), write("offers.jsonl", offers)]
        drafted(write("log.jsonl", rows), f"data.timezone={ZONE}", join=joins)
        train("c.yaml", "run", {"model.name": "fm", "train.max_steps": 8}, quiet=True)
        assert export_bundle("run", "bundle").largest_difference < 1e-5
    return folder


@pytest.fixture(scope="module", params=["run", "bundle"])
def model(request, folder):
    return load(folder / request.param)


def answers(model, candidates, context=CONTEXT):
    ranked = sorted(model.rank(context, candidates), key=lambda one: one["index"])
    return [(pytest.approx(one["score"], abs=1e-6), one.get("unknown", False)) for one in ranked]


def test_a_candidate_that_brings_a_value_hides_no_unknown_id(model):
    found = answers(model, [UNTRAINED, UNLISTED, {"item_id": 998, "genre": "g1"}])
    assert [is_unknown for _, is_unknown in found] == [False, True, True]


def test_each_candidate_is_answered_as_it_would_be_alone(model):
    random = np.random.default_rng(0)
    cells = {
        "genre": ["g0", None, "NULL", 7],
        "weight": [2.5, "3", None, "\\N"],
        "tags": [["t1"], "t2|a", [], None, "null"],
        "user_id": [1001, None],
        "time": ["2024-03-09T10:00:00.5Z", "9 Mar 2024", 1709900000],
        "item_id_history": [[101, 102], "103", None],
    }

    def candidate():
        own = {name: one[random.integers(len(one))] for name, one in cells.items()}
        item = {"item_id": int(random.choice([100, 101, UNTRAINED, UNLISTED]))}
        return item | {name: cell for name, cell in own.items() if random.random() < 0.3}

    for _ in range(12):
        candidates = [candidate() for _ in range(4)]
        assert answers(model, candidates) == [answers(model, [one])[0] for one in candidates]


@pytest.mark.parametrize("cell", [None, "", "\\N", "NULL", " null ", float("nan")])
def test_a_missing_cell_takes_the_stored_value(model, folder, cell):
    blank = dict.fromkeys(["genre", "weight", "tags", "item_id_history"], cell)
    own = {"item_id": 102, "genre": "g1", "weight": 1.0, "tags": ["t0"], "item_id_history": []}
    stored, *_ = expected = answers(model, [101, own])
    assert answers(model, [{"item_id": 101} | blank, own]) == expected
    row = {"user_id": 1000, "time": "2024-04-02", "params.page": "p1", "item_id": 101}
    bare, filled = (
        predict(folder / "bundle", pa.Table.from_pylist([one])) for one in (row, row | blank)
    )
    assert bare.equals(filled)
    assert stored != answers(model, [{"item_id": 101, "genre": "g0"}])[0]


def test_an_offer_that_has_ended_is_missing_and_no_time_means_now(model):
    def has_price(item, **time):
        context = CONTEXT | time
        return answers(model, [item], context) == answers(
            model, [{"item_id": item, "price": item / 4}], context
        )

    assert has_price(100) and not has_price(100, time="2024-03-08 00:00")
    assert has_price(101, time=None) and not has_price(100, time=None)


def test_hours_are_those_of_the_zone(model):
    mondays = ["2024-07-01 00:30", "2024-06-30T22:30Z", "2024-12-01T23:30Z", "2024-07-01T00:30Z"]
    first, *same, other = (answers(model, [101], CONTEXT | {"time": time}) for time in mondays)
    assert same == [first, first] and other != first


def test_named_values_may_come_as_in_the_log_or_by_their_names(model):
    row = {"user_id": 1000, "time": "2024-03-05", "item_id": 101}
    pairs = {"params": [{"key": "other", "value": "p2"}, {"key": "page", "value": "p1"}]}
    forms = [[row | pairs], [row | {"params": {"page": "p1"}}], pl.DataFrame([row | pairs])]
    expected, other = (model.predict([row | {"params.page": page}]) for page in ("p1", "p2"))
    assert expected != other
    for rows in forms:
        assert model.predict(rows) == expected
