"""What a learner's part of the graph is built on. Each of these is a place where it can be cut."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray

from xcrossnet_rec.bundle.manifest import OOV, TABLES, VOCABULARY, WEIGHTS, Encoded, Precision
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.export.encoding import GraphEncoder
from xcrossnet_rec.export.graph import Graph, onnx_type
from xcrossnet_rec.export.network import translate
from xcrossnet_rec.export.tables import first_rows, store_tables


class GraphInputs:
    def __init__(self, graph: Graph, encoder: Encoder, precision: Precision, folder: Path) -> None:
        self._graph, self._spec = graph, encoder.spec
        self._precision, self._folder = precision, folder
        self.encoder = GraphEncoder(graph, encoder, folder / VOCABULARY)
        self.oov_columns = tuple(self.encoder.oov_columns)
        self.cuts: list[tuple[Encoded, onnx.ValueInfoProto]] = []
        """All that has been asked for."""

    def dense(self) -> str:
        """`[B, M]`, where M is not 0."""
        return self._dense

    def ids(self, fields: Sequence[str] | None = None) -> str:
        """`[B, n]` table rows: of these fields, or of all that have one id a row."""
        by_name = {field.name: field for field in self._spec.fields}
        names = self.encoder.single_fields if fields is None else fields
        ids, transforms = self.encoder.ids(names), [by_name[name] for name in names]
        return self._cut(f"ids_{len(self.cuts)}", ids, transforms, [len(names)], np.int64)

    def pooled(self, tables: Sequence[NDArray[np.float32]]) -> str:
        """`[B, N, w]`: each field's rows of a `[rows, w]` table of its own, pooled."""
        pooled, shape = self.encoder.pooled(tables), [len(tables), tables[0].shape[1]]
        return self._cut(f"pooled_{len(self.cuts)}", pooled, self._spec.fields, shape)

    def oov(self) -> str:
        """`[B, len(oov_columns)]`, under the name that it has as an output."""
        fields = [field for field in self._spec.id_fields if field.name in self.oov_columns]
        return self._cut(OOV, self.encoder.oov(), fields, [len(fields)])

    def network(self, run: Any) -> str:
        """The raw outputs `[B, T]` of a trained network, whose tables this stores."""
        graph, spec, encoded = self._graph, self._spec, self.encoder
        translated = translate(
            run.model, spec.layout, run.config.model.name, self._folder / WEIGHTS
        )
        look_up = store_tables(graph, run.tables, self._precision, self._folder / TABLES)
        width, starts = sum(run.model.groups.values()), first_rows(spec.layout.tables)

        shape = [len(spec.fields), width]
        inputs = [self._cut("fields", encoded.vectors(look_up), spec.fields, shape)]
        inputs += [self.dense()] if spec.dense else []
        for at, one in enumerate(spec.sequences):
            (ids, mask), length = encoded.sequences[one.name], f"history_{at}_length"
            items = look_up(graph.Add(ids, starts[one.table]))
            inputs.append(self._cut(f"history_{at}", items, [one], [length, width]))
            inputs.append(self._cut(f"history_{at}_mask", mask, [one], [length], bool))
        for at, vector in enumerate(spec.vectors):
            values = encoded.vector_values[vector.name]
            inputs.append(self._cut(f"centred_{at}", values, [vector], [vector.length]))
        return graph.inline(translated, inputs)

    @cached_property
    def _dense(self) -> str:
        return self._cut("dense", self.encoder.dense(), self._spec.dense, [len(self._spec.dense)])

    def _cut(
        self,
        name: str,
        value: str,
        transforms: Sequence[Any],
        shape: Sequence[int | str],
        dtype: DTypeLike = np.float32,
    ) -> str:
        """`shape` is that of one row. Only a history's has a size that varies."""
        is_history = isinstance(shape[0], str)
        features = tuple(one.columns for one in transforms)
        shape = ["histories" if is_history else "rows", *shape]
        info = onnx.helper.make_tensor_value_info(name, onnx_type(dtype), shape)
        self.cuts.append((Encoded(name=name, features=features, is_history=is_history), info))
        self._graph.proto.node.append(onnx.helper.make_node("Identity", [value], [name]))
        return name
