"""Features that know the outcome: too good alone, too good together, or outcomes themselves."""

import re
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.columns.cells import parse_numbers
from xcrossnet_rec.columns.recognition import Cells, Holds
from xcrossnet_rec.data.init.draft import Draft

Keys = NDArray[np.int64]
"""`[B]` small integers, equal where the rows' values are alike."""

_GIVEN_AWAY, _STRONG, _STRONG_TOGETHER = 0.95, 0.8, 0.85  # AUC
_FAR = 1.5  # times the others' gain over chance
_FEWEST_TO_JUDGE, _FEWEST_TO_COMPARE = 10, 50  # rows of the rarer class
_MOST_ROWS, _MOST_PAIRED, _MOST_TOGETHER = 50_000, 24, 6
_OUTCOME = re.compile(
    r"((is|has|was|did)_)?(click|like|follow|comment|share|forward|purchase|order|convert|install|hate|buy)(e?d)?"
    r"|(is_)?(conversion|bought|add_to_cart|long_view|\w+_enter)|(play|watch|dwell|stay)_?(time|ms|seconds|duration)(_\w+)?"
)
_FIX = "known before the outcome, leave {} out with --ignore, or predict {} with --label."


def as_events(targets: NDArray[np.float32]) -> NDArray[np.float32]:
    """Whether each label is above the usual one, so that an amount is judged as a click is."""
    known = targets[~np.isnan(targets)]
    middle = np.median(known)
    above = targets > middle if middle < known.max() else targets >= middle
    return np.where(np.isnan(targets), np.nan, above).astype(np.float32)


def leak_warnings(draft: Draft, events: Mapping[str, NDArray[np.float32]]) -> Iterator[str]:
    """A column is named once, for the first label that it knows too much of."""
    features = {name: cells for name, cells in draft.cells.items() if draft.settings(name)}
    values: dict[str, NDArray[Any]] = {name: cells.codes for name, cells in features.items()}
    for cells in draft.holding(Holds.AMOUNT):
        values[cells.name] = cells.parsed(parse_numbers, draft.format).take(cells.codes)
    for label, happened in events.items():
        rows = np.flatnonzero(~np.isnan(happened))
        rows = np.random.default_rng(0).permutation(rows)[:_MOST_ROWS]
        judge = _Judge(happened[rows] == 1)
        keys = {name: judge.keys(column[rows]) for name, column in values.items()}
        which = f" for {label!r}" * (len(events) > 1)
        for names, warning in _leaks(judge, keys) if judge.rarer >= _FEWEST_TO_JUDGE else ():
            it, pronoun = ("it is", "it") if len(names) == 1 else ("they are", "them")
            yield f"{_listed(names)} {warning}{which}. Unless {it} {_FIX.format(pronoun, pronoun)}"
            values = {name: column for name, column in values.items() if name not in names}
    main = next(iter(events.values()))
    if outcomes := [name for name in values if _seems_an_outcome(features[name], main)]:
        yield f"{_listed(outcomes)} may be among the outcomes. Unless {_FIX.format('each', 'it')}"


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(map(repr, names[:-1])), repr(names[-1])]))


