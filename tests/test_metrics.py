import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from xcrossnet_rec import UserError
from xcrossnet_rec.tasks import metrics
from xcrossnet_rec.tasks.metrics import Scores, score, summarise


def sample(seed, rows=600, decimals=2):
    """Labels, probabilities with ties and both ends, weights with zeros, and 64-bit groups."""
    random = np.random.default_rng(seed)
    probabilities = random.random(rows).round(decimals)
    probabilities[:4] = 0, 1, 0, 1
    labels = (random.random(rows) < 0.1 + probabilities / 2).astype(np.float32)
    labels[:4] = 0, 0, 1, 1
    weights = random.exponential(size=rows) * (random.random(rows) > 0.1)
    return labels, probabilities, weights, -(2**62) + random.zipf(1.5, rows) % 1000


@pytest.mark.parametrize("decimals", [0, 2, 15])
@pytest.mark.parametrize("weighted", [False, True])
def test_metrics_equal_scikit_learns(decimals, weighted):
    labels, probabilities, weights, _ = sample(decimals, decimals=decimals)
    weights = weights if weighted else None
    rate = np.average(labels.astype(float), weights=weights)
    logloss = log_loss(labels, probabilities, sample_weight=weights)
    constant = log_loss(labels, np.full(600, rate), sample_weight=weights)
    expected = {
        "auc": roc_auc_score(labels, probabilities, sample_weight=weights),
        "logloss": logloss,
        "normalised_entropy": logloss / constant,
        "calibration": np.average(probabilities, weights=weights) / rate,
        "positive_rate": rate,
        "rows": 600,
    }
    assert score(labels, probabilities, weights) == pytest.approx(expected, abs=1e-9)


def test_grouped_auc_is_the_weighted_mean_over_groups_with_both_classes():
    labels, probabilities, weights, groups = sample(1)
    aucs, sizes = [], []
    for group in np.unique(groups):
        rows = (groups == group) & (weights > 0)
        if len(set(labels[rows])) == 2:
            aucs.append(
                roc_auc_score(labels[rows], probabilities[rows], sample_weight=weights[rows])
            )
            sizes.append(weights[rows].sum())
    assert 3 < len(aucs) < len(set(groups))
    found = score(labels, probabilities, weights, groups)["group_auc"]
    assert found == pytest.approx(np.average(aucs, weights=sizes), abs=1e-9)


@pytest.mark.parametrize("held", [3, 40, 10_000])
@pytest.mark.parametrize("decimals", [0, 2, 15])
def test_ranks_spills_merge_to_the_result_in_memory(tmp_path, monkeypatch, held, decimals):
    monkeypatch.setattr(metrics, "ROWS_IN_MEMORY", held)
    columns = sample(held, rows=300, decimals=decimals)
    folders = [tmp_path / str(rank) for rank in range(4)]  # the last rank has no rows
    ranks = [Scores(folder) for folder in folders]
    for batch, rows in enumerate(np.split(np.arange(300), [0, 7, 50, 51, 90, 140, 200, 260])):
        ranks[batch % 3].add(*(column[rows] for column in columns))
    for rank in ranks:
        rank.close()
    assert summarise(folders) == pytest.approx(score(*columns), abs=1e-12)


def test_a_reused_folder_holds_only_the_new_rows(tmp_path):
    for seed in (1, 2):
        scores = Scores(tmp_path)
        scores.add(*sample(seed))
        with pytest.raises(UserError):
            summarise([tmp_path])  # not closed yet
        assert scores.summary() == pytest.approx(score(*sample(seed)))


@pytest.mark.parametrize(("label", "word"), [(0, "negative"), (1, "positive")])
def test_one_class_gives_a_message(label, word):
    found = score([label] * 3, [0.5] * 3)
    assert found["auc"] is found["normalised_entropy"] is None
    assert found["logloss"] == pytest.approx(np.log(2))
    assert f"all 3 rows are {word}" in found["message"]


def test_undefined_metrics_say_why():
    assert "no rows" in score([], [])["message"]
    assert "no rows" in Scores().summary()["message"]
    found = score([0, 1], [0.2, 0.7], groups=[1, 2])
    assert (found["auc"], found["group_auc"]) == (1, None)
    assert "no group holds both" in found["message"]


def test_a_diverged_model_is_named():
    with pytest.raises(UserError, match="diverged"):
        score([0, 1], [0.5, np.nan])
