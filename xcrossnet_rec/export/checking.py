"""Holding a bundle against the run that it came from."""

from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.manifest import TABLES, Precision
from xcrossnet_rec.bundle.query import Query
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.layout import Rows
from xcrossnet_rec.data.read.files import Source, source_name
from xcrossnet_rec.data.row_parser import ParsedRows
from xcrossnet_rec.data.scoring_input import read_parsed
from xcrossnet_rec.data.store.dataset import Prepared
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.export.report import Quantization
from xcrossnet_rec.export.tables import RoundedTable
from xcrossnet_rec.runs.predictor import Predictor
from xcrossnet_rec.tasks.collector import Collector

TOLERANCE = 1e-4  # rounding gives about 1e-7, and a mistake far more
_CHECKED_ROWS = 4096
_BATCHES_FOR_AUC = 256


@dataclass(frozen=True)
class Sample:
    rows: ParsedRows
    source: str | None  # None: the run's files are gone, so the rows are made up


def find_sample(run: Predictor, holdout: Source | None) -> Sample:
    """The first rows of the holdout, or else of the run's own files."""
    data, encoder = run.config.data, run.encoder
    for source in (
        filter(None, [data.valid, data.test, data.train]) if holdout is None else [holdout]
    ):
        try:
            for rows, _ in read_parsed(encoder.row_parser(labelled=True), source):
                first = np.arange(min(rows.size, _CHECKED_ROWS))
                return Sample(rows.take(first), source_name(source))
        except UserError:
            if holdout is not None:
                raise
    if holdout is not None:
        raise UserError(
            f"The holdout {source_name(holdout)} has no rows. Name a file of labelled rows."
        )
    reader = RowReader(encoder.spec.reading, encoder.side_tables)
    return Sample(Query.of(reader, made_up_rows(encoder, 256)).parse(), None)


def made_up_rows(encoder: Encoder, count: int) -> list[dict[str, Any]]:
    """Rows of no real event."""
    # Where features share a column, a number or a time is the form that all of them can read.
    features = sorted(encoder.spec.reading.inputs, key=lambda one: one.datatype != "BYTES")
    return [{one.source: one.example(row, encoder) for one in features} for row in range(count)]


def check(run: Predictor, bundle: Bundle, sample: Sample) -> dict[str, Any]:
    """What an `ExportReport` says of the bundle's likeness to its run."""
    findings: dict[str, Any] = {"checked_rows": sample.rows.size, "checked_source": sample.source}
    findings["largest_difference"] = _largest_difference(run, bundle, sample)
    if (precision := bundle.manifest.precision) != "fp32":
        size = bundle.manifest.files[TABLES].bytes
        findings["quantization"] = _quantization(run, precision, size, sample)
    return findings


def _largest_difference(run: Predictor, bundle: Bundle, sample: Sample) -> float:
    """Between the two's predictions, with the run's tables rounded as the bundle's are.

    A number's difference counts as a share of its size, or of its mean size if that is larger.
    """
    reference = _rounded(run, bundle.manifest.precision)
    expected = reference.predictions(run.encoder.transform(sample.rows))
    if np.isnan(expected).any():
        raise UserError(f"{run.folder.path} gives NaN, so it was not exported. Train it again.")
    sizes = np.maximum(np.abs(expected), np.abs(expected).mean(axis=0)).clip(min=1)
    difference = float(np.abs((bundle.predictions(sample.rows) - expected) / sizes).max())
    if not difference <= TOLERANCE:
        raise UserError(
            f"The bundle's predictions differ from the run's by up to {difference:.2g}, past "
            f"the limit of {TOLERANCE:g}, so nothing was replaced. In eval mode, a model must "
            "score each row by itself and draw no random numbers."
        )
    return difference


def _quantization(run: Any, precision: Precision, size: int, sample: Sample) -> Quantization:
    models = {model: Collector(run.layout.tasks) for model in (run, _rounded(run, precision))}
    for rows in _labelled_rows(run, sample):
        assert rows.targets is not None
        for model, collector in models.items():
            collector.add(rows.targets, model.predictions(rows), rows.weights)
    before, after = (collector.summary() for collector in models.values())
    full_size = sum(4 * table.rows * table.width for table in run.tables.values())
    return Quantization(full_size, size, before, after)


def _labelled_rows(run: Predictor, sample: Sample) -> Iterator[Rows]:
    header = run.folder.header()
    with suppress(UserError, OSError):
        prepared = Prepared.open(header["prepared_data"])
        if prepared.fingerprint == header["data_fingerprint"]:
            return islice(prepared.splits["valid"].batches(_CHECKED_ROWS), _BATCHES_FOR_AUC)
    return iter([run.encoder.transform(sample.rows)] if sample.source else [])


def _rounded(run: Predictor, precision: Precision) -> Predictor:
    if precision == "fp32":
        return run
    rounded: Any = copy(run)
    rounded.tables = {
        name: RoundedTable(table, precision) for name, table in rounded.tables.items()
    }
    return rounded
