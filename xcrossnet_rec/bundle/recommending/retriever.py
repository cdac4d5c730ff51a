"""Find a user's best items in the whole catalogue, or those that are most like an item."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.bundle.embedding_store import TablesFile
from xcrossnet_rec.bundle.events import Interactions
from xcrossnet_rec.bundle.network import NetworkInput
from xcrossnet_rec.bundle.posted_items import PostedItems
from xcrossnet_rec.bundle.recommending.activity import NO_PAST, Activity, Past, Scored, one_history
from xcrossnet_rec.bundle.recommending.index import ExactIndex, Mask, Positions, Vectors, largest
from xcrossnet_rec.bundle.recommending.items import Items
from xcrossnet_rec.bundle.request import Budget
from xcrossnet_rec.bundle.rows import BadRows, blamed_on_rows
from xcrossnet_rec.bundle.spelling import Row, Spelling
from xcrossnet_rec.cells import BadCells, lacks_value, parse_lists
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.columns.encoder import quoted_cell
from xcrossnet_rec.columns.vocabulary import locate
from xcrossnet_rec.data.derive.side_table import NO_KEY, hash_cells, hash_tokens
from xcrossnet_rec.data.row_parser import Schema
from xcrossnet_rec.retrieval.scoring import ScoreRule, Weights
from xcrossnet_rec.settings import Settings

ItemSource = Literal[
    "retriever", "covisitation", "repeat", "popular", "similar", "catalogue", "explore"
]
Tower = Callable[[Vectors, NDArray[np.int64], Vectors, Vectors], Vectors]
"""Gives `[1, L, D]` of one user's items `[1, L, D]`, positions, ages and profile `[1, 1, D]`."""


class RetrieverSpec(Settings):
    """What a bundle's manifest says of its retriever."""

    run_id: str
    model: str
    metrics: dict[str, Any]
    reading: Schema
    max_length: int
    weights: Weights
    drops_seen: bool
    network: tuple[NetworkInput, ...] = ()
    """The inputs of the graph that gives items their vectors. A baseline has none."""
    tables: dict[str, TablesFile] = {}  # noqa: RUF012, pydantic copies it

    @property
    def user(self) -> str:
        return str(self.reading.group)

    @property
    def item(self) -> str:
        return str(self.reading.item)


class Candidates(NamedTuple):
    items: Positions
    scores: NDArray[np.floating]
    sources: NDArray[np.object_]

    @classmethod
    def of(cls, items: Positions, scores: NDArray[np.floating], source: ItemSource) -> "Candidates":
        return cls(items, scores, np.full(len(items), source, object))

    @classmethod
    def joined(cls, parts: Iterable["Candidates"]) -> "Candidates":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def take(self, at: Any) -> "Candidates":
        return Candidates(self.items[at], self.scores[at], self.sources[at])

    def best_first(self) -> "Candidates":
        return self.take(np.argsort(-self.scores, kind="stable"))


class Query(NamedTuple):
    history: Positions  # all the user's items, oldest first
    vector: Vectors  # [D + 2]
    boosts: Scored  # its items ascend


