"""The yardstick: histogram gradient boosting on the rows that the neural models see."""

import time
from collections.abc import Iterator
from math import ceil
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveFloat, PositiveInt
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import KFold
from sklearn.preprocessing import TargetEncoder

from xcrossnet_rec.config import Config, Settings
from xcrossnet_rec.data.layout import Layout, Rows
from xcrossnet_rec.data.store.dataset import Prepared
from xcrossnet_rec.data.store.shards import Split
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.learners.base import Job, Learner, around
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.runs.predictor import Predictor
from xcrossnet_rec.tasks.base import Metrics
from xcrossnet_rec.tasks.collector import Collector

_FOLDS = 5
_PATIENCE = 30  # trees
_LIST_ITEMS = 3
_ROWS_AT_A_TIME = 65_536


class GbdtSettings(Settings):
    """The own keys of `gbdt`, which ignores the shared ones."""

    trees: PositiveInt = 1000
    """The most trees. Boosting stops earlier when the validation logloss stops falling."""
    learning_rate: PositiveFloat = 0.03
    """What each tree's output is multiplied by."""
    leaves: Annotated[int, Field(ge=2)] = 31
    """The most leaves of a tree."""
    depth: PositiveInt | None = None
    """The greatest depth of a tree. Unset: no limit."""
    leaf_rows: PositiveInt = 20
    """The fewest rows in a leaf."""
    feature_share: Annotated[float, Field(gt=0, le=1)] = 0.3
    """The share of the columns that each split chooses among."""
    max_rows: PositiveInt = 5_000_000
    """Fit on a random sample of this many rows where there are more: all are held in memory."""


class Trees(Learner):
    """It keeps its predictions for the held-out rows, and no model."""

    Settings = GbdtSettings

    def fit(self, job: Job) -> Metrics:
        data, run, started = job.data, job.run, time.perf_counter()
        run.begin(self.config, data)
        predictions = fit_gbdt(self.config, data)
        seconds = time.perf_counter() - started
        run.predictions.mkdir(exist_ok=True)
        metrics: Metrics = {}
        for name, probabilities in predictions.items():
            np.save(run.predictions / f"{name}.npy", probabilities)
            collector = Collector(data.layout.tasks[:1])
            for at, rows in enumerate(data.splits[name].batches(_ROWS_AT_A_TIME)):
                assert rows.targets is not None
                own = probabilities[at * _ROWS_AT_A_TIME :, None][: len(rows)]
                collector.add(rows.targets[:, :1], own, rows.weights, rows.groups)
            metrics[name] = collector.summary()
        speed = {"train_seconds": seconds, "rows_per_second": data.splits["train"].rows / seconds}
        return metrics | speed | {"history": []}

    def load(self, run: RunFolder) -> Predictor:
        raise UserError(
            f"{run.path} keeps no model: gbdt is a yardstick for `train` and `compare`. "
            "Choose another run."
        )

    def search_space(self) -> dict[str, Any]:
        return {
            "model.learning_rate": around(0.05, 4),
            "model.leaves": {"low": 8, "high": 255, "log": True},
            "model.leaf_rows": {"low": 5, "high": 200, "log": True},
            "model.feature_share": {"low": 0.3, "high": 1.0},
        }


class _Columns(NamedTuple):
    dense: NDArray[np.float32]
    categories: NDArray[np.int32]
    labels: NDArray[np.float32]
    weights: NDArray[np.float32]


def fit_gbdt(config: Config, prepared: Prepared) -> dict[str, NDArray[np.float64]]:
    """Probabilities for the validation and test splits, in stored order."""
    settings = GbdtSettings.parse(config.model.own_settings, "model")
    seed, layout = config.train.seed % 2**32, prepared.layout
    train, valid = (
        _sample(prepared.splits[name], layout, settings.max_rows, seed)
        for name in ("train", "valid")
    )
    if len(train.labels) < _FOLDS or len(np.unique(train.labels)) < 2:
        raise UserError(
            f"gbdt needs {_FOLDS} training rows or more, of both classes. Give it more rows, or "
            "raise model.max_rows."
        )

    # Cross-fitted: a training row's categories are encoded without its own label.
    rates = TargetEncoder(target_type="binary", cv=KFold(_FOLDS, shuffle=True, random_state=seed))
    inputs = np.hstack([train.dense, rates.fit_transform(train.categories, train.labels)])

    def features(columns: _Columns) -> NDArray[Any]:
        return np.hstack([columns.dense, rates.transform(columns.categories)])

    trees = HistGradientBoostingClassifier(
        learning_rate=settings.learning_rate,
        max_iter=settings.trees,
        max_leaf_nodes=settings.leaves,
        max_depth=settings.depth,
        min_samples_leaf=settings.leaf_rows,
        max_features=settings.feature_share,
        early_stopping=True,
        n_iter_no_change=_PATIENCE,
        random_state=seed,
    )
    # A fit on down-sampled negatives is stopped on validation rows weighted to the same odds.
    sampled_alike = config.data.negative_sampling.splits == "all"
    keep = 1.0 if sampled_alike else prepared.statistics.negative_keep
    trees.fit(
        inputs,
        train.labels,
        # Weights make scikit-learn's binning slower, so pass them only where they exist.
        train.weights if prepared.splits["train"].format.weights else None,
        X_val=features(valid),
        y_val=valid.labels,
        sample_weight_val=valid.weights * np.where(valid.labels, 1.0, keep),
    )

    def probabilities(split: Split) -> Iterator[NDArray[np.float64]]:
        for rows in split.batches(_ROWS_AT_A_TIME):
            logits = trees.decision_function(features(_columns(rows, layout)))
            yield expit(logits + layout.logit_offset)

    scored = {name: split for name, split in prepared.splits.items() if name != "train"}
    return {name: np.concatenate(list(probabilities(split))) for name, split in scored.items()}


def _sample(split: Split, layout: Layout, limit: int, seed: int) -> _Columns:
    """Up to `limit` of a split's rows, at random."""
    batches = split.batches(_ROWS_AT_A_TIME, seed=seed)
    parts = [
        _columns(rows, layout)
        for _, rows in zip(range(0, limit, _ROWS_AT_A_TIME), batches, strict=False)
    ]
    return _Columns(*(np.concatenate(column)[:limit] for column in zip(*parts, strict=True)))


def _columns(rows: Rows, layout: Layout) -> _Columns:
    """A column of ids a field. A list gives its first few items, and -1 where it has none."""
    starts = rows.lengths.cumsum().reshape(rows.lengths.shape) - rows.lengths
    ids = np.append(rows.ids, -1).astype(np.int32)
    categories = [
        ids[np.where(item < lengths, first + item, -1)]
        for field, first, lengths in zip(layout.fields, starts, rows.lengths, strict=True)
        for item in range(min(max(ceil(field.ids_per_row), 1), _LIST_ITEMS))
    ]
    assert rows.labels is not None
    weights = np.ones_like(rows.labels) if rows.weights is None else rows.weights
    return _Columns(rows.dense, np.stack(categories, axis=1), rows.labels, weights)
