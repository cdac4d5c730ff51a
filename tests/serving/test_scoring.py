"""`load`, `predict` and `evaluate`, for runs and bundles alike."""

import csv
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from tests.serving.feed import feed_rows, write_parquet
from tests.serving.shop import shop_config, write_csv
from xcrossnet_rec import UserError, evaluate, load, predict
from xcrossnet_rec.bundle import blocks
from xcrossnet_rec.bundle.request import ScoringRequest
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.data.row_parser import Schema
from xcrossnet_rec.scoring import open_model
from xcrossnet_rec.tasks.held_out import HeldOut


@pytest.fixture(params=["shop_run", "shop_bundle"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def expected(shop_run, holdout):
    predict(shop_run, holdout, holdout.with_name("expected.parquet"))
    return pl.read_parquet(holdout.with_name("expected.parquet"))["probability"].to_numpy()


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_every_form_of_rows_gives_the_files_probabilities(model, rows, holdout, expected):
    frame = pd.DataFrame(rows)  # its ages are floats, since some are missing
    forms = {
        "dicts": rows,
        "text": read_csv(holdout),
        "other case": [{f" {key.upper()}": cell for key, cell in row.items()} for row in rows],
        "real lists": [row | {"seen": row["seen"].split("|")} for row in rows],
        "datetimes": [row | {"when": datetime.fromisoformat(row["when"])} for row in rows],
        "numpy": [row | {"visits": np.int32(row["visits"])} for row in rows],
        "pandas": frame,
        "pandas records": frame.to_dict("records"),
        "pandas nullable": frame.convert_dtypes().astype(object),
        "pandas mixed": frame.assign(item=[7 if cell == "7" else cell for cell in frame["item"]]),
        "pandas categorical": frame.astype({"city": "category"}),
        "polars": pl.DataFrame(rows),
        "arrow": pa.Table.from_pylist(rows),
    }
    scorer = load(model)
    for name, form in forms.items():
        assert np.abs(scorer.predict(form) - expected).max() < 1e-6, name
        assert scorer.predict(form[:0]).shape == (0,), name


@pytest.mark.parametrize("form", [list, pd.DataFrame, pl.DataFrame])
def test_context_fills_the_columns_that_rows_lack(model, form, rows):
    scorer, items = load(model), [{"item": item} for item in ("7", "p", "new")]
    whole = scorer.predict([rows[0] | item for item in items])
    assert len(set(whole)) == 3
    assert scorer.predict(form(items), rows[0]) == pytest.approx(whole, abs=1e-7)


def test_unseen_missing_and_extreme_values_give_a_probability(model, rows):
    scorer = load(model)
    odd = [dict.fromkeys(scorer.columns), rows[0] | {"item": "\0" * 1000, "seen": "?|!"}]
    for number in (float("inf"), -1e308, 10**400, 5e-324, float("nan")):
        odd.append(rows[0] | {"price": number, "age": number, "visits": number})
    for row in odd:
        assert 0 < scorer.predict([row])[0] < 1


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("price", "cheap"),
        ("price", "1_000"),
        ("price", "1-2"),
        ("price", [1]),
        ("item", {"id": 7}),
        ("item", ["a"]),
        ("item", "\ud800"),
        pytest.param("item", "é" * 500_001, id="long cell"),
        ("when", "01/02/2024"),
        ("when", "2024-02-30 10:00:00"),
        ("seen", [["a"]]),
        pytest.param("tags", "a;" * 10_001, id="long list"),
    ],
)
def test_a_bad_cell_is_named_by_row_and_column(shop_bundle, rows, column, cell):
    with pytest.raises(UserError, match=rf"rows\[2\], column '{column}'"):
        load(shop_bundle).predict([*rows[:2], rows[2] | {column: cell}, rows[3]])


def test_a_missing_column_and_other_shapes_are_named(model, rows):
    scorer, lacking = load(model), {key: cell for key, cell in rows[1].items() if key != "city"}
    for bad, message in (
        ([rows[0], lacking], r"rows\[1\] has no column 'city'"),
        (pd.DataFrame([lacking]), "no column 'city'"),
        ([rows[0], [1, 2]], r"rows\[1\] is not an object"),
        (rows[0], "a list of dicts"),
    ):
        with pytest.raises(UserError, match=message):
            scorer.predict(bad)


