"""The fitted encoder as part of the graph. Each kind of column appends its own steps."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx
import pyarrow as pa
from numpy.typing import NDArray

from xcrossnet_rec.bundle.manifest import DATATYPES, graph_inputs
from xcrossnet_rec.columns.base import Column
from xcrossnet_rec.columns.transforms import FieldTransform, Transform
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.export.graph import Graph, Part
from xcrossnet_rec.export.lookup import Lookups
from xcrossnet_rec.export.tables import first_rows
from xcrossnet_rec.export.texts import LOW_HALF, fingerprints, fingerprints_of

T = TypeVar("T", bound=Transform)


class GraphEncoder:
    """Declares the graph's inputs, and collects what the columns' `to_graph` make of them."""

    def __init__(self, graph: Graph, encoder: Encoder, vocabulary_file: Path) -> None:
        self.graph, self.vocabularies, self._spec = graph, encoder.vocabularies, encoder.spec
        self.format, self._file = self._spec.reading.format, vocabulary_file
        self._lookups = Lookups(graph, encoder.vocabularies, vocabulary_file)
        self.blank = fingerprints_of(pa.array([""]), self._lookups.salt)
        """The fingerprint of a missing value."""
        self.oov_columns = [one.name for one in self._spec.id_fields if one.vocabulary]
        self._dense: list[Part] = []
        self._ids: list[Part] = []
        self._oov: list[Part] = []
        self._bags: dict[str, tuple[str, str]] = {}
        self.hashed: dict[str, str] = {}
        """The fingerprints of each value that they have been asked of."""
        self.sequences: dict[str, tuple[str, str]] = {}
        """Each one's rows in its own table and its mask, `[B, L]`, with the newest last."""
        self.vector_values: dict[str, str] = {}
        """Each vector, `[B, length]`."""
        inputs = graph_inputs(self._spec.reading)
        self.raw = {one.name: tensor.name for tensor, columns in inputs for one in columns}
        """The graph input that holds each column."""
        for tensor, columns in inputs:
            width = tensor.shape[1] if tensor.shape[1] > 0 else f"{tensor.name}_items"
            graph.input(tensor.name, DATATYPES[tensor.datatype], ["rows", width])
            columns[0].to_graph(columns, tensor.name, self)
        for field in self._spec.fields:
            field.combine_in_graph(self)
        self.single_fields = [one.name for one in self._spec.fields if one.name not in self._bags]

    def dense(self) -> str:
        """`[B, M]`, where M is not 0."""
        return self.graph.side_by_side(self._dense, self._spec.layout.dense)

    def oov(self) -> str:
        """`[B, len(oov_columns)]`: 1 for a value with no row, or a list's share of such."""
        return self.graph.side_by_side(self._oov, self.oov_columns)

    def vectors(self, look_up: Callable[[str], str]) -> str:
        """`[B, N, width]`, given what reads rows of the tables laid end to end."""
        graph, starts = self.graph, first_rows(self._spec.layout.tables)
        start_of = {field.name: starts[field.table] for field in self._spec.fields}
        parts: list[Part] = []
        if names := self.single_fields:
            parts.append((look_up(graph.Add(self.ids(names), [start_of[n] for n in names])), names))
        for name, (ids, weights) in self._bags.items():
            items = look_up(graph.Add(ids, start_of[name]))
            parts.append((graph.MatMul(graph.Unsqueeze(weights, [1]), items), [name]))
        return graph.side_by_side(parts, list(start_of))

    def pooled(self, tables: Sequence[NDArray[np.float32]]) -> str:
        """`[B, N, w]`: each field's rows of a `[rows, w]` table of its own, pooled.

        Sums are in float64, as NumPy's are, so that no tree's threshold flips on a last bit.
        """
        graph, fields, stored = self.graph, self._spec.fields, self.stored(tables)
        start_of = first_rows({f.name: len(t) for f, t in zip(fields, tables, strict=True)})
        parts: list[Part] = []
        if names := self.single_fields:
            ids = graph.Add(self.ids(names), [start_of[name] for name in names])
            parts.append((graph.Gather(stored, ids), names))
        for field in (field for field in fields if field.name in self._bags):
            ids, weights = self._bags[field.name]
            is_item = graph.cast(graph.Greater(weights, np.float32(0)), np.float64)
            is_item = graph.Unsqueeze(is_item, [2])
            items = graph.Gather(stored, graph.Add(ids, start_of[field.name]))
            total = graph.ReduceSum(graph.Mul(graph.cast(items, np.float64), is_item), [1])
            if field.pooling == "mean":
                total = graph.Div(total, graph.Max(graph.ReduceSum(is_item, [1]), 1.0))
            parts.append((graph.cast(total, np.float32), [field.name]))
        return graph.side_by_side(parts, list(start_of))

    # The rest serves the kinds.

    def transforms(self, of_type: type[T], columns: Sequence[Column]) -> list[T]:
        names, spec = {one.name for one in columns}, self._spec
        transforms = spec.dense + spec.id_fields + spec.vectors
        return [one for one in transforms if isinstance(one, of_type) and one.input in names]

    def add(self, transforms: Sequence[Transform], results: str) -> None:
        """`[B, n]`: float32 dense values, or the int64 ids of fields."""
        parts = self._ids if isinstance(transforms[0], FieldTransform) else self._dense
        parts.append((results, [one.name for one in transforms]))

    def add_bag(self, field: FieldTransform, ids: str, weights: str) -> None:
        """A field that is the weighted sum of `[B, L]` ids."""
        self._bags[field.name] = ids, weights

    def add_sequence(self, field: FieldTransform, ids: str, mask: str) -> None:
        self.sequences[field.name] = ids, mask

    def add_vector(self, vector: Transform, values: str) -> None:
        self.vector_values[vector.name] = values

    def add_unknown(self, fields: Sequence[FieldTransform], shares: str) -> None:
        """`[B, n]`: how much of each cell has no row. Hashed fields have no use for it."""
        if fields[0].vocabulary:
            self._oov.append((shares, [one.name for one in fields]))

    def ids(self, fields: Sequence[str]) -> str:
        """`[B, n]`, of fields that have been added."""
        return self.graph.side_by_side(self._ids, fields)

    def fingerprints(self, texts: str) -> str:
        self.hashed[texts] = fingerprints(
            self.graph, texts, self.format.missing, self._lookups.salt
        )
        return self.hashed[texts]

    def equal(self, texts: str, value: pa.Array) -> str:
        """Which of `texts` spell this one clean value."""
        # A copy, or the server would be asked to hand over the input itself as fingerprints.
        hashed = self.fingerprints(self.graph.Identity(texts))
        return str(self.graph.Equal(hashed, fingerprints_of(value, self._lookups.salt)))

    def hasher(self) -> onnx.ModelProto:
        """`fingerprints` as a graph of its own, for `[n]` texts."""
        graph = Graph()
        texts = graph.input("texts", object, ["texts"])
        hashed = fingerprints(graph, texts, self.format.missing, self._lookups.salt)
        graph.output(hashed, np.int64, ["texts"])
        return graph.model()

    def rows(self, fingerprints: str, fields: Sequence[FieldTransform]) -> str:
        """For fields that all have a vocabulary, or are all hashed."""
        tables = [one.table for one in fields]
        if fields[0].vocabulary:
            return self._lookups.find(fingerprints, tables)
        sizes = [self._spec.layout.tables[table] for table in tables]
        return self.graph.Mod(self.graph.Mod(fingerprints, LOW_HALF), sizes)

    def stored(self, chunks: Iterable[NDArray[Any]]) -> str:
        """A constant that may be too large for the graph's own file."""
        return self.graph.stored(self._file, chunks)
