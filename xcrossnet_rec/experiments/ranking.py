"""A study's table: each candidate's scores, and how sure its distance from a rival is."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from math import ceil
from statistics import fmean, stdev
from typing import Any

import numpy as np

from xcrossnet_rec.experiments import significance
from xcrossnet_rec.experiments.candidates import Candidate
from xcrossnet_rec.experiments.held_out import final_split, read_outcomes
from xcrossnet_rec.experiments.significance import LEVEL, Floats, PairedTest
from xcrossnet_rec.experiments.trials import Trial

METRICS = ("auc", "logloss")
MAX_PAIRED_ROWS = 15_000_000  # about 2 GB. Of more rows, every k-th is taken


class Entry:
    """A candidate with its finished trials."""

    def __init__(self, candidate: Candidate, trials: Sequence[Trial]) -> None:
        self.candidate, self.trials = candidate, trials
        self.data = trials[0].data
        self.split = final_split(self.data)
        self.metrics = [trial.run.metrics() or {} for trial in trials]

    def values(self, metric: str, split: str | None = None) -> list[float]:
        found = (metrics[split or self.split][metric] for metrics in self.metrics)
        return [value for value in found if value is not None]

    def merit(self, metric: str) -> float:
        """Higher is better. Validation alone ranks, so that no choice rests on the test rows."""
        if metric == "auc" and (aucs := self.values("auc", "valid")):
            return fmean(aucs)
        return -fmean(self.values("logloss", "valid"))

    def is_same_as(self, other: "Entry") -> bool:
        """Sweeps that pass through the same settings share their trials."""
        return self.trials[0].run.path == other.trials[0].run.path

    @cached_property
    def stride(self) -> int:
        return ceil(self.data.splits[self.split].rows / MAX_PAIRED_ROWS)


def ranked(trials: Mapping[str, Sequence[Trial]], field: Sequence[Candidate]) -> list[Entry]:
    """The candidates that have a finished trial, the best first."""
    finished = {name: [one for one in some if one.is_finished] for name, some in trials.items()}
    entries = [Entry(one, finished[one.name]) for one in field if finished[one.name]]
    return sorted(entries, key=lambda entry: -entry.merit(field[0].config.train.monitor))


def table(entries: Sequence[Entry], baseline: str | None) -> list[dict[str, Any]]:
    """A row for each of the ranked `entries`."""
    rows = [_summary(entry) for entry in entries]
    fixed = [entry for entry in entries if entry.candidate.name == baseline]
    per_row = lru_cache(maxsize=2)(_per_row)  # the rival's, and the current entry's
    for entry, row in zip(entries, rows, strict=True):
        rival = next((other for other in fixed or entries if not entry.is_same_as(other)), None)
        if rival is not None:
            theirs = per_row(rival)
            paired = _paired_tests(per_row(entry), theirs)
            row["against"] = {
                "name": rival.candidate.name,
                "pair": frozenset(side.trials[0].run.path for side in (entry, rival)),
                **{metric: _tests(entry, rival, metric, paired.get(metric)) for metric in METRICS},
            }
    _judge([row["against"] for row in rows if row["against"]])
    return rows


def _summary(entry: Entry) -> dict[str, Any]:
    candidate, first = entry.candidate, entry.metrics[0]
    cpu = [trial.state["cpu_seconds"] for trial in entry.trials]
    return {
        "name": candidate.name,
        "model": candidate.config.model.name,
        "series": candidate.series,
        "point": candidate.point,
        "seeds": len(entry.trials),
        "split": entry.split,
        **{metric: _spread(entry.values(metric)) for metric in METRICS},
        "valid": {metric: _spread(entry.values(metric, "valid")) for metric in METRICS},
        "parameters": sum(first["parameters"].values()) if "parameters" in first else None,
        "train_seconds": fmean(metrics["train_seconds"] for metrics in entry.metrics),
        "rows_per_second": fmean(metrics["rows_per_second"] for metrics in entry.metrics),
        "cpu_seconds": None if None in cpu else fmean(cpu),
        "balance_index": _balance_index(entry),
        "against": None,
    }


def _spread(values: list[float]) -> dict[str, Any] | None:
    if not values:
        return None
    return {"mean": fmean(values), "std": stdev(values) if values[1:] else None, "values": values}


def _balance_index(entry: Entry) -> float | None:
    """XCrossNet's (dim O^C / dim O^P) / (M / N), where dim O^C = M l and dim O^P = 2 T."""
    model, layout = entry.candidate.config.model, entry.data.layout
    own = model.own_settings
    if model.name != "xcrossnet" or own["product"] != "weighted":
        return None
    if not (layout.dense and model.dense_inputs):
        return None
    fields = len(layout.fields) + (len(layout.dense) if model.numeric_segments else 0)
    return own["cross_layers"] * fields / (2 * own["product_size"])


def _per_row(entry: Entry) -> dict[str, Any]:
    """The held-out rows' outcomes, with their losses and placements averaged over the seeds."""
    positive, weights = read_outcomes(entry.data.splits[entry.split], entry.stride)
    sums = {metric: np.zeros(len(positive)) for metric in METRICS}
    has_auc = weights[positive].any() and weights[~positive].any()
    for trial in entry.trials:
        scores: Floats = np.array(trial.scores()[:: entry.stride], np.float64)
        sums["logloss"] += significance.losses(positive, scores) / len(entry.trials)
        if has_auc:
            sums["auc"] += significance.placements(positive, scores, weights) / len(entry.trials)
    return {"positive": positive, "weights": weights, **sums}


def _paired_tests(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, PairedTest | None]:
    positive, weights = ours["positive"], ours["weights"]
    if not all(np.array_equal(ours[key], theirs[key]) for key in ("positive", "weights")):
        return {}  # the grid changed the rows themselves
    return {
        "auc": significance.delong(positive, ours["auc"] - theirs["auc"], weights),
        "logloss": significance.paired_mean(ours["logloss"] - theirs["logloss"], weights),
    }


def _tests(
    entry: Entry, rival: Entry, metric: str, paired: PairedTest | None
) -> dict[str, Any] | None:
    ours, theirs = entry.values(metric), rival.values(metric)
    if not (ours and theirs):
        return None
    return {
        "difference": fmean(ours) - fmean(theirs),
        "interval": paired and list(paired.interval),
        "p_seeds": significance.across_seeds(ours, theirs),
        "p_rows": paired and paired.p,
    }


def _judge(comparisons: list[dict[str, Any]]) -> None:
    """Correct each kind of p for the number of distinct pairs, and put the outcome in words."""
    pairs = [comparison.pop("pair") for comparison in comparisons]
    for metric in METRICS:
        tests = [(pair, one[metric]) for pair, one in zip(pairs, comparisons, strict=True)]
        tests = [(pair, test) for pair, test in tests if test]
        for kind in ("p_seeds", "p_rows"):
            raw = {pair: test[kind] for pair, test in tests if test[kind] is not None}
            adjusted = dict(zip(raw, significance.holm(list(raw.values())), strict=True))
            for pair, test in tests:
                test[f"{kind}_adjusted"] = adjusted.get(pair)
        for _, test in tests:
            test["verdict"] = verdict(test, higher_is_better=metric == "auc")


def verdict(test: Mapping[str, Any], higher_is_better: bool) -> str:
    known = [p for p in (test["p_seeds_adjusted"], test["p_rows_adjusted"]) if p is not None]
    if not known:
        return "untested"
    if max(known) >= LEVEL:
        return "within noise"
    direction = "better" if (test["difference"] > 0) == higher_is_better else "worse"
    return direction if len(known) == 2 else f"{direction}, by one test"
