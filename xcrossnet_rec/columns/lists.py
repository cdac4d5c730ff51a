"""`kind: list`: any number of ids, pooled into one field."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from xcrossnet_rec.cells import Tokens, parse_lists
from xcrossnet_rec.cells.format import MAX_LIST_LENGTH, FormatConfig
from xcrossnet_rec.columns.base import DataSection, TrainingData
from xcrossnet_rec.columns.category.kind import Ids, plain_texts
from xcrossnet_rec.columns.recognition import Cells, Decision, list_separator
from xcrossnet_rec.columns.transforms import FieldTransform, Transforms

if TYPE_CHECKING:
    from xcrossnet_rec.export.encoding import GraphEncoder

Separator = Annotated[str, Field(min_length=1)]
Length = Annotated[int, Field(ge=1, le=MAX_LIST_LENGTH)]

MAX_PADDED_ITEMS = 1 << 15
_PRINTED_LIST = re.compile(r"^[\[{(]|\x1f")


class List(Ids):
    pooling: Literal["sum", "mean"] | None = None
    """How the items' vectors are combined. Unset: `mean`."""
    separator: Separator | None = None
    """What stands between the items of a text cell. Unset: `|`."""
    max_length: Length | None = None
    """Keep only this many items, from the front."""

    tensor: ClassVar[str] = "list"
    is_jagged: ClassVar[bool] = True
    free_keys: ClassVar[set[str]] = Ids.free_keys | {"separator"}

    @classmethod
    def recognise(cls, cells: Cells, format: FormatConfig) -> Decision | None:
        if (separator := list_separator(cells, format)) is None:
            return None
        unusual = {} if separator == "|" else {"separator": separator}
        return Decision({"kind": "list", **unusual}, f"such as {cells.example}")

    def defaults(self, name: str, data: DataSection) -> dict[str, Any]:
        return super().defaults(name, data) | {"pooling": "mean", "separator": "|"}

    def parse(self, cells: Any, format: FormatConfig) -> Tokens:
        return parse_lists(cells, format, self.separator or "|", self.max_length)

    @classmethod
    def shortcut(
        cls, columns: Sequence[Self], cells: list[Any], format: FormatConfig
    ) -> NDArray[np.object_] | None:
        types = set(map(type, cells)) - {type(None)}
        if types <= {str}:
            texts = plain_texts([(cell or "").strip() for cell in cells], format)
            if any(map(_PRINTED_LIST.search, texts)):
                return None
            cells = [[] if t in format.missing else t.split(columns[0].separator) for t in texts]
        elif types != {list}:
            return None
        lists = [cell or [] for cell in cells]
        width = max([1, *map(len, lists)])
        if width > MAX_LIST_LENGTH or width * len(lists) > MAX_PADDED_ITEMS:
            return None
        items = [item for one in lists for item in one + [""] * (width - len(one))]
        return plain_texts(items, format).reshape(-1, width)

    def fit(self, training: TrainingData) -> Transforms:
        return Transforms(fields=(self.field(self.pooling),))

    @classmethod
    def to_graph(cls, columns: Sequence[Self], raw: str, encoder: "GraphEncoder") -> None:
        graph, keys = encoder.graph, encoder.fingerprints(raw)
        (column,), (field,) = columns, encoder.transforms(FieldTransform, columns)
        counted = graph.cast(graph.Not(graph.Equal(keys, encoder.blank)), np.float32)
        if column.max_length:
            early = graph.LessOrEqual(graph.CumSum(counted, 1), np.float32(column.max_length))
            counted = graph.Mul(counted, graph.cast(early, np.float32))
        shares = graph.Div(counted, graph.Max(graph.ReduceSum(counted, [1]), np.float32(1)))
        ids = encoder.rows(keys, [field])
        encoder.add_bag(field, ids, shares if field.pooling == "mean" else counted)
        unknown = graph.Mul(shares, graph.cast(graph.Equal(ids, 0), np.float32))
        encoder.add_unknown([field], graph.ReduceSum(unknown, [1]))
