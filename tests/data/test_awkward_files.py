"""One small log as other programs write it: `init` finds the same columns, and the same rows."""

import json

import deltalake
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import orc

import xcrossnet_rec as xc
from tests.data.logs import contents, scored
from xcrossnet_rec import UserError

ROWS = 1500
KINDS = {"user_id": "category", "item": "category", "price": "number", "tags": "list"}


def shop_log(seed=0):
    random = np.random.default_rng(seed)
    users, items = random.integers(60, size=ROWS), random.integers(40, size=ROWS)
    prices = random.integers(1_000, 40_000, ROWS) / 1000
    odds = np.exp(users % 3 - 1 + (items % 2 - 0.5) + (20 - prices) / 20)
    tags = [10 + random.permutation(30)[:count] for count in random.integers(1, 4, ROWS)]
    return pd.DataFrame(
        {
            "user_id": 23_456_701 + 11 * users,
            "item": [f"sku{item}" for item in items],
            "price": prices,
            "tags": ["|".join(map(str, one)) for one in tags],
            "clicked": (random.random(ROWS) < odds / (1 + odds)).astype(int),
        }
    )


LOG = shop_log()


def csv(frame, path, **options):
    frame.to_csv(path, index=False, **options)
    return path


def tags_by(mark):
    return LOG.assign(tags=LOG.tags.str.replace("|", mark))


def drafted(source, folder, *overrides):
    return xc.init(
        source,
        "clicked",
        folder / "c.yaml",
        (),
        [f"data.cache={folder}", *overrides],
    )


def kinds(report):
    return {name: kind for name, (kind, _) in report.columns.items()}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    report = drafted(csv(LOG, folder / "log.csv"), folder)
    assert (kinds(report), report.warnings) == (KINDS, [])
    return xc.prepare(report.path), folder / "log.csv"


def java_doubles(path):
    csv(LOG.assign(user_id=[f"{id:.7E}".replace("+0", "") for id in LOG.user_id]), path)


def overwritten_delta_table(path):
    deltalake.write_deltalake(path, shop_log(seed=1))
    deltalake.write_deltalake(path, LOG, mode="overwrite")


def recbole(path):
    header = ["user_id:token", "item:token", "price:float", "tags:token_seq", "clicked:float"]
    csv(tags_by(" "), path, sep="\t", header=header)


def hive_folder(path):
    path.mkdir()
    LOG.to_parquet(path / "000000_0")


