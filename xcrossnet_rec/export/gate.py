"""The check that keeps a worse model from replacing the one that is serving.

A drop counts if it passes a margin and chance cannot explain it. A margin that the user gives is
applied as it stands, with no test.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import sqrt
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from xcrossnet_rec.bundle.blocks import rows_within_state
from xcrossnet_rec.config import Config
from xcrossnet_rec.data.read.files import Source
from xcrossnet_rec.data.scoring_input import read_parsed
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.scoring import open_model
from xcrossnet_rec.tasks.base import Metrics, Task
from xcrossnet_rec.tasks.collector import Collector
from xcrossnet_rec.tasks.held_out import HeldOut, Thinned
from xcrossnet_rec.tasks.influence import Influence
from xcrossnet_rec.tasks.metric import BASELINES, Metric, of_task, shown, title
from xcrossnet_rec.tasks.significance import holm, paired

LEVEL = 0.04
"""The most chance, over all tasks and metrics, that the tests refuse an equally good model."""
AUC_MARGIN, CALIBRATION_MARGIN = 0.002, 0.05
_MOST_TESTED = 4_000_000  # predictions. Of more, every k-th row is tested


@dataclass(frozen=True)
class Margins:
    """None: the default margin, and a test."""

    auc: float | None = None
    calibration: float | None = None

    def __post_init__(self) -> None:
        if not all(margin is None or margin >= 0 for margin in (self.auc, self.calibration)):
            raise UserError("--auc-margin and --calibration-margin must be 0 or more.")


class Fault(NamedTuple):
    task: str
    text: str
    is_of_scale: bool = False  # then recalibration may mend it


@dataclass(frozen=True)
class Verdict:
    """Two models' metrics on the same held-out rows, and what speaks against the new one."""

    tasks: tuple[Task, ...]
    new: Metrics
    baseline: Metrics
    faults: tuple[Fault, ...]
    older: Metrics | None = None
    """Those of a model that shipped before the baseline."""
    origins: Mapping[str, object] = field(default_factory=dict)
    """Where the `baseline` and the `older` model lie."""

    def enforce(self) -> None:
        if self.faults:
            faults = " and ".join(fault.text for fault in self.faults)
            message = f"The new model is refused, and nothing was replaced: {faults}."
            raise GateRefused(f"{message}\n{self}", self)

    def __str__(self) -> str:
        lines, models = [], {"older": self.older, "baseline": self.baseline, "new": self.new}
        for at, task in enumerate(self.tasks):
            new = of_task(self.new, task.name, at)
            keys = [task.ordering, f"group_{task.ordering}", task.error, "calibration"]
            titles = {key: f"{title(key):>8}" for key in keys if key in new}
            heading = f"On {new['rows']:,} held-out rows" + f" of {task.name}" * task.optional
            lines.append("  ".join([heading, *titles.values()]))
            for name, metrics in models.items():
                own = of_task(metrics or {}, task.name, at)
                cells = (shown(own.get(key)).rjust(len(text)) for key, text in titles.items())
                lines += ["  ".join([name.rjust(len(heading)), *cells])] if own else []
            for name, own in new.get("baselines", {}).items():
                cells = (shown(own[key]).rjust(len(titles[key])) for key in titles if key in own)
                lines.append("  ".join([BASELINES[name].rjust(len(heading)), *cells]))
        lines += [f"The {name} model is {at}." for name, at in self.origins.items() if models[name]]
        return "\n".join(lines)


class GateRefused(UserError):
    exit_status = 3

    def __init__(self, message: str, gate: Verdict | None = None) -> None:
        super().__init__(message)
        self.gate = gate


def guessing_error(task: Task, metrics: Metrics) -> float:
    """The standard error of random scores' AUC or XAUC, on the rows behind these metrics."""
    rows, rate = metrics["rows"], task.label_summary(metrics).nonzero_rate
    rate = rate if task.is_event else min(rate, 0.5)  # amounts other than 0 also differ
    return sqrt((rows + 1) / (12 * rows**2 * rate * (1 - rate)))


def gate_on(
    holdout: Source, new: Path, baseline: str | Path, margins: Margins, config: Config | None
) -> Verdict:
    """Judge two runs or bundles on raw rows."""
    (ours, exact), (theirs, others) = score_file(new, holdout), score_file(baseline, holdout)
    also = [Metric.of(config.train.monitor, config.data)] if config else []
    return replace(
        judge(ours, theirs, margins, also, (exact, others)), origins={"baseline": baseline}
    )


def score_file(model: str | Path, source: Source) -> tuple[HeldOut, Metrics]:
    """A bounded sample of the rows with their predictions, and the metrics of them all."""
    opened, sample = open_model(model), Thinned(_MOST_TESTED)
    with TemporaryDirectory() as scratch:
        collector = Collector(opened.tasks, Path(scratch))
        for rows, _ in read_parsed(opened.reader.row_parser(labelled=True), source):
            rows_within_state(opened.reader, rows, refuse=True)
            part = HeldOut.of(
                opened.tasks, rows, opened.predictions(rows), opened.popularity_scores(rows)
            )
            collector.add(
                part.targets, part.predictions, part.weights, part.groups, part.popularity
            )
            sample.add(part)
        return sample.whole(source), collector.summary()


class _Claim(NamedTuple):
    """That the new model is worse in one way."""

    fault: Fault
    passes_margin: bool
    p: float | None  # one-sided. None: the margin alone decides