def test_metrics_from_the_written_file_are_those_of_evaluate(model, holdout, expected, tmp_path):
    assert predict(model, holdout, tmp_path / "p.csv", keep=["label"]) == 600
    written = pl.read_csv(tmp_path / "p.csv")
    assert np.abs(written["probability"].to_numpy() - expected).max() < 1e-6
    columns = written[["label"]], written[["probability"]], np.ones(len(written))
    recomputed = HeldOut(open_model(model).tasks, *columns).metrics()
    evaluated = evaluate(model, holdout)
    del evaluated["baselines"]  # the file holds no items
    assert recomputed == pytest.approx(evaluated, abs=1e-12)
    assert recomputed["auc"] > 0.7


@pytest.mark.parametrize("form", [pd.DataFrame, pl.DataFrame, pa.Table.from_pylist])
def test_predict_returns_the_kind_of_frame_that_it_is_given(form, shop_bundle, rows, expected):
    frame = form(rows)
    if form is pd.DataFrame:
        frame.index = frame.index[::-1]
    found = predict(shop_bundle, frame, keep="user")
    assert type(found) is type(frame) and np.array_equal(found["user"], frame["user"])
    assert np.abs(np.asarray(found["probability"]) - expected).max() < 1e-6
    assert form is not pd.DataFrame or found.index.equals(frame.index)
    assert len(predict(shop_bundle, frame[:0])) == 0


def test_many_blocks_on_several_threads_keep_their_order(
    shop_bundle, holdout, expected, monkeypatch
):
    whole = evaluate(shop_bundle, holdout, by="city")
    assert {one["value"] for one in whole["slices"]["city"]} >= {"Oslo", "Lima", "Pune"}
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 4000)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert np.abs(predict(shop_bundle, holdout)["probability"].to_numpy() - expected).max() < 1e-6
    assert evaluate(shop_bundle, holdout)["auc"] == pytest.approx(whole["auc"], abs=1e-4)


def test_out_writes_through_a_link_and_a_pipe(shop_bundle, holdout, tmp_path):
    link, pipe = tmp_path / "link.csv", tmp_path / "pipe.csv"
    link.symlink_to(tmp_path / "target.csv")
    os.mkfifo(pipe)
    predict(shop_bundle, holdout, link)
    with ThreadPoolExecutor(1) as thread:
        writing = thread.submit(predict, shop_bundle, holdout, pipe)
        assert pipe.read_bytes() == (tmp_path / "target.csv").read_bytes()
    assert writing.result() == 600 and link.is_symlink() and pipe.is_fifo()


def test_a_file_of_no_bytes_is_an_error(shop_bundle, tmp_path):
    (tmp_path / "in.csv").touch()
    with pytest.raises(UserError, match=r"in\.csv is empty"):
        predict(shop_bundle, tmp_path / "in.csv", tmp_path / "p.csv")
    assert not (tmp_path / "p.csv").exists()


def test_a_rows_own_value_comes_first_however_it_is_spelled(model, rows):
    scorer = load(model)
    expected = scorer.predict([rows[0] | {"price": 99}])
    assert scorer.predict([{"Price": 99}], rows[0]) == pytest.approx(expected, abs=1e-7)


def test_nested_records_read_as_their_dotted_columns(tmp_path):
    columns = {"user.age": "number", "user.home.city": "category", "seen.item": "list"}
    reader = RowReader(Schema.of(shop_config(tmp_path, columns).data), {})
    nested = [
        {"User": {"Age": 3, "home": {"city": "Oslo"}}, "seen": [{"item": 1}, {"ITEM": 2, "x": 0}]},
        {"user": {"home": None}, "seen": []},
    ]
    assert ScoringRequest.of_rows(reader, nested).own == {
        "user.age": [3, None],
        "user.home.city": ["Oslo", None],
        "seen.item": [[1, 2], []],
    }
    frame = pl.DataFrame([{"user": {"age": 3, "home": {"city": "Oslo"}}, "seen": [{"item": 1}]}])
    assert ScoringRequest.of_rows(reader, frame).own["seen.item"].to_pylist() == [[1]]


