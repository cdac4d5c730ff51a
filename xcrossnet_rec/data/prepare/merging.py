"""Merge the new files' rows with the lineage's event log, and sort out which are to be learnt.

Each label of an event is learnt once, as soon as it is known and older than its task's delay.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from xcrossnet_rec.data.derive.clock import DAY, HOUR, NEVER, SECOND, WEEK, Hours, spelled
from xcrossnet_rec.data.derive.side_table import NO_KEY
from xcrossnet_rec.data.executors.engines import Executor
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.prepare.inputs import InputFiles
from xcrossnet_rec.data.prepare.matching import Flags, Matcher
from xcrossnet_rec.data.prepare.staging import Chunk, numbered
from xcrossnet_rec.data.row_parser import ParsedRows
from xcrossnet_rec.data.store.dataset import EventStatistics
from xcrossnet_rec.data.store.event_log import (
    IDENTITY,
    EventLog,
    Part,
    hours_of,
    identities_of,
    moments_of,
)
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.tasks.outcomes import Outcomes

RETENTION = 30 * DAY
_FEW_ROWS, _FEW_SHARE = 5, 0.01  # past the horizon, so few are wrong clocks and not a late day
_JUDGED_ROWS = 2_000  # validate, if the files had enough, however many of theirs were learnt

# What becomes of a row.
EVENTS = "events"  # it counts for histories and counters
SPLIT = "split"  # it is trained on or held out, as `data.split` says
TRAINED = "trained"  # it is trained on, having been held out before or for a label that matured
WAITING = "waiting"  # it is kept for a later run


class Status(NamedTuple):
    """Of a new chunk's B rows."""

    is_event: Flags  # the copy that counts
    is_old: Flags  # it would count, were it not past the horizon
    is_distinct: Flags  # the copy that stands in its split
    is_seen: Flags  # an earlier run was given it
    is_learnt: Flags  # [B, T]
    was_offered: Flags  # [B, T]


