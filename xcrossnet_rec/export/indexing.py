"""Give a staged bundle's items their vectors, and index them. It needs no run and no torch."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import ValidationError

from xcrossnet_rec.arrays import Ragged, starts_of, write_arrays
from xcrossnet_rec.bundle.files import BundleFiles
from xcrossnet_rec.bundle.manifest import NETWORK, WEIGHTS, Manifest, StoredFile
from xcrossnet_rec.bundle.network import OnnxNetwork, batches
from xcrossnet_rec.bundle.recommending import index, stored
from xcrossnet_rec.bundle.recommending.activity import Past
from xcrossnet_rec.bundle.recommending.index import FaissIndex, Positions, Vectors
from xcrossnet_rec.bundle.recommending.items import (
    TRAINED_ITEMS,
    Listing,
    listing_of,
    tables_of_items,
)
from xcrossnet_rec.bundle.recommending.retriever import CandidateRetriever, RetrieverSpec
from xcrossnet_rec.bundle.recommending.stored import INDEX, INDEX_SPEC, RETRIEVER, IndexSpec
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.cells import lacks_value
from xcrossnet_rec.columns.id_map import with_rows
from xcrossnet_rec.data.derive.feature_lookup import SideTables
from xcrossnet_rec.data.derive.side_table import KEY
from xcrossnet_rec.data.encoder import open_side_table
from xcrossnet_rec.data.sequences.attributes import as_lists, feature_column, ragged
from xcrossnet_rec.retrieval.scoring import ScoreRule

_ITEMS_AT_A_TIME, _QUERIES = 1 << 16, 200


def write_index(folder: Path, manifest: Manifest, unchanged: Iterable[str]) -> list[str]:
    """Make the `index-` files anew unless they are current, and return the names of those made.

    The manifest's checksums hold for the `unchanged` files.
    """
    if (spec := manifest.retriever) is None:
        return []
    files = BundleFiles(folder)
    tables = {name: files.side_table(file) for name, file in manifest.side_files.items()}
    reader, known = RowReader(manifest.reading, tables), {x: manifest.files[x] for x in unchanged}
    names = sorted(path.name for path in folder.glob(f"{RETRIEVER}*"))
    names += [manifest.side_files[name] for name in tables_of_items(reader, spec.item)]
    sums = [(known.get(name) or StoredFile.of(folder / name)).sha256 for name in names]
    made_of = hashlib.sha256(str([spec.run_id, *sums]).encode()).hexdigest()
    with suppress(OSError, ValidationError):
        if index_spec(folder).made_of == made_of:
            return []
    for path in folder.glob(f"{INDEX}*"):
        path.unlink()
    embedder, counts = ItemEmbedder(spec, folder), stored.read_counts(files)
    listing = listing_of(reader, spec.item, embedder.keys)
    if needs_faiss := bool(spec.network) and listing.listed.sum() > index.EXACT_UP_TO:
        index.require_faiss()
    matrix = ScoreRule(spec.weights, counts, spec.drops_seen).item_matrix(embedder.all(listing))
    arrays = stored.index_arrays(listing, spec.reading, matrix)
    write_arrays(folder / stored.INDEX_ITEMS, arrays)
    tunings = {}
    if needs_faiss:
        tower = stored.open_tower(spec, files, None)
        retriever = stored.exact_retriever(spec, arrays, counts, tables, tower)
        for name, queries in _queries(retriever, listing).items():
            if found := FaissIndex.build(getattr(retriever, name), queries, listing.listed):
                found.serialized().tofile(folder / stored.faiss_file(name))
                tunings[name] = found.tuning
    items, new = (int(listing.listed[start:].sum()) for start in (0, len(embedder.keys)))
    made = IndexSpec(made_of=made_of, items=items, new_items=new, faiss=tunings)
    (folder / INDEX_SPEC).write_text(made.model_dump_json())
    return [path.name for path in folder.glob(f"{INDEX}*")]


def index_spec(folder: Path) -> IndexSpec:
    return IndexSpec.model_validate_json((folder / INDEX_SPEC).read_bytes())


class ItemEmbedder:
    """Computes items' vectors with a bundle's `retriever-` files."""

    def __init__(self, spec: RetrieverSpec, folder: Path) -> None:
        files = BundleFiles(folder)
        table = open_side_table(folder / (RETRIEVER + stored.FEATURES))
        self.keys, self._spec = table[KEY].to_numpy(), spec
        if spec.network:
            self._encoder = files.encoder(RETRIEVER)
            self._trained = {
                x.key: ragged(table[feature_column(x)]) for x in self._encoder.transforms
            }
            stores = {x: files.embeddings(RETRIEVER + x, one) for x, one in spec.tables.items()}
            session = stored.retriever_session(files, NETWORK, WEIGHTS, None)
            self._network = OnnxNetwork(
                session, spec.network, stores, (), 0, files.id_maps(RETRIEVER)
            )
            self._lengths = {x.key: getattr(x, "length", 1) for x in self._encoder.transforms}

    def trained(self, items: Positions) -> Vectors:
        """Return `[n, D]` for some of the run's items, as the run knew them."""
        return self._vectors(
            {key: lists[items] for key, lists in self._trained.items()}, len(items)
        )

    def all(self, listing: Listing) -> Vectors:
        """Return `[I, D]`. A cell of the catalogue or of a join overrides what the run knew."""
        width = max((one.width for one in self._spec.tables.values()), default=0)
        vectors = np.zeros((len(listing.keys), width), np.float32)
        others = {x: one.table for x, one in listing.tables.tables.items() if x != TRAINED_ITEMS}
        listing = listing._replace(tables=SideTables(others, self._spec.reading.format))
        for start in range(0, len(vectors) if width else 0, _ITEMS_AT_A_TIME):
            rows = slice(start, min(start + _ITEMS_AT_A_TIME, len(vectors)))
            vectors[rows] = self._vectors(self._features(listing, rows), rows.stop - start)
        return vectors

    def _features(self, listing: Listing, rows: slice) -> dict[str, Ragged]:
        encoder, items = self._encoder, np.arange(rows.start, rows.stop)
        sources = {one.name: one.source for one in encoder.columns}
        wanted = {sources[one.input] for one in encoder.transforms}
        cells = listing.cells(wanted, rows)
        raw = {name: cells[name] for name in cells.column_names if name in wanted}
        encoded = encoder.encode(raw, "In the catalogue")
        features, is_new = {}, items >= len(self.keys)
        for one in encoder.transforms:
            old = self._trained[one.key][np.where(is_new, 0, items)]
            features[one.key] = old = Ragged.of(old.flat(), old.lengths)
            lengths, starts, values = old.lengths * ~is_new, old.starts, old.items
            if one.key in encoded:
                new = ragged(as_lists(one, encoded[one.key]))
                is_given = is_new | ~lacks_value(raw[sources[one.input]], self._spec.reading.format)
                lengths = np.where(is_given, new.lengths, lengths)
                starts = np.where(is_given, len(values) + starts_of(new.lengths), starts)
                values = np.concatenate([values, new.flat()])
            features[one.key] = Ragged(values, starts, lengths)
        return features

    def _vectors(self, lists: dict[str, Ragged], size: int) -> Vectors:
        """An item that lacks a feature has an empty list, which adds nothing to its vector."""
        features = with_rows(lists, self._network.id_maps)
        for key in (one.features[0] for one in self._spec.network if one.form == "floats"):
            features[key] = np.zeros((size, self._lengths[key]), np.float32)
            features[key][lists[key].lengths > 0] = (
                lists[key].flat().reshape(-1, self._lengths[key])
            )
        vectors = np.empty((size, *(one.width for one in self._spec.tables.values())), np.float32)
        for rows, count, batch in batches(features, size):
            vectors[rows] = self._network.run(self._network.feed(batch, count))
        return vectors


def _queries(retriever: CandidateRetriever, listing: Listing) -> dict[str, Vectors]:
    """Draw queries as requests will bring them: of stored users, or else of one click each."""
    draw, users = np.random.default_rng(0), retriever.activity.users
    items = draw.choice(np.flatnonzero(listing.listed), _QUERIES)
    chosen = () if users is None else draw.permutation(users)[:_QUERIES, None]
    pasts = [*map(retriever.activity.past, chosen)]
    pasts += [Past(key, np.zeros(1)) for key in listing.keys[items[len(pasts) :], None]]
    by_user = [retriever.query_of(pasts[at]).vector for at in draw.permutation(_QUERIES)]
    return {"by_product": np.array(by_user), "by_angle": retriever.by_angle.vectors[items]}
