"""Side tables, on synthetic rows."""

import pyarrow as pa
import pytest
from typer.testing import CliRunner

from tests.data.logs import config, contents, prepared_from, save, scored, vocabulary
from xcrossnet_rec import UserError, load_config, synth
from xcrossnet_rec.cli import app
from xcrossnet_rec.data.derive import joining
from xcrossnet_rec.data.encoder import Encoder

START = 1_700_000_000
LOG = [
    {
        "label": at % 3 == 0,
        "item": at % 23 if at % 10 else None,
        "shop": "ab"[at % 2],
        "time": START + 50 * at,
    }
    for at in range(100)
]
ITEMS = [
    {"item": item, "price": item + 0.125, "maker": f"m{item % 4}", "tags": ["x", f"t{item % 3}"]}
    for item in range(20)
]
MAKERS = [{"name": f"m{at}", "land": f"l{at % 2}"} for at in range(3)]
COLUMNS = {"price": "number", "tags": "list", "land": "category", "time": "timestamp"}


def by_hand(row):
    item = next((one for one in ITEMS if one["item"] == row["item"]), {})
    maker = next((one for one in MAKERS if one["name"] == item.get("maker")), {})
    return row | {
        "price": item.get("price"),
        "tags": item.get("tags", []),
        "land": maker.get("land"),
    }


def joins(folder, items):
    makers = {"files": save(folder / "makers.tsv", MAKERS), "key": "maker", "file_key": "name"}
    return [{"files": items, "key": "item"}, makers]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return contents(
        prepared_from(tmp_path_factory.mktemp("hand"), list(map(by_hand, LOG)), COLUMNS)
    )


@pytest.mark.parametrize("names", [["a.csv"], ["a.parquet"], ["a.jsonl", "b.csv.gz", "c.parquet"]])
def test_joined_rows_equal_those_joined_by_hand(names, tmp_path, expected, monkeypatch):
    monkeypatch.setattr(joining, "SORTED_BYTES", 400)  # as if the table exceeded memory
    for at, name in enumerate(names):
        save(tmp_path / "items" / name, ITEMS[at :: len(names)])
    floats = [row | {"item": row["item"] and float(row["item"])} for row in LOG]
    log = save(tmp_path / "log.parquet", floats)
    prepared = prepared_from(tmp_path, log, COLUMNS, joins=joins(tmp_path, tmp_path / "items"))
    assert contents(prepared) == expected
    rates = [sum(by_hand(row)[name] is not None for row in LOG) / 100 for name in ("price", "land")]
    assert [join.match_rate for join in prepared.statistics.joins] == rates
    bare, whole = (
        save(tmp_path / "bare.jsonl", LOG),
        save(tmp_path / "whole.csv", list(map(by_hand, LOG))),
    )
    assert scored(prepared, bare) == scored(prepared, whole)
    with pytest.raises(UserError, match="no column 'item'"):
        scored(prepared, save(tmp_path / "keyless.csv", [{"label": 1, "time": START}]))


def test_a_table_with_its_own_decimal_mark_and_several_keys(tmp_path):
    (tmp_path / "p.csv").write_text("Shop;Item;price\na;2;1.234,5\nb;1;2.000\n;;\n2;a;9\n")
    join = {"files": tmp_path / "p.csv", "key": ["shop", "item"], "prefix": "our_"}
    prepared = prepared_from(
        tmp_path, LOG, {"our_price": "number"}, joins=[join | {"format": {"decimal": ","}}]
    )
    rows = pa.table(
        {"shop": ["a", "b", "a", "a"], "item": [2, 1, 1, 2], "our_price": [None] * 3 + ["3"]}
    )
    prices = Encoder.load(prepared.encoder_path).parse(rows).columns["our_price"]
    assert prices.tolist() == pytest.approx([1234.5, 2000, float("nan"), 3], nan_ok=True)


