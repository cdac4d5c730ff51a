"""Prepare, train, gate and export one day, for `retrain`."""

import time
from functools import partial
from math import inf
from pathlib import Path
from typing import Any, Literal

from xcrossnet_rec.bundle.replacement import require_replaceable
from xcrossnet_rec.cluster.world import join
from xcrossnet_rec.config import Config, ConfigSource, Overrides, load_config
from xcrossnet_rec.daily import preflight
from xcrossnet_rec.daily.checks import Limits
from xcrossnet_rec.daily.lineage import find_parent, run_id, serving_run_id
from xcrossnet_rec.daily.promotion import Promotion
from xcrossnet_rec.daily.pruning import prune_days
from xcrossnet_rec.daily.record import DAY_FILE, Day
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.gate.verdict import GateRefused, Margins, Verdict
from xcrossnet_rec.runs import recalibration
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.settings import config_changes
from xcrossnet_rec.runs.training_log import TrainingLog
from xcrossnet_rec.storage import explained_os_errors
from xcrossnet_rec.training.job import learner_of, train
from xcrossnet_rec.training.warm_start import parent_report

_LENGTH = ("train.epochs", "train.max_steps", "train.patience")
_ONLY_AT_THE_END = 10**9  # steps between validations


@explained_os_errors()
def retrain(
    config: ConfigSource,
    out: str | Path,
    bundle: str | Path,
    overrides: Overrides = (),
    *,
    holdout: str | Path | None = None,
    afresh: bool = False,
    quantize: Literal["int8", "fp16"] | None = None,
    auc_margin: float | None = None,
    calibration_margin: float | None = None,
    drop_margin: float | None = None,
    rate_factor: float | None = None,
    keep_runs: int | None = None,
    quiet: bool = False,
) -> Day | None:
    """Continue the run that `bundle` came from in `out`, and replace `bundle` unless it is worse.

    A refusal raises `GateRefused`. An unset margin has a default, and then only what chance cannot
    explain is refused. `keep_runs` prunes all but so many days' runs. On several ranks, call it on
    each: all train, and then all but rank 0 return None.
    """
    given, run, bundle = load_config(config, overrides), RunFolder(out), Path(bundle).resolve()
    limits, margins = Limits(drop_margin, rate_factor), Margins(auc_margin, calibration_margin)
    if keep_runs is not None and keep_runs < 1:
        raise UserError("--keep-runs must be at least 1.")
    if quantize not in (None, "int8", "fp16"):
        raise UserError(f"--quantize is int8 or fp16, not '{quantize}'.")
    with join(given) as world:
        day = world.first(lambda: _begin(given, run, bundle, holdout, afresh))
        monitor = TrainingLog(world.rank == 0, quiet)
        parent = given.train.init_from or (None if afresh else day.parent)
        length = world.first(lambda: _fixed_length(given, run)) if parent else {}
        if (epochs := given.train.epochs or 1) > length.get("train.epochs", epochs):
            monitor.say(
                "A continued day never stops early, so it makes one pass. For all of "
                f"train.epochs={epochs}, set train.patience=null."
            )
        # A test split would only keep rows from training.
        changes = {"train.init_from": parent, "data.split.test": 0}
        check = partial(preflight.check_data, bundle=bundle, holdout=holdout)
        metrics = train(
            given, run.path, changes | length, quiet=quiet, on_prepared=check, only_new=True
        )
    if world.rank > 0:  # the group is closed, so no rank waits while the bundle is built
        return None

    with run.locked():
        day = Day.read(run) or day
        if day.verdict == "accepted":
            monitor.say(f"{run.path} was shipped before. Nothing was replaced.")
            return day
        serving, report = _still_serving(day, run, bundle), parent_report(run)
        figures = {"new": metrics["valid"], "baseline": report and report["valid"]}
        day = day.model_copy(update=figures | {"valid": metrics["valid"], "reason": None})
        if serving == run_id(run):  # exported by hand, or by an attempt that was then killed
            return day.write(run, verdict="accepted")
        promotion = Promotion(run, day, margins)
        facts: dict[str, Any] = {"sound": False, "commonest": promotion.commonest}
        try:
            promotion.check_day(metrics["valid"], limits)
            facts["sound"] = True
            gate = promotion.deploy(bundle, bool(serving), holdout, quantize)
        except GateRefused as refusal:
            day.write(
                run, verdict="refused", reason=str(refusal), **facts, **_figures(refusal.gate, run)
            )
            raise
        facts["own_margin"] = auc_margin is not None
        day = day.write(run, verdict="accepted", **facts, **_figures(gate, run))
    if day.recalibrated:
        monitor.say("Its calibration was off, so it was recalibrated before it was shipped.")
    if keep_runs and (pruned := prune_days(run, bundle, keep_runs)):
        monitor.say(f"Pruned the runs of {len(pruned)} old day{'s' * (len(pruned) > 1)}.")
    return day


