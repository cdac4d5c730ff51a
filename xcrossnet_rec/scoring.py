"""Scoring raw files with a run folder or a bundle, in one process and in bounded memory."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from xcrossnet_rec.data.scoring_input import read_for_scoring
from xcrossnet_rec.install import explained_imports
from xcrossnet_rec.metrics import Scores
from xcrossnet_rec.storage import replacing


def load(model: str | Path) -> Any:
    """Open a run folder or a bundle folder."""
    with explained_imports():
        from xcrossnet_rec.training.trained_run import TrainedRun
    return TrainedRun(model)


def evaluate(model: str | Path, source: str | Path) -> dict[str, Any]:
    """The metrics of a model on labelled rows: a file, folder or glob."""
    scorer = load(model)
    with TemporaryDirectory() as scratch:
        scores = Scores(Path(scratch))
        for rows, _ in read_for_scoring(scorer.encoder, str(source), need_labels=True):
            scores.add(rows.labels, scorer.probabilities(rows), rows.weights, rows.groups)
        return scores.summary()


def predict(
    model: str | Path, source: str | Path, out: str | Path, keep: Sequence[str] = ()
) -> int:
    """Write one row per input row, in order: the `keep` columns, then `probability`.

    `out` is CSV, or Parquet if it is named so. Returns the number of rows.
    """
    scorer, out, written = load(model), Path(out), 0
    with replacing(out) as scratch:
        writer = None
        for rows, kept in read_for_scoring(scorer.encoder, str(source), keep=keep):
            columns = dict(zip(kept.column_names, kept.columns, strict=True))
            table = pa.table(columns | {"probability": scorer.probabilities(rows)})
            kind = pa.parquet.ParquetWriter if out.suffix == ".parquet" else pa.csv.CSVWriter
            writer = writer or kind(scratch, table.schema)
            writer.write_table(table)
            written += len(table)
        writer.close()
    return written
