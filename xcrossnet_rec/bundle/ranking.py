"""One context's candidates, best first."""

import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.bundle.query import Budget, Query, quoted, read_context, refuse_misspelt
from xcrossnet_rec.bundle.rows import BadRows, Row, RowReader
from xcrossnet_rec.bundle.scorer import RawScorer, Scored
from xcrossnet_rec.frames import is_frame

_PLACE = "candidates[{}]"


@dataclass(frozen=True)
class Ranking:
    ranked: list[dict[str, Any]]
    """Best first. Equal scores keep the candidates' order."""
    unknown: list[int]
    """The positions of all unknown ids, among the best or not."""
    scored: Scored


def rank(
    model: RawScorer,
    context: Row | None,
    candidates: Any,
    top_k: int | None = None,
    weights: Mapping[str, float] | None = None,
    budget: Budget | None = None,
) -> Ranking:
    if top_k is not None and (not isinstance(top_k, Integral) or top_k < 0):
        raise BadRows(f"top_k must be a whole number of 0 or more, not {top_k!r}.")
    names = model.task_names
    mixture = _mixture(names, weights)
    query = _query(model.reader, context, candidates, budget or Budget())
    scored = model.score(query)
    with np.errstate(over="ignore", invalid="ignore"):
        scores = scored.predictions @ mixture
    if not np.isfinite(scores).all():
        raise BadRows("A score is not a finite number. Give smaller weights.")
    best = np.argsort(-scores, kind="stable")[:top_k]
    columns = best.tolist(), scores[best].tolist(), scored.predictions[best].tolist()
    ranked = [
        {"index": index, "score": score, "tasks": dict(zip(names, each, strict=True))}
        for index, score, each in zip(*columns, strict=True)
    ]
    unknown = model.unknown_items(query, scored)
    for at in np.flatnonzero(unknown[best]):
        ranked[at]["unknown"] = True
    return Ranking(ranked, np.flatnonzero(unknown).tolist(), scored)


def _mixture(tasks: tuple[str, ...], weights: Mapping[str, float] | None) -> NDArray[np.float64]:
    weights = {tasks[0]: 1.0} if weights is None else weights
    if not (isinstance(weights, Mapping) and weights):
        raise BadRows(f"weights must give a number for one or more of {quoted(tasks)}.")
    for name, weight in weights.items():
        if name not in tasks:
            raise BadRows(f"weights names {name!r:.80}, and the tasks are {quoted(tasks)}.")
        if not (isinstance(weight, Real) and abs(weight) <= sys.float_info.max):
            raise BadRows(f"The weight of '{name}' must be a finite number.")
    return np.array([weights.get(name, 0.0) for name in tasks], np.float64)


def _query(reader: RowReader, context: Row | None, candidates: Any, budget: Budget) -> Query:
    now = {reader.time: time.strftime("%FT%T", time.gmtime())} if reader.time else {}
    shared = now | read_context(reader, context) | reader.fixed
    is_column = hasattr(type(candidates), "dtype") or hasattr(type(candidates), "type")
    if is_column or not is_frame(candidates):
        candidates = _as_list(candidates)
        is_id = [not issubclass(kind, Mapping) for kind in set(map(type, candidates))]
        if any(is_id):
            key = _item_key(reader, shared)
            if all(is_id) and key not in reader.fixed and not reader.lacking({key, *shared}):
                refuse_misspelt(reader, [{key: None}], context, _PLACE)
                return Query(reader, len(candidates), {key: candidates}, shared, budget, _PLACE)
            candidates = [one if isinstance(one, Mapping) else {key: one} for one in candidates]
    query = Query.of(reader, candidates, context, budget, _PLACE, shared)
    query.own = {name: cells for name, cells in query.own.items() if name not in reader.fixed}
    return query


def _as_list(candidates: Any) -> list[Any]:
    for method in ("to_pylist", "to_list", "tolist"):
        if hasattr(candidates, method):
            return list(getattr(candidates, method)())
    if not isinstance(candidates, list | tuple | range):
        raise BadRows("Give the candidates as a list of ids or dicts, or as a table.")
    return list(candidates)


def _item_key(reader: RowReader, context: Row) -> str:
    """The column that a bare id stands for: the catalogue's key, or all that the context lacks."""
    if reader.item_key is not None:
        return reader.item_key
    lacking = reader.lacking(context)
    if len(lacking) == 1:
        return lacking[0]
    found = f"lacks {quoted(lacking)}" if lacking else "has every column"
    raise BadRows(
        f"A bare id stands for the one column that the context lacks, and it {found}. Put the "
        "others in the context, give candidates as objects, or export with --items and --key."
    )