def _fixed_length(config: Config, run: RunFolder) -> dict[str, int]:
    """Return the overrides under which a continued day's validation rows choose nothing.

    A length that early stopping could cut short is only a ceiling, and so many passes would
    overfit the day. A day that was begun with several validations goes on as it was.
    """
    if run.has_results() and run.config().train.validate_every != _ONLY_AT_THE_END:
        return {}
    settings, length = config.train, {"train.validate_every": _ONLY_AT_THE_END}
    passes = settings.epochs or (inf if settings.max_steps else 1)
    validates_often = settings.validate_every not in (None, _ONLY_AT_THE_END)
    is_ceiling = settings.patience and (validates_often or passes > settings.patience + 1)
    return length | {"train.epochs": 1} if is_ceiling else length


def _begin(
    config: Config, run: RunFolder, bundle: Path, holdout: str | Path | None, afresh: bool
) -> Day:
    """Choose the day's parent, and refuse before training whatever would block its deployment."""
    learner_of(config).require_continuable()
    if afresh and config.train.init_from:
        raise UserError("--afresh continues no run. Leave it out, or unset train.init_from.")
    if run.path.resolve().is_relative_to(bundle) or bundle.is_relative_to(run.path.resolve()):
        raise UserError("--out and --bundle lie one in the other. Give each a folder of its own.")
    preflight.check_config(config, bundle, holdout)
    require_replaceable(bundle)
    with run.locked():
        if (earlier := Day.read(run)) and earlier.pruned:
            raise UserError(
                f"{run.path} was pruned, and only its records, such as {DAY_FILE}, are left. To "
                "learn that day's rows again, choose another --out."
            )
        if run.has_results():
            day = _taken_up(config, run, bundle)
        else:
            serving, parent = serving_run_id(bundle), config.train.init_from
            if not (parent or afresh) and (found := find_parent(run, bundle, serving)):
                parent = str(found)
            day = Day(
                bundle=str(bundle),
                parent=parent,
                replaces=serving,
                began=time.time(),
                unshipped_before=_unshipped_days(parent, serving),
            )
        if day.verdict != "accepted":
            if holdout is None and _replaces_a_stranger(day, run):
                raise UserError(
                    f"This day does not continue the run that made {bundle}, so only raw rows "
                    "can compare the two. Give --holdout FILE, which neither has trained on."
                )
            day.write(run)
    return day


def _unshipped_days(parent: str | None, serving: str | None) -> int:
    """Count the refused days, up to `parent`, that have followed the serving model."""
    day = Day.read(RunFolder(Path(parent).expanduser())) if parent and serving else None
    return day.unshipped_before + 1 if day and day.sound and day.replaces == serving else 0


def _taken_up(config: Config, run: RunFolder, bundle: Path) -> Day:
    """Read the day that an earlier attempt began, and check that it can go on."""
    if (day := Day.read(run)) is None:
        raise UserError(
            f"{run.path} holds a run that `retrain` did not start. Choose another --out, or ship "
            "that run with `xcrossnet export`."
        )
    if day.bundle != str(bundle):
        raise run.refusal("for another bundle", [day.bundle])
    if day.verdict == "accepted" or _still_serving(day, run, bundle) == (run_id(run) or ""):
        # Training on would change the weights by which later days recognise their parent.
        asked = load_config(config, _fixed_length(config, run) if day.parent else {})
        changes = config_changes(run.config(), run.continued(asked))
        if longer := [changes[key] for key in _LENGTH if key in changes]:
            raise run.refusal("that has been shipped, with other settings", longer)
    return day


def _replaces_a_stranger(day: Day, run: RunFolder) -> bool:
    """Tell whether the serving model is no ancestor of the day's."""
    if day.unshipped_before:
        return False
    if day.replaces is None or day.parent is None:
        return day.replaces is not None
    if run.has_results() and (report := parent_report(run)):
        return bool(report["run_id"] != day.replaces)
    # Of a parent that has no id, `train` says what is wrong.
    return run_id(RunFolder(Path(day.parent).expanduser())) not in (None, day.replaces)


def _still_serving(day: Day, run: RunFolder, bundle: Path) -> str | None:
    """Return the serving bundle's `run_id`, unless a newer day has replaced the bundle since."""
    serving = serving_run_id(bundle)
    if serving in (None, day.replaces, run_id(run)):
        return serving
    if day.verdict == "refused":
        raise GateRefused(str(day.reason))
    raise UserError(
        f"{bundle} has been replaced since {run.path} began, and stays as it is. To add this "
        "day's rows to the model that is serving now, choose another --out."
    )


def _figures(gate: Verdict | None, run: RunFolder) -> dict[str, Any]:
    figures = {"new": gate.new, "baseline": gate.baseline} if gate else {}
    return figures | {"recalibrated": bool(recalibration.read(run.path))}
