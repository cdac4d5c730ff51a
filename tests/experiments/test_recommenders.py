"""`compare`, `tune`, `explain` and the reports, on a recommender."""

import numpy as np
import pytest
from scipy import stats

from tests.purchases import QUICK, purchases
from xcrossnet_rec import UserError, compare, explain, init, report, tune
from xcrossnet_rec.learners.registry import load_run


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    cache = {"data.cache": str(tmp_path_factory.mktemp("cache")), "data.split.test": 0.2}
    return init(purchases(), overrides=cache).config


@pytest.fixture(scope="module")
def compared(config, tmp_path_factory):
    out = tmp_path_factory.mktemp("compared")
    study = {"models": ["sasrec", "popular"], "seeds": 2, "settings": QUICK}
    results = compare(config, out, {"compare": study}, quiet=True)
    return out, results, [out / one["folder"] for one in results["trials"]]


def test_compare_pairs_the_models_by_user(compared):
    _, results, folders = compared
    best, other = results["table"]
    assert (best["name"], other["name"]) == ("sasrec", "popular")
    assert best["baselines"]["test"]["ndcg@10"]["popularity"] == other["ndcg@10"]["mean"]
    test = best["against"]["ndcg@10"]
    assert test["verdict"] == "better"

    users, _ = load_run(folders[0]).ranks("test")
    ranks = np.array([load_run(one).ranks("test")[1] for one in folders])
    gains = (ranks <= 10) / np.log2(1 + ranks)
    gaps = gains[:2].mean(0) - gains[2:].mean(0)
    without = np.array([gaps[users != user].mean() for user in np.unique(users)])
    error = np.sqrt((len(without) - 1) * without.var())  # the jackknife's
    margin = stats.t.isf(0.025, len(without) - 1) * error
    assert test["interval"] == pytest.approx(gaps.mean() + np.array([-margin, margin]), abs=0.004)


def test_the_reports_show_recall_and_segments(compared):
    out, _, folders = compared
    for page in (out / "report.html", report(folders[0]), report(folders[-1])):
        text = page.read_text()
        assert "Recall by the length of the list" in text
        assert "By the item&#39;s earlier events" in text
        assert "covisitation" in text
        assert "ROC" not in text
        assert "xcrossnet explain" not in text


def test_tune_searches_by_the_usual_metric(config, tmp_path):
    search = tune(config, tmp_path, QUICK | {"tune.trials": 2}, quiet=True)
    assert (search["metric"], search["higher_is_better"]) == ("ndcg@10", True)
    assert [one["status"] for one in search["trials"]] == ["finished"] * 2
    assert search["trials"][0]["value"] > 2 * search["trials"][0]["baselines"]["popularity"]


def test_what_makes_no_sense_is_refused_before_any_training(config, compared, tmp_path):
    with pytest.raises(UserError, match="is a recommender"):
        explain(compared[2][0])
    with pytest.raises(UserError, match="no settings to tune"):
        tune(config, tmp_path, ["model.name=popular"])
    with pytest.raises(UserError, match="gbdt scores rows"):
        compare(config, tmp_path, ["compare.models=[sasrec,gbdt]"])
    assert not any(tmp_path.iterdir())
