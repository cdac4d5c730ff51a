"""What decides each place in the encoder's results: the context, the item's id, or the row."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.bundle.manifest import Encoded
from xcrossnet_rec.bundle.query import Query, is_blank
from xcrossnet_rec.bundle.rows import RowReader

Places = NDArray[np.intp]
"""On axis 1 of a tensor."""

_CONTEXT = "\0context"  # which no column is named


@dataclass(frozen=True)
class Share:
    """The part of each encoded tensor that one run of the encoder, or the item cache, gives."""

    features: frozenset[str]
    places: dict[str, Places]
    found_at: dict[str, Places | None]
    """Where they lie in what it gives. None: they are all of it."""


class Plan(NamedTuple):
    context: Share
    items: Share
    rows: Share


class Planner:
    def __init__(self, reader: RowReader, tensors: Sequence[Encoded]) -> None:
        self._reader, self._tensors = reader, {one.name: one for one in tensors}
        self._sources = {one.name: one.source for one in reader.schema.inputs}
        self._plan = lru_cache(64)(self._make_plan)
        self.of_item = lru_cache(4)(self._of_item)

    def plan(self, query: Query, key: str | None) -> Plan:
        """Without a `key`, nothing comes from the item cache."""
        blank = frozenset(name for name, cell in query.context.items() if is_blank(cell))
        return self._plan(frozenset(query.own), frozenset(query.context), blank, key)

    def _of_item(self, key: str) -> Share:
        """All that this column decides alone, whatever else a row holds."""
        others = self._reader.known - self._reader.keys.keys()
        decided = self._deciders(frozenset([key]), others, frozenset())
        places = [at for at, by in decided.items() if by == {key}]
        return self._share([at for at in places if not self._tensors[at[0]].is_history])

    def _make_plan(
        self, own: frozenset[str], context: frozenset[str], blank: frozenset[str], key: str | None
    ) -> Plan:
        decided = self._deciders(own, context, blank)
        cached = {} if key is None else self.of_item(key).places
        shared = [at for at, by in decided.items() if by <= {_CONTEXT}]
        items = [at for at, by in decided.items() if by == {key} and at[1] in cached.get(at[0], ())]
        rows = sorted(decided.keys() - {*shared, *items})
        plan = Plan(self._share(shared), self._share(items, cached), self._share(rows))
        spares_a_lookup = any(
            self._sources[one] in self._reader.keys for one in plan.items.features
        )
        if items and rows and not spares_a_lookup:
            return self._make_plan(own, context, blank, None)
        return plan

    def _deciders(
        self, own: frozenset[str], context: frozenset[str], blank: frozenset[str]
    ) -> dict[tuple[str, int], set[str]]:
        """For each tensor's places, which of the rows' own columns, and whether the context."""
        reader = self._reader

        def roots(column: str) -> set[str]:
            found = {column} if column in own else {_CONTEXT} if column in context else set()
            if column in own or column in blank or column not in context:  # it may be looked up
                keys = {name for key in reader.keys.get(column, ()) for name in key}
                keys |= {reader.time} if column in reader.timed and reader.time else set()
                found = found.union(*map(roots, keys))
            return found

        by_feature = {name: roots(source) for name, source in self._sources.items()}
        return {
            (name, at): set().union(*(by_feature[one] for one in features))
            for name, tensor in self._tensors.items()
            for at, features in enumerate(tensor.features)
        }

    def _share(
        self, wanted: list[tuple[str, int]], among: dict[str, Places] | None = None
    ) -> Share:
        """`among` holds the places that the giver has, if not all."""
        features = frozenset().union(*(self._tensors[name].features[at] for name, at in wanted))
        places, found_at = {}, {}
        for name in dict(wanted):
            places[name] = own = np.array([at for tensor, at in wanted if tensor == name])
            given = among[name] if among else np.arange(len(self._tensors[name].features))
            found_at[name] = None if len(own) == len(given) else np.searchsorted(given, own)
        return Share(features, places, found_at)
