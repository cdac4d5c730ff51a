"""Define `kind: list`, any number of ids that are pooled into one field."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from xcrossnet_rec.cells import parse_lists
from xcrossnet_rec.cells.format import MAX_LIST_LENGTH, FormatConfig
from xcrossnet_rec.columns.base import DataSection, Parser, TrainingData, parser_with
from xcrossnet_rec.columns.category import Ids
from xcrossnet_rec.columns.recognition import Cells, Decision, list_separator
from xcrossnet_rec.columns.transforms import Transforms

Separator = Annotated[str, Field(min_length=1)]
Length = Annotated[int, Field(ge=1, le=MAX_LIST_LENGTH)]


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

    @property
    def parse(self) -> Parser:
        return parser_with(parse_lists, separator=self.separator or "|", limit=self.max_length)

    def fit(self, training: TrainingData) -> Transforms:
        return Transforms(fields=(self.field(self.pooling),))
