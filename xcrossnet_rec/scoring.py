"""Scoring raw rows with a run folder or a bundle, in bounded memory."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.bundle import ranking
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.manifest import GRAPH, MANIFEST
from xcrossnet_rec.bundle.prediction_file import write_predictions
from xcrossnet_rec.bundle.query import Query
from xcrossnet_rec.bundle.rows import Row, RowReader
from xcrossnet_rec.bundle.scorer import RawScorer, Scored
from xcrossnet_rec.data.cleaning import CleanRows
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.read.files import Source, list_files
from xcrossnet_rec.data.scoring_input import read_clean
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.install import explained_imports
from xcrossnet_rec.learners.registry import load_run
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.storage import explained_os_errors
from xcrossnet_rec.tasks.collector import Collector


class Scorer:
    """A trained model that takes raw rows. Threads may share one."""

    def __init__(self, model: RawScorer) -> None:
        self._model = model

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that each row needs. Side tables supply any others that the model reads."""
        return self._model.reader.columns

    @property
    def tasks(self) -> tuple[str, ...]:
        """What it predicts. The first is the main task."""
        return self._model.task_names

    def predict(self, rows: Any, context: Row | None = None) -> NDArray[np.float64]:
        """The main task's prediction for each row of a list of dicts, or of a data frame.

        `context` holds columns that all the rows share. A row's own value comes first.
        """
        return self.predict_tasks(rows, context)[self.tasks[0]]

    def predict_tasks(
        self, rows: Any, context: Row | None = None
    ) -> dict[str, NDArray[np.float64]]:
        """The same for every task, by name."""
        predictions = self._model.score(Query.of(self._model.reader, rows, context)).predictions
        return dict(zip(self.tasks, np.ascontiguousarray(predictions.T), strict=True))

    def rank(
        self,
        context: Row | None,
        candidates: Any,
        top_k: int | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> list[dict[str, Any]]:
        """The best `top_k` candidates, each with its `index`, `score` and `tasks`, best first.

        A candidate is an item's id or a dict, or they are a data frame's rows. The score is the
        main task's prediction, or the sum of the tasks' by `weights`. An id that the model does not
        know is scored as a new item, and has `unknown` as well.
        """
        self._model.warm()
        return ranking.rank(self._model, context, candidates, top_k, weights).ranked


@explained_os_errors()
def load(model: str | Path, *, threads: int | None = None) -> Scorer:
    """Open a run folder or a bundle folder. A bundle needs no torch, and uses `threads` cores."""
    return Scorer(open_model(model, threads))


@explained_os_errors()
def evaluate(model: str | Path, source: Source) -> dict[str, Any]:
    """The metrics of a model on labelled rows: a file, folder or glob."""
    opened = open_model(model)
    with TemporaryDirectory() as scratch:
        collector = Collector(opened.tasks, Path(scratch))
        for rows, _ in read_clean(opened.reader.cleaner(labelled=True), source):
            assert rows.targets is not None
            collector.add(rows.targets, opened.predictions(rows), rows.weights, rows.groups)
        return collector.summary()


@explained_os_errors()
def predict(model: str | Path, source: Source, out: str | Path, keep: Sequence[str] = ()) -> int:
    """Write one row per input row, in order: the `keep` columns, then the predictions.

    `out` is CSV, or TSV or Parquet if it is named so. Returns the number of rows.
    """
    keep, out = [keep] if isinstance(keep, str) else list(dict.fromkeys(keep)), Path(out)
    opened = open_model(model)
    for name in keep:
        if plain_name(name) in map(plain_name, opened.outputs):
            raise UserError(f"--keep cannot copy '{name}': the output has its own. Rename it.")
    cleaner = opened.reader.cleaner(labelled=False)
    for file in list_files(source, cleaner.schema.format) if out.exists() else ():
        if file.is_local and out.samefile(file.path):
            raise UserError(f"{out} is an input, and would be overwritten. Choose another --out.")
    names, tasks = [*keep, *opened.outputs], list(opened.outputs.values())
    tables = (
        pa.table([*kept.columns, *opened.predictions(rows).T[tasks]], names)
        for rows, kept in read_clean(cleaner, source, keep)
    )
    empty = pa.schema((name, pa.string() if name in keep else pa.float64()) for name in names)
    return write_predictions(out, tables, empty.empty_table())


class _Run(RawScorer):
    def __init__(self, path: Path) -> None:
        with explained_imports():
            self._run = load_run(path)
        spec = self._run.encoder.spec
        self.reader = RowReader(spec.reading, self._run.encoder.side_tables)
        self._known = [at for at, field in enumerate(spec.id_fields) if field.vocabulary]
        self.oov_columns = tuple(spec.id_fields[at].name for at in self._known)

    def score_clean(self, rows: CleanRows) -> Scored:
        encoded = self._run.encoder.transform(rows)
        lengths = encoded.lengths
        so_far = np.append(0, np.cumsum(encoded.ids == 0))[np.cumsum(lengths)]
        shares = np.diff(so_far, prepend=0).reshape(lengths.shape) / lengths.clip(min=1)
        return Scored(self._run.predictions(encoded), shares[self._known].T.astype(np.float32))


def open_model(model: str | Path, threads: int | None = None) -> RawScorer:
    path = Path(model)
    if RunFolder(path).header_file.exists():
        return _Run(path)
    if not any((path / name).exists() for name in (MANIFEST, GRAPH)):
        cause = "is neither a run folder nor a bundle" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}. Name the --out of `xcrossnet train` or `export`.")
    limit = os.environ.get("OMP_NUM_THREADS", "")  # which a run obeys, and ONNX Runtime does not
    return Bundle(path, threads or (int(limit) if limit.isdecimal() else None))