@dataclass(frozen=True)
class CandidateRetriever:
    """A trained recommender, opened. Threads may share one."""

    spec: RetrieverSpec
    items: Items
    rule: ScoreRule
    activity: Activity
    tower: Tower | None
    by_product: ExactIndex
    """Over the rule's item matrix."""
    by_angle: ExactIndex
    """Over the items' own vectors, scaled to a length of 1."""

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """What a context may give: the user, the history, and then the time and the history's."""
        spec, time = self.spec, self.spec.reading.time
        times = (time.source, f"{time.source}_history") if time else ()
        return (spec.user, f"{spec.item}_history", *map(str, times))

    @cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.columns, self.spec.reading.log_columns)

    def with_events(self, events: Interactions) -> "CandidateRetriever":
        return self

    def with_items(self, posted: PostedItems) -> "CandidateRetriever":
        return self

    def query(self, context: Row, budget: Budget) -> Query:
        return self.query_of(self._past(context, budget))

    def query_of(self, past: Past) -> Query:
        """Events of items that the catalogue never had are passed over."""
        positions, known = self.items.locate(past.items)
        history, vectors = positions[known], self.by_angle.vectors
        vector = np.zeros((1, vectors.shape[1]), np.float32)
        if self.tower and len(history):
            read = slice(-self.spec.max_length, None)
            newest, times = history[read], past.times[known][read]
            places, ages = np.arange(len(newest)), (times[-1] - times).astype(np.float32)
            profile = vector if past.profile is None else past.profile[None]
            states = self.tower(vectors[newest][None], places[None], ages[None], profile[None])
            vector = states[:, -1]
        vector = self.rule.queries(vector, one_history(history))[0]
        return Query(history, vector, self.activity.boosts(history))

    def scores(self, query: Query, items: Positions) -> Vectors:
        scores, (boosted, boosts) = self.by_product.scores(query.vector, items), query.boosts
        places, found = locate(items, boosted)  # type: ignore[arg-type]
        scores[found] += boosts[places[found]]
        return scores

    def retrieve(self, query: Query, count: int, allowed: Mask) -> Candidates:
        """Return the best `count` of the allowed items, in order."""
        has_network = bool(query.vector[:-2].any())
        if has_network or query.vector[-1] or query.vector[-2] <= 0:
            found = self.by_product.search(query.vector, count, allowed)
        else:
            found = self.activity.popular(count, allowed)
        boosted = query.boosts[0][allowed[query.boosts[0]]]
        items, firsts = np.unique(
            np.concatenate([found, boosted] if has_network else [boosted, found]), return_index=True
        )
        scores = self.scores(query, items)
        best = largest(scores, count)
        result = Candidates.of(items[best], scores[best], "retriever" if has_network else "popular")
        counted = firsts[best] >= len(found) if has_network else firsts[best] < len(boosted)
        result.sources[counted] = "covisitation"
        result.sources[counted & locate(result.items, np.sort(query.history))[1]] = "repeat"  # type: ignore[arg-type]
        return result

    def neighbours(self, item: Positions, count: int, allowed: Mask) -> Candidates:
        """Return the items most like the one in `[1]`, or for `[0]` the popular ones."""
        if self.tower and len(item):
            assert self.by_angle.scales is not None
            query = self.by_angle.vectors[item[0]] * self.by_angle.scales[item[0]]
            found = self.by_angle.search(query, count, allowed)
            return Candidates.of(found, self.by_angle.scores(query, found), "similar")
        by_popularity = self.query_of(NO_PAST)
        if len(item):  # a baseline has no vectors, but it has counts
            vector, boosts = by_popularity.vector * np.float32(0.01), self.activity.covisited(item)
            by_popularity = by_popularity._replace(vector=vector, boosts=boosts)
        return self.retrieve(by_popularity, count, allowed)

    def _past(self, context: Row, budget: Budget) -> Past:
        """A history in the context takes the place of the stored one, which ends at its time."""
        with blamed_on_rows():
            cells = self.spelling.respelled(context, "context")
        (user, history, *dated), time = self.columns, self.spec.reading.time

        def read(name: str, parse: Callable[[Any, FormatConfig], Any]) -> Any:
            try:
                return parse([cells.get(name)], self.items.format)
            except BadCells as fault:
                cell = quoted_cell(cells[name])
                raise BadRows(f"context, column '{name}': {cell} {fault.reason}.") from None

        key = read(user, hash_cells)
        past = self.activity.past(key)
        if history in cells and (given := read(history, _lists)) is not None:
            budget.spend(len(given.codes))
            items, times = hash_tokens(given), np.zeros(len(given.codes))
            if time and (listed := read(dated[1], _lists)) is not None:
                times = read(dated[1], lambda _, format: time.parse(_texts(listed), format))
                if len(times) != len(items) or np.isnan(times).any():
                    raise BadRows(f"'{dated[1]}' must give a time for each item of '{history}'.")
            return past._replace(items=items, times=times)
        if context and cells.keys().isdisjoint([user, history]):
            raise BadRows(
                f"The context has no '{user}'. Give the user's id, or null for a new visitor, or "
                f"list their items in '{history}'."
            )
        if self.activity.users is None and key[0] != NO_KEY:
            raise BadRows(
                f"The bundle was exported with --no-state, so list the user's items in '{history}'."
            )
        if time and dated[0] in cells:
            kept = ~(past.times >= read(dated[0], time.parse)[0])
            return past._replace(items=past.items[kept], times=past.times[kept])
        return past


def _lists(cells: list[Any], format: FormatConfig) -> Any:
    """Parse one cell as a list. A null or a blank is none, while an empty list is one."""
    if lacks_value(cells, format)[0]:
        return None
    return parse_lists(cells, format, "|", limit=None, keep_missing=True)


def _texts(tokens: Any) -> Any:
    return tokens.values.take(tokens.codes)
