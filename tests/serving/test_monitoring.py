"""`/metrics` compares what is served with training."""

import json
import random
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from scipy.stats import ks_2samp

from tests.serving.feed import ITEMS, context, feed_rows
from tests.serving.running import in_process, running_server, wait_until
from tests.serving.test_server import INFER, TENSORS
from xcrossnet_rec import export_bundle, load
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.profile import Distribution, Measured
from xcrossnet_rec.serving import drift, drift_report
from xcrossnet_rec.serving.sampling import RequestSample

ROWS = list(feed_rows(200, seed=5))
ALERTS = Path(__file__).parents[2] / "examples/alerts.yaml"


@pytest.fixture
def server(feed_bundle):
    with in_process(feed_bundle) as running:
        yield running


def test_rows_like_trainings_show_no_drift_and_every_score_is_counted(server, feed_bundle):
    server.post("predict", rows=ROWS)
    drifts = server.gauges("column_drift")
    assert drifts.keys() == {"price", "age", "tags", "cover", "watched", "ages"}
    assert max(drifts.values()) < 0.25
    assert max(server.gauges("column_out_of_range_ratio").values()) < 0.1
    scores = load(feed_bundle).predict(ROWS)
    assert server.gauges("prediction_mean", data="served")["click"] == pytest.approx(scores.mean())
    assert server.metric("xcrossnet_score_count", route="/predict") == len(ROWS)
    assert server.metric("xcrossnet_score_sum") == pytest.approx(scores.sum())
    assert server.metric("xcrossnet_score_bucket", le="0.4") == (scores <= 0.4).sum()


def test_another_unit_a_lost_column_and_respelt_ids_each_show_in_their_own_column(
    server, feed_bundle
):
    def spoilt(row):
        return row | {"age": row["age"] / 1000, "tab": None, "user": row["user"].upper()}

    server.post("predict", rows=(spoilt_rows := list(map(spoilt, ROWS))))
    drifts = server.gauges("column_drift")
    assert drifts.pop("age") == pytest.approx(1)
    assert max(drifts.values()) < 0.25
    assert server.gauges("column_out_of_range_ratio")["age"] == pytest.approx(1)
    for name, column, served, trained in (
        ("mean", "age", 0.035, 34),
        ("missing_ratio", "tab", 1, 0),
        ("unknown_ratio", "user", 1, 0),
    ):
        found = [server.gauges(f"column_{name}", data=x)[column] for x in ("served", "training")]
        assert found == pytest.approx([served, trained], rel=0.1)
    trained = Bundle(feed_bundle).trained("task", "click")
    shares = (load(feed_bundle).predict(spoilt_rows)[:, None] <= trained.quantiles).mean(axis=0)
    gap = np.abs(shares - trained.shares).max()
    assert server.gauges("prediction_drift")["click"] == pytest.approx(gap, abs=0.011)


def test_of_a_page_the_returned_items_count_with_their_stored_values(server):
    ranked = server.post("rank", context=context(1), candidates=list(range(30)), top_k=2).json()
    page = server.post("recommend", context=context(2), top_k=2).json()
    prices = [ITEMS[int(one["item"])]["price"] for one in (*ranked["ranked"], *page["items"])]
    mean = server.gauges("column_mean", data="served")["price"]
    assert mean == pytest.approx(np.expm1(np.log1p(prices).mean()), rel=1e-3)
    assert "position" not in server.gauges("column_missing_ratio")
    assert [server.metric("xcrossnet_score_count", route=x) for x in ("/rank", "/recommend")] == [
        2,
        2,
    ]


def test_an_odd_cell_that_the_model_ignores_costs_no_answer_and_no_sample(server):
    nested = json.loads("[" * 150 + "]" * 150)
    server.post("predict", rows=[ROWS[0] | {"notes": nested, "serial": 10**40}])
    server.post("predict", rows=[])
    assert server.gauges("column_mean", data="served")["age"] == pytest.approx(ROWS[0]["age"])


def test_tensors_count_too(shop_bundle):
    with in_process(shop_bundle) as server:
        assert server.client.post(INFER, json={"inputs": TENSORS}).status_code == 200
        missing = server.gauges("column_missing_ratio", data="served")
    assert {name for name in missing if missing[name]} == {"age", "age_id", "tags"}


