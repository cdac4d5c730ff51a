"""Score raw rows with a run folder or a bundle, in bounded memory."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.bundle.blocks import BlockScorer, ScoredBlock
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.manifest import GRAPH, MANIFEST
from xcrossnet_rec.bundle.network import Scores, oov_shares
from xcrossnet_rec.bundle.prediction_file import as_frame, write_predictions
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.bundle.scorer import RawScorer
from xcrossnet_rec.bundle.spelling import Row
from xcrossnet_rec.cluster.limits import cores
from xcrossnet_rec.columns.encoder import Features
from xcrossnet_rec.data.executors.engines import open_executor
from xcrossnet_rec.data.popularity import Popularity
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.read.files import Source, list_files
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.install import explained_imports
from xcrossnet_rec.learners.registry import load_run
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.storage import explained_os_errors
from xcrossnet_rec.tasks.collector import Collector
from xcrossnet_rec.tasks.held_out import HeldOut
from xcrossnet_rec.tasks.metric_tables import Evaluation
from xcrossnet_rec.tasks.slices import Slices


class Scorer:
    """A trained model that takes raw rows. Threads may share one."""

    def __init__(self, model: RawScorer) -> None:
        self._model = model

    @property
    def columns(self) -> tuple[str, ...]:
        """Return the columns that each row needs.

        Side tables supply any others that the model reads.
        """
        return self._model.reader.columns

    @property
    def tasks(self) -> tuple[str, ...]:
        """Return what it predicts. The first is the main task."""
        return self._model.task_names

    def predict(self, rows: Any, context: Row | None = None) -> NDArray[np.float64]:
        """Return the main task's prediction for each row of a list of dicts, or of a data frame.

        `context` holds columns that all the rows share. A row's own value comes first.
        """
        return self.predict_tasks(rows, context)[self.tasks[0]]

    def predict_tasks(
        self, rows: Any, context: Row | None = None
    ) -> dict[str, NDArray[np.float64]]:
        """The same for every task, by name."""
        predictions = self._model.score_rows(rows, context).predictions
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
        return self._model.rank(context, candidates, top_k, weights).ranked


@explained_os_errors()
def load(model: str | Path, *, threads: int | None = None) -> Scorer:
    """Open a run folder or a bundle folder. A bundle needs no torch, and uses `threads` cores."""
    return Scorer(open_model(model, threads))


@explained_os_errors()
def evaluate(
    model: str | Path, source: Source, by: Sequence[str] = (), *, engine: str = "local"
) -> dict[str, Any]:
    """Return the metrics of a model on labelled rows: a file, folder, glob or data frame.

    Its `slices` holds the metrics within the values of each column in `by`.
    """
    by = _names(by)
    with _scoring(model, engine) as (opened, blocks), TemporaryDirectory() as scratch:
        collector = Collector(opened.tasks, Path(scratch, "all"))
        slices = Slices(Path(scratch), opened.reader.schema.format)
        for block in blocks(source, True, by):
            rows, scores = block.rows, block.scores
            popularity = opened.popularity_scores(rows)
            scored = HeldOut.of(opened.tasks, rows, scores.predictions, popularity)
            scored.add_to(collector)
            if by:
                slices.add(scored, block.kept, opened.unseen(scores))
        return Evaluation(collector.summary() | ({"slices": slices.summary()} if by else {}))


@explained_os_errors()
def predict(
    model: str | Path,
    source: Source,
    out: str | Path | None = None,
    keep: Sequence[str] = (),
    *,
    engine: str = "local",
) -> Any:
    """Return one row for each input row, in order: the `keep` columns, then the predictions.

    They go to `out`, as CSV or as the TSV or Parquet that it is named, and their number is
    returned. With no `out` they are returned: in the library of a pandas or Polars `source`, or
    else as an Arrow table.
    """
    keep = _names(keep)
    with _scoring(model, engine) as (opened, blocks):
        for name in keep:
            if plain_name(name) in map(plain_name, opened.outputs):
                raise UserError(f"--keep cannot copy '{name}': the output has its own. Rename it.")
        names, tasks = [*keep, *opened.outputs], list(opened.outputs.values())
        tables = (
            pa.table([*block.kept.columns, *block.scores.predictions.T[tasks]], names)
            for block in blocks(source, False, keep)
        )
        empty = pa.schema((name, pa.string() if name in keep else pa.float64()) for name in names)
        if out is None:
            return as_frame(source, tables, empty.empty_table())
        for file in list_files(source, opened.reader.schema.format) if Path(out).is_file() else ():
            if file.is_local and Path(out).samefile(file.path):
                raise UserError(
                    f"{out} is an input, and would be overwritten. Choose another --out."
                )
        return write_predictions(Path(out), tables, empty.empty_table())


@contextmanager
def _scoring(model: str | Path, engine: str) -> Iterator[tuple[RawScorer, Any]]:
    """Return the model, and what gives a source's scored blocks.

    A core scores a block at a time.
    """
    opened, reopen = open_model(model, threads=1), partial(open_model, Path(model).absolute(), 1)
    # torch spreads one block over the cores by itself.
    workers = _thread_limit() or cores() if isinstance(opened, Bundle) else 1
    with open_executor(engine, workers=workers if engine == "local" else None) as executor:

        def blocks(source: Source, labelled: bool, keep: list[str]) -> Iterator[ScoredBlock]:
            return BlockScorer(opened, reopen, labelled, keep).blocks(source, executor)

        yield opened, blocks


def _names(columns: Sequence[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))


def _thread_limit() -> int | None:
    limit = os.environ.get("OMP_NUM_THREADS", "")  # which a run obeys, and ONNX Runtime does not
    return int(limit) if limit.isdecimal() else None


def _open_run(path: Path) -> RawScorer:
    with explained_imports():
        run = load_run(path)
    encoder, schema = run.encoder, run.encoder.spec.reading
    known = {field.name: field.key for field in encoder.spec.id_fields if field.vocabulary}

    def score(features: Features, size: int) -> Scores:
        predictions = run.predictions(encoder.as_rows(features, size))
        return Scores(predictions, oov_shares(features, list(known.values()), size))

    reader, popularity = (
        RowReader(schema, encoder.side_tables),
        Popularity.load(encoder.folder, schema.tasks),
    )
    return RawScorer(run.id, reader, encoder.features, score, list(known), popularity, {})


def open_model(model: str | Path, threads: int | None = None) -> RawScorer:
    path = Path(model)
    if RunFolder(path).header_file.exists():
        return _open_run(path)
    if not any((path / name).exists() for name in (MANIFEST, GRAPH)):
        cause = "is neither a run folder nor a bundle" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}. Name the --out of `xcrossnet train` or `export`.")
    return Bundle(path, threads or _thread_limit())
