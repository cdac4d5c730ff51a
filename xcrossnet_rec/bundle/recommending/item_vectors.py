"""Compute items' vectors from their ids and attributes, with no run and no torch."""

import numpy as np

from xcrossnet_rec.arrays import Ragged, starts_of
from xcrossnet_rec.bundle.files import BundleFiles
from xcrossnet_rec.bundle.network import OnnxNetwork, batches
from xcrossnet_rec.bundle.posted_items import POSTED
from xcrossnet_rec.bundle.recommending import stored
from xcrossnet_rec.bundle.recommending.index import Positions, Vectors
from xcrossnet_rec.bundle.recommending.items import (
    TRAINED_ITEMS,
    Listing,
)
from xcrossnet_rec.bundle.recommending.retriever import RetrieverSpec
from xcrossnet_rec.bundle.recommending.stored import RETRIEVER
from xcrossnet_rec.cells import lacks_value
from xcrossnet_rec.columns.id_map import with_rows
from xcrossnet_rec.columns.vocabulary import locate
from xcrossnet_rec.data.derive.feature_lookup import SideTables
from xcrossnet_rec.data.derive.side_table import KEY
from xcrossnet_rec.data.sequences.attributes import as_lists, feature_column, ragged

_ITEMS_AT_A_TIME = 1 << 16


class ItemEmbedder:
    """Computes items' vectors with a bundle's `retriever-` files."""

    def __init__(self, spec: RetrieverSpec, files: BundleFiles, threads: int | None = None) -> None:
        table = files.side_table(RETRIEVER + stored.FEATURES)
        self.keys, self._spec = table[KEY].to_numpy(), spec
        if spec.network:
            self._encoder = files.encoder(RETRIEVER)
            self._trained = {
                x.key: ragged(table[feature_column(x)]) for x in self._encoder.transforms
            }
            stores = {x: files.embeddings(RETRIEVER + x, one) for x, one in spec.tables.items()}
            session = stored.retriever_session(
                files, stored.ITEM_GRAPH, stored.ITEM_WEIGHTS, threads
            )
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
        encoder, (items, is_trained) = self._encoder, locate(listing.keys[rows], self.keys)
        sources = {one.name: one.source for one in encoder.columns}
        wanted = {sources[one.input] for one in encoder.transforms}
        cells = listing.cells(wanted, rows)
        raw = {name: cells[name] for name in cells.column_names if name in wanted}
        encoded = encoder.encode(raw, "In the catalogue")
        features, is_new = {}, ~is_trained
        exported = {
            x for name, one in listing.tables.tables.items() if name != POSTED for x in one.columns
        }
        for one in encoder.transforms:
            old = self._trained[one.key][items]
            features[one.key] = old = Ragged.of(old.flat(), old.lengths)
            lengths, starts, values = old.lengths * ~is_new, old.starts, old.items
            if one.key in encoded:
                new = ragged(as_lists(one, encoded[one.key]))
                is_given = ~lacks_value(
                    raw[source := sources[one.input]], self._spec.reading.format
                )
                is_given |= is_new & (source in exported)  # where a blank is a missing value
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