def test_as_of_gives_what_held_at_the_time(tmp_path):
    changes = [
        {"item": i, "since": START + 700 * n + i, "price": 10 * i + n}
        for n in (3, 1, 5, 2)
        for i in range(9)
    ]

    def price(row):
        held = [x for x in changes if x["item"] == row["item"] and x["since"] <= row["time"]]
        return max(held, key=lambda x: x["since"])["price"] if held else None

    log = [*LOG, {"label": True, "item": 4, "shop": "a", "time": START + 1404}]
    join = {"files": save(tmp_path / "prices.csv", changes), "key": "item", "as_of": "since"}
    columns, data = {"price": "number"}, {"split": {"time": "time"}}
    prepared = prepared_from(tmp_path, log, columns, joins=[join], **data)
    hand = prepared_from(
        tmp_path / "hand", [row | {"price": price(row)} for row in log], columns, **data
    )
    assert contents(prepared) == contents(hand)
    assert Encoder.load(prepared.encoder_path).parse(pa.table({"item": [4]})).columns["price"] == [
        45
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("item,price\n7,1\n8,2\n7.0,3\n", "items.csv has repeated keys: several rows for item '7'"),
        ("item,price\n7,1\n8,dear\n", "items.csv, line 3, column 'price': 'dear' is not a number"),
        ("id,price\n7,1\n", "items.csv has no column 'item'"),
        ("item,price\n", "items.csv holds no row"),
        ("item,cost\n7,1\n", "no column 'price'"),
    ],
)
def test_a_bad_table_is_named(tmp_path, text, message):
    (tmp_path / "items.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        prepared_from(
            tmp_path,
            LOG,
            {"price": "number"},
            joins=[{"files": tmp_path / "items.csv", "key": "item"}],
        )


def test_a_table_has_its_own_markers_and_dates_and_every_file_its_columns(tmp_path):
    (tmp_path / "items").mkdir()
    (tmp_path / "items/a.csv").write_text("item,from,maker\n1,01/02/2020,?\n2,01/02/2020,m\n")
    join = {"files": tmp_path / "items", "key": "item", "as_of": "from", "format": {"missing": "?"}}
    columns = {"maker": "category", "time": "timestamp"}
    with pytest.raises(UserError, match=r"line 2, column 'from'.* the join's `as_of_format`"):
        prepared_from(tmp_path, LOG, columns, joins=[join])
    join["as_of_format"] = "%d/%m/%Y"
    assert set(vocabulary(prepared_from(tmp_path, LOG, columns, joins=[join]), "maker")) == {
        "",
        "m",
    }
    (tmp_path / "items/b.csv").write_text("item,from\n3,01/02/2020\n")
    with pytest.raises(UserError, match=r"b\.csv has no column 'maker'"):
        prepared_from(tmp_path, LOG, columns, joins=[join])


def test_two_tables_with_one_column_are_refused(tmp_path):
    join = {"files": save(tmp_path / "items.csv", ITEMS), "key": "item"}
    with pytest.raises(
        UserError, match=r"both have the column 'price'. Give one of them a `prefix`"
    ):
        prepared_from(tmp_path, LOG, {"price": "number"}, joins=[join, join])


def test_prepare_prints_match_rates_on_what_synth_writes(tmp_path):
    assert synth(400, tmp_path, tables=True).best_auc > 0.7
    some = save(tmp_path / "some.csv", [{"item_id": 1, "stock": 2}])
    both = [{"files": tmp_path / "users.csv", "key": "user_id"}, {"files": some, "key": "item_id"}]
    values = config(
        tmp_path,
        tmp_path / "log",
        {"country": "category", "stock": "number"},
        label="clicked",
        joins=both,
    )
    (tmp_path / "a.yaml").write_text(load_config(values).to_yaml())
    output = CliRunner().invoke(app, ["prepare", str(tmp_path / "a.yaml")]).output
    assert "Joined users.csv on user_id (100.00% of rows match): country." in output
    assert "data.joins[1] matches only" in output
