"""Hold a recommender's held-out events, in the form that paired tests and the gate take."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.retrieval.metrics import gains
from xcrossnet_rec.tasks.base import Floats, Metrics, Task
from xcrossnet_rec.tasks.held_out import HeldOut


class RankedEvents(HeldOut):
    """Each row is an event, whose prediction is its item's rank in the whole catalogue."""

    @classmethod
    def of_ranks(cls, task: Task, users: NDArray[Any], ranks: Floats) -> Self:
        """Take `[Q]` ranks, where 1 is first. One user's events are tested together.

        Its targets are the users' numbers, which tell whether two models ranked the same events.
        """
        ones, groups = np.ones(len(ranks)), np.unique(users, return_inverse=True)[1]
        return cls((task,), groups[:, None], np.asarray(ranks, np.float64)[:, None], ones, groups)

    def metrics(self) -> Metrics:
        names = self.tasks[0].signs(False)
        means = {name: float(gains(name, self.predictions).mean()) for name in names}
        return means | {"rows": len(self)}
