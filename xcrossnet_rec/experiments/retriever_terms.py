"""Take a retriever's served score apart into its terms."""

from typing import Any

import numpy as np

from xcrossnet_rec.bundle.recommending.activity import one_history
from xcrossnet_rec.bundle.recommending.retriever import CandidateRetriever
from xcrossnet_rec.bundle.recommending.rules import hashes_of
from xcrossnet_rec.bundle.request import Budget
from xcrossnet_rec.bundle.spelling import Row
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.retrieval.counts import TERMS

_IN_THE_VECTOR = {"network": slice(-2), "recent": slice(-2, -1), "total": slice(-1, None)}
_ITEMS_SHOWN = 5


def retriever_terms(retriever: CandidateRetriever, context: Row, item: Any) -> dict[str, Any]:
    """Return the item's score, the terms that add up to it, and the user's last items."""
    items, rule = retriever.items, retriever.rule
    at, is_known = items.locate(hashes_of([item], "The item", items.format))
    if not is_known[0]:
        raise UserError(f"The catalogue has no item {item!r:.80}, so /rank puts it last.")
    query, terms = retriever.query(context, Budget()), {}
    for name, places in _IN_THE_VECTOR.items():
        part = np.zeros_like(query.vector)
        part[places] = query.vector[places]
        terms[name] = float(retriever.by_product.scores(part, at)[0])
    weights = np.array([getattr(rule.weights, name) for name in TERMS])
    counted = rule.terms(one_history(query.history), weights > 0, query.live)
    own = counted.values[counted.items == at[0]].sum(axis=0) * weights
    terms |= dict(zip(TERMS, own.tolist(), strict=True))
    score = float(retriever.scores(query, at)[0])
    if query.live:
        terms["trending"] = score - sum(terms.values())
    effects = sorted(terms.items(), key=lambda pair: -abs(pair[1]))
    return {
        "score": score,
        "effects": [{"term": name, "effect": effect} for name, effect in effects],
        "events": len(query.history),
        "last_items": items.ids(query.history[-_ITEMS_SHOWN:]),
    }
