"""`init` with no label, on logs as people have them."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from xcrossnet_rec import UserError, init, load_config, prepare
from xcrossnet_rec.cli import app

ROWS = 600
RANDOM = np.random.default_rng(0)
USERS, ITEMS = RANDOM.integers(60, size=ROWS), RANDOM.zipf(1.3, ROWS) % 80
TIMES = pd.Timestamp("2024-03-13") + pd.to_timedelta(np.arange(ROWS) * 67, "min")
COINS = RANDOM.integers(2, size=ROWS)
LOG = {"user_id": USERS, "item_id": ITEMS, "time": TIMES}


def drawn(*values):
    return np.random.default_rng(1).choice(values, ROWS)


@pytest.fixture
def run(tmp_path):
    def run(columns, *overrides, header=True, **options):
        pd.DataFrame(columns).to_csv(tmp_path / "log.csv", index=False, header=header)
        overrides = [f"data.cache={tmp_path / 'cache'}", *overrides]
        report = init(tmp_path / "log.csv", out=tmp_path / "a.yaml", overrides=overrides, **options)
        assert load_config(report.path) == report.config
        return report

    return run


def roles(report):
    data = report.config.data
    assert data.recommends
    return data.group, data.item, data.split.time, data.split.by


@pytest.mark.parametrize(
    ("user", "item", "time", "others"),
    [
        ("user_id", "item_id", "time", {}),
        ("CustomerID", "StockCode", "InvoiceDate", {"InvoiceNo": np.arange(ROWS) // 3}),
        ("user_id", "click_article_id", "click_timestamp", {"session_id": np.arange(ROWS) // 2}),
        ("session", "aid", "ts", {}),
        ("order_id", "product_id", "created_at", {}),
        ("userId", "artist", "date", {"genre": [f"g{item % 7}" for item in ITEMS]}),
    ],
)
def test_the_user_the_item_and_the_time_are_found(run, user, item, time, others):
    report = run(others | {time: TIMES, item: [f"i{x}" for x in ITEMS], user: USERS})
    assert roles(report) == (user, item, time, "time")
    assert not report.warnings


def test_attributes_are_kept_and_the_events_own_columns_left_out(run, tmp_path):
    titles = [f"The {a}{b} story" for a in "abcdefghij" for b in "klmnopqrs"]
    table = pd.DataFrame({"id": range(90), "title": titles, "price": np.arange(90) / 4})
    table.to_csv(tmp_path / "items.csv", index=False)
    own = {"brand": [f"b{x % 5}" for x in ITEMS], "city": [f"c{x % 4}" for x in USERS]}
    report = run(LOG | own | {"device": drawn("a", "b", "c")}, join=[tmp_path / "items.csv"])
    kinds = {name: one.kind for name, one in report.config.data.features.items()}
    assert kinds == dict.fromkeys(["item_id", *own], "category") | {
        "title": "text",
        "price": "number",
    }
    data = prepare(report.config)
    assert data.sequences.size == 90  # with the items that nobody has taken yet
    assert [data.layout.side(x) for x in ("title", "brand", "city")] == ["item", "item", "context"]


@pytest.mark.parametrize("clicks", [{}, {"clicked": np.arange(4000) % 3 > 0}])
def test_an_items_total_of_the_logs_events_is_a_leak(run, tmp_path, clicks):
    draw = np.random.default_rng(0)
    log = {"user_id": draw.integers(300, size=4000), "item_id": (300 * draw.random(4000) ** 2) // 1}
    log = pd.DataFrame(log | clicks).astype(int)
    log["visits"] = log.groupby("user_id")["user_id"].transform("size")  # tells nothing of items
    sold = np.bincount(log["item_id"], clicks.get("clicked"), 300)
    table = {"item_id": range(300), "sold": sold, "last_year": draw.poisson(sold)}
    pd.DataFrame(table).to_csv(items := tmp_path / "items.csv", index=False)
    report = run(log, join=[items])
    assert {*report.config.data.features} == {"item_id", "visits", "last_year"}
    assert "total of these rows by 'item_id'" in report.columns["sold"][1]
    with pytest.raises(UserError, match=r"(?s)'sold' is a total.*earlier events by itself"):
        prepare(report.config, ["data.columns.sold=number"])
    assert "sold" in prepare(run(log, join=[items], trust=["sold"]).config).layout.sides


@pytest.mark.parametrize(
    ("column", "cells", "counted"),
    [
        ("clicked", COINS, [1]),
        ("event_type", drawn("view", "purchase", "remove_from_cart"), ["view", "purchase"]),
        ("action", drawn("impression", "click"), ["click"]),
        ("Quantity", drawn(1, 2, 12, -1, -6, 0), [1, 2, 12]),
        ("event", drawn("view", "cart", "buy"), ["view", "cart", "buy"]),
        ("rating", drawn(1, 2, 3, 4, 5), [1, 2, 3, 4, 5]),
    ],
)
def test_only_rows_that_show_interest_count(run, column, cells, counted):
    report = run(LOG | {column: cells})
    assert prepare(report.config).sequences.items.lengths.sum() == np.isin(cells, counted).sum()


def test_the_advice_for_ratings_keeps_the_high_ones(run, tmp_path):
    ratings = drawn(1, 2, 3, 4, 5)
    advice = run(LOG | {"rating": ratings}).findings["Positives"].partition(" add ")[2]
    files = [str(tmp_path / "log.csv"), "--out", str(tmp_path / "b.yaml")]
    assert CliRunner().invoke(app, ["init", *files, *shlex.split(advice)]).exit_code == 0
    data = prepare(tmp_path / "b.yaml", [f"data.cache={tmp_path / 'cache'}"])
    assert data.sequences.items.lengths.sum() == (ratings >= 4).sum()


@pytest.mark.parametrize("name", ["is_click", "label", "gekauft"])
def test_a_forgotten_label_is_pointed_out(run, name):
    (warning,) = run(LOG | {name: COINS}).warnings
    assert f"add --label {name}" in warning
    assert not run(LOG | {name: COINS}, label=name, recommend=True).warnings
    with pytest.raises(UserError, match=f"add --label {name}"):
        run({"site": drawn("a", "b", "c"), "price": ITEMS / 4, name: COINS})


def test_a_file_with_no_header_goes_by_position(run):
    columns = LOG | {"time": TIMES.astype("datetime64[s]").astype(int)}
    report = run(columns, header=False)
    assert roles(report) == ("c0", "c1", "c2", "time")
    swap = re.findall(r"data\.\w+=\d", report.warnings[0])
    assert roles(run(columns, *swap, header=False))[:2] == ("c1", "c0")
    with pytest.raises(UserError, match="add --label 0"):
        run({"label": COINS} | columns, header=False)


def test_a_log_with_no_clock_holds_out_each_users_last_events(run):
    steps = pd.Series(USERS).groupby(USERS).cumcount()
    bare = {"user_id": USERS, "item_id": ITEMS}
    plain, stepped = run(bare), run(pd.DataFrame(bare | {"step": steps})[::-1])
    assert roles(plain)[2:] == (None, "leave_one_out")
    assert "oldest first" in plain.warnings[0]
    assert roles(stepped)[2:] == ("step", "leave_one_out")
    backwards = prepare(stepped.config).sequences.item_keys.flat()
    asked = run(LOG, "data.split.by=leave_one_out", "train.monitor=recall@10")
    assert roles(asked)[2:] == ("time", "leave_one_out")
    assert np.array_equal(prepare(asked.config).sequences.item_keys.flat(), backwards)


@pytest.mark.parametrize(
    ("columns", "question"),
    [
        (LOG | {"product_id": ITEMS[::-1]}, "unclear which of"),
        ({"kunde": [f"k{x}" for x in USERS], "item_id": ITEMS}, "clearly the user"),
    ],
)
def test_it_asks_where_it_is_unclear_and_takes_the_answer(run, columns, question):
    with pytest.raises(UserError, match=question) as refusal:
        run(columns)
    assert run(columns, re.search(r"data\.\w+=\w+", str(refusal.value))[0]).config.data.recommends


def test_a_log_with_no_next_item_is_refused(run):
    with pytest.raises(UserError, match="no next item"):
        run(LOG | {"user_id": np.arange(ROWS)})
