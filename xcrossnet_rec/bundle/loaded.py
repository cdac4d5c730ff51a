"""A bundle, loaded and ready to score."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow as pa

from xcrossnet_rec.bundle.feeding import Feed, Feeder, batches, size_of
from xcrossnet_rec.bundle.manifest import (
    EXAMPLE,
    EXTERNAL_DATA,
    GRAPH,
    OOV,
    STAGES,
    Manifest,
)
from xcrossnet_rec.bundle.query import Budget, Query
from xcrossnet_rec.bundle.rows import Row, RowReader
from xcrossnet_rec.bundle.scorer import RawScorer, Scored
from xcrossnet_rec.bundle.sharing import Sharing, Tensors
from xcrossnet_rec.data.popularity import POPULARITY_FILE, Popularity
from xcrossnet_rec.data.row_parser import ParsedRows
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.storage import parse_json

# Smaller bundles are read into memory, where nothing that happens to the files can reach them.
MAPPED_FROM_BYTES = 1 << 28


class Bundle(RawScorer):
    _sharing: Sharing | None
    _cold_items: tuple[str, pa.ChunkedArray] | None

    def __init__(self, path: str | Path, threads: int | None = None) -> None:
        """Check every file against its checksum, and load it. No `threads`: one for each core."""
        self.path = Path(path)
        while True:  # an export may swap the folder between two of our reads
            folder = self._identity()
            try:
                self._load(threads)
            except UserError:
                if folder == self._identity():
                    raise
            if folder == self._identity():
                return

    def score(self, query: Query) -> Scored:
        if self._sharing is None or query.needs_adapter or not query.size:
            return self.score_feed(self.feeder.from_query(query))
        return self._scored(query.size, self._sharing.batches(query))

    def score_rows(self, rows: Any, context: Row | None, budget: Budget) -> Scored:
        if context is None and (feed := self.feeder.from_whole_rows(rows, budget)):
            return self.score_feed(feed)
        return super().score_rows(rows, context, budget)

    def warm(self) -> None:
        items, self._cold_items = self._cold_items, None
        if items and self._sharing:
            self._sharing.warm(*items)

    def score_parsed(self, rows: ParsedRows) -> Scored:
        return self.score_feed(self.feeder.from_parsed(rows))

    def score_feed(self, feed: Feed) -> Scored:
        encoded = ((rows, self._encode(batch), None) for rows, batch in batches(feed))
        return self._scored(size_of(feed), encoded)

    def _scored(self, size: int, encoded: Iterable[tuple[Any, Tensors, Any]]) -> Scored:
        predictions = np.empty((size, len(self.tasks)))
        oov, listed = np.empty((size, len(self.oov_columns)), np.float32), None
        for rows, tensors, found in encoded:
            if self.oov_columns:
                oov[rows] = tensors[OOV]
            predictions[rows] = self._predict(tensors)
            if found is not None:
                listed = np.empty(size, bool) if listed is None else listed
                listed[rows] = found
        return Scored(predictions, oov, listed)

    def _load(self, threads: int | None) -> None:
        self.manifest = manifest = Manifest.read(self.path)
        self.example = parse_json(manifest.contents(self.path, EXAMPLE))["rows"]
        self.id, self.oov_columns = manifest.id, manifest.oov_columns
        large = [name for name in EXTERNAL_DATA if name in manifest.files]
        is_mapped = sum(file.bytes for file in manifest.files.values()) >= MAPPED_FROM_BYTES
        if is_mapped:
            manifest.verify(self.path)
        elif manifest.encoded:
            manifest.verify(self.path, [GRAPH])  # which only other programs run

        def side_table(name: str) -> pa.Table:
            path = str(self.path / name)
            file = pa.memory_map(path) if is_mapped else manifest.contents(self.path, name)
            return pa.ipc.open_file(file).read_all()

        side = {name: side_table(file) for name, file in manifest.side_files.items()}
        self.reader = RowReader(manifest.reading, side)
        self.popularity = None
        if POPULARITY_FILE in manifest.files:
            manifest.verify(self.path, [POPULARITY_FILE])
            self.popularity = Popularity.load(self.path, self.tasks)
        self._cold_items = self.reader.likely_items()
        data = None if is_mapped else {name: manifest.contents(self.path, name) for name in large}
        if manifest.encoded:
            hasher, self._encode, network = (self._open(name, data, threads) for name in STAGES)
            self.feeder = Feeder(
                self.reader, manifest.hashed, lambda texts: _only(hasher({"texts": texts}))
            )
            self._predict = lambda tensors: _only(network(tensors))
            self._sharing = Sharing(self.reader, self.feeder, manifest.encoded, self._encode)
        else:  # version 1 has the whole graph alone
            self.feeder, self._sharing = Feeder(self.reader), None
            self._encode = self._open(GRAPH, data, threads)
            self._predict = lambda tensors: tensors["probability"][:, None]

    def _open(
        self, name: str, data: dict[str, bytes] | None, threads: int | None
    ) -> Callable[[Tensors], Tensors]:
        """A graph as a function. Without `data`, its large constants stay on disk."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        graph: bytes | Path = self.path / name
        if data is not None:
            graph, files = self.manifest.contents(self.path, name), list(data.values())
            options.add_external_initializers_from_files_in_memory(
                list(data), files, list(map(len, files))
            )
        try:
            session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no class of their own
            raise UserError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load {self.path}: {error}. "
                "Upgrade it, or export the bundle again."
            ) from error
        inputs, outputs = (
            [one.name for one in side] for side in (session.get_inputs(), session.get_outputs())
        )

        def run(feed: Tensors) -> Tensors:
            results = session.run(outputs, {name: feed[name] for name in inputs})
            return dict(zip(outputs, results, strict=True))

        return run

    def _identity(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None


def _only(tensors: Tensors) -> Any:
    return tensors.popitem()[1]
