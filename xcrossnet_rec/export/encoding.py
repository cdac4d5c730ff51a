"""The fitted encoder as part of the graph: `data.encoder.Encoder`, column-parallel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from xcrossnet_rec.bundle.manifest import DATATYPES, graph_inputs
from xcrossnet_rec.columns.transforms import (
    Bucketed,
    Calendar,
    Frequency,
    Hashed,
    Lookup,
    Ranked,
    Scaled,
)
from xcrossnet_rec.data.cleaning import Input
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.export.graph import Graph, Part
from xcrossnet_rec.export.lookup import Lookups
from xcrossnet_rec.export.numbers import Numbers, calendar_rows
from xcrossnet_rec.export.tables import first_rows
from xcrossnet_rec.export.texts import LOW_HALF, fingerprints, fingerprints_of


@dataclass(frozen=True)
class _List:
    field: Lookup | Hashed
    ids: str  # [B, L]
    weights: str  # [B, L]: each item's share in the pooled vector, and 0 for padding


class GraphEncoder:
    """Declares the graph's inputs, and appends the steps that encode them."""

    def __init__(self, graph: Graph, encoder: Encoder, vocabulary_file: Path) -> None:
        self._graph, self._encoder, self._spec = graph, encoder, encoder.spec
        self._file = vocabulary_file
        self._lookups = Lookups(graph, encoder.vocabularies, vocabulary_file)
        self._dense: list[Part] = []
        self._ids: list[Part] = []
        self._lists: list[_List] = []
        self._oov: list[Part] = []
        read = {
            "number": self._numbers,
            "category": self._categories,
            "timestamp": self._timestamps,
            "list": self._list,
        }
        for tensor, features in graph_inputs(self._spec.reading):
            width = tensor.shape[1] if tensor.shape[1] > 0 else f"{tensor.name}_items"
            graph.input(tensor.name, DATATYPES[tensor.datatype], ["rows", width])
            read[features[0].kind](tensor.name, features)
        self.oov_columns = [one.name for one in self._spec.fields if isinstance(one, Lookup)]

    def dense(self) -> str:
        """`[B, M]`, where M is not 0."""
        return self._graph.side_by_side(self._dense, self._spec.layout.dense)

    def oov(self) -> str:
        """`[B, len(oov_columns)]`: 1 for a value with no row, or a list's share of such."""
        return self._graph.side_by_side(self._oov, self.oov_columns)

    def vectors(self, look_up: Callable[[str], str]) -> str:
        """`[B, N, width]`, given what reads rows of the tables laid end to end."""
        graph, starts = self._graph, first_rows(self._spec.layout.tables)
        start_of = {field.name: starts[field.table] for field in self._spec.fields}
        parts: list[Part] = []
        if self._ids:
            listed = {one.field.name for one in self._lists}
            names = [name for name in start_of if name not in listed]
            ids = graph.Add(graph.side_by_side(self._ids, names), [start_of[n] for n in names])
            parts.append((look_up(ids), names))
        for one in self._lists:
            items = look_up(graph.Add(one.ids, start_of[one.field.name]))
            parts.append((graph.MatMul(graph.Unsqueeze(one.weights, [1]), items), [one.field.name]))
        return graph.side_by_side(parts, list(start_of))

    def _numbers(self, raw: str, features: Sequence[Input]) -> None:
        markers = self._spec.reading.format.missing
        numbers = Numbers.read(self._graph, _names(features), raw, markers)
        alike: dict[tuple[bool, float], list[Scaled]] = {}
        for one in self._all(Scaled, features):
            alike.setdefault((one.log, one.clip), []).append(one)
        self._dense += [(numbers.scaled(some), _names(some)) for some in alike.values()]
        if ranked := self._all(Ranked, features):
            self._dense.append((numbers.ranked(ranked), _names(ranked)))
        if bucketed := self._all(Bucketed, features):
            self._ids.append((numbers.bucketed(bucketed), _names(bucketed)))

    def _timestamps(self, raw: str, features: Sequence[Input]) -> None:
        fields = self._all(Calendar, features)
        seconds = self._graph.columns(raw, [one.input for one in fields], _names(features))
        self._ids.append((calendar_rows(self._graph, seconds, fields), _names(fields)))

    def _categories(self, raw: str, features: Sequence[Input]) -> None:
        graph, keys = self._graph, self._fingerprints(raw)
        for kind in (Lookup, Hashed):
            if fields := self._all(kind, features):
                theirs = graph.columns(keys, [one.input for one in fields], _names(features))
                ids = self._rows(theirs, fields)
                self._ids.append((ids, _names(fields)))
                if kind is Lookup:
                    self._oov.append((graph.cast(graph.Equal(ids, 0), np.float32), _names(fields)))
                    self._frequencies(ids, _names(fields))

    def _frequencies(self, ids: str, fields: Sequence[str]) -> None:
        transforms = [one for one in self._spec.dense if isinstance(one, Frequency)]
        if not transforms:
            return
        graph, vocabularies = self._graph, self._encoder.vocabularies
        sizes = {one.name: len(vocabularies[one.table]) for one in transforms}
        values = (
            one.apply(np.arange(sizes[one.name]), vocabularies[one.table]).astype(np.float32)
            for one in transforms
        )
        ids = graph.columns(ids, [one.field for one in transforms], fields)
        places = graph.Add(ids, list(first_rows(sizes).values()))
        self._dense.append((graph.Gather(graph.stored(self._file, values), places), list(sizes)))

    def _list(self, raw: str, features: Sequence[Input]) -> None:
        graph, keys = self._graph, self._fingerprints(raw)
        (feature,), (field,) = features, self._all((Lookup, Hashed), features)
        blank = fingerprints_of(pa.array([""]), self._lookups.salt)
        counted = graph.cast(graph.Not(graph.Equal(keys, blank)), np.float32)
        if feature.max_length:
            early = graph.LessOrEqual(graph.CumSum(counted, 1), np.float32(feature.max_length))
            counted = graph.Mul(counted, graph.cast(early, np.float32))
        shares = graph.Div(counted, graph.Max(graph.ReduceSum(counted, [1]), np.float32(1)))
        ids = self._rows(keys, [field])
        self._lists.append(_List(field, ids, shares if field.pooling == "mean" else counted))
        if isinstance(field, Lookup):
            unknown = graph.Mul(shares, graph.cast(graph.Equal(ids, 0), np.float32))
            self._oov.append((graph.ReduceSum(unknown, [1]), [field.name]))

    def _fingerprints(self, raw: str) -> str:
        return fingerprints(self._graph, raw, self._spec.reading.format.missing, self._lookups.salt)

    def _rows(self, keys: str, fields: Sequence[Any]) -> str:
        """The fields are all `Lookup` or all `Hashed`."""
        if isinstance(fields[0], Lookup):
            return self._lookups.find(keys, [one.table for one in fields])
        return self._graph.Mod(self._graph.Mod(keys, LOW_HALF), [one.size for one in fields])

    def _all(self, kind: Any, features: Sequence[Input]) -> list[Any]:
        """The transforms of a kind that read these features."""
        names = set(_names(features))
        transforms: list[Any] = [*self._spec.dense, *self._spec.fields]
        return [one for one in transforms if isinstance(one, kind) and one.input in names]


def _names(named: Sequence[Any]) -> list[str]:
    return [one.name for one in named]
