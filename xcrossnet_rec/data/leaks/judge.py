"""How well a column predicts a label by itself."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Keys = NDArray[np.int64]
"""`[B]` small integers, equal where the rows' values are alike."""

GIVEN_AWAY = 0.95  # AUC
_FEWEST_ROWS, _FEWEST_RARER = 200, 10  # in all, and of the rarer class


def as_events(targets: NDArray[np.float32]) -> NDArray[np.float32]:
    """Whether each label is above the usual one, so that an amount is judged as a click is."""
    known = targets[~np.isnan(targets)]
    middle = np.median(known) if len(known) else 0
    above = targets > middle if (known > middle).any() else targets >= middle
    return np.where(np.isnan(targets), np.nan, above).astype(np.float32)


class Judge:
    """Each half of the rows is scored by the other half's click rates, so ids do not overfit."""

    def __init__(self, targets: NDArray[np.float32], most: int) -> None:
        """It looks at up to `most` rows of each class."""
        events, random = as_events(targets), np.random.default_rng(0)
        classes = [random.permutation(np.flatnonzero(events == x))[:most] for x in (0, 1)]
        self.rows, self.rarer = np.concatenate(classes), min(map(len, classes))
        self._clicks = events[self.rows] == 1
        self._half_and_class = 2 * (np.arange(len(self.rows)) % 2) + self._clicks

    def keys(self, column: NDArray[Any]) -> Keys:
        """Floats are amounts, and anything else is a category."""
        values = column[self.rows]
        distinct, keys = np.unique(values, return_inverse=True)
        if values.dtype.kind != "f" or len(distinct) <= 20:
            return keys
        # Buckets hold equal shares of each class, so that a rare class has some to itself.
        known = [values[one & np.isfinite(values)] for one in (self._clicks, ~self._clicks)]
        edges = np.unique([np.quantile(one, np.linspace(0, 1, 10)) for one in known if len(one)])
        places = np.searchsorted(edges, distinct) + np.searchsorted(edges, distinct, "right")
        return np.unique(np.where(np.isnan(distinct), -1, places), return_inverse=True)[1][keys]

    def auc(self, keys: Keys) -> float:
        if len(self.rows) < _FEWEST_ROWS or self.rarer < _FEWEST_RARER:
            return 0.5
        counts = np.bincount(4 * keys + self._half_and_class, minlength=4 * keys.max() + 4)
        counts = counts.reshape(-1, 2, 2)  # [key, half, class]
        other = counts[:, ::-1]
        rates = (other[..., 1] + self._clicks.mean()) / (other[..., 0] + other[..., 1] + 1)
        ranks = np.unique(rates.ravel(), return_inverse=True)[1]
        no, yes = (np.bincount(ranks, counts[..., label].ravel()) for label in (0, 1))
        return float(yes @ (np.cumsum(no) - no / 2) / (yes.sum() * no.sum()))
