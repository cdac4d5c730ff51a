"""Encoding nothing twice: a context once a query, and an item once a bundle.

Each place in the encoder's results depends on the context alone, on the item's id alone, or on
more of the row. The three are encoded apart, and put together for the network.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.bundle.feeding import ROWS_AT_A_TIME, Feed, Feeder, batches
from xcrossnet_rec.bundle.item_cache import ItemCache
from xcrossnet_rec.bundle.manifest import Encoded
from xcrossnet_rec.bundle.query import Query, TooLarge, is_blank
from xcrossnet_rec.bundle.rows import BadRows, RowReader
from xcrossnet_rec.columns.lists import MAX_PADDED_ITEMS

Tensors = dict[str, NDArray[Any]]

_CONTEXT, _LISTED = "\0context", "\0listed"  # which no column or tensor is named


@dataclass(frozen=True)
class _Share:
    """The places on axis 1 of each tensor that one run of the encoder fills."""

    features: frozenset[str]
    places: dict[str, list[int]]


@dataclass(frozen=True)
class _Plan:
    context: _Share
    items: _Share
    rows: _Share


class Sharing:
    def __init__(
        self, reader: RowReader, tensors: Sequence[Encoded], encode: Callable[[Feed], Tensors]
    ) -> None:
        self._reader, self._feeder, self._encode = reader, Feeder(reader), encode
        self._tensors = {one.name: one for one in tensors}
        self._sources = {one.name: one.source for one in reader.schema.inputs}
        self._plan = lru_cache(64)(self._make_plan)
        self._cache = lru_cache(2)(lambda _key, _features: ItemCache())

    def batches(self, query: Query) -> Iterator[tuple[Any, Tensors, NDArray[np.bool_] | None]]:
        """The positions of some rows, their encoded tensors, and if known which are `listed`."""
        key, reader = query.item_key, self._reader
        given = frozenset(name for name, cell in query.context.items() if not is_blank(cell))
        shape = (frozenset(query.own), frozenset(query.context), given)
        plan, items = self._plan(*shape, key), None
        if (
            key is not None
            and plan.items.places
            and (items := self._items(query, key, plan.items)) is None
        ):
            plan = self._plan(*shape, None)

        shared: Tensors = {}
        if plan.context.places:
            once = Query(reader, 1, {}, query.context, query.budget, "context")
            ((_, feed),) = batches(self._feeder.from_query(once, plan.context.features))
            encoded = self._encode(feed)
            shared = {name: self._part(encoded, name, plan.context) for name in plan.context.places}
        histories = [name for name, one in self._tensors.items() if one.is_history]
        is_one_history = all(name in plan.context.places for name in histories)
        copied = [shared[name].shape[1] for name in histories if name in plan.context.places]
        longest = 1 if is_one_history else max(copied, default=1)
        most = min(ROWS_AT_A_TIME, max(1, MAX_PADDED_ITEMS // longest))

        feed = {"": np.arange(query.size)}
        if plan.rows.places:
            feed = self._feeder.from_query(query, plan.rows.features)
        for rows, batch in batches(feed, most):
            size = len(next(iter(batch.values())))
            encoded = self._encode(batch) if plan.rows.places else {}
            own = {name: self._part(encoded, name, plan.rows) for name in plan.rows.places}
            cached = items[0].take(items[1][rows]) if items else {}
            parts = [(plan.context, shared), (plan.items, cached), (plan.rows, own)]
            tensors = {
                name: self._merged(name, 1 if one.is_history and is_one_history else size, parts)
                for name, one in self._tensors.items()
            }
            yield rows, tensors, cached.get(_LISTED)

    def _make_plan(
        self, own: frozenset[str], context: frozenset[str], given: frozenset[str], key: str | None
    ) -> _Plan:
        """`given` is what of the context is not blank. Without a `key`, no item is cached."""
        reader = self._reader

        def roots(column: str) -> set[str]:
            """Which of the rows' own columns it depends on, and whether on the context."""
            found = {column} if column in own else {_CONTEXT} if column in context else set()
            if column in own or column not in given:
                keys = {name for key in reader.keys.get(column, ()) for name in key}
                keys |= {reader.time} if column in reader.timed and reader.time else set()
                found = found.union(*map(roots, keys))
            return found

        by_feature = {name: roots(source) for name, source in self._sources.items()}
        places: list[dict[str, list[int]]] = [{}, {}, {}]
        for name, tensor in self._tensors.items():
            for at, features in enumerate(tensor.features):
                found = set().union(*(by_feature[one] for one in features))
                is_item = found == {key} and not tensor.is_history
                share = 0 if found <= {_CONTEXT} else 1 if is_item else 2
                places[share].setdefault(name, []).append(at)
        plan = _Plan(*map(self._share, places))
        spares_a_lookup = any(self._sources[one] in reader.keys for one in plan.items.features)
        if plan.items.places and plan.rows.places and not spares_a_lookup:
            return self._make_plan(own, context, given, None)
        return plan

    def _share(self, places: dict[str, list[int]]) -> _Share:
        behind = (self._tensors[name].features[at] for name in places for at in places[name])
        return _Share(frozenset().union(*behind), places)

    def _items(
        self, query: Query, key: str, share: _Share
    ) -> tuple[ItemCache, NDArray[np.intp]] | None:
        """A cache that holds the rows' items, and their slots. None: these are not for caching."""
        ids, cache = query.own[key], self._cache(key, share.features)
        if not (isinstance(ids, list) and set(map(type, ids)) <= {str, int}):
            return None
        with suppress(KeyError):
            return cache, cache.find(ids)
        if (new := cache.lacking(ids)) is None:
            return None
        reader = self._reader
        try:
            alone = Query(reader, len(new), {key: new}, {}, query.budget)
            feed = self._feeder.from_query(alone, share.features)
        except TooLarge:
            raise
        except BadRows:  # which the other way words better, by the row
            return None
        listed = reader.listed(key, new) if reader.lists(key) else None
        for rows, batch in batches(feed):
            encoded = self._encode(batch)
            values = {name: self._part(encoded, name, share) for name in share.places}
            values |= {} if listed is None else {_LISTED: listed[rows]}
            if not cache.add(np.array(new, object)[rows].tolist(), values):
                self._cache.cache_clear()  # it is full, and the next request starts another
                return None
        return cache, cache.find(ids)

    def _part(self, encoded: Tensors, name: str, share: _Share) -> NDArray[Any]:
        is_whole = len(share.places[name]) == len(self._tensors[name].features)
        return encoded[name] if is_whole else encoded[name][:, share.places[name]]

    def _merged(self, name: str, rows: int, parts: list[tuple[_Share, Tensors]]) -> NDArray[Any]:
        found = [(share.places[name], part[name]) for share, part in parts if name in share.places]
        first = found[0][1]
        if len(found) == 1:
            return first if len(first) == rows else first.repeat(rows, axis=0)
        merged = np.empty((1, len(self._tensors[name].features), *first.shape[2:]), first.dtype)
        for places, values in found:
            if len(values) > len(merged):
                merged = merged.repeat(rows, axis=0)
            merged[:, places] = values
        return merged
