"""A trained day before the gate: its own checks, the comparison, and a second try recalibrated."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from xcrossnet_rec.daily import checks
from xcrossnet_rec.daily.checks import Limits
from xcrossnet_rec.daily.lineage import shipped_ancestors
from xcrossnet_rec.daily.record import Day
from xcrossnet_rec.data.prepare.job import prepare
from xcrossnet_rec.export.gate import Margins, Verdict, judge
from xcrossnet_rec.learners.registry import load_run
from xcrossnet_rec.runs import recalibration
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.scoring import open_model
from xcrossnet_rec.tasks.base import Metrics
from xcrossnet_rec.tasks.held_out import HeldOut
from xcrossnet_rec.tasks.metric import Metric
from xcrossnet_rec.training.warm_start import parent_report

_PROFILED_ROWS = 50_000


class Judging:
    def __init__(self, run: RunFolder, day: Day, margins: Margins) -> None:
        self._run, self._day, self._margins = run, day, margins
        self._config = run.config()
        self._data = prepare(config := run.self_contained(self._config))
        if day.parent and next(self._data.parsed_rows("valid"), None) is None:  # as in version 1
            self._data = prepare(config, {"data.cache": str(run.scratch)})
        self._monitored = [Metric.of(self._config.train.monitor, self._config.data)]
        self._ancestors = shipped_ancestors(day)
        recalibration.forget(run.path)  # of an earlier attempt

    @cached_property
    def commonest(self) -> dict[str, float]:
        rows = next(self._data.splits["valid"].batches(_PROFILED_ROWS, seed=0))
        return checks.commonest_shares(self._data.layout, rows)

    def check_day(self, valid: Metrics, limits: Limits) -> None:
        """Refuse a broken day. What is usual is the last shipped day's, so that it cannot creep."""
        report = parent_report(self._run) or {}
        shipped = Day.read(self._ancestors[0]) if self._ancestors else None
        usual = (shipped and shipped.valid) or report.get("own_valid")
        shares = (shipped and shipped.commonest) or {}
        faults = [
            *checks.label_faults(
                self._data.layout.tasks, valid, report.get("valid"), usual, limits
            ),
            *checks.lost_columns(report.get("drift", ()), self.commonest, shares),
        ]
        origins = {"Its parent": report.get("run")}
        origins["The usual day"] = self._ancestors[0].path if shipped else report.get("run")
        checks.refuse(faults, valid, origins)

    def on_validation_rows(self, bundle: Path | None) -> Verdict | None:
        """Against the serving `bundle` or, if that was lost, its run. None if there is neither."""
        former = bundle or (self._ancestors[0].path if self._ancestors else None)
        if former is None:
            return None
        new, baseline = self._held_out(self._run.path), self._held_out(former)
        week_old = self._held_out(self._ancestors[-1].path) if self._ancestors[1:] else None
        gate = judge(new, baseline, self._margins, self._monitored, week_old=week_old)
        shipped = [run.path for run in self._ancestors] or [former]
        origins = {"baseline": shipped[0], "older": shipped[-1]}
        gate = replace(gate, origins=origins)
        if not self.may_recalibrate(gate):
            return gate
        times = [
            np.zeros(r.size) if r.times is None else r.times
            for r in self._data.parsed_rows("valid")
        ]
        earlier, later = np.array_split(np.argsort(np.concatenate(times), kind="stable"), 2)
        new = self.recalibrate(gate, earlier)
        if new.take(later).metrics()[new.tasks[0].ordering] is None:
            return gate
        again = judge(new.take(later), baseline.take(later), self._margins, self._monitored)
        # Its order of the rows has passed already, on twice as many.
        faults = tuple(fault for fault in again.faults if fault.is_of_scale)
        return replace(again, faults=faults, origins=origins)

    def may_recalibrate(self, gate: Verdict) -> bool:
        is_scale_alone = all(fault.is_of_scale for fault in gate.faults)
        return bool(gate.faults) and is_scale_alone and self._margins.calibration is None

    def recalibrate(self, gate: Verdict, rows: np.ndarray | slice = slice(None)) -> HeldOut:
        """Mend the tasks at fault on these validation `rows`, and predict for them all."""
        run = load_run(self._run.path)
        raw = HeldOut.joined(
            HeldOut.of(run.layout.tasks, clean, run.raw_outputs(run.encoder.transform(clean)))
            for clean in self._data.parsed_rows("valid")
        )
        names = {fault.task for fault in gate.faults}
        outcomes = recalibration.fit(run.layout.outcomes, raw.take(rows), names)
        recalibration.write(self._run.path, outcomes)
        return replace(raw, predictions=outcomes.predict(raw.predictions))

    def _held_out(self, model: Path) -> HeldOut:
        """The day's validation rows, with the labels of the tasks that `model` has."""
        opened, tasks = open_model(model), self._data.layout.tasks
        names = [task.name for task in tasks]
        # A later day may add tasks, and the first stays first.
        places = [names.index(task.name) if task.name in names else 0 for task in opened.tasks]
        kept = [at for at, task in enumerate(opened.tasks) if not at or task.name in names]
        whole = HeldOut.joined(
            HeldOut.of(tasks, rows, opened.predictions(rows)[:, kept])
            for rows in self._data.parsed_rows("valid")
        )
        own = [places[at] for at in kept]
        return replace(whole, tasks=tuple(tasks[at] for at in own), targets=whole.targets[:, own])
