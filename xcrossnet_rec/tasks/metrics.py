"""The metrics of one binary label, for rows in memory."""

import numpy as np
from numpy.typing import ArrayLike

from xcrossnet_rec.tasks.base import Metrics
from xcrossnet_rec.tasks.binary import BinaryTask
from xcrossnet_rec.tasks.collector import measure


def score(
    labels: ArrayLike,
    probabilities: ArrayLike,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Metrics:
    """Each argument is `[B]`. Integer `groups` add the metrics within groups."""
    targets, predictions = (np.asarray(values)[:, None] for values in (labels, probabilities))
    return measure([BinaryTask(name="label")], targets, predictions, weights, groups)
