"""What a bundle and a run both offer to those who score with them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.bundle.query import Budget, Query
from xcrossnet_rec.bundle.rows import Row, RowReader
from xcrossnet_rec.data.popularity import Popularity
from xcrossnet_rec.data.row_parser import ParsedRows
from xcrossnet_rec.tasks.base import Task
from xcrossnet_rec.tasks.outcomes import Outcomes


@dataclass(frozen=True)
class Scored:
    predictions: NDArray[np.float64]  # [B, T]
    oov: NDArray[np.float32]  # [B, len(oov_columns)]
    listed: NDArray[np.bool_] | None = None  # [B], where scoring learnt it: see `Query.listed`


class RawScorer:
    """Threads may share one."""

    id: str
    reader: RowReader
    oov_columns: tuple[str, ...]
    """The features that have a vocabulary."""
    popularity: Popularity | None

    def score_parsed(self, rows: ParsedRows) -> Scored:
        raise NotImplementedError

    def score(self, query: Query) -> Scored:
        return self.score_parsed(query.parse())

    def score_rows(self, rows: Any, context: Row | None, budget: Budget) -> Scored:
        """A list of dicts, or a table."""
        return self.score(Query.of(self.reader, rows, context, budget))

    def warm(self) -> None:
        """Do now what would slow the first rankings."""

    def predictions(self, rows: ParsedRows) -> NDArray[np.float64]:
        """`[B, T]`."""
        return self.score_parsed(rows).predictions

    def popularity_scores(self, rows: ParsedRows) -> NDArray[np.float64] | None:
        """`[B, T, ITEM_BASELINES]`, for labelled rows. None without an item."""
        return self.popularity.scores(rows.items) if self.popularity else None

    @property
    def tasks(self) -> tuple[Task, ...]:
        return self.reader.schema.tasks

    @cached_property
    def task_names(self) -> tuple[str, ...]:
        return Outcomes(self.tasks).names

    @cached_property
    def outputs(self) -> dict[str, int]:
        """The names under which predictions are given out, each with its task's position."""
        return Outcomes(self.tasks).outputs

    def unknown_items(self, query: Query, scored: Scored) -> NDArray[np.bool_]:
        """`[B]`: ids that no side table lists or, where there is none, that training never kept."""
        key = query.item_key
        listed = query.listed(key) if key and scored.listed is None else scored.listed
        if listed is not None:
            return ~listed
        return self.unseen(scored).get(key or "", np.zeros(query.size, bool))

    def unseen(self, scored: Scored) -> dict[str, NDArray[np.bool_]]:
        """For each raw column of single ids, `[B]`: which have no table row of their own."""
        sources = {one.name: one.source for one in self.reader.schema.inputs if not one.width}
        places = {sources[name]: at for at, name in enumerate(self.oov_columns) if name in sources}
        return {source: scored.oov[:, at] > 0 for source, at in places.items()}