def judge(
    new: HeldOut,
    baseline: HeldOut,
    margins: Margins,
    also: Sequence[Metric] = (),
    metrics: tuple[Metrics, Metrics] | None = None,
    week_old: HeldOut | None = None,
) -> Verdict:
    """`also` adds metrics to each task's usual ones. `metrics` stand in for the two samples' own.

    A model that is a little worse each day passes each day's test. `week_old`, an earlier model,
    shows the sum of those steps.
    """
    ours, theirs = metrics or (new.metrics(), baseline.metrics())
    main = new.tasks[0]
    if ours[main.ordering] is None:
        raise UserError(f"The holdout cannot judge a model. {ours['message']}")
    claims = [c for duel in _duels(new, ours, baseline, theirs) for c in duel.claims(margins, also)]
    older = None
    if week_old is not None and margins.auc is None:
        for duel in _duels(new, ours, week_old, older := week_old.metrics()):
            found = duel.claims(margins, also, "older model")
            claims += [claim for claim in found if not claim.fault.is_of_scale]
    adjusted = iter(holm([claim.p for claim in claims if claim.p is not None]))
    faults = []
    for fault, passes_margin, p in claims:
        p = p if p is None else next(adjusted)
        if passes_margin and (p is None or p < LEVEL):
            evidence = "" if p is None else f", with p = {p:.1g}"
            faults.append(fault._replace(text=fault.text + evidence))

    # Where the holdout's own labels are noise, both models score 0.5 and neither is worse.
    chance = 0.5 + 3 * guessing_error(main, ours)
    if ours != theirs and ours[main.ordering] + _or(margins.auc, AUC_MARGIN) < chance:
        text = f"on so many rows, chance alone reaches an {title(main.ordering)} of {chance:.4f}"
        faults.append(Fault(main.name, text))
    return Verdict(new.tasks, ours, theirs, tuple(faults), older)


@dataclass(frozen=True)
class _Duel:
    """Two models on one task: each one's rows of that task alone, and its metrics."""

    new: HeldOut
    old: HeldOut
    ours: Metrics
    theirs: Metrics
    subject: str

    @property
    def task(self) -> Task:
        return self.new.tasks[0]

    def claims(
        self, margins: Margins, also: Sequence[Metric], than: str = "baseline"
    ) -> Iterator[_Claim]:
        task = self.task
        usual = [next(iter(task.signs(False))), task.ordering, f"group_{task.ordering}"]
        asked = [one.metric for one in also if one.task.name == task.name]
        for metric in dict.fromkeys([*usual, *asked]):
            if self._is_defined(metric):
                yield self._drop(Metric(task, metric), margins.auc, than)
        if self._is_defined("calibration"):
            yield self._drift(margins.calibration)

    def _is_defined(self, metric: str) -> bool:
        return self.ours.get(metric) is not None and self.theirs.get(metric) is not None

    def _drop(self, monitor: Metric, given: float | None, than: str) -> _Claim:
        metric, sign, margin, p = monitor.metric, monitor.sign, _or(given, AUC_MARGIN), None
        lost = sign * (self.theirs[metric] - self.ours[metric])
        # Two models may read a file's rows differently. Then nothing pairs them.
        is_paired = np.array_equal(self.new.targets, self.old.targets, equal_nan=True)
        if is_paired and (given is None or metric != self.task.ordering):
            rival = replace(self.new, predictions=self.old.predictions)
            ours, theirs = self.new.influence(0, metric), rival.influence(0, metric)
            test = paired(ours, theirs, self.new.judged(0).groups, monitor.is_grouped)
            p = test.p / 2 if test and sign * test.difference < 0 else 1.0
        gap = f"{shown(lost)} {'lower' if sign > 0 else 'higher'} than the {than}'s"
        text = f"{self.subject} {title(metric)} is {gap} (--auc-margin is {margin:g})"
        # An error is in the label's units, so its margin is a share of it.
        passes = lost > (margin if sign > 0 else margin * self.theirs[metric])
        return _Claim(Fault(self.task.name, text, is_of_scale=sign < 0), passes, p)

    def _drift(self, given: float | None) -> _Claim:
        margin, p = _or(given, CALIBRATION_MARGIN), None
        drift = abs(self.ours["calibration"] - 1) - abs(self.theirs["calibration"] - 1)
        if given is None and (found := self.new.influence(0, "calibration")):
            perfect = Influence(1.0, np.zeros_like(found.rows))
            test = paired(found, perfect, self.new.judged(0).groups)
            p = test.p if test else 1.0
        text = f"{self.subject} calibration is {drift:.4f} further from 1 than the baseline's"
        fault = Fault(self.task.name, f"{text} (--calibration-margin is {margin:g})", True)
        return _Claim(fault, drift > margin, p)


def _duels(new: HeldOut, ours: Metrics, old: HeldOut, theirs: Metrics) -> Iterator[_Duel]:
    """One for each task that both have. Main tasks of different names are taken to be the same."""
    require_comparable(new.tasks[0], old.tasks)
    names = [task.name for task in old.tasks]
    for at, task in enumerate(new.tasks):
        there = names.index(task.name) if task.name in names else 0
        if old.tasks[there].kind == task.kind and (task.name in names or not at):
            metrics = of_task(ours, task.name, at), of_task(theirs, names[there], there)
            subject = f"its {task.name}" if len(new.tasks) > 1 else "its"
            yield _Duel(new.only(at), old.only(there), metrics[0], metrics[1], subject)


def require_comparable(main: Task, baseline: Sequence[Task]) -> None:
    if next((task for task in baseline if task.name == main.name), baseline[0]).kind != main.kind:
        raise UserError(
            f"The baseline does not predict '{main.name}', so the two cannot be compared. Name "
            "one that does, or ship to another folder."
        )


def _or(given: float | None, default: float) -> float:
    return default if given is None else given
