"""Fields as numbers that trees can split: each value's effect on each task, and its count."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.data.layout import Layout, Rows
from xcrossnet_rec.learners.regression import Regression
from xcrossnet_rec.learners.tabular import bags, field_tables, product
from xcrossnet_rec.tasks.base import Floats

FOLDS = 5
_PRIOR_ROWS = (1.0, 200.0)  # the fewest and most rows' worth by which an effect is shrunk


def fit_effects(
    rows: Rows, layout: Layout, tasks: Sequence[Regression]
) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Fit the fields' tables `[their rows, T + 1]`, and make the features of the shuffled `rows`.

    Those features are cross-fitted: a row's own labels have no part in them.
    """
    weights = np.stack([task.weights / task.weights[task.weights > 0].mean() for task in tasks], 1)
    labels = np.stack([task.labels for task in tasks], axis=1)
    residuals = labels - np.average(labels, axis=0, weights=weights)
    noise = np.average(residuals**2, axis=0, weights=weights)
    divisors, folds = rows.divisors(layout), np.array_split(np.arange(len(rows)), FOLDS)

    tables = []
    pooled = np.empty((len(rows), len(layout.fields), len(tasks) + 1), np.float32)
    for at, bag in enumerate(bags(rows, layout)):
        sums, counts = bag.T @ (weights * residuals), bag.T @ weights
        prior, popularity = _prior_rows(sums, counts, noise), np.log1p(bag.sum(axis=0))[:, None]
        tables.append(np.hstack([sums / (counts + prior), popularity]).astype(np.float32))
        for fold in folds:
            own = bag[fold]
            others = sums - own.T @ (weights * residuals)[fold], counts - own.T @ weights[fold]
            totals = own @ np.hstack([others[0] / (others[1] + prior), popularity])
            pooled[fold, at] = totals if divisors is None else totals / divisors[fold, at]
    return np.concatenate(tables), _beside(rows, pooled)


def features(rows: Rows, layout: Layout, effects: NDArray[np.float32]) -> NDArray[np.float32]:
    """Make `[B, M + N (T + 1)]`. It sums in float64, as a bundle does, so that all splits agree."""
    pairs = zip(bags(rows, layout), field_tables(effects, layout), strict=True)
    pooled = np.stack([product(bag, table) for bag, table in pairs], axis=1)
    divisors = rows.divisors(layout)
    return _beside(rows, (pooled if divisors is None else pooled / divisors).astype(np.float32))


def _beside(rows: Rows, pooled: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.hstack([rows.dense, pooled.reshape(len(rows), pooled.shape[1] * pooled.shape[2])])


def _prior_rows(sums: Floats, counts: Floats, noise: Floats) -> Floats:
    """Estimate the labels' variance over the true effects', `[T]`, by the method of moments."""
    explained = np.divide(sums**2, counts, out=np.zeros_like(sums), where=counts > 0).sum(axis=0)
    spread = (explained - (counts > 0).sum(axis=0) * noise) / counts.sum(axis=0).clip(min=1)
    return np.clip(noise / spread.clip(min=1e-12), *_PRIOR_ROWS)
