"""FTRL-Proximal (McMahan et al., 2013) on sparse rows."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from scipy.sparse import csr_array

from xcrossnet_rec.config import Settings
from xcrossnet_rec.learners.regression import Regression
from xcrossnet_rec.tasks.base import Floats

SparseBatch = tuple[csr_array, Sequence[Regression]]


class FtrlSettings(Settings):
    alpha: PositiveFloat = 0.03
    """The scale of a weight's learning rate, `alpha / (beta + root of its squared gradients)`."""
    beta: PositiveFloat = 1.0
    """Keeps the first steps small."""
    l1: NonNegativeFloat = 0.3
    """A weight stays exactly zero until its gradients add up to this."""
    l2: NonNegativeFloat = 1.0
    """Shrinks the others."""
    passes: PositiveInt = 10
    """The most passes over the rows. They stop earlier when the validation loss stops falling."""
    batch_rows: PositiveInt = 256
    """Rows whose gradients are added into one update. 1 is the paper's algorithm, and slow."""


class Ftrl:
    """The state of `[features, T]` weights."""

    def __init__(self, features: int, starts: Floats, settings: FtrlSettings) -> None:
        self._starts, self._settings = starts, settings
        self._sums = np.zeros((features, len(starts)))  # the paper's z
        self._squares = np.zeros_like(self._sums)  # its n

    def weights(self, at: NDArray[np.integer] | slice = slice(None)) -> Floats:
        settings, sums = self._settings, self._sums[at]
        stiffness = (settings.beta + np.sqrt(self._squares[at])) / settings.alpha + settings.l2
        return (sums.clip(-settings.l1, settings.l1) - sums) / stiffness

    def step(self, inputs: csr_array, tasks: Sequence[Regression]) -> None:
        used, places = np.unique(inputs.indices, return_inverse=True)
        inputs = csr_array((inputs.data, places, inputs.indptr), (inputs.shape[0], len(used)))
        weights, squares = self.weights(used), self._squares[used]
        raw = inputs @ weights + self._starts
        errors = np.stack([task.gradients(raw[:, at]) for at, task in enumerate(tasks)], axis=1)
        gradients = inputs.T @ errors
        self._squares[used] = grown = squares + gradients**2
        pull = (np.sqrt(grown) - np.sqrt(squares)) / self._settings.alpha
        self._sums[used] += gradients - pull * weights


def fit_ftrl(
    train: Callable[[int], Iterable[SparseBatch]],
    valid: Callable[[], Iterable[SparseBatch]],
    features: int,
    starts: Floats,
    settings: FtrlSettings,
) -> NDArray[np.float32]:
    """Fit each task's weights `[features, T]` at its best pass. `train` takes a pass's number."""
    learner = Ftrl(features, starts, settings)
    best, least = np.zeros((features, len(starts)), np.float32), np.full(len(starts), np.inf)
    for number in range(settings.passes):
        for batch in train(number):
            learner.step(*batch)
        weights, losses = learner.weights(), np.zeros(len(starts))
        for inputs, tasks in valid():
            raw = inputs @ weights + starts
            losses += [task.losses(raw[:, at]).sum() for at, task in enumerate(tasks)]
        if not (gained := losses < least).any():
            break
        best[:, gained], least[gained] = weights[:, gained], losses[gained]
    return best
