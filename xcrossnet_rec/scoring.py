"""Score raw rows with a run folder or a bundle, in bounded memory."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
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
from xcrossnet_rec.bundle.recommending.batch import BatchRecommender
from xcrossnet_rec.bundle.recommending.evaluation import rank_events
from xcrossnet_rec.bundle.recommending.exploration import Impressions
from xcrossnet_rec.bundle.recommending.recommender import Recommender
from xcrossnet_rec.bundle.recommending.rules import PageRules
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.bundle.scorer import RawScorer
from xcrossnet_rec.bundle.spelling import Row
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.cluster.limits import cores
from xcrossnet_rec.columns.encoder import Features
from xcrossnet_rec.columns.id_map import by_feature, with_rows
from xcrossnet_rec.data.executors.engines import Executor, open_executor
from xcrossnet_rec.data.popularity import Popularity
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.read.files import Source, list_files
from xcrossnet_rec.data.served import is_request_log
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.frames import is_frame, to_arrow
from xcrossnet_rec.install import explained_imports
from xcrossnet_rec.learners.registry import load_run
from xcrossnet_rec.live.follower import LiveModel
from xcrossnet_rec.live.sqlite_store import SqliteStore
from xcrossnet_rec.request_log.off_policy import off_policy
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.recommending import open_recommender
from xcrossnet_rec.runs.retriever import TrainedRetriever
from xcrossnet_rec.storage import explained_os_errors
from xcrossnet_rec.tasks.collector import Collector
from xcrossnet_rec.tasks.held_out import HeldOut
from xcrossnet_rec.tasks.metric_tables import Evaluation
from xcrossnet_rec.tasks.slices import Slices


class Scorer:
    """A trained model that takes raw rows. Threads may share one."""

    def __init__(self, model: Recommender) -> None:
        self._impressions = Impressions()
        self._live = LiveModel(model, SqliteStore(None))

    @property
    def _model(self) -> Recommender:
        return self._live.latest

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
        explore: float = 0.0,
    ) -> list[dict[str, Any]]:
        """The best `top_k` candidates, best first, each with `index`, `item`, `score` and `tasks`.

        A candidate is an item's id or a dict, or they are a data frame's rows. The score is the
        main task's prediction, or the sum of the tasks' by `weights`. An id that the model does not
        know is scored as a new item, and has `unknown` as well. `explore` is as for `recommend`.
        """
        model = self._model
        found = model.rank(context, candidates, None if explore else top_k, weights)
        return model.explored(found, top_k, explore, self._impressions).ranked

    def recommend(
        self,
        context: Row | None,
        top_k: int = 10,
        *,
        filter: Mapping[str, Any] | None = None,
        exclude: Any = None,
        max_per: Mapping[str, int] | None = None,
        drop_seen: bool | None = None,
        weights: Mapping[str, float] | None = None,
        retriever_weight: float = 1.0,
        explore: float = 0.0,
    ) -> list[dict[str, Any]]:
        """Return a page from the whole catalogue, best first: each `item`, `score` and `source`.

        `context` names the user, as in `{"user_id": 17}`. `filter` gives the values or the range
        that a catalogue column must have, and `max_per` how many items may share one of its values.
        `exclude` lists ids to leave out. Seen items are dropped as in training, or by `drop_seen`.

        With a ranker, `weights` are as for `rank`, and `retriever_weight` is the retriever's say in
        which items get a place.

        `explore` is the share of the slots that goes by lot, mostly to items with few impressions.
        Each item then has its `propensity`.
        """
        model, asked = self._model, (top_k, filter, exclude, max_per, drop_seen, weights)
        rules = PageRules.read(model.items, *asked, retriever_weight, explore)
        return model.recommend(context, rules, None, self._impressions).items

    def similar(
        self,
        item: Any,
        top_k: int = 10,
        *,
        filter: Mapping[str, Any] | None = None,
        exclude: Any = None,
        max_per: Mapping[str, int] | None = None,
    ) -> list[dict[str, Any]]:
        """Return a page of the items most like this one, under the same rules as `recommend`."""
        rules = PageRules.read(self._model.items, top_k, filter, exclude, max_per)
        return self._model.similar(item, rules)

    def observe(self, rows: Any) -> None:
        """Count events, given as dicts or a data frame, from this object's next answer on.

        Each is a row as the training log has it. A repeat counts once, and corrects the labels of
        its earlier self. If one is bad, none is taken. Nothing is written to the bundle.
        """
        if self._live.lacks_timelines:
            raise UserError(
                "Its histories and counters cannot take events. Load a bundle and not a run. If "
                "an earlier release made the bundle, `xcrossnet retrain` it first."
            )
        if not self._live.reads_events:
            raise UserError(
                "This model stores no history, counter or retriever, so events change nothing. "
                "Add one to data.columns, or export with --state."
            )
        self._live.post_events(_as_dicts(rows))

    def update_items(self, rows: Any) -> None:
        """Add, change or withdraw items, for this object alone. See `POST /items`."""
        self._live.post_items(_as_dicts(rows))


def _as_dicts(rows: Any) -> Sequence[Any]:
    if is_frame(rows):
        return list(to_arrow(rows).to_pylist())
    if not isinstance(rows, list | tuple):
        raise UserError("Give the rows as a list of dicts, or as a pandas, Polars or Arrow table.")
    return rows


@explained_os_errors()
def load(model: str | Path, *, threads: int | None = None) -> Scorer:
    """Open a run folder or a bundle folder. A bundle needs no torch, and uses `threads` cores."""
    return Scorer(open_model(model, threads))


@explained_os_errors()
def evaluate(
    model: str | Path, source: Source, by: Sequence[str] = (), *, engine: str = "local"
) -> dict[str, Any]:
    """Return the metrics of a model on labelled rows: a file, folder, glob or data frame.

    Its `slices` holds the metrics within the values of each column in `by`. On a server's request
    log, `off_policy` estimates the clicks that the model's own pages would have had.
    """
    opened, reopen = _opened(model)
    source = list(source) if isinstance(source, Iterator) and not is_frame(source) else source
    metrics = _metrics(opened, reopen, source, _names(by), engine)
    if is_request_log(list_files(source, FormatConfig())):
        metrics["off_policy"] = off_policy(opened, source)
    return Evaluation(metrics)


def _metrics(
    opened: Recommender,
    reopen: Callable[[], Recommender],
    source: Source,
    by: list[str],
    engine: str,
) -> dict[str, Any]:
    if opened.retriever and not opened.has_ranker:
        if by or engine != "local":
            raise UserError("--by and --engine do not apply to a recommender. Leave them out.")
        return rank_events(opened.retriever, source).metrics
    with _scoring(opened, reopen, engine) as blocks, TemporaryDirectory() as scratch:
        collector = Collector(opened.tasks, Path(scratch, "all"))
        slices = Slices(Path(scratch), opened.reader.schema.format)
        for block in blocks(source, True, by):
            rows, scores = block.rows, block.scores
            popularity = opened.popularity_scores(rows)
            scored = HeldOut.of(opened.tasks, rows, scores.predictions, popularity)
            scored.add_to(collector)
            if by:
                slices.add(scored, block.kept, opened.unseen(scores))
        return collector.summary() | ({"slices": slices.summary()} if by else {})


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
    keep, (opened, reopen) = _names(keep), _opened(model)
    with _scoring(opened, reopen, engine) as blocks:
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
            return as_frame(source, tables, empty.empty_table(), aligned=True)
        _refuse_overwriting(Path(out), source, opened)
        return write_predictions(Path(out), tables, empty.empty_table())


@explained_os_errors()
def recommend(
    model: str | Path,
    users: Source,
    out: str | Path | None = None,
    top_k: int = 10,
    *,
    filter: Mapping[str, Any] | None = None,
    exclude: Any = None,
    max_per: Mapping[str, int] | None = None,
    drop_seen: bool | None = None,
    weights: Mapping[str, float] | None = None,
    retriever_weight: float = 1.0,
    keep: Sequence[str] = (),
    engine: str = "local",
) -> Any:
    """Return a page for each row of `users`, in order, as one row for each item.

    The columns are the user's id, those in `keep`, and then `rank`, `item`, `score` and `source`.
    They go to `out` or are returned, as by `predict`. The rules are those of `load().recommend`.
    """
    opened, reopen = _opened(model)
    rules = {"top_k": top_k, "filter": filter, "exclude": exclude, "max_per": max_per}
    rules |= {"drop_seen": drop_seen, "weights": weights, "retriever_weight": retriever_weight}
    pages = BatchRecommender(opened, reopen, _names(keep), rules)
    with _executor(opened, engine) as executor:
        if out is None:
            return as_frame(users, pages.tables(users, executor), pages.empty(), aligned=False)
        _refuse_overwriting(Path(out), users, opened)
        return write_predictions(Path(out), pages.tables(users, executor), pages.empty())


def _refuse_overwriting(out: Path, source: Source, model: RawScorer) -> None:
    for file in list_files(source, model.reader.schema.format) if out.is_file() else ():
        if file.is_local and out.samefile(file.path):
            raise UserError(f"{out} is an input, and would be overwritten. Choose another --out.")


def _opened(model: str | Path) -> tuple[Recommender, Callable[[], Recommender]]:
    """Return the model on one thread, and what opens it again in another process."""
    return open_model(model, threads=1), partial(open_model, Path(model).absolute(), 1)


def _executor(model: RawScorer, engine: str) -> AbstractContextManager[Executor]:
    """A core works on a block at a time, though torch spreads one over the cores by itself."""
    workers = _thread_limit() or cores() if isinstance(model, Bundle) else 1
    return open_executor(engine, workers=workers if engine == "local" else None)


@contextmanager
def _scoring(opened: RawScorer, reopen: Callable[[], RawScorer], engine: str) -> Iterator[Any]:
    """Return what gives a source's scored blocks."""
    opened.require_ranker()
    with _executor(opened, engine) as executor:

        def blocks(source: Source, labelled: bool, keep: list[str]) -> Iterator[ScoredBlock]:
            return BlockScorer(opened, reopen, labelled, keep).blocks(source, executor)

        yield blocks


