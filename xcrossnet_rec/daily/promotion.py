"""Take a trained day through its own checks and the gate, and into the bundle."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np

from xcrossnet_rec.daily import checks
from xcrossnet_rec.daily.checks import Limits
from xcrossnet_rec.daily.lineage import shipped_ancestors
from xcrossnet_rec.daily.record import Day
from xcrossnet_rec.data.prepare.job import prepare
from xcrossnet_rec.export.exporter import export_bundle
from xcrossnet_rec.gate.promotion import Holdout, compare
from xcrossnet_rec.gate.verdict import GateRefused, Margins, Verdict
from xcrossnet_rec.learners.registry import load_run
from xcrossnet_rec.migrations.prepared import with_samples
from xcrossnet_rec.runs import recalibration
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.tasks.base import Floats, Metrics
from xcrossnet_rec.tasks.held_out import HeldOut
from xcrossnet_rec.training.warm_start import parent_report

_PROFILED_ROWS = 50_000


class Promotion:
    def __init__(self, run: RunFolder, day: Day, margins: Margins) -> None:
        self._run, self._margins = run, margins
        self._config = run.config()
        config = run.self_contained(self._config)
        elsewhere = partial(prepare, config, {"data.cache": str(run.scratch)})
        self._data = with_samples(prepare(config), elsewhere)
        self._ancestors = shipped_ancestors(day)
        recalibration.forget(run.path)  # of an earlier attempt
        rows = next(self._data.splits["valid"].batches(_PROFILED_ROWS, seed=0))
        self.commonest = checks.commonest_shares(self._data.layout, rows)

    def check_day(self, valid: Metrics, limits: Limits) -> None:
        """Refuse a broken day. What is usual is the last shipped day's, so that it cannot creep."""
        report = parent_report(self._run) or {}
        shipped = Day.read(self._ancestors[0]) if self._ancestors else None
        usual = (shipped and shipped.valid) or report.get("own_valid")
        shares = (shipped and shipped.commonest) or {}
        tasks, parent = self._data.layout.tasks, report.get("run")
        faults = [
            *checks.label_faults(tasks, valid, report.get("valid"), usual, limits),
            *checks.lost_columns(report.get("drift", ()), self.commonest, shares),
        ]
        runs = {"Its parent": parent}
        runs["The usual day"] = self._ancestors[0].path if shipped else parent
        if faults:
            raise GateRefused(
                "The day is refused, and nothing was replaced. Check its labels and features. "
                f"On its {valid['rows']:,} validation rows:"
                + "".join(f"\n  {one}" for one in faults)
                + "".join(f"\n{name} is {run}." for name, run in runs.items() if run)
            )

    def deploy(
        self,
        bundle: Path,
        is_serving: bool,
        holdout: str | Path | None,
        quantize: Literal["int8", "fp16"] | None,
    ) -> Verdict | None:
        """Export the run unless the gate refuses it. Return None if there was nothing to beat."""
        export = partial(export_bundle, self._run.path, bundle, quantize=quantize)
        if holdout is None or not is_serving:
            if verdict := self._on_validation_rows(bundle if is_serving else None):
                verdict.enforce()
            export()
            return verdict
        export = partial(
            export,
            baseline=bundle,
            holdout=holdout,
            auc_margin=self._margins.auc,
            calibration_margin=self._margins.calibration,
        )
        try:
            return export().gate
        except GateRefused as refusal:
            if refusal.gate is None or not self._may_recalibrate(refusal.gate):
                raise
            self._recalibrate(refusal.gate)
        return export().gate

    def _on_validation_rows(self, bundle: Path | None) -> Verdict | None:
        """Judge the run against the serving `bundle` or, if that was lost, against its run."""
        runs = [run.path for run in self._ancestors]
        if (champion := bundle or next(iter(runs), None)) is None:
            return None
        older = runs[-1] if runs[1:] else None
        rows = partial(self._data.parsed_rows, "valid")
        holdout = Holdout("The validation split", lambda _: rows(), self._data.layout.tasks)
        new, old = holdout.score(self._run.path), holdout.score(champion)
        week_old = holdout.score(older) if older else None
        origins = {"baseline": [*runs, champion][0], "older": older}
        verdict = replace(compare(new, old, self._margins, self._config, week_old), origins=origins)
        if not self._may_recalibrate(verdict):
            return verdict
        times = np.concatenate([np.zeros(r.size) if r.times is None else r.times for r in rows()])
        earlier, later = np.array_split(np.argsort(times, kind="stable"), 2)
        predictions, is_later = self._recalibrate(verdict, earlier), np.zeros(len(times), bool)
        is_later[later] = True
        new, old = new.with_predictions(predictions).within(is_later), old.within(is_later)
        if new.metrics[new.sample.tasks[0].ordering] is None:
            return verdict
        again = compare(new, old, self._margins, self._config)
        # Its order of the rows has passed already, on twice as many.
        faults = tuple(fault for fault in again.faults if fault.is_of_scale)
        return replace(again, faults=faults, origins=origins)

    def _may_recalibrate(self, verdict: Verdict) -> bool:
        is_scale_alone = all(fault.is_of_scale for fault in verdict.faults)
        return bool(verdict.faults) and is_scale_alone and self._margins.calibration is None

    def _recalibrate(self, verdict: Verdict, rows: np.ndarray | slice = slice(None)) -> Floats:
        """Refit the tasks at fault on these validation `rows`, and predict for all of them."""
        run = load_run(self._run.path)
        raw = HeldOut.joined(
            HeldOut.of(run.layout.tasks, part, run.raw_outputs(run.encoder.transform(part)))
            for part in self._data.parsed_rows("valid")
        )
        names = {fault.task for fault in verdict.faults}
        outcomes = recalibration.fit(run.layout.outcomes, raw.take(rows), names)
        recalibration.write(self._run.path, outcomes)
        return outcomes.predict(raw.predictions)
