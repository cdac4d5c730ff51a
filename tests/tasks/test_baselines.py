"""Popularity stands beside every ranking metric, and comes from the training rows alone."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import xcrossnet_rec as xc
from tests.formats.test_projects import open_project
from xcrossnet_rec.data.row_parser import Schema
from xcrossnet_rec.display import print_sections
from xcrossnet_rec.tasks.collector import with_popularity
from xcrossnet_rec.tasks.held_out import HeldOut
from xcrossnet_rec.tasks.metric import flat
from xcrossnet_rec.tasks.metric_tables import TrainingSummary


def log(path, seed, rows=600):
    """Many items are too rare for a table row, and some come up in one file only."""
    random = np.random.default_rng(seed)
    items = random.zipf(1.3, rows) % 200
    clicks = (random.random(rows) < 0.3 + 0.4 * (items % 2)).astype(int)
    columns = {"user_id": random.integers(40, size=rows), "video_id": items, "click": clicks}
    frame = pd.DataFrame(columns | {"gain": random.integers(-3, 9, rows), "tab": items % 3})
    frame.to_csv(path, index=False)
    return frame


def config(folder, **data):
    files = {split: folder / f"{split}.csv" for split in ("train", "valid", "test")}
    columns = {"user_id": "category", "video_id": {"kind": "category", "hash_size": 7}}
    keys = {"labels": {"click": "binary", "gain": "number"}, "group": "user_id", "columns": columns}
    return {
        "data": files | keys | {"cache": folder / "cache", "chunk_mb": 0.002} | data,
        "model": {"name": "lr"},
        "train": {"epochs": 1},
    }


def assert_popularity(found, training, rows):
    labels, tasks = ["click", "gain"], xc.load_config(config(Path())).data.tasks
    by_item, mean = training.groupby("video_id")[labels], training[labels].mean()
    totals, counts = (x.reindex(rows.video_id).fillna(0) for x in (by_item.sum(), by_item.count()))
    each = {"popularity": totals, "item_mean": (totals + 10 * mean) / (counts + 10)}
    for name, scores in each.items():
        scored = HeldOut(tasks, rows[labels], scores / 1e5 + 0.5, np.ones(len(rows)), rows.user_id)
        expected = scored.metrics()["tasks"]
        for task, count in (("click", 5), ("gain", 2)):
            own = found["tasks"][task]["baselines"][name]
            assert len(own) == count
            assert own == pytest.approx({key: expected[task][key] for key in own})


@pytest.fixture
def logs(tmp_path):
    return [log(tmp_path / f"{x}.csv", at) for at, x in enumerate(("train", "valid", "test"))]


def test_a_run_its_bundle_and_its_child_show_popularity(tmp_path, logs, capsys):
    (train, valid, test), run, bundle = logs, tmp_path / "run", tmp_path / "bundle"
    metrics = xc.train(config(tmp_path), run, quiet=True)
    assert_popularity(metrics["valid"], train, valid)
    assert_popularity(metrics["test"], train, test)
    xc.export_bundle(run, bundle)
    for model in (run, bundle):
        found = xc.evaluate(model, tmp_path / "test.csv", by=["tab"])
        assert_popularity(found, train, test)
        assert_popularity(found["slices"]["tab"][1], train, test[test.tab == 1])

    print_sections(metrics.sections())
    mrr = metrics["test"]["baselines"]["popularity"]["mrr"]
    for shown in (capsys.readouterr().out, xc.report(run).read_text()):
        assert all(x in shown for x in ("random order", "groups that count", f"{mrr:.4f}"))
    assert flat(metrics["test"])["baselines.popularity.mrr"] == mrr

    later = log(tmp_path / "later.csv", 5)
    child = config(tmp_path, train=tmp_path / "later.csv")
    prepared = xc.prepare(child, {"train.init_from": str(run)})
    scored = prepared.splits["valid"].popularity
    beside = with_popularity(metrics["valid"], prepared.layout.tasks, scored)
    assert_popularity(beside, pd.concat([train, later]), valid)


def test_the_item_need_not_be_a_feature(tmp_path, logs):
    own = config(tmp_path, item="video_id", columns={"tab": "category"})
    metrics = xc.train(own, tmp_path / "run", {"model.name": "gbdt"}, quiet=True)
    for found in (metrics["test"], xc.evaluate(tmp_path / "run", tmp_path / "test.csv")):
        assert_popularity(found, logs[0], logs[2])
    unnamed = xc.evaluate(tmp_path / "run", logs[2].drop(columns="video_id"))
    assert list(unnamed["baselines"]) == ["random"]
    with pytest.raises(xc.UserError, match="'vidoe'"):
        xc.prepare(own, {"data.item": "vidoe"})


def test_the_item_is_worked_out(tmp_path, logs):
    def item(*names, **columns):
        data = {"group": "uid", "columns": dict.fromkeys(names, "category") | columns}
        return Schema.of(xc.load_config({"data": data}).data).item

    assert item("uid", "city", "MovieID") == "MovieID"
    assert item("uid", "x", seen={"kind": "sequence", "target": "x"}) == "x"
    assert item("ad_id", "sku", seen={"kind": "sequence", "target": "sku"}) == "sku"
    assert item("uid", "city", item="number") is None
    assert xc.init(tmp_path / "train.csv", label="click").config.data.item == "video_id"


def test_an_earlier_releases_metrics_are_shown_and_never_competed_with(tmp_path, monkeypatch):
    overrides = open_project("project-v2", tmp_path, monkeypatch)["runs"]["unfinished"]
    stored = TrainingSummary(json.loads(Path("runs/blend/metrics.json").read_text()))._repr_html_()
    assert "NDCG@10" in stored and "An earlier release stored these" in stored

    settings = Path("runs/unfinished/config.yaml")
    settings.write_text(settings.read_text().replace("monitor: auc", "monitor: mrr"))
    metrics = xc.train("config.yaml", "runs/unfinished", overrides | {"train.monitor": "mrr"})
    assert "groups" in metrics["history"][0]["valid"]
    assert metrics["valid"]["mrr"] == max(x["valid"]["mrr"] for x in metrics["history"])


def test_an_earlier_releases_search_by_mrr_takes_no_more_trials(tmp_path, monkeypatch):
    open_project("project-v2", tmp_path, monkeypatch)
    stored = Path("search/search.json")
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"metric": "mrr"}))
    with pytest.raises(xc.UserError, match="MRR counted groups that no order can change"):
        xc.tune("config.yaml", "search", ["tune.metric=mrr", "tune.trials=3"])
