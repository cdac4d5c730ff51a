"""Open a bundle's folder, with every file checked."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import pyarrow as pa

from xcrossnet_rec.bundle.embedding_store import MappedEmbeddingStore
from xcrossnet_rec.bundle.manifest import (
    EXAMPLE,
    GRAPH,
    IDS,
    NETWORK,
    TABLES,
    VOCABULARY,
    WEIGHTS,
    Manifest,
    features_file,
)
from xcrossnet_rec.bundle.network import OnnxNetwork, Scoring, open_session
from xcrossnet_rec.bundle.recommending.activity import Past
from xcrossnet_rec.bundle.recommending.recommender import Recommender
from xcrossnet_rec.bundle.recommending.stored import INDEX_SPEC, open_retriever
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.bundle.tensors import StandaloneGraph, cell_encoder
from xcrossnet_rec.columns.encoder import FeatureEncoder
from xcrossnet_rec.columns.id_map import IdMap, by_feature, stored_maps
from xcrossnet_rec.columns.transforms import field_key
from xcrossnet_rec.columns.vocabulary import Vocabulary
from xcrossnet_rec.data.encoder import EncoderSpec, part_path
from xcrossnet_rec.data.popularity import POPULARITY_FILE, Popularity
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.storage import parse_json

# Smaller bundles are read into memory, where nothing that happens to the files can reach them.
MAPPED_FROM_BYTES = 1 << 28


class Bundle(Recommender):
    """A bundle, loaded and ready to score."""

    def __init__(self, path: str | Path, threads: int | None = None) -> None:
        """No `threads`: one for each core."""
        self.path, self._threads = Path(path), threads
        while True:  # an export may swap the folder between two of our reads
            folder = self._identity()
            try:
                self._load()
            except UserError:
                if folder == self._identity():
                    raise
            if folder == self._identity():
                return

    def open_graph(self, name: str) -> tuple[FeatureEncoder, Scoring]:
        """Load either of its graphs, with the encoder that feeds it."""
        return {NETWORK: self._network, GRAPH: self._standalone}[name]()

    def try_out(self) -> None:
        """Refuse it unless its example scores, and a click on its first item finds others."""
        found: list[Any] = []
        if self.has_ranker:
            found.append(self.score_rows(self.example, None).predictions)
        if self.retriever:
            query = self.retriever.query_of(Past(self.items.keys[:1], np.zeros(1)))
            found.append(self.retriever.retrieve(query, 10, self.items.listed).scores)
        if not all(np.isfinite(scores).all() for scores in found):
            raise UserError(f"{self.path} gives no prediction for its own example.")

    def _load(self) -> None:
        self.manifest = manifest = Manifest.read(self.path)
        manifest.verify(self.path)
        self._is_mapped = sum(file.bytes for file in manifest.files.values()) >= MAPPED_FROM_BYTES
        self.example = parse_json(manifest.contents(self.path, EXAMPLE)).get("rows", [])
        side = {
            x: pa.ipc.open_file(self._read(f)).read_all() for x, f in manifest.side_files.items()
        }
        files = {name: features_file(at) for at, name in enumerate(manifest.side_tables)}
        encoded = {name: self._read(file) for name, file in files.items() if file in manifest.files}
        encoder, network = self.open_graph(manifest.graph) if manifest.graph else (None, None)
        self.copies_context = isinstance(network, StandaloneGraph)
        reader = RowReader(manifest.reading, side)
        popularity = None
        if POPULARITY_FILE in manifest.files:
            popularity = Popularity.load(self.path, manifest.reading.tasks)
        super().__init__(
            manifest.id, reader, encoder, network, manifest.oov_columns, popularity, encoded
        )
        if manifest.retriever and INDEX_SPEC in manifest.files:  # the gate's copy has no index
            self.retriever = open_retriever(
                manifest.retriever, self.path, self._read, side, self._threads
            )

    def _network(self) -> tuple[FeatureEncoder, Scoring]:
        manifest = self.manifest
        stores = {x: MappedEmbeddingStore(one, self._read(x)) for x, one in manifest.tables.items()}
        oov_keys, tasks = list(map(field_key, manifest.oov_columns)), len(manifest.reading.tasks)
        id_maps = read_id_maps(self.path, self._read)
        return read_encoder(self.path, self._read), OnnxNetwork(
            self._session(NETWORK, WEIGHTS), manifest.network, stores, oov_keys, tasks, id_maps
        )

    def _standalone(self) -> tuple[FeatureEncoder, Scoring]:
        session = self._session(GRAPH, TABLES, VOCABULARY, IDS, WEIGHTS, *self.manifest.tables)
        return cell_encoder(self.manifest.reading), StandaloneGraph(session, self.manifest.reading)

    def _session(self, graph: str, *data: str) -> onnxruntime.InferenceSession:
        names = [graph, *self.manifest.files.keys() & set(data)]
        contents = None if self._is_mapped else {name: self._read(name) for name in names}
        return open_session(self.path / graph, self._threads, contents)

    def _read(self, name: str) -> pa.Buffer:
        if self._is_mapped:
            return map_file(self.path / name)
        return pa.py_buffer(self.manifest.contents(self.path, name))

    def _identity(self) -> int | None:
        try:
            return self.path.stat().st_ino
        except OSError:
            return None


def map_file(path: Path) -> pa.Buffer:
    with pa.memory_map(str(path)) as file:
        return file.read_buffer()


def read_id_maps(
    folder: Path, read: Callable[[str], pa.Buffer], prefix: str = ""
) -> dict[str, IdMap]:
    """Open a bundle's id maps, by feature."""
    spec = EncoderSpec.load(folder, prefix)
    return by_feature(spec, stored_maps(spec, read(prefix + IDS))) if spec.capacities else {}


def read_encoder(
    folder: Path, read: Callable[[str], pa.Buffer], prefix: str = ""
) -> FeatureEncoder:
    """Open the encoder of a bundle whose files have been checked. `read` gives one by name."""
    spec, kind = EncoderSpec.load(folder, prefix), f"{prefix}vocabulary"
    paths = {x: part_path(folder, kind, at) for at, x in enumerate(spec.vocabularies)}
    return spec.feature_encoder({x: Vocabulary.load(p, read(p.name)) for x, p in paths.items()})