def test_the_past_fades(server, monkeypatch):
    clock = SimpleNamespace(**vars(time))
    for module in (drift, drift_report):
        monkeypatch.setattr(module, "time", clock)
    server.post("predict", rows=[row | {"age": None} for row in ROWS])
    assert server.gauges("column_missing_ratio", data="served")["age"] == 1
    clock.time = lambda: time.time() + 2 * drift_report.HALF_LIFE
    assert server.metric("xcrossnet_sampled_requests") == pytest.approx(0.25, abs=0.05)
    server.post("predict", rows=ROWS)
    missing = server.gauges("column_missing_ratio", data="served")["age"]
    assert missing == pytest.approx(0.2, abs=0.04)


def test_a_new_bundle_brings_its_own_columns_and_an_old_one_has_no_drift(
    feed_bundle, sample_bundle, tmp_path
):
    (link := tmp_path / "bundle").symlink_to(feed_bundle)
    with in_process(link) as server:
        server.post("predict", rows=ROWS)
        assert server.gauges("column_drift")
        server.post("predict", rows=ROWS)  # which the next bundle cannot read
        (other := tmp_path / "other").symlink_to(sample_bundle)
        other.replace(link)
        wait_until(lambda: server.metric("xcrossnet_reloads_total", outcome="taken"))
        server.post("predict", rows=Bundle(sample_bundle).example)
        columns = server.gauges("column_missing_ratio", data="served")
        assert columns.keys() == set(load(sample_bundle).columns)
        assert not server.gauges("column_drift")
        assert server.metric("xcrossnet_score_count") == 2 * len(ROWS) + 1


def test_the_workers_add_up_and_the_alert_rules_name_metrics_that_exist(feed_bundle):
    with running_server(feed_bundle, "--workers=2") as server:
        for at in range(40):
            rows = ROWS[5 * at : 5 * at + 5]
            server.post("predict", rows=[x | {"age": None} if at % 4 else x for x in rows])
        counts = []
        server.client.headers["Connection"] = "close"

        def has_all():
            counts.append(server.metric("xcrossnet_score_count"))
            missing = server.gauges("column_missing_ratio", data="served").get("age")
            is_whole = server.metric("xcrossnet_sampled_requests") > 25
            return is_whole and counts[-1] == 200 and missing == pytest.approx(0.75, abs=0.03)

        wait_until(has_all)
        assert counts == sorted(counts)
        shown = set(re.findall(r"xcrossnet_\w+", server.client.get("/metrics").text))
        assert "Traceback" not in server.log()
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    assert {x for one in group["rules"] for x in re.findall(r"xcrossnet_\w+", one["expr"])} <= shown


def test_a_sample_is_bounded_and_stands_for_all_the_rows(feed_bundle, monkeypatch):
    monkeypatch.setattr("xcrossnet_rec.serving.sampling.random", random.Random(0))
    sample = RequestSample()
    for at in range(2000):  # the later half lack an age, and have three times the rows
        late = at >= 1000
        row = ROWS[0] | {"age": None if late else 30}
        sample.offer("predict", None, 60 if late else 20, lambda _, row=row: row)
    sample.offer("predict", {"tab": "x" * 300_000}, 1, lambda _: ROWS[0])
    ((rows, weights),) = sample.parsed(Bundle(feed_bundle))
    assert rows.size < 2000
    assert weights.sum() == pytest.approx(80_000, rel=0.15)
    assert np.average(np.isnan(rows.columns["age"]), weights=weights) == pytest.approx(
        0.75, abs=0.1
    )


@pytest.mark.parametrize("zeros", [0, 0.6])
@pytest.mark.parametrize("factor", [1, 1.5, 1000, -1])
def test_drift_is_the_kolmogorov_smirnov_distance(zeros, factor):
    random = np.random.default_rng(0)
    trained, served = (
        random.lognormal(size=3000) * (random.random(3000) > zeros) * x for x in (1, factor)
    )
    quantiles = np.quantile(trained, np.linspace(0, 1, 21)).tolist()

    def summed_up(values):
        tally = Measured(np.isnan(values), None, values, True).tally(quantiles, np.ones(3000))
        return Distribution.of(tally, quantiles, is_logarithmic=True)

    exact = ks_2samp(trained, served).statistic
    assert exact - 0.05 <= summed_up(served).distance(summed_up(trained)) <= exact + 1e-9


def test_the_profile_holds_no_id_and_needs_no_cache(feed_run, feed_bundle, tmp_path):
    text = (feed_bundle / "profile.json").read_text()
    assert not re.search(r'"[ub]\d+"', text)
    assert json.loads(text)["typical"]["vector/cover"] == []
    run = shutil.copytree(feed_run, tmp_path / "run")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("xcrossnet_rec.export.profiling._validation_rows", lambda _: [])
        other = Bundle(export_bundle(run, tmp_path / "bundle").path)
    assert (json.loads(text)["rows"], other.profile.rows) == (80, 800)