@dataclass(frozen=True)
class Merge:
    """The new rows and the log, once each row's fate is known."""

    inputs: InputFiles
    log: EventLog
    matcher: Matcher
    digests: Sequence[str]  # of the files in `data.train`
    hours: Hours = field(default_factory=Hours)  # of all events, old and new
    settled: Hours = field(default_factory=Hours)  # past the horizon, and given again unchanged
    end: int = NEVER
    changed: int = NEVER  # the start of the first hour whose events changed
    statistics: EventStatistics = field(default_factory=EventStatistics)
    least_valid: int = 0
    chunks: dict[str, list[Chunk]] = field(default_factory=dict)  # by what becomes of their rows
    untouched: Sequence[Part] = ()  # of the log's kept rows, which go on waiting as they are

    @classmethod
    def of(
        cls,
        executor: Executor,
        inputs: InputFiles,
        log: EventLog,
        chunks: Sequence[Chunk],
        digests: Sequence[str],
        work: Workspace,
    ) -> Self:
        matcher = Matcher(chunks, log, inputs.schema, work).run(executor, inputs.identity_rules)
        merge = cls(inputs, log, matcher, digests)
        return merge._with_clock(executor)._with_fates(executor)

    @cached_property
    def outcomes(self) -> Outcomes:
        return Outcomes(self.inputs.schema.tasks)

    @property
    def horizon(self) -> int:
        """Return the moment before which later runs take no more events."""
        delay = round(max(0, *self.outcomes.delays) * SECOND)
        retention = max(RETENTION, delay + WEEK, *(one.window for one in self.inputs.from_log))
        return max(self.log.index.horizon, (self.end - retention) // HOUR * HOUR)

    @property
    def _now(self) -> float:
        return (self.end - self.inputs.tick) / SECOND

    def status(self, number: int, rows: ParsedRows) -> Status:
        chunk, matches = self.matcher.chunks[number], self.matcher.matches(number)
        moments, has_identity = moments_of(rows), identities_of(rows) != NO_KEY
        is_past = (moments > NEVER) & (moments < self.log.index.horizon)
        is_past &= has_identity | self.inputs.has_state
        # With no state to count them in, rows that the log cannot place are simply learnt.
        is_closed = is_past & (np.isin(moments // HOUR, self.settled.hours) | self.inputs.has_state)
        if chunk.source == "train" and self.inputs.data.repeats == "merge":
            is_closed |= ~has_identity & (self.digests[chunk.file] in self.log.index.learnt_files)
        return Status(
            is_event=~matches.is_replaced & ~is_past & ~is_closed,
            is_old=~matches.is_replaced & is_past,
            is_distinct=~matches.is_repeated,
            is_seen=matches.is_known | is_closed,
            is_learnt=(matches.was_offered & ~matches.is_kept) | is_closed[:, None],
            was_offered=matches.was_offered | is_closed[:, None],
        )

    def _with_clock(self, executor: Executor) -> Self:
        """Count the events of each hour, which tells where the log ends."""
        inputs, index, given = self.inputs, self.log.index, len(self.matcher.chunks)
        before = Hours.parse(index.hours)
        if not inputs.is_dated:
            return replace(self, hours=before, end=index.end)
        segments = range(given, given + len(index.segments))
        sources = [*range(given), *filter(self.matcher.is_touched, segments)]
        found = executor.map(self._count_hours, sources, stage="count events")
        added, old, replaced = (Hours.total(map(Hours.parse, x)) for x in zip(*found, strict=True))
        hours = before + added - replaced
        end = max(hours.latest() + inputs.tick, index.horizon)
        is_settled, notes = old.are_in(before), []
        if (unknown := old.only(~is_settled)).events:
            at = next(
                at for at, x in enumerate(found) if unknown.hours[0] in Hours.parse(x[1]).hours
            )
            notes.append(self._past_horizon(unknown, added.events, self.matcher.chunks[at]))
        if (strays := added.only(added.table[:, 3] >= end)).events and inputs.needs_times:
            notes.append(
                f"{strays.events:,} rows are dated well after the rest of the log, which ends at "
                f"{spelled(end)}. The latest is at {spelled(int(strays.table[-1, 3]))}. They count "
                "for no history or counter until the log reaches them."
            )
        changed = min((*added.hours[:1] * HOUR, *replaced.hours[:1] * HOUR), default=end)
        return replace(
            self,
            hours=hours,
            settled=old.only(is_settled),
            end=end,
            changed=int(changed),
            statistics=EventStatistics(notes=tuple(notes)),
        )

    def _count_hours(self, source: int) -> list[str]:
        """Return the hours of the events that a source adds, has past the horizon, and loses."""
        if source >= len(self.matcher.chunks):
            part = self.matcher.parts[source - len(self.matcher.chunks)]
            lost = self.matcher.matches(source).is_replaced
            return ["", "", hours_of(self.log.read(part, self.inputs.schema), lost).stored()]
        rows = self.matcher.chunks[source].read([IDENTITY])
        status = self.status(source, rows)
        return [*(hours_of(rows, x).stored() for x in (status.is_event, status.is_old)), ""]

    def _past_horizon(self, old: Hours, others: int, chunk: Chunk) -> str:
        """Refuse rows that could be repeats or late, or word the warning of a few."""
        files = [file for source in self.inputs.sources.values() for file in source]
        what = (
            f"{old.events:,} rows, such as one of {spelled(int(old.table[0, 3]))} in "
            f"{files[chunk.file].name}, lie past the event log's retention, which begins at "
            f"{spelled(self.log.index.horizon)}. Nothing tells whether they were given before."
        )
        if not self.inputs.has_state:
            return f"{what} They are learnt."
        if old.events <= min(max(_FEW_ROWS, _FEW_SHARE * others), others / 4):
            return f"{what} They are left out."
        raise UserError(
            f"{what} Give only later rows. To count these too, start again from the whole log: "
            "without train.init_from, or with `retrain --afresh`."
        )

    def _with_fates(self, executor: Executor) -> Self:
        """Rewrite the chunks that lose rows, and stage the kept rows that are due."""
        chunks, index = self.matcher.chunks, self.log.index
        first_kept = len(chunks) + len(index.segments)
        kept = dict(enumerate(index.kept, first_kept))
        is_due = {at: part.due is None or part.due < self.end for at, part in kept.items()}
        sources = [
            *range(len(chunks)),
            *(x for x in kept if is_due[x] or self.matcher.is_touched(x)),
        ]
        found = executor.map(self._count_fates, sources, stage="count repeats")
        repeats, given, judgeable, seen, fresh, dropped, split = np.sum(found, axis=0).tolist()

        share = self.inputs.cut.valid
        least = min(round(share * judgeable), _JUDGED_ROWS) if seen else 0
        is_repeat = bool(seen and judgeable and (not fresh or split <= least))
        counts = {"repeats": repeats, "learnt_before": given if is_repeat else dropped}
        statistics = self.statistics.model_copy(update=counts | {"is_repeat": is_repeat})
        merge = replace(self, statistics=statistics, least_valid=0 if is_repeat else least)
        if is_repeat:
            sources = [x for x in sources if x not in kept or self.matcher.is_touched(x)]

        fates: dict[str, list[Chunk]] = {EVENTS: [], SPLIT: [], TRAINED: [], WAITING: []}
        derived = [one.column.name for one in self.inputs.derivations]
        pending = (self.outcomes, self._now) if self.outcomes.has_delay else None
        results = executor.map(merge._rewrite, sources, stage="drop repeats")
        # Kept rows are the older ones, so they come first in a split by order.
        for source, result in sorted(
            zip(sources, results, strict=True), key=lambda x: x[0] not in kept
        ):
            like = (
                replace(chunks[0], derived=())
                if source in kept
                else replace(chunks[source], derived=derived)
            )
            for fate, facts in result.items():
                chunk = replace(like, **facts, pending=pending, is_learnt=is_repeat)
                fates[fate].append(replace(chunk, is_held_back=fate == TRAINED))
        fates[SPLIT] = numbered(fates[SPLIT])
        if not any(chunk.source == "train" for chunk in fates[SPLIT]):
            raise UserError(
                f"No row of data.train has a label in '{self.inputs.schema.label}' that is old "
                "enough for its delay. Give rows that reach further back than that."
            )
        untouched = [part for at, part in kept.items() if at not in sources]
        return replace(merge, chunks=fates, untouched=untouched)

    def _read(self, source: int, whole: bool) -> ParsedRows:
        if source < len(self.matcher.chunks):
            names = [one.name for one in self.inputs.staged_inputs] * whole
            return self.matcher.chunks[source].read([IDENTITY, *names])
        part = self.matcher.parts[source - len(self.matcher.chunks)]
        return self.log.read(part, self.inputs.schema, self.inputs.kept_inputs if whole else ())

    def _fates(self, source: int, rows: ParsedRows) -> tuple[dict[str, Flags], Flags]:
        """Mark the rows of each fate, and the `[B, T]` labels that must not be learnt again."""
        has_label = ~np.isnan(np.asarray(rows.targets))
        is_pending = self._is_pending(rows)
        if source >= len(self.matcher.chunks):
            is_left, learnt = ~self.matcher.matches(source).is_replaced, np.zeros_like(has_label)
            is_due = is_left & (has_label & ~is_pending).any(axis=1)
            is_due &= ~(has_label & is_pending)[:, 0]
            # If the main label has a delay, only rows that have waited can judge the model.
            to_split = is_due & has_label[:, 0] & (self.outcomes.delays[0] > 0)
            fates = {SPLIT: to_split, TRAINED: is_due & ~to_split, WAITING: is_left & ~is_due}
            return {WAITING: is_left} if self.statistics.is_repeat else fates, learnt
        status = self.status(source, rows)
        fates = {EVENTS: status.is_event & bool(self.inputs.from_log)}
        if self.matcher.chunks[source].source != "train":
            return fates | {SPLIT: status.is_distinct}, np.zeros_like(has_label)
        is_owed = has_label & ~status.is_learnt
        is_useful = status.is_distinct & (~status.is_seen | is_owed.any(axis=1))
        if self.statistics.is_repeat:
            to_split = status.is_distinct & ~is_pending[:, 0]
            return fates | {SPLIT: to_split, WAITING: is_useful}, status.is_learnt
        to_split = is_useful & ~is_pending[:, 0] & ~status.is_learnt[:, 0]
        is_due = is_useful & status.is_learnt[:, 0] & (is_owed & ~is_pending).any(axis=1)
        fates |= {SPLIT: to_split, TRAINED: is_due, WAITING: is_useful & ~to_split & ~is_due}
        return fates, status.is_learnt

    def _is_pending(self, rows: ParsedRows) -> Flags:
        ages = np.full(rows.size, np.inf) if rows.times is None else self._now - rows.times
        return np.asarray(ages[:, None] < self.outcomes.delays)

    def _count_fates(self, source: int) -> list[int]:
        rows = self._read(source, whole=False)
        fates, _ = self._fates(source, rows)
        if source >= len(self.matcher.chunks):
            return [0] * 6 + [int(fates[SPLIT].sum())]
        status = self.status(source, rows)
        given = status.is_distinct & (self.matcher.chunks[source].source == "train")
        is_new = (~np.isnan(np.asarray(rows.targets)) & ~status.was_offered).any(axis=1)
        is_used = np.any([marks for fate, marks in fates.items() if fate != EVENTS], axis=0)
        counted = (
            ~status.is_distinct,
            given,
            given & ~self._is_pending(rows)[:, 0],
            given & status.is_seen,
            given & (is_new | ~status.is_seen),
            given & ~is_used,
            given & fates[SPLIT],
        )
        return [int(np.count_nonzero(one)) for one in counted]

    def _rewrite(self, source: int) -> dict[str, dict[str, Any]]:
        """Store the rows of each fate, unless they are the chunk as it is."""
        rows, is_new = self._read(source, whole=True), source < len(self.matcher.chunks)
        fates, is_learnt = self._fates(source, rows)
        like, stored = self.matcher.chunks[source if is_new else 0], dict[str, Any]()
        for fate, marks in ((fate, marks) for fate, marks in fates.items() if marks.any()):
            as_given = fate == EVENTS or (fate == SPLIT and self.statistics.is_repeat)
            hidden = is_learnt & (not as_given)
            if is_new and marks.all() and not hidden.any() and fate != WAITING:
                stored[fate] = {}
                continue
            own = replace(
                rows, targets=np.where(hidden, np.float32("nan"), np.asarray(rows.targets))
            )
            name, task = f"{fate}-{source}", self.inputs.schema.tasks[0]
            stored[fate] = like.store(name, own.take(np.flatnonzero(marks)), task)
        return stored

    def read_segment(self, source: int) -> ParsedRows:
        """Read one of the log's segments, less the events that new rows replace."""
        part = self.matcher.parts[source - len(self.matcher.chunks)]
        rows = self.log.read(part, self.inputs.schema, self.inputs.event_inputs)
        if not self.matcher.is_touched(source):
            return rows
        return rows.take(np.flatnonzero(~self.matcher.matches(source).is_replaced))
