"""Run a bundle's numeric graph on tensors made of encoded features."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import onnxruntime
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.arrays import Ragged, repeated, stacked
from xcrossnet_rec.bundle.embedding_store import MappedEmbeddingStore
from xcrossnet_rec.columns.encoder import Features
from xcrossnet_rec.columns.id_map import IdMap, with_rows
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.settings import Settings

PREDICTIONS = "predictions"
_NO_ID = np.zeros(1, np.int32)  # holds a list's place among single ids
_ROWS_AT_A_TIME, _ITEMS_AT_A_TIME = 512, 1 << 15  # so that the model's temporaries stay small


class Scores(NamedTuple):
    predictions: NDArray[np.float64]  # [B, T]
    oov: NDArray[np.float32]  # [B, fields with a vocabulary], as `oov_shares` gives it


Scoring = Callable[[Features, int], Scores]
"""Scores so many rows from all their features."""


class NetworkInput(Settings):
    """One input of `network.onnx`, and how it is made."""

    name: str
    form: Literal["dense", "ids", "floats", "pooled", "history"]
    """Its shape is `[B, n]` for the first two, and then `[B, length]`, `[B, n, width]` and
    `[B or 1, L, width]`. A history also has the input `NAME_mask`."""
    features: tuple[str, ...]
    tables: str | None = None
    """The file that their ids are looked up in."""
    first_rows: tuple[int, ...] = ()
    """Where each feature's table begins there."""
    means: tuple[str, ...] = ()
    """The features whose lists are averaged, and not summed."""


class OnnxNetwork:
    """Scores encoded features with `network.onnx`."""

    def __init__(
        self,
        session: onnxruntime.InferenceSession,
        inputs: Sequence[NetworkInput],
        stores: Mapping[str, MappedEmbeddingStore],
        oov_keys: Sequence[str],
        tasks: int,
        id_maps: Mapping[str, IdMap] = {},
    ) -> None:
        """The `id_maps` go by feature."""
        self.id_maps = id_maps
        self._session, self._stores, self._oov_keys, self._tasks = session, stores, oov_keys, tasks
        self._inputs = [(one, np.array(one.first_rows, np.int64)) for one in inputs]
        self._histories = [one.features[0] for one in inputs if one.form == "history"]

    def __call__(self, features: Features, size: int) -> Scores:
        features = with_rows(features, self.id_maps) if self.id_maps else features
        if any(len(features[key]) > 1 for key in self._histories):  # one for all, or one for each
            features = features | {key: repeated(features[key], size) for key in self._histories}
        predictions = np.empty((size, self._tasks))
        for rows, count, batch in batches(features, size):
            predictions[rows] = self.run(self.feed(batch, count))
        return Scores(predictions, oov_shares(features, self._oov_keys, size))

    @property
    def input_names(self) -> list[str]:
        return [one.name for one in self._session.get_inputs()]

    def run(self, feed: dict[str, NDArray[Any]]) -> Any:
        return self._session.run([PREDICTIONS], feed)[0]

    def feed(self, features: Features, size: int) -> dict[str, NDArray[Any]]:
        feed: dict[str, NDArray[Any]] = {}
        for one, first_rows in self._inputs:
            values = [features[key] for key in one.features]
            if one.form == "pooled":
                feed[one.name] = self._pooled(one, first_rows, values, size)
            elif one.form == "history":
                padded = self._stores[str(one.tables)].padded(values[0], first_rows[0])
                feed[one.name], feed[f"{one.name}_mask"] = padded
            elif one.form == "floats":
                feed[one.name] = repeated(values[0], size)
            else:
                feed[one.name] = stacked(
                    values, size, np.int64 if one.form == "ids" else np.float32
                ).T
        return feed

    def _pooled(
        self, input: NetworkInput, first_rows: NDArray[np.int64], values: list[Any], size: int
    ) -> NDArray[np.float32]:
        store = self._stores[str(input.tables)]
        lists = {at: ids for at, ids in enumerate(values) if type(ids) is Ragged}
        for at in lists:
            values[at] = _NO_ID
        vectors = store.lookup(stacked(values, size, np.int64).T + first_rows)
        for at, ids in lists.items():
            vectors[:, at] = store.pooled(ids, first_rows[at], input.features[at] in input.means)
        return vectors


def batches(features: Features, size: int) -> Iterator[tuple[Any, int, Features]]:
    """Yield some rows' positions, number and features. Lists of like length go together."""
    lists = [one.lengths for one in features.values() if type(one) is Ragged and len(one) > 1]
    longest = np.max(lists, axis=0) if lists else None
    if size <= _ROWS_AT_A_TIME and (longest is None or longest.max() * size <= _ITEMS_AT_A_TIME):
        yield from [(slice(None), size, features)] if size else []
        return
    order = np.arange(size) if longest is None else np.argsort(-longest, kind="stable")
    while len(order):
        width = 1 if longest is None else max(1, int(longest[order[0]]))
        count = min(_ROWS_AT_A_TIME, max(1, _ITEMS_AT_A_TIME // width))
        rows, order = order[:count], order[count:]
        yield rows, len(rows), {k: x[rows] if len(x) > 1 else x for k, x in features.items()}


def oov_shares(features: Features, keys: Sequence[str], size: int) -> NDArray[np.float32]:
    """Return `[B, len(keys)]`: 1 for an id with no row of its own, or a list's share of such."""
    values, shares = [features[key] for key in keys], {}
    for at, ids in enumerate(values):
        if type(ids) is Ragged:
            owners = np.arange(len(ids)).repeat(ids.lengths)
            unknown = np.bincount(owners, ids.flat() == 0, len(ids))
            values[at], shares[at] = _NO_ID, unknown / np.maximum(ids.lengths, 1)
    found = (stacked(values, size, np.int32) == 0).astype(np.float32)
    for at, share in shares.items():
        found[at] = share
    return found.T


def one_thread_session(graph: bytes) -> onnxruntime.InferenceSession:
    """Load a graph that was built in memory and has no external data."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def open_session(
    path: Path, threads: int | None, contents: Mapping[str, pa.Buffer] | None = None
) -> onnxruntime.InferenceSession:
    """Load a graph. `contents` holds its file and its external data, or else they stay on disk."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    graph: bytes | Path = path
    if contents is not None:
        data = {name: content.to_pybytes() for name, content in contents.items()}
        graph = data.pop(path.name)
        options.add_external_initializers_from_files_in_memory(
            list(data), list(data.values()), list(map(len, data.values()))
        )
    try:
        return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no class of their own
        raise UserError(
            f"ONNX Runtime {onnxruntime.__version__} cannot load {path.parent}: {error}. "
            "Upgrade it, or export the bundle again."
        ) from error
