"""Encoding nothing twice: a context once a query, and an item once a bundle."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.bundle.feeding import ROWS_AT_A_TIME, Feed, Feeder, batches
from xcrossnet_rec.bundle.item_cache import ItemCache
from xcrossnet_rec.bundle.manifest import Encoded
from xcrossnet_rec.bundle.planning import Places, Planner, Share
from xcrossnet_rec.bundle.query import Budget, Query, TooLarge
from xcrossnet_rec.bundle.rows import BadRows, Cells, RowReader
from xcrossnet_rec.columns.lists import MAX_PADDED_ITEMS

Tensors = dict[str, NDArray[Any]]

_LISTED = "listed"
_WARMED_AT_ONCE = 8192


class Sharing:
    def __init__(
        self,
        reader: RowReader,
        feeder: Feeder,
        tensors: Sequence[Encoded],
        encode: Callable[[Feed], Tensors],
    ) -> None:
        self._reader, self._feeder, self._encode = reader, feeder, encode
        self._tensors = {one.name: one for one in tensors}
        self._histories = [one.name for one in tensors if one.is_history]
        self._planner = Planner(reader, tensors)
        self._cache = lru_cache(2)(lambda _key: ItemCache())

    def batches(self, query: Query) -> Iterator[tuple[Any, Tensors, NDArray[np.bool_] | None]]:
        """The positions of some rows, their encoded tensors, and if known which are `listed`."""
        key, items = query.item_key, None
        plan = self._planner.plan(query, key)
        if key is not None and plan.items.places:
            items = self._items(key, query.own[key], query.budget)
            plan = plan if items else self._planner.plan(query, None)

        shared: Tensors = {}
        if plan.context.places:
            once = Query(self._reader, 1, {}, query.context, query.budget, "context")
            ((_, feed),) = batches(self._feeder.from_query(once, plan.context.features))
            shared = self._encode(feed)
        lengths = [shared[name].shape[1] for name in self._histories if name in plan.context.places]
        is_one_history = len(lengths) == len(self._histories)
        longest = 1 if is_one_history else max(lengths, default=1)
        most = min(ROWS_AT_A_TIME, max(1, MAX_PADDED_ITEMS // longest))

        feed = {"": np.arange(query.size)}
        if plan.rows.places:
            feed = self._feeder.from_query(query, plan.rows.features)
        for rows, batch in batches(feed, most):
            size = len(next(iter(batch.values())))
            own = self._encode(batch) if plan.rows.places else {}
            cached = items[0].take(items[1][rows]) if items else {}
            parts = [(plan.context, shared), (plan.items, cached), (plan.rows, own)]
            tensors = {
                name: self._merged(name, 1 if one.is_history and is_one_history else size, parts)
                for name, one in self._tensors.items()
            }
            yield rows, tensors, cached.get(_LISTED)

    def warm(self, key: str, ids: pa.ChunkedArray) -> None:
        """Encode these items ahead of any request, if they leave room in the cache."""
        for start in range(
            0, len(ids) if self._planner.of_item(key).places else 0, _WARMED_AT_ONCE
        ):
            found = self._items(key, ids[start : start + _WARMED_AT_ONCE].to_pylist(), Budget())
            if found and len(ids) > 0.9 * found[0].capacity:
                return

    def _items(self, key: str, ids: Cells, budget: Budget) -> tuple[ItemCache, Any] | None:
        """A cache that holds these items, and their slots. None: they are not for caching."""
        if not (isinstance(ids, list) and set(map(type, ids)) <= {str, int}):
            return None
        cache, ids = self._cache(key), list(map(str, ids))
        with suppress(KeyError):
            return cache, cache.find(ids)
        if not (new := cache.lacking(ids)):
            return None
        share, query = (
            self._planner.of_item(key),
            Query(self._reader, len(new), {key: new}, {}, budget),
        )
        try:
            feed = self._feeder.from_query(query, share.features)
        except TooLarge:
            raise
        except BadRows:  # which the other way words better, by the row
            return None
        listed, names = query.listed(key), np.array(new, object)
        for rows, batch in batches(feed):
            encoded = self._encode(batch)
            values = {name: _taken(encoded[name], at) for name, at in share.found_at.items()}
            values |= {} if listed is None else {_LISTED: listed[rows]}
            if not cache.add(names[rows].tolist(), values):
                self._cache.cache_clear()  # it is full, and the next request starts another
                return None
        return cache, cache.find(ids)

    def _merged(self, name: str, rows: int, parts: list[tuple[Share, Tensors]]) -> NDArray[Any]:
        found = [
            (share.places[name], _taken(tensors[name], share.found_at[name]))
            for share, tensors in parts
            if name in share.places
        ]
        first = found[0][1]
        if len(found) == 1:
            return first if len(first) == rows else first.repeat(rows, axis=0)
        merged = np.empty((1, len(self._tensors[name].features), *first.shape[2:]), first.dtype)
        for places, values in found:
            if len(values) > len(merged):
                merged = merged.repeat(rows, axis=0)
            merged[:, places] = values
        return merged


def _taken(values: NDArray[Any], places: Places | None) -> NDArray[Any]:
    return values if places is None else values.take(places, axis=1)
