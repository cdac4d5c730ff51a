"""Which of the label's values are positive, and whether a feature gives the label away."""

import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.columns.base import Parsed
from xcrossnet_rec.columns.cells import Tokens
from xcrossnet_rec.columns.recognition import Cells
from xcrossnet_rec.data.cleaning import CleanRows
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.tasks.binary import NEGATIVE_LABELS, POSITIVE_LABELS, label_spelling
from xcrossnet_rec.tasks.metrics import score

_LEAK_AUC = 0.95
_FEWEST_TO_JUDGE = 10
_FEWEST_TO_TRUST = 200


def label_settings(
    cells: Cells, positive: Sequence[str], negative: Sequence[str]
) -> dict[str, Any]:
    """The keys that say which values are positive, where they are needed."""
    commonest = cells.texts.take(np.argsort(-cells.counts)[: len(cells.present)])
    spellings = label_spelling(commonest).to_pylist()
    seen: dict[str, str] = {}
    for spelling, text in zip(spellings, commonest.to_pylist(), strict=True):
        seen.setdefault(spelling, text)
    values = [text[:30] for text in seen.values()]
    shown = ", ".join(map(repr, values[:8])) + ", ..." * (len(values) > 8) or "nothing"
    wanted = label_spelling(pa.array(positive, pa.string())).to_pylist()
    if positive and not set(wanted) & set(seen):
        raise UserError(f"The label {cells.name!r} is never {positive[0]!r}. It holds {shown}.")
    if positive:
        others = [text for spelling, text in seen.items() if spelling not in wanted]
        return {"positive": [*positive]} | ({"negative": others} if len(others) == 1 else {})
    # A stray value among obvious ones is a bad row, which reading the rows traces to its line.
    if negative or set(list(seen)[:2]) <= {*POSITIVE_LABELS, *NEGATIVE_LABELS}:
        return {}
    raise UserError(
        f"The label {cells.name!r} holds {shown}, and it is not obvious which is positive. Name "
        f"each positive value (data.positive), as in --positive {shlex.quote(values[:2][-1])}."
    )


def label_warnings(parts: Sequence[CleanRows], labels: NDArray[np.float32]) -> Iterator[str]:
    rarer = int(min(labels.sum(), (1 - labels).sum()))
    if rarer < _FEWEST_TO_TRUST:
        kind = "positive" if labels.mean() <= 0.5 else "negative"
        yield f"Only {rarer} sampled rows are {kind}: too few to learn much, or to trust a metric."
    for name in parts[0].columns if rarer >= _FEWEST_TO_JUDGE else ():
        auc = _auc_alone(
            np.concatenate([_comparable(part.columns[name]) for part in parts]), labels
        )
        if auc >= _LEAK_AUC:
            yield (
                f"{name!r} gives the label away: alone, it reaches AUC {auc:.3f}. Unless it is "
                "known before the outcome, set it to null under data.columns."
            )


def _comparable(column: Parsed) -> NDArray[Any]:
    """One value a row, equal in any two blocks where the cells are."""
    if not isinstance(column, Tokens):
        return column
    keys = column.keys[column.codes]
    if column.lengths is None:
        return keys
    sums = np.append(np.uint64(0), np.cumsum(keys))[np.append(0, np.cumsum(column.lengths))]
    return np.diff(sums)


def _auc_alone(values: NDArray[Any], labels: NDArray[np.float32]) -> float:
    """Each half of the rows is scored by the other half's click rates, so ids do not overfit."""
    distinct, keys = np.unique(values, return_inverse=True)
    if values.dtype.kind == "f" and len(distinct) > 20:
        # Buckets hold equal shares of each class, so that a rare class has some to itself.
        steps = np.linspace(0, 1, 10)
        known = [values[(labels == label) & ~np.isnan(values)] for label in (0, 1)]
        edges = np.unique(np.concatenate([np.quantile(one, steps) for one in known if len(one)]))
        keys = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
        keys[np.isnan(values)] = 2 * len(edges) + 1
    half, size = np.random.default_rng(0).random(len(keys)) < 0.5, keys.max() + 1
    rates = np.empty(len(keys))
    for own in (half, ~half):
        clicks, rows = (np.bincount(keys[~own], weights, size) for weights in (labels[~own], None))
        rates[own] = ((clicks + labels.mean()) / (rows + 1))[keys[own]]
    return score(labels, rates)["auc"] or 0.5