class _Judge:
    """Each half of the rows is scored by the other half's click rates, so ids do not overfit."""

    def __init__(self, clicks: NDArray[np.bool_]) -> None:
        self._clicks, self.rarer = clicks, min(clicks.sum(), (~clicks).sum())
        self._half_and_class = 2 * (np.arange(len(clicks)) % 2) + clicks

    def keys(self, values: NDArray[Any]) -> Keys:
        distinct, keys = np.unique(values, return_inverse=True)
        if values.dtype.kind != "f" or len(distinct) <= 20:
            return keys
        # Buckets hold equal shares of each class, so that a rare class has some to itself.
        known = [values[one & ~np.isnan(values)] for one in (self._clicks, ~self._clicks)]
        edges = np.unique([np.quantile(one, np.linspace(0, 1, 10)) for one in known if len(one)])
        places = np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")
        return np.unique(np.where(np.isnan(values), -1, places), return_inverse=True)[1]

    def auc(self, keys: Keys) -> float:
        counts = np.bincount(4 * keys + self._half_and_class, minlength=4 * keys.max() + 4).reshape(
            -1, 2, 2
        )
        counts = counts[counts.any(axis=(1, 2))]  # [key, half, class]
        other = counts[:, ::-1]
        rates = (other[..., 1] + self._clicks.mean()) / (other.sum(axis=2) + 1)
        ranks = np.unique(rates.ravel(), return_inverse=True)[1]
        no, yes = (np.bincount(ranks, counts[..., label].ravel()) for label in (0, 1))
        return float(yes @ (np.cumsum(no) - no / 2) / (yes.sum() * no.sum()))

    def best_together(
        self, keys: Mapping[str, Keys], alone: Mapping[str, float]
    ) -> tuple[list[str], float]:
        """The best pair of columns with few values, and then each column that adds to them."""
        few = sorted(
            (name for name in keys if keys[name].max() < 64), key=lambda name: -alone[name]
        )
        few = few[:_MOST_PAIRED]
        chosen, best = few[:1], alone[few[0]] if few else 0.5
        joint = np.zeros(len(self._clicks), np.int64)
        options = [list(pair) for pair in combinations(few, 2)]
        together: list[str] = []
        while options and len(together) < _MOST_TOGETHER:
            auc, added = max((self.auc(_crossed(joint, keys, names)), names) for names in options)
            if auc < best + 0.01:
                break
            chosen = together = together + added
            best, joint = auc, np.unique(_crossed(joint, keys, added), return_inverse=True)[1]
            options = [[name] for name in few if name not in together]
        return chosen, best


def _crossed(joint: Keys, keys: Mapping[str, Keys], names: list[str]) -> Keys:
    for name in names:
        joint = joint * (keys[name].max() + 1) + keys[name]
    return joint


def _leaks(judge: _Judge, keys: dict[str, Keys]) -> Iterator[tuple[list[str], str]]:
    alone = {name: judge.auc(column) for name, column in keys.items()}
    for name in [name for name in alone if alone[name] >= _GIVEN_AWAY]:
        yield [name], f"gives the label away: alone, it reaches AUC {alone.pop(name):.3f}"
    if judge.rarer < _FEWEST_TO_COMPARE:
        return
    ranked = sorted(alone, key=lambda name: -alone[name])
    for at in reversed(range(1, min(len(ranked), _MOST_TOGETHER))):
        weakest, rest = alone[ranked[at - 1]], alone[ranked[at]]
        if weakest >= _STRONG and weakest - 0.5 >= _FAR * (rest - 0.5):
            for name in ranked[:at]:
                yield (
                    [name],
                    f"is far stronger than the rest: where they reach AUC {rest:.3f} at most, it "
                    f"reaches {alone.pop(name):.3f}",
                )
            break
    names, auc = judge.best_together({name: keys[name] for name in alone}, alone)
    if len(names) > 1 and auc >= _STRONG_TOGETHER:
        others = {name: keys[name] for name in alone if name not in names}
        rest = max([judge.best_together(others, alone)[1], *(alone[name] for name in others)])
        if auc >= _GIVEN_AWAY or (others and auc - 0.5 >= _FAR * (rest - 0.5)):
            strongest = max(alone[name] for name in names)
            yield (
                names,
                f"may leak together: they reach AUC {auc:.3f}, and the best alone {strongest:.3f}",
            )


def _seems_an_outcome(cells: Cells, events: NDArray[np.float32]) -> bool:
    """By its name, or since it is set only after the label's event, as a purchase after a click."""
    if cells.named and _OUTCOME.fullmatch("_".join(cells.words)):
        return len(cells.present) <= 2 or "_" in cells.name.removeprefix("is_")
    unusual = events[cells.codes != np.bincount(cells.codes).argmax()]
    unusual = unusual[~np.isnan(unusual)]
    return bool(
        20 <= len(unusual) < len(events) / 2 and unusual.mean() > 0.99 and np.nanmean(events) < 0.7
    )