def test_several_tasks_have_a_column_and_metrics_each(feed_run, feed_bundle, tmp_path):
    source = write_parquet(tmp_path / "rows.parquet", feed_rows(300, seed=1))
    frame = pl.read_parquet(source).filter(pl.col("item") < 39)
    ours, theirs = (predict(model, frame) for model in (feed_bundle, feed_run))
    each = ["click_probability", "buy_probability", "seconds_estimate"]
    assert ours.columns == ["probability", *each]
    assert ours.to_numpy() == pytest.approx(theirs.to_numpy(), rel=1e-5, abs=1e-5)
    tasks = evaluate(feed_bundle, frame)["tasks"]
    assert list(tasks) == ["click", "buy", "seconds"]
    error = np.abs(ours["seconds_estimate"] - frame["seconds"]).mean()
    assert tasks["seconds"]["mae"] == pytest.approx(error, rel=1e-5)


def test_down_sampling_is_corrected(shop_bundle, holdout):
    assert evaluate(shop_bundle, holdout)["calibration"] == pytest.approx(1, abs=0.15)


def test_kept_text_stays_text_and_can_be_read_back(shop_bundle, rows, tmp_path):
    notes = ["=1+1", "@x", "-a", "\t+b()", "'=quoted", "'plain", "-5", "007", 'a,"b"\nc', "é", ""]
    source = write_csv(tmp_path / "in.csv", (rows[0] | {"note": note} for note in notes))
    for name in ("p.csv", "p.parquet"):
        predict(shop_bundle, source, tmp_path / name, keep="note")
    assert pl.read_parquet(tmp_path / "p.parquet")["note"].fill_null("").to_list() == notes
    written = [row["note"] for row in read_csv(tmp_path / "p.csv")]
    assert written == ["'" + note for note in notes[:5]] + notes[5:]
    assert [re.sub(r"^'('*\s*[-=+@])", r"\1", note) for note in written] == notes


def test_a_file_of_no_rows_gives_a_header(model, holdout, tmp_path):
    (tmp_path / "in.csv").write_text(holdout.read_text().partition("\n")[0] + "\n")
    assert predict(model, tmp_path / "in.csv", tmp_path / "p.tsv", keep=["user"]) == 0
    assert (tmp_path / "p.tsv").read_text().split() == ["user", "probability"]
    assert "no rows" in evaluate(model, tmp_path / "in.csv")["message"]


def test_predict_loses_nothing(shop_bundle, rows, tmp_path):
    source = write_csv(tmp_path / "in.csv", [rows[0] | {"probability": 1}])
    bad = write_csv(tmp_path / "bad.csv", [rows[0] | {"price": "cheap"}])
    (tmp_path / "link.csv").symlink_to(source)
    before = source.read_bytes()
    for arguments, message in (
        ((source, source), "is an input"),
        ((tmp_path / "link.csv", source), "is an input"),
        ((tmp_path, source), "is an input"),
        ((bad, source), "line 2, column 'price'"),
        ((source, tmp_path / "p.csv", ["probability"]), "cannot copy 'probability'"),
        ((source, tmp_path / "p.csv", ["nope"]), "no column 'nope'"),
        ((source, tmp_path / "p.xlsx"), "name a .csv"),
    ):
        with pytest.raises(UserError, match=message):
            predict(shop_bundle, *arguments)
    assert source.read_bytes() == before
    assert len(list(tmp_path.iterdir())) == 3


def test_a_folder_that_is_no_model_is_named(tmp_path):
    with pytest.raises(UserError, match="neither a run folder nor a bundle"):
        load(tmp_path)


def test_format_version_1_scores_as_it_did_and_needs_no_torch(sample_bundle):
    script = """
import json, sys
sys.modules.update(torch=None, onnx=None, psutil=None)  # importing them now fails
import xcrossnet_rec
xcrossnet_rec.serve
rows = json.load(open(sys.argv[1] + "/example.json"))["rows"]
print(xcrossnet_rec.load(sys.argv[1]).predict([*rows, dict.fromkeys(rows[0])]).tolist())
"""
    printed = subprocess.check_output([sys.executable, "-c", script, sample_bundle])
    assert json.loads(printed) == pytest.approx([0.26105630, 0.28078392], abs=1e-6)
