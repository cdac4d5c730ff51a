"""Lists that are histories: their items are another column's values."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from xcrossnet_rec.arrays import starts_of
from xcrossnet_rec.columns.cells import Tokens, matches, parse_lists
from xcrossnet_rec.columns.recognition import Cells, Holds
from xcrossnet_rec.config.format import MAX_LIST_LENGTH
from xcrossnet_rec.data.init.draft import Draft

_HISTORY_WORDS = re.compile(
    r"hist\w*|seq\w*|recent\w*|last|prev\w*|past|watched|clicked|viewed|seen|bought|purchased|liked|played|behaviou?rs?"
)
_AMOUNT_WORDS = re.compile(
    r"ages?|times?|gaps?|days|hours|seconds|secs|ms|durations?|prices?|ago|counts?|ts|timestamps?"
)
_PAIRS_COMPARED = 2_000


@dataclass(frozen=True)
class _Lists:
    cells: Cells
    tokens: Tokens  # row for row

    @property
    def lengths(self) -> NDArray[np.int32]:
        return np.asarray(self.tokens.lengths)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """`[V]` uses of each item, and none of the missing one."""
        return (
            np.bincount(self.tokens.codes, minlength=len(self.tokens.values))
            * ~self.tokens.is_blank
        )

    def share(self, pattern: str) -> float:
        return float(self.counts @ matches(self.tokens.values, pattern) / max(self.counts.sum(), 1))

    def places(self, column: Cells) -> NDArray[np.int64]:
        """Each of the column's texts among the items, or -1."""
        values = self.tokens.values.cast(column.texts.type)
        return np.where(column.counts > 0, pc.index_in(column.texts, values).fill_null(-1), -1)


def find_histories(draft: Draft, user: str | None, events: NDArray[np.float32]) -> None:
    """`events` is 1 in the rows where the main outcome happened."""
    numbers = [
        one
        for name, one in draft.cells.items()
        if draft.decisions[name].reason.startswith("lists of")
    ]
    every = [_read(draft, cells) for cells in (*draft.holding(Holds.IDS), *numbers)]
    categories = draft.holding(Holds.ID)
    leaders: list[_Lists] = []
    targets = {one.cells.name: _target(one, categories, user) for one in every}
    for lists in sorted(every, key=lambda x: (not targets[x.cells.name], -len(x.tokens.values))):
        name, target = lists.cells.name, targets[lists.cells.name]
        leader = next((one for one in leaders if _line_up(one, lists, bool(target))), None)
        settings = (
            draft.settings(name)
            | {"kind": "sequence"}
            | ({"target": target.name} if target else {})
        )
        has_fractions = lists.share(r"^-?\d*\.\d+(e-\d+)?$") > 0.05
        if leader:
            settings["beside"], reason = leader.cells.name, f"lines up with {leader.cells.name!r}"
            is_named = any(map(_AMOUNT_WORDS.fullmatch, lists.cells.words))
            if target or not (has_fractions or (is_named and lists.share(r"^-?\d+$") == 1)):
                draft.revise(name, settings, reason)
            elif lists.share(r"^1\d{9}") > 0.9:
                draft.revise(name, None, f"{reason}, but holds times. Give each item's age instead")
            else:
                draft.revise(name, settings | {"buckets": "log"}, f"{reason}, and holds numbers")
        elif has_fractions:
            if draft.settings(name):
                draft.revise(name, None, "lists of numbers, which are neither ids nor a vector")
        elif target:
            leaders.append(lists)
            order = _order(lists, draft.cells[user]) if user else None
            reason = (
                "seen to be oldest first" if order == "oldest" else "assumed to be oldest first"
            )
            draft.revise(
                name, settings, f"values of {target.name!r}, whose table it shares; {reason}"
            )
            draft.warnings += [f"{name!r} {one}" for one in _warnings(lists, target, order, events)]


def _read(draft: Draft, cells: Cells) -> _Lists:
    separator = draft.settings(cells.name).get("separator", "|")
    parse = partial(parse_lists, separator=separator, limit=MAX_LIST_LENGTH, keep_missing=True)
    return _Lists(cells, cells.parsed(parse, draft.format).take(cells.codes))


