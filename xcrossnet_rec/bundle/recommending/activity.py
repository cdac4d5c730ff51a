"""Look up what people have done: a user's own events, what is popular, and what goes together.

Retrieval asks nothing else about events. These answers are as of the export.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.arrays import Ragged
from xcrossnet_rec.bundle.recommending.index import Mask, Positions, Vectors
from xcrossnet_rec.columns.vocabulary import Keys, locate
from xcrossnet_rec.data.derive.side_table import KEY, SideTable
from xcrossnet_rec.data.derive.state import state_name
from xcrossnet_rec.data.sequences.attributes import ragged
from xcrossnet_rec.retrieval.scoring import ScoreRule, Weights

SEQUENCES = state_name("retriever's sequences")
PROFILES = "retriever's profiles"
"""The side tables of users' events, and of the vectors of their own attributes."""
ITEMS, TIMES, PROFILE = "__items__", "__times__", "__profile__"  # so that no row is given them

Scored = tuple[Positions, Vectors]


class Past(NamedTuple):
    """One user's events, oldest first."""

    items: Keys
    times: NDArray[np.float64]
    profile: Vectors | None = None  # [D], made of the user's own attributes


NO_PAST = Past(np.zeros(0, np.uint64), np.zeros(0))


class Activity:
    """Items are known by their positions, and users by their hashes. Threads may share one."""

    def __init__(
        self, side_tables: Mapping[str, pa.Table], rule: ScoreRule, by_popularity: Positions
    ) -> None:
        self._lists = {
            column: (table[KEY].to_numpy(), ragged(table[column]))
            for name, column in ((SEQUENCES, ITEMS), (SEQUENCES, TIMES), (PROFILES, PROFILE))
            if name in side_tables and (table := SideTable(side_tables[name]).table) is not None
        }
        self.users = self._lists[ITEMS][0] if ITEMS in self._lists else None
        """None if the bundle was exported without their events."""
        self.times = self._lists[TIMES][1].items if TIMES in self._lists else np.zeros(0)
        self._rule, self._by_popularity = rule, by_popularity
        self._covisits = ScoreRule(Weights(near=1), rule.counts, drops_seen=True)

    def past(self, user: Keys) -> Past:
        """Return the events of the one user in `[1]`."""
        own: dict[str, Any] = dict(zip((ITEMS, TIMES, PROFILE), NO_PAST, strict=True))
        for column, (users, lists) in self._lists.items():
            places, found = locate(user, users)
            own[column] = lists[places].flat() if found[0] else own[column]
        return Past(*own.values())

    def popular(self, count: int, allowed: Mask) -> Positions:
        """Return the allowed items that had most events of late, in order."""
        reach = 2 * count + 1
        while True:
            first = self._by_popularity[:reach]
            if len(found := first[allowed[first]]) >= count or len(first) < reach:
                return found[:count]
            reach *= 16

    def boosts(self, history: Positions) -> Scored:
        """Return what counts of transitions, co-visits and repeats add to some items' scores."""
        return self._rule.boosts(one_history(history))[1:]

    def covisited(self, item: Positions) -> Scored:
        """Return the items that came near the one in `[1]`, with the logs of their counts."""
        return self._covisits.boosts(one_history(item))[1:]


def one_history(items: Positions) -> Ragged:
    return Ragged.of(items, np.array([len(items)]))
