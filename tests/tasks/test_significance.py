import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from xcrossnet_rec.experiments.ranking import verdict
from xcrossnet_rec.tasks import significance
from xcrossnet_rec.tasks.binary import BinaryTask
from xcrossnet_rec.tasks.held_out import HeldOut
from xcrossnet_rec.tasks.metric import Metric
from xcrossnet_rec.tasks.number import NumberTask

CLICK, TIME = BinaryTask(name="click", top_k=(2,)), NumberTask(name="time")


def scored(seed, rows, digits=9):
    random = np.random.default_rng(seed)
    positive = np.arange(rows) % 3 == 0
    shared = random.normal(size=rows) + positive
    logits = shared + random.normal(size=(2, rows)) * [[0.5], [0.8]]
    return positive, *(1 / (1 + np.exp(-logits))).round(digits)


def held_out(labels, scores, weights=None, groups=None, task=CLICK):
    weights = np.ones(len(labels)) if weights is None else weights
    return HeldOut((task,), np.c_[labels].astype(float), np.c_[scores], weights, groups)


def paired(metric, ours, theirs):
    influences = (side.influence(0, metric) for side in (ours, theirs))
    within = Metric(ours.tasks[0], metric).is_grouped
    return significance.paired(*influences, ours.judged(0).groups, within)


@settings(max_examples=30)
@given(st.integers(0, 1000), st.integers(12, 90), st.sampled_from([1, 9]))
def test_auc_over_single_rows_has_delongs_variance(seed, rows, digits):
    positive, *scores = scored(seed, rows, digits)  # one digit makes many ties
    first, second = ((np.sign(s[positive, None] - s[~positive]) + 1) / 2 for s in scores)
    gaps = first - second
    variance = gaps.mean(1).var() / gaps.shape[0] + gaps.mean(0).var() / gaps.shape[1]

    test = paired("auc", *(held_out(positive, one) for one in scores))
    assert test.difference == pytest.approx(gaps.mean(), abs=1e-12)
    assert test.error**2 == pytest.approx(variance * rows / (rows - 1), abs=1e-12)


@pytest.mark.parametrize("task", [CLICK, TIME], ids=["binary", "number"])
def test_every_metrics_error_agrees_with_leaving_out_each_group(task):
    random, groups = np.random.default_rng(1), np.arange(480) // 8
    positive, *scores = scored(0, 480, digits=2)
    scores[1] *= random.uniform(0.3, 1, 60)[groups]  # errors that a group's rows share
    labels = positive if task is CLICK else positive * random.exponential(size=480).round(1)
    weights = random.uniform(0.2, 3, 480)
    sides = [held_out(labels, one, weights, groups, task) for one in scores]
    left_out = [[side.take(groups != g).metrics() for side in sides] for g in range(60)]
    ours, theirs = (side.metrics() for side in sides)
    for metric in task.signs(grouped=True):
        jackknife = np.std([a[metric] - b[metric] for a, b in left_out]) * np.sqrt(59)
        test = paired(metric, *sides)
        assert test.difference == pytest.approx(ours[metric] - theirs[metric], abs=1e-12), metric
        assert test.error == pytest.approx(jackknife, rel=0.05), metric


def test_paired_logloss_agrees_with_scipy():
    positive, *scores = scored(2, 5000)
    expected = stats.ttest_rel(*(-np.log(np.where(positive, one, 1 - one)) for one in scores))
    test = paired("logloss", *(held_out(positive, one) for one in scores))
    assert test.difference / test.error == pytest.approx(expected.statistic)


def test_across_seeds_is_welchs_test():
    first, second = [0.761, 0.764, 0.759, 0.763], [0.758, 0.7571, 0.7589]
    expected = stats.ttest_ind(first, second, equal_var=False).pvalue
    assert significance.across_seeds(first, second) == pytest.approx(expected, rel=1e-9)
    assert significance.across_seeds(first, [0.7]) is None
    assert significance.across_seeds([0.7, 0.7], [0.7, 0.7]) == 1


def test_equal_scores_do_not_differ_and_one_class_is_not_tested():
    positive, first, _ = scored(0, 30)
    assert paired("auc", *[held_out(positive, first)] * 2).p == 1
    assert paired("auc", *[held_out(np.zeros(30), first)] * 2) is None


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