def _target(lists: _Lists, categories: list[Cells], user: str | None) -> Cells | None:
    """The category that holds most of the items, and little else."""
    is_named = any(map(_HISTORY_WORDS.fullmatch, lists.cells.words))
    # Any two columns that count from 1 share values, so those need more to speak for them.
    by_chance = lists.share(r"^\d{1,7}$") > 0.9
    fits = []
    for column in categories:
        places = lists.places(column)
        shared = places >= 0
        if shared.sum() < 5:
            continue
        ours, theirs = lists.counts[places[shared]], column.counts[shared]
        overlap = min(ours.sum() / lists.counts.sum(), theirs.sum() / column.counts.sum())
        alike = (
            np.corrcoef(np.log(ours), np.log(theirs))[0, 1]
            if np.ptp(ours) and np.ptp(theirs)
            else 0
        )
        stems = {word.rstrip("s") for word in column.words} - {"id", ""}
        is_kin = (
            any(word.rstrip("s") in stems for word in lists.cells.words) and column.name != user
        )
        is_popular_in_both = alike > max(0.2, 4 / shared.sum() ** 0.5)
        if overlap > (0.5 if by_chance else 0.2) and (
            not by_chance or is_named or is_kin or is_popular_in_both
        ):
            fits.append(
                (
                    overlap + alike * is_popular_in_both + is_kin / 2 - (column.name == user) / 4,
                    column,
                )
            )
    return max(fits, key=lambda fit: fit[0])[1] if fits else None


def _line_up(leader: _Lists, other: _Lists, has_target: bool) -> bool:
    filled = leader.lengths > 0
    telling = has_target or np.ptp(leader.lengths) > 0
    return bool(telling and (leader.lengths == other.lengths)[filled].mean() > 0.99)


def _order(lists: _Lists, user: Cells) -> str | None:
    """Which end comes first. A user's shorter history is the old end of their longer one."""
    rows = np.lexsort((lists.lengths, user.codes))
    starts, votes = starts_of(lists.lengths), {"oldest": 0, "newest": 0}
    grows = (
        (np.diff(user.codes[rows]) == 0)
        & (np.diff(lists.lengths[rows]) > 0)
        & (lists.lengths[rows[:-1]] > 0)
    )
    for at in np.flatnonzero(grows)[:_PAIRS_COMPARED]:
        short, long = (
            lists.tokens.codes[starts[row] :][: lists.lengths[row]] for row in rows[at : at + 2]
        )
        votes["oldest"] += np.array_equal(short, long[: len(short)])
        votes["newest"] += np.array_equal(short, long[-len(short) :])
    fewer, more = sorted(votes, key=votes.__getitem__)
    return more if votes[more] >= 10 + 4 * votes[fewer] else None


def _warnings(
    lists: _Lists, target: Cells, order: str | None, events: NDArray[np.float32]
) -> Iterator[str]:
    if order == "newest":
        yield "seems to be newest first, and a sequence keeps its last items. Reverse the lists."
    lengths, codes = lists.lengths, lists.tokens.codes
    if not np.ptp(lengths) and lists.counts.max() > 0.2 * len(codes) and len(lists.counts) > 20:
        padding = lists.tokens.values[lists.counts.argmax()].as_py()[:30]
        yield f"seems to be padded with {padding!r}, which would count as an item. Remove that."
    is_own = codes == np.repeat(lists.places(target)[target.codes], lengths)
    owners = np.repeat(np.arange(len(lengths)), lengths)
    holds = np.bincount(owners[is_own], minlength=len(lengths)) > 0
    ends = np.append(is_own, False)[np.where(lengths > 0, np.cumsum(lengths) - 1, -1)]
    if min((events == 1).sum(), (events == 0).sum()) < 10:
        return
    for found, verb in ((holds, "holds"), (ends, "ends in")):
        yes, no = (found[events == label].mean() for label in (1, 0))
        if yes - no > 0.3:
            yield (
                f"may hold the row's own outcome: it {verb} the row's {target.name!r} in {yes:.0%} "
                f"of the positive rows and {no:.0%} of the others. End each history before its row."
            )
            return
