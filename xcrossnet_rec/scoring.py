"""Scoring raw rows with a run folder or a bundle, in one process and in bounded memory."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.manifest import GRAPH, MANIFEST
from xcrossnet_rec.bundle.prediction_file import PROBABILITY, write_predictions
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.data.cleaning import CleanRows
from xcrossnet_rec.data.read.files import Source, list_files
from xcrossnet_rec.data.scoring_input import read_clean
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.install import explained_imports
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.tasks.metrics import Scores


class Scorer:
    """A trained model that takes raw rows. Threads may share one."""

    def __init__(self, model: "Bundle | _Run") -> None:
        self._model = model

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that each row needs. Others are ignored."""
        return self._model.reader.columns

    def predict(self, rows: Any, context: Mapping[str, Any] | None = None) -> NDArray[np.float64]:
        """A probability for each row of a list of dicts, or of a pandas, Polars or Arrow table.

        `context` holds columns that all the rows share. A row's own value comes first.
        """
        return self._model.predict(rows, context)


def load(model: str | Path, *, threads: int | None = None) -> Scorer:
    """Open a run folder or a bundle folder. A bundle needs no torch, and uses `threads` cores."""
    return Scorer(_open(model, threads))


def evaluate(model: str | Path, source: Source) -> dict[str, Any]:
    """The metrics of a model on labelled rows: a file, folder or glob."""
    opened = _open(model)
    with TemporaryDirectory() as scratch:
        scores = Scores(Path(scratch))
        for rows, _ in read_clean(opened.reader.cleaner(labelled=True), source):
            assert rows.labels is not None
            scores.add(rows.labels, opened.probabilities(rows), rows.weights, rows.groups)
        return scores.summary()


def predict(model: str | Path, source: Source, out: str | Path, keep: Sequence[str] = ()) -> int:
    """Write one row per input row, in order: the `keep` columns, then `probability`.

    `out` is CSV, or TSV or Parquet if it is named so. Returns the number of rows.
    """
    keep, out = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep)), Path(out)
    if any(name.strip().casefold() == PROBABILITY for name in keep):
        raise UserError(f"--keep cannot copy '{PROBABILITY}': the output has its own. Rename it.")
    opened = _open(model)
    cleaner = opened.reader.cleaner(labelled=False)
    for file in list_files(source, cleaner.schema.format) if out.exists() else ():
        if file.is_local and out.samefile(file.path):
            raise UserError(f"{out} is an input, and would be overwritten. Choose another --out.")
    tables = (
        pa.table([*kept.columns, opened.probabilities(rows)], [*keep, PROBABILITY])
        for rows, kept in read_clean(cleaner, source, keep)
    )
    return write_predictions(out, tables, keep)


class _Run:
    """A run, behind the same methods as a bundle."""

    def __init__(self, path: Path) -> None:
        with explained_imports():
            from xcrossnet_rec.runs.trained import TrainedRun
        self._run = TrainedRun(path)
        self._encoder = self._run.encoder
        self.reader = RowReader(self._encoder.spec.reading, self._encoder.side_tables)

    def predict(self, rows: Any, context: Mapping[str, Any] | None) -> NDArray[np.float64]:
        return self.probabilities(self.reader.clean(rows, context))

    def probabilities(self, rows: CleanRows) -> NDArray[np.float64]:
        return self._run.probabilities(self._encoder.transform(rows))


def _open(model: str | Path, threads: int | None = None) -> Bundle | _Run:
    path = Path(model)
    if RunFolder(path).header_file.exists():
        return _Run(path)
    if not any((path / name).exists() for name in (MANIFEST, GRAPH)):
        cause = "is neither a run folder nor a bundle" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}. Name the --out of `xcrossnet train` or `export`.")
    limit = os.environ.get("OMP_NUM_THREADS", "")  # which a run obeys, and ONNX Runtime does not
    return Bundle(path, threads or (int(limit) if limit.isdecimal() else None))