def _names(columns: Sequence[str]) -> list[str]:
    return [columns] if isinstance(columns, str) else list(dict.fromkeys(columns))


def _thread_limit() -> int | None:
    limit = os.environ.get("OMP_NUM_THREADS", "")  # which a run obeys, and ONNX Runtime does not
    return int(limit) if limit.isdecimal() else None


def _open_run(path: Path) -> Recommender:
    with explained_imports():
        run = load_run(path)
        if isinstance(run, TrainedRetriever):
            return open_recommender(run)
    encoder, schema = run.encoder, run.encoder.spec.reading
    known = {field.name: field.key for field in encoder.spec.id_fields if field.has_oov}
    id_maps = by_feature(encoder.spec, run.id_maps)

    def score(features: Features, size: int) -> Scores:
        predictions = run.predictions(encoder.as_rows(features, size))
        rows = with_rows(features, id_maps)
        return Scores(predictions, oov_shares(rows, list(known.values()), size))

    reader, popularity = (
        RowReader(schema, encoder.side_tables),
        Popularity.load(encoder.folder, schema.tasks),
    )
    return Recommender(run.id, reader, encoder.features, score, list(known), popularity, {})


def open_model(model: str | Path, threads: int | None = None) -> Recommender:
    path = Path(model)
    if RunFolder(path).header_file.exists():
        return _open_run(path)
    if not any((path / name).exists() for name in (MANIFEST, GRAPH)):
        cause = "is neither a run folder nor a bundle" if path.exists() else "does not exist"
        raise UserError(f"{path} {cause}. Name the --out of `xcrossnet train` or `export`.")
    return Bundle(path, threads or _thread_limit())
