"""Whether two candidates differ by more than chance: over seeds, and over the rows they scored.

Seeds say how much training varies on these rows, and the paired tests how much the result would
vary on other rows. A difference is believed only if it survives both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Floats = NDArray[np.float64]

LEVEL = 0.05
_EPSILON = np.finfo(np.float64).eps  # as in the reported logloss


@dataclass(frozen=True)
class PairedTest:
    difference: float
    error: float  # the difference's standard error

    @property
    def p(self) -> float:
        """Two-sided."""
        if self.error == 0:
            return float(self.difference == 0)
        return float(2 * stats.norm.sf(abs(self.difference) / self.error))

    @property
    def interval(self) -> tuple[float, float]:
        margin = float(stats.norm.isf(LEVEL / 2)) * self.error
        return self.difference - margin, self.difference + margin


def across_seeds(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Welch's two-sided p. None unless each side has two seeds."""
    if min(len(first), len(second)) < 2:
        return None
    if stdev(first) == stdev(second) == 0:
        return float(first[0] == second[0])
    sides = [value for side in (first, second) for value in (fmean(side), stdev(side), len(side))]
    return float(stats.ttest_ind_from_stats(*sides, equal_var=False).pvalue)


def placements(positive: NDArray[np.bool_], scores: Floats, weights: Floats) -> Floats:
    """For each row, the share of the other class that it is rightly ordered with. Ties count half.

    Their mean within either class is the AUC. So the mean of several seeds' placements stands for
    the mean of their AUCs, and not for the AUC of an ensemble.
    """
    _, rank = np.unique(scores, return_inverse=True)
    negatives, positives = (np.bincount(rank, weights * side) for side in (~positive, positive))
    below = (negatives.cumsum() - negatives / 2) / negatives.sum()
    above = 1 - (positives.cumsum() - positives / 2) / positives.sum()
    return np.where(positive, below[rank], above[rank])


def losses(positive: NDArray[np.bool_], scores: Floats) -> Floats:
    """Each row's logloss."""
    return -np.log(np.where(positive, scores, 1 - scores).clip(_EPSILON, 1 - _EPSILON))


def delong(positive: NDArray[np.bool_], gaps: Floats, weights: Floats) -> PairedTest | None:
    """DeLong's test, from the `gaps` between two placements. None without two rows a class."""
    clicks, others = (paired_mean(gaps[side], weights[side]) for side in (positive, ~positive))
    if clicks is None or others is None:
        return None
    return PairedTest(clicks.difference, float(np.hypot(clicks.error, others.error)))


def paired_mean(gaps: Floats, weights: Floats) -> PairedTest | None:
    """The test that the weighted mean of per-row `gaps` is zero. None without two rows."""
    if (rows := np.count_nonzero(weights)) < 2:
        return None
    shares = weights / weights.sum()
    mean = shares @ gaps
    variance = np.square(shares * (gaps - mean)).sum() * rows / (rows - 1)
    return PairedTest(float(mean), float(np.sqrt(variance)))


def holm(values: Sequence[float]) -> list[float]:
    """p-values raised so that the chance of any false finding among them stays at the level."""
    adjusted, floor = [0.0] * len(values), 0.0
    for place, index in enumerate(np.argsort(values)):
        adjusted[index] = floor = max(floor, min(1.0, values[index] * (len(values) - place)))
    return adjusted
