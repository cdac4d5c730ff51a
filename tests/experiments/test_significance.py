import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import log_loss, roc_auc_score

from xcrossnet_rec.experiments import significance
from xcrossnet_rec.experiments.ranking import verdict


def scored(seed, rows, digits=9):
    random = np.random.default_rng(seed)
    positive = np.arange(rows) % 3 == 0
    shared = random.normal(size=rows) + positive
    logits = shared + random.normal(size=(2, rows)) * [[0.5], [0.8]]
    return positive, *(1 / (1 + np.exp(-logits))).round(digits)


def delong(positive, first, second, weights):
    ours, theirs = (significance.placements(positive, one, weights) for one in (first, second))
    return significance.delong(positive, ours - theirs, weights)


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(12, 90), st.sampled_from([1, 9]))
def test_delong_equals_its_definition_over_all_pairs(seed, rows, digits):
    positive, *scores = scored(seed, rows, digits)  # one digit makes many ties
    wins = np.array([(np.sign(s[positive, None] - s[~positive]) + 1) / 2 for s in scores])
    covariance = np.cov(wins.mean(2)) / wins.shape[1] + np.cov(wins.mean(1)) / wins.shape[2]
    error = np.sqrt(np.array([1, -1]) @ covariance @ [1, -1])
    difference = roc_auc_score(positive, scores[0]) - roc_auc_score(positive, scores[1])

    test = delong(positive, *scores, np.ones(rows))
    assert test.difference == pytest.approx(difference, abs=1e-12)
    assert test.error == pytest.approx(error, abs=1e-12)
    assert test.p == pytest.approx(2 * stats.norm.sf(abs(difference) / error), abs=1e-9)


def test_weighted_delong_agrees_with_a_bootstrap():
    positive, first, second = scored(0, 400)
    random = np.random.default_rng(1)
    weights = random.uniform(0.2, 3, 400)
    gaps = (np.sign(first[positive, None] - first[~positive]) / 2) - (
        np.sign(second[positive, None] - second[~positive]) / 2
    )
    clicks, others = (
        weights[side] * random.multinomial(side.sum(), np.ones(side.sum()) / side.sum(), 4000)
        for side in (positive, ~positive)
    )
    resampled = ((clicks @ gaps) * others).sum(1) / clicks.sum(1) / others.sum(1)

    test = delong(positive, first, second, weights)
    aucs = [roc_auc_score(positive, one, sample_weight=weights) for one in (first, second)]
    assert test.difference == pytest.approx(aucs[0] - aucs[1], abs=1e-12)
    assert test.error == pytest.approx(resampled.std(), rel=0.05)


def test_paired_logloss_agrees_with_scipy():
    positive, first, second = scored(2, 5000)
    ours, theirs = (significance.losses(positive, one) for one in (first, second))
    test = significance.paired_mean(ours - theirs, np.ones(5000))
    assert test.difference == pytest.approx(log_loss(positive, first) - log_loss(positive, second))
    assert test.difference / test.error == pytest.approx(stats.ttest_rel(ours, theirs).statistic)


def test_across_seeds_is_welchs_test():
    first, second = [0.761, 0.764, 0.759, 0.763], [0.758, 0.7571, 0.7589]
    expected = stats.ttest_ind(first, second, equal_var=False).pvalue
    assert significance.across_seeds(first, second) == pytest.approx(expected, rel=1e-9)
    assert significance.across_seeds(first, [0.7]) is None
    assert significance.across_seeds([0.7, 0.7], [0.7, 0.7]) == 1


def test_equal_scores_do_not_differ_and_one_click_is_too_few():
    positive, first, _ = scored(0, 30)
    assert delong(positive, first, first, np.ones(30)).p == 1
    assert delong(np.arange(30) == 0, first, first, np.ones(30)) is None


def test_holm():
    assert significance.holm([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])


@pytest.mark.parametrize(
    ("seeds", "rows", "higher_is_better", "expected"),
    [
        (0.01, 0.01, True, "better"),
        (0.01, 0.01, False, "worse"),
        (0.01, 0.2, True, "within noise"),
        (0.2, 0.01, True, "within noise"),
        (None, 0.01, True, "better, by one test"),
        (None, None, True, "untested"),
    ],
)
def test_a_difference_must_survive_both_tests(seeds, rows, higher_is_better, expected):
    test = {"difference": 0.01, "p_seeds_adjusted": seeds, "p_rows_adjusted": rows}
    assert verdict(test, higher_is_better) == expected