def nested(path):
    rows = (
        {"user": {"user_id": row.pop("user_id")}, "clicked": row.pop("clicked"), "ad": row}
        for row in LOG.to_dict("records")
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


# Each with whether a model that was trained on the clean file can read it too.
AS_CLEAN = {
    "doubles.csv": (java_doubles, True),
    "delta": (overwritten_delta_table, True),
    "index.parquet": (lambda path: LOG.set_axis(np.arange(ROWS) % 300).to_parquet(path), True),
    "index.csv": (lambda path: csv(LOG.assign(**{"Unnamed: 0": np.arange(ROWS) % 9}), path), True),
    "hive": (hive_folder, True),
    "log.orc": (lambda path: orc.write_table(pa.table(LOG), path), True),
    "ctrl-a.txt": (lambda path: csv(LOG, path, sep="\x01"), True),
    "carets.csv": (lambda path: csv(tags_by("^"), path), False),
    "spaces.csv": (lambda path: csv(tags_by(" "), path), False),
    "commas.csv": (lambda path: csv(tags_by(","), path), False),
    "hive.txt": (lambda path: csv(tags_by("\x02"), path, sep="\x01"), False),
    "log.inter": (recbole, False),
}


@pytest.mark.parametrize("name", AS_CLEAN)
def test_as_the_clean_file(name, clean, tmp_path):
    write, is_readable = AS_CLEAN[name]
    write(tmp_path / name)
    report = drafted(tmp_path / name, tmp_path)
    assert (kinds(report), report.findings["Rows"]) == (KINDS, "1,500")
    assert contents(xc.prepare(report.path)) == contents(clean[0])
    assert not is_readable or scored(clean[0], tmp_path / name) == scored(*clean)


def test_a_frame_is_as_the_clean_file(clean, tmp_path):
    report = drafted(LOG.set_axis(np.arange(ROWS) % 300), tmp_path)
    assert contents(xc.prepare(report.config)) == contents(clean[0])
    assert contents(xc.prepare(report.config, {"data.train": LOG})) == contents(clean[0])
    assert scored(clean[0], LOG) == scored(*clean)


def test_sparks_escapes(clean, tmp_path):
    titles = ["title", *(['"a 24\\" screen, black"', "cable"] * (ROWS // 2))]
    lines = zip(titles, clean[1].read_text().splitlines(), strict=True)
    (tmp_path / "a.csv").write_text("".join(f"{title},{line}\n" for title, line in lines))
    report = drafted(tmp_path / "a.csv", tmp_path)
    assert report.columns["title"] == ("category", "2 values")
    assert kinds(report) == KINDS | {"title": "category"}
    assert scored(clean[0], tmp_path / "a.csv") == scored(*clean)


def test_nested_records(clean, tmp_path):
    nested(tmp_path / "a.jsonl")
    report = drafted(tmp_path / "a.jsonl", tmp_path, "data.columns.ad.item.min_count=3")
    dotted = ["user.user_id", "ad.item", "ad.price", "ad.tags"]
    assert kinds(report) == dict(zip(dotted, KINDS.values(), strict=True))
    assert report.config.data.columns["ad.item"].min_count == 3
    assert contents(xc.prepare(report.path)) == contents(clean[0])


def test_what_cannot_be_a_feature_is_left_out(tmp_path):
    maps = pa.array([[("a", at % 3)] for at in range(ROWS)], pa.map_(pa.string(), pa.int8()))
    table = pa.table(LOG).append_column("extras", maps)
    orc.write_table(table, tmp_path / "a.orc")
    assert kinds(drafted(tmp_path / "a.orc", tmp_path)) == KINDS | {"extras.a": "category"}
    twice = table.append_column("item", table["item"])
    assert drafted(twice, tmp_path).warnings == ["2 columns are named 'item': left out."]
    rows = LOG.assign(seen=[[{"id": at % 5}] * (at % 2) for at in range(ROWS)]).to_dict("records")
    rows[7] |= {"once": 1, "\ud800": 2}
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = kinds(drafted(tmp_path / "a.jsonl", tmp_path))
    assert found == KINDS | {"seen.id": "list", "once": "left out", "?": "left out"}


def test_libffm_is_refused_by_name(tmp_path):
    rows = (f"{row.clicked} 0:{row.user_id}:1 1:0:{row.price}\n" for row in LOG.itertuples())
    (tmp_path / "a.ffm").write_text("".join(rows))
    with pytest.raises(UserError, match="libffm"):
        xc.init(tmp_path / "a.ffm", 0)


def test_pairs_of_items_are_no_decimals(tmp_path):
    pairs = LOG.assign(tags=LOG.tags.str[:5].str.replace("|", ","))
    report = drafted(csv(pairs, tmp_path / "a.csv", float_format="%.3f"), tmp_path)
    assert kinds(report) == KINDS
    assert report.columns["price"][1] == f"{LOG.price.min()} to {LOG.price.max()}"


def test_thousands_points_beside_decimal_commas(tmp_path):
    views = np.random.default_rng(0).integers(1000, 9000, ROWS)
    plain = LOG.assign(price=LOG.price.round(2), views=views)
    prepared = xc.prepare(drafted(csv(plain, tmp_path / "a.csv"), tmp_path).path)
    german = plain.assign(views=[f"{count:,}".replace(",", ".") for count in views])
    path = csv(german, tmp_path / "b.csv", sep=";", decimal=",")
    with pytest.raises(UserError, match=r"line 2, column 'views'.* may be a decimal or thousands"):
        scored(prepared, path)
    with pytest.raises(UserError, match=r"marks disagree: 'price' holds .* 'views' holds"):
        drafted(path, tmp_path)
    settled = drafted(path, tmp_path, "data.format.decimal=,")
    assert contents(xc.prepare(settled.path)) == contents(prepared)


def test_an_unclosed_quote(clean, tmp_path):
    notes = np.where(np.arange(ROWS) == 700, '"urgent', "ok")
    path = csv(LOG.assign(note=notes), tmp_path / "a.csv", quoting=3, quotechar="'")
    for read in (lambda: drafted(path, tmp_path), lambda: scored(clean[0], path)):
        with pytest.raises(UserError, match="line 702: a quote opens"):
            read()


def test_a_column_that_later_files_add(tmp_path):
    (tmp_path / "days").mkdir()
    for day in range(15):
        rows = LOG[100 * day :][:100]
        rows = rows.assign(layout=["grid", "list"] * 50) if day >= 5 else rows
        rows.to_parquet(tmp_path / f"days/day_{day}.parquet")
    report = drafted(tmp_path / "days", tmp_path)
    assert kinds(report) == KINDS | {"layout": "category"}
    assert report.warnings[0].startswith("'layout' is not in 5 of the sampled files")
    [warning] = xc.prepare(report.path).statistics.warnings()
    assert "'layout': 500 rows" in warning


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.jsonl"])
def test_lists_of_floats_are_never_ids(name, tmp_path):
    random = np.random.default_rng(0)
    covers = random.normal(size=(ROWS, 8)).round(4).tolist()
    frame = LOG.assign(cover=covers, gaps=[one[: at % 7] for at, one in enumerate(covers)])
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    csv(frame, tmp_path / "a.csv")
    report = drafted(tmp_path / name, tmp_path)
    assert kinds(report) == KINDS | {"cover": "vector", "gaps": "left out"}
    assert report.config.data.columns["cover"].length == 8


@pytest.mark.parametrize(("name", "unit"), [("time_stamp", 1), ("time_ms", 1000), ("tsUtc", 1)])
def test_epochs_under_their_usual_names(name, unit, tmp_path):
    times = (1_700_000_000 + 300 * np.arange(ROWS)) * unit
    frame = LOG.assign(**{name: times}, load_time_ms=np.arange(ROWS) ** 2)
    report = drafted(csv(frame, tmp_path / "a.csv"), tmp_path)
    assert kinds(report) == KINDS | {name: "timestamp", "load_time_ms": "number"}


@pytest.mark.parametrize("never", [-1, -999, 9999])
def test_a_sentinel_stays_off_the_scale(never, tmp_path):
    random = np.random.default_rng(0)
    days = np.where(random.random(ROWS) < 0.7, np.nan, random.integers(400, size=ROWS))
    reports = [
        drafted(csv(LOG.assign(days_since=cells), tmp_path / "a.csv"), tmp_path)
        for cells in (days, np.nan_to_num(days, nan=never))
    ]
    assert reports[1].warnings[0].startswith(f"'days_since' is {never} in ")
    with_sentinel = contents(xc.prepare(reports[1].config))
    csv(LOG.assign(days_since=days), tmp_path / "a.csv")
    assert with_sentinel == contents(xc.prepare(reports[0].config))


def test_ids_that_lost_digits_are_named_and_are_no_times(tmp_path):
    frame = LOG.assign(user_id=[f"{id * 54321:.5E}" for id in LOG.user_id])
    report = drafted(csv(frame, tmp_path / "a.csv"), tmp_path)
    assert kinds(report) == KINDS
    assert report.warnings[0].startswith("'user_id' lost digits: 1,500")
    assert "'user_id': 1,500 ids" in xc.prepare(report.path).statistics.warnings()[0]
    assert kinds(xc.init(csv(frame, tmp_path / "b.csv", header=False), 4))["c0"] == "category"


def test_a_file_of_no_bytes_is_not_scored(clean, tmp_path):
    (tmp_path / "a.csv").touch()
    with pytest.raises(UserError, match=r"a\.csv is empty"):
        scored(clean[0], tmp_path / "a.csv", need_labels=False)


def test_new_users_score_near_the_base_rate(tmp_path):
    known = LOG[["user_id", "item", "clicked"]]
    xc.train(
        drafted(known, tmp_path, "train.epochs=5").config,
        tmp_path / "run",
    )
    scores = xc.load(tmp_path / "run").predict(known[:200].assign(user_id=1))
    assert scores.mean() == pytest.approx(LOG.clicked.mean(), abs=0.1)
