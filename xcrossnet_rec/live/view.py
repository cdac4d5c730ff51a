"""Apply a store's entries to one model, as far as they have been read."""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import Generic, TypeVar

import numpy as np

from xcrossnet_rec.bundle.posted_items import PostedItems
from xcrossnet_rec.bundle.recommending.recommender import Recommender
from xcrossnet_rec.data.derive.clock import NEVER, as_moments
from xcrossnet_rec.data.derive.derivations import event_inputs
from xcrossnet_rec.data.derive.state import MOST_LAST_EVENTS
from xcrossnet_rec.live.events import EventReader, as_interactions, interaction_inputs
from xcrossnet_rec.live.items import ItemReader
from xcrossnet_rec.live.state import LiveState
from xcrossnet_rec.live.store import EVENTS, ITEMS, Head, LiveStore, StoredEntry

M = TypeVar("M", bound=Recommender)


class LiveView(Generic[M]):
    """One thread at a time advances it. Any may take `current`."""

    def __init__(self, base: M) -> None:
        self.base = self.current = base
        self.head = Head("", 0, 0)
        """How far the store has been read."""
        self.posted: PostedItems | None = None
        self.last_received = self.newest = NEVER
        self._first = 0  # the number of the first event that was read
        self._is_state_used = False

    @cached_property
    def state(self) -> LiveState:
        return LiveState(self.base.reader)

    @cached_property
    def items(self) -> ItemReader:
        return ItemReader(self.base)

    @cached_property
    def readers(self) -> dict[str, EventReader]:
        """Those of the ranker and of the retriever. The first says what an event is known by."""
        reader, retriever, found = self.current.reader, self.base.retriever, {}
        # State is no source of an event's columns.
        joins = {name: x for name, x in reader.tables.tables.items() if x.header.cutoff is None}
        side = {x: reader.side_tables[x] for x in reader.side_tables.keys() - reader.tables.tables}
        if self.state.timelines:
            inputs = event_inputs(self.state.derivations)
            found["ranker"] = EventReader(reader.schema, joins | side, inputs)
        if retriever:
            schema = retriever.spec.reading
            found["retriever"] = EventReader(schema, joins | side, interaction_inputs(schema))
        return found or {"": EventReader(reader.schema, {}, ())}

    @cached_property
    def retriever_span(self) -> tuple[int, int]:
        """Return from when its bundle is asked whether it holds an event, and its last one."""
        retriever = self.base.retriever
        if not (
            retriever and retriever.spec.reading.time and len(times := retriever.activity.times)
        ):
            return NEVER, NEVER
        older = max(len(times) - MOST_LAST_EVENTS, 0)
        first = np.partition(times, older)[older] if older else np.nan
        return tuple(as_moments(np.array([first, times.max()])).tolist())

    @property
    def since(self) -> int:
        """An earlier event changes nothing."""
        starts = [self.state.since] * ("ranker" in self.readers)
        return min(starts + [self.retriever_span[0]] * ("retriever" in self.readers), default=NEVER)

    @property
    def base_end(self) -> int:
        """The bundle's state has reached this moment."""
        ends = [one.end for one in self.state.timelines]
        return min(ends + [self.retriever_span[1]] * ("retriever" in self.readers), default=2**62)

    def advance(self, store: LiveStore, head: Head) -> None:
        """Apply some more of what the store holds up to `head`. Items come first, for the joins."""
        topic = ITEMS if self.head.items < head.items else EVENTS
        is_wanted = self.items.has_catalogue if topic == ITEMS else "" not in self.readers
        entries = store.read(topic, getattr(self.head, topic)) if is_wanted else []
        if entries:
            (self._add_items if topic == ITEMS else self._add_events)(entries)
        self.head = self.head._replace(
            **{topic: entries[-1].number if entries else getattr(head, topic)}
        )

    def stale(self, staleness: str) -> M:
        model = copy(self.current)
        model.staleness = staleness
        return model

    def without_events(self) -> M:
        """Return the bundle's own state, with the posted items: a withdrawn one must stay away."""
        posted = self.posted and self.posted._replace(changed=self.posted.keys)
        model = self.base.with_items(posted) if posted else copy(self.base)
        model.staleness = "degraded"
        return model

    def _add_items(self, entries: Sequence[StoredEntry]) -> None:
        self.posted = self.items.merged(self.posted, entries)
        self.current = self.current.with_items(self.posted)
        vars(self).pop("readers", None)

    def _add_events(self, entries: Sequence[StoredEntry]) -> None:
        self._first, since = self._first or entries[0].number, self.since
        self.last_received = entries[-1].received
        self.newest = max(self.newest, max(one.moment for one in entries))
        changes = []
        for one in entries:
            if one.replaced >= self._first:
                changes.append((one.former, one.identity, -1, one.received))
            if one.moment >= since:
                changes.append((one.body, one.identity, 1, one.received))
        if not changes:
            return
        bodies, *columns = zip(*changes, strict=True)
        identities, signs, received = (np.array(one, np.int64) for one in columns)
        model, readers = self.current, self.readers
        for rows, at in readers["ranker"].read(bodies) if "ranker" in readers else ():
            self.state.add(rows, identities.view(np.uint64)[at], signs[at], received[at])
        if self.state.is_used and not self._is_state_used:
            model, self._is_state_used = model.with_tables(self.state.tables(model.reader)), True
        if model.retriever:
            schema, since = model.retriever.spec.reading, self.retriever_span[0]
            for rows, at in readers["retriever"].read(bodies):
                events = as_interactions(schema, rows, signs[at].astype("i1"), received[at], since)
                model = model.with_events(events) if len(events.users) else model
        self.current = model
