"""Write ONNX graphs by hand."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

OPSET = 20  # the first with string operators
_IR_VERSION = 10
_DOMAINS = {
    "LabelEncoder": "ai.onnx.ml",
    "MurmurHash3": "com.microsoft",
    "Tokenizer": "com.microsoft",
    "TreeEnsemble": "ai.onnx.ml",
}
_OPSETS = {"": OPSET, "com.microsoft": 1, "ai.onnx.ml": 5}
_ALIGNMENT = 64  # bytes

Part = tuple[str, Sequence[str]]
"""A value, and the names of its columns."""


def onnx_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def texts(values: Any) -> NDArray[np.object_]:
    """Constant strings. A bare `str` among an operator's inputs is the name of a value."""
    return np.array(values, dtype=object)


class Graph:
    """`graph.Add(x, 1)` appends that operator and returns the name of its result."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.proto = onnx.GraphProto(name="xcrossnet")
        self._numbers = numbers or count()

    def __getattr__(self, operator: str) -> Any:
        if not operator[0].isupper():
            raise AttributeError(operator)

        def append(*inputs: Any, results: int = 1, **attributes: Any) -> str | list[str]:
            names = [self._name(operator) for _ in range(results)]
            arguments = [v if isinstance(v, str) else self.constant(v) for v in inputs]
            domain = _DOMAINS.get(operator)
            self.proto.node.append(
                helper.make_node(operator, arguments, names, names[0], domain=domain, **attributes)
            )
            return names if results > 1 else names[0]

        return append

    def constant(self, value: Any) -> str:
        name = self._name("constant")
        self.proto.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def stored(self, file: Path, chunks: Iterable[NDArray[Any]]) -> str:
        """Return a constant that is appended to `file` a chunk of rows at a time."""
        with file.open("ab") as out:
            out.write(bytes(-out.tell() % _ALIGNMENT))
            offset, rows = out.tell(), 0
            for chunk in chunks:
                out.write(np.ascontiguousarray(chunk).data)
                rows += len(chunk)
        return self.external(file.name, offset, chunk.dtype, [rows, *chunk.shape[1:]])

    def external(self, file: str, offset: int, dtype: DTypeLike, shape: Sequence[int]) -> str:
        """Return a constant that lies in a file beside the graph's."""
        tensor = self.proto.initializer.add(name=self._name(Path(file).stem), dims=shape)
        tensor.data_type, tensor.data_location = onnx_type(dtype), tensor.EXTERNAL
        length = prod(shape) * np.dtype(dtype).itemsize
        for key, value in {"location": file, "offset": offset, "length": length}.items():
            tensor.external_data.add(key=key, value=str(value))
        return tensor.name

    def cast(self, value: str, dtype: DTypeLike) -> str:
        return self.Cast(value, to=onnx_type(dtype))

    def side_by_side(self, parts: Sequence[Part], order: Sequence[str]) -> str:
        """Join values along axis 1, with their columns in this order."""
        values = [value for value, _ in parts]
        joined = values[0] if len(values) == 1 else self.Concat(*values, axis=1)
        return self.columns(joined, order, [name for _, names in parts for name in names])

    def columns(self, value: str, wanted: Sequence[str], names: Sequence[str]) -> str:
        """Some columns of a value whose axis 1 has these `names`."""
        if list(wanted) == list(names):
            return value
        places = {name: place for place, name in enumerate(names)}
        return self.Gather(value, [places[name] for name in wanted], axis=1)

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[int | str]) -> str:
        self.proto.input.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))
        return name

    def output(
        self, value: str, dtype: DTypeLike, shape: Sequence[int | str] | None, name: str = ""
    ) -> None:
        name = name or self._name("result")
        self.proto.node.append(helper.make_node("Identity", [value], [name]))
        self.proto.output.append(helper.make_tensor_value_info(name, onnx_type(dtype), shape))

    def branch(self) -> "Graph":
        """Return an empty graph for an `If`, which may use this one's values."""
        return Graph(self._numbers)

    def inline(self, model: onnx.ModelProto, inputs: Sequence[str]) -> str:
        """Append a model of one output, feeding its inputs these values."""
        prefix = f"{self._name('model')}/"
        inner = onnx.compose.add_prefix_graph(model.graph, prefix)
        for value, input in zip(inputs, inner.input, strict=True):
            self.proto.node.append(helper.make_node("Identity", [value], [input.name]))
        self.proto.node.extend(inner.node)
        self.proto.initializer.extend(inner.initializer)
        self.proto.value_info.extend([*inner.input, *inner.value_info])
        return inner.output[0].name

    def model(self) -> onnx.ModelProto:
        opsets = [helper.make_opsetid(*opset) for opset in _OPSETS.items()]
        return helper.make_model(
            self.proto, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="xcrossnet-rec"
        )

    def _name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"
