"""A bundle, loaded and ready to score."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.bundle.feeding import Feed, Feeder, batches
from xcrossnet_rec.bundle.manifest import DATATYPES, EXAMPLE, GRAPH, TABLES, VOCABULARY, Manifest
from xcrossnet_rec.bundle.rows import Row, RowReader
from xcrossnet_rec.data.cleaning import CleanRows
from xcrossnet_rec.data.encoder import part_path
from xcrossnet_rec.errors import UserError

# Smaller bundles are read into memory, where nothing that happens to the files can reach them.
MAPPED_FROM_BYTES = 1 << 28


class Bundle:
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

    def predict(self, rows: Any, context: Row | None = None) -> NDArray[np.float64]:
        return self.run(self.feeder.from_rows(rows, context))["probability"]

    def probabilities(self, rows: CleanRows) -> NDArray[np.float64]:
        return self.run(self.feeder.from_clean(rows))["probability"]

    def run(self, feed: Feed) -> dict[str, NDArray[Any]]:
        """The graph's outputs by name."""
        results = [self._session.run(self._outputs, batch) for batch in batches(feed)] or [
            [
                np.zeros((0, *one.shape[1:]), DATATYPES[one.datatype])
                for one in self.manifest.outputs
            ]
        ]
        joined = (
            results[0] if len(results) == 1 else map(np.concatenate, zip(*results, strict=True))
        )
        return dict(zip(self._outputs, joined, strict=True))

    def _load(self, threads: int | None) -> None:
        self.manifest = manifest = Manifest.read(self.path)
        self.example = json.loads(manifest.contents(self.path, EXAMPLE))["rows"]
        side_tables = {}
        for position, name in enumerate(manifest.side_tables):
            stored = manifest.contents(self.path, part_path(self.path, "side", position).name)
            side_tables[name] = pa.ipc.open_file(stored).read_all()
        self.reader = RowReader(manifest.reading, side_tables)
        self.feeder = Feeder(self.reader)
        self._outputs = [tensor.name for tensor in manifest.outputs]
        self._session = self._open_session(threads)

    def _open_session(self, threads: int | None) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or 0
        options.log_severity_level = 3
        options.add_session_config_entry("session.force_spinning_stop", "1")
        files = self.manifest.files
        names = [name for name in (TABLES, VOCABULARY) if name in files]
        graph: bytes | Path
        if sum(files[name].bytes for name in names) < MAPPED_FROM_BYTES:
            graph, *data = (self.manifest.contents(self.path, name) for name in (GRAPH, *names))
            options.add_external_initializers_from_files_in_memory(names, data, [*map(len, data)])
        else:
            self.manifest.verify(self.path, [GRAPH, *names])
            graph = self.path / GRAPH
        try:
            return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no class of their own
            raise UserError(
                f"ONNX Runtime {onnxruntime.__version__} cannot load {self.path}: {error}. "
                "Upgrade it, or export the bundle again."
            ) from error

    def _identity(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None
