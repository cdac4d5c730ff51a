"""ROC, calibration and metrics by segment, from a bounded sample of held-out rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xcrossnet_rec.columns.transforms import MISSING
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.experiments import columns, held_out
from xcrossnet_rec.experiments.reports import plots
from xcrossnet_rec.experiments.significance import Floats
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.trained import TrainedRun
from xcrossnet_rec.tasks.metrics import score

MAX_ROWS = 500_000
MAX_SEGMENTED_COLUMNS = 60
_VALUES_A_COLUMN = 8
_LEAST_ROWS = 30  # in a segment
_CALIBRATION_BINS = 10
_ROC_POINTS = 200


@dataclass(frozen=True)
class Sample:
    split: str
    split_rows: int
    positive: NDArray[np.bool_]
    scores: Floats
    weights: Floats
    cells: dict[tuple[str, int], NDArray[Any]]  # by ("dense" or "field", its place)

    @property
    def description(self) -> str:
        part = f"{len(self.scores):,} of the " if len(self.scores) < self.split_rows else "all "
        return f"{part}{self.split_rows:,} {'test' if self.split == 'test' else 'validation'} rows"


def sample_of(run: RunFolder, encoder: Encoder | None = None) -> Sample:
    """Score the sample, or look up a trial's scores. With an encoder, keep cells to segment by."""
    data = held_out.data_of(run)
    name = held_out.final_split(data)
    file = held_out.predictions_file(run, name)
    # Training further leaves stored scores behind, and writes metrics.json anew.
    is_stored = file.exists() and (
        run.config().model.name == "gbdt"
        or file.stat().st_mtime >= run.metrics_file.stat().st_mtime
    )
    source: Any = np.load(file, mmap_mode="r") if is_stored else TrainedRun(run.path)
    cells: dict[tuple[str, int], list[Any]] = {key: [] for key in _segment_keys(encoder)}
    labels, scores, weights = [], [], []
    for start, rows in held_out.spread_blocks(data.splits[name], MAX_ROWS):
        labels.append(np.asarray(rows.labels) == 1)
        scores.append(
            source[start : start + len(rows)] if is_stored else source.probabilities(rows)
        )
        weights.append(held_out.weights_of(rows))
        ids = columns.ids_by_field(rows)
        for (kind, at), kept in cells.items():
            kept.append(rows.dense[:, at].copy() if kind == "dense" else ids[at].astype(np.int32))
    joined = {key: np.concatenate(cells.pop(key)) for key in list(cells)}
    positive = np.concatenate(labels)
    scored, weighted = np.concatenate(scores), np.concatenate(weights)
    return Sample(name, data.splits[name].rows, positive, scored, weighted, joined)


def curves(samples: Mapping[str, Sample]) -> list[plots.Plot]:
    """ROC and calibration, with a line for each sample that holds both classes."""
    samples = {
        name: one
        for name, one in samples.items()
        if one.weights[one.positive].any() and one.weights[~one.positive].any()
    }
    if not samples:
        return []
    rows = next(iter(samples.values())).description
    roc_lines = [plots.Series(name, *roc(one), style="-") for name, one in samples.items()]
    bins = [plots.Series(name, *calibration(one)) for name, one in samples.items()]
    return [
        plots.lines(
            "ROC",
            f"On {rows}. The dashed line is chance.",
            *(roc_lines, "false positive rate", "true positive rate"),
            diagonal=True,
        ),
        plots.lines(
            "Calibration",
            "Rows in ten groups by their score. On the dashed line, scores are true rates.",
            *(bins, "mean predicted probability", "observed positive rate"),
            diagonal=True,
        ),
    ]


def roc(sample: Sample) -> tuple[list[float], list[float]]:
    _, rank = np.unique(-sample.scores, return_inverse=True)
    false, true = (
        np.append(0, np.bincount(rank, sample.weights * side).cumsum())
        for side in (~sample.positive, sample.positive)
    )
    false, true = false / false[-1], true / true[-1]
    kept = np.unique(np.searchsorted(false + true, np.linspace(0, 2, _ROC_POINTS)))
    return false[kept].tolist(), true[kept].tolist()


def calibration(sample: Sample) -> tuple[list[float], list[float]]:
    edges = np.quantile(sample.scores, np.linspace(0, 1, _CALIBRATION_BINS + 1)[1:-1])
    total = partial(np.bincount, np.searchsorted(edges, sample.scores))
    weight, predicted, observed = (
        total(sample.weights * values) for values in (1, sample.scores, sample.positive)
    )
    kept = weight > 0
    return (predicted[kept] / weight[kept]).tolist(), (observed[kept] / weight[kept]).tolist()


def segments(sample: Sample, encoder: Encoder) -> dict[str, list[dict[str, Any]]]:
    """For each column, the metrics of its commonest values or of its quarters."""
    found = {}
    for (kind, at), cells in sample.cells.items():
        name = (encoder.spec.dense if kind == "dense" else encoder.spec.fields)[at].name
        parts = (_quarters if kind == "dense" else _commonest)(encoder, at, cells)
        lines = [
            {"column": name, "value": value, **_metrics(sample, members)}
            for value, members in parts
            if members.sum() >= _LEAST_ROWS and sample.weights[members].any()
        ]
        if len(lines) > 1:
            found[name] = lines
    return found


def _segment_keys(encoder: Encoder | None) -> list[tuple[str, int]]:
    keys = []
    for column in columns.columns_of(encoder) if encoder else ():
        if column.is_number:
            keys.append(("dense", column.dense[0]))
        elif not column.is_jagged:
            keys += [("field", at) for at in column.fields]
    return keys[:MAX_SEGMENTED_COLUMNS]


def _commonest(encoder: Encoder, at: int, ids: NDArray[Any]) -> Iterator[tuple[str, Any]]:
    values, counts = np.unique(ids, return_counts=True)
    common = values[np.argsort(-counts, kind="stable")[:_VALUES_A_COLUMN]]
    for value in common.tolist():
        yield columns.describe_id(encoder, at, value), ids == value
    yield "(all others)", ~np.isin(ids, common)


def _quarters(encoder: Encoder, at: int, values: NDArray[Any]) -> Iterator[tuple[str, Any]]:
    describe = partial(columns.describe_number, encoder, at)
    blank = np.float32(getattr(encoder.spec.dense[at], "missing", np.nan))
    is_missing = (values == blank) & (describe(float(blank)) == MISSING)
    yield MISSING, is_missing
    if is_missing.all():
        return
    edges = np.unique(np.quantile(values[~is_missing], [0.25, 0.5, 0.75, 1], method="lower"))
    for low, high in pairwise([-np.inf, *edges]):
        members = (values > low) & (values <= high) & ~is_missing
        ends = (describe(float(end)) for end in (values[members].min(), high))
        yield " to ".join(dict.fromkeys(ends)), members


def _metrics(sample: Sample, members: NDArray[np.bool_]) -> dict[str, Any]:
    positive, scores = sample.positive[members], sample.scores[members]
    weights = sample.weights[members]
    # How many standard errors the predicted positives lie from the observed ones.
    deviation = np.sqrt(np.square(weights) @ (scores * (1 - scores)))
    return score(positive, scores, weights) | {
        "predicted": float(weights @ scores / weights.sum()),
        "surprise": float(abs(weights @ (scores - positive)) / deviation) if deviation else 0.0,
    }
