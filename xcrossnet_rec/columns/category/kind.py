"""`kind: category`, and what every kind whose cells are ids shares."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from xcrossnet_rec.cells import Tokens, beyond_graph, parse_categories
from xcrossnet_rec.cells.format import MAX_CELL_BYTES, FormatConfig
from xcrossnet_rec.columns.base import Column, DataSection, TrainingData
from xcrossnet_rec.columns.category.transforms import Frequency, Hashed, Lookup
from xcrossnet_rec.columns.recognition import Cells, Decision
from xcrossnet_rec.columns.transforms import FieldTransform, Transforms, moments
from xcrossnet_rec.settings import Text

if TYPE_CHECKING:
    from xcrossnet_rec.data.encoder import Encoder
    from xcrossnet_rec.export.encoding import GraphEncoder

_TRAINED_SHARE = 0.01  # of the rows: with fewer, a model learns little of what OOV means
MAX_TABLE_ROWS = 2**31 - 1
TableRows = Annotated[int, Field(ge=2, le=MAX_TABLE_ROWS)]
HashSize = Annotated[int, Field(ge=0, le=MAX_TABLE_ROWS)]


class Ids(Column):
    """Its cells parse to `Tokens`, which its table's vocabulary counts unless it is hashed."""

    min_count: PositiveInt | None = None
    """Unset: `data.min_count`."""
    max_size: TableRows | None = None
    """Unset: `data.max_size`."""
    hash_size: HashSize | None = None
    """Unset: `data.hash_size`."""
    table: Text | None = None
    """Columns that name the same table share its rows. Unset: the feature's name."""

    datatype: ClassVar[str] = "BYTES"
    free_keys: ClassVar[set[str]] = Column.free_keys | {"min_count", "max_size"}

    def defaults(self, name: str, data: DataSection) -> dict[str, Any]:
        return super().defaults(name, data) | {"table": name}

    @property
    def table_name(self) -> str | None:
        return self.table

    def field(self, pooling: Any = "sum") -> FieldTransform:
        keys: Any = {"name": self.name, "input": self.name, "table": self.table, "pooling": pooling}
        return Hashed(size=self.hash_size, **keys) if self.hash_size else Lookup(**keys)

    def hidden_share(self, training: TrainingData) -> float:
        """How many of its training values to pass off as unknown, for `data.min_oov_share`."""
        if not training.data.min_oov_share:
            return 0.0
        uses = self._uses(training, sampled=True)
        return max(0.0, training.data.min_oov_share - float(uses[0] / max(uses.sum(), 1)))

    def _uses(self, training: TrainingData, sampled: bool) -> NDArray[np.int64]:
        """How often training looks up each row of its vocabulary."""
        vocabulary = training.vocabularies[str(self.table)]
        uses = np.zeros(len(vocabulary), np.int64)
        for tokens in training.read(self.name, sampled):
            np.add.at(uses, vocabulary.find(tokens.keys), tokens_uses(tokens))
        return uses

    def example(self, row: int, encoder: "Encoder") -> Any:
        """Rows run down the vocabulary, from its commonest value."""
        (field,) = (one for one in encoder.spec.id_fields if one.input == self.name)
        known = encoder.vocabularies.get(field.table)
        value = (known.values[(row + 1) % len(known)].as_py() or "") if known else f"id{row}"
        return [value] if self.is_jagged else value


class Category(Ids):
    tensor: ClassVar[str] = "categories"

    @classmethod
    def recognise(cls, cells: Cells, format: FormatConfig) -> Decision:
        return cells.as_category()

    @staticmethod  # so that the features of one source share its parsing
    def parse(cells: Any, format: FormatConfig) -> Tokens:
        return parse_categories(cells, format)

    @classmethod
    def shortcut(
        cls, columns: Sequence[Self], cells: list[Any], format: FormatConfig
    ) -> NDArray[np.object_]:
        return plain_texts(cells, format).reshape(-1, len(columns))

    def fit(self, training: TrainingData) -> Transforms:
        return Transforms(fields=(self.field(),))

    def extend(self, training: TrainingData, fitted: Transforms) -> Transforms:
        """Where no column gives a dense value, its log frequency does."""
        if fitted.dense or self.hash_size or not training.data.frequency_dense:
            return Transforms()
        data, vocabulary = training.data, training.vocabularies[str(self.table)]
        uses = self._uses(training, sampled=False)
        is_untrained = data.min_oov_share > 0 or uses[0] < _TRAINED_SHARE * uses.sum()
        if oov_is_mean := bool(is_untrained and data.oov_frequency == "mean"):
            uses[0] = 0
        frequency = Frequency(
            name=f"{self.name}_frequency",
            input=self.name,
            table=str(self.table),
            clip=data.clip,
            oov_is_mean=oov_is_mean,
            **moments(vocabulary.frequency[uses > 0].astype(np.float64), uses[uses > 0]),
        )
        return Transforms(dense=(frequency,))

    @classmethod
    def to_graph(cls, columns: Sequence[Self], raw: str, encoder: "GraphEncoder") -> None:
        graph, keys = encoder.graph, encoder.fingerprints(raw)
        for transform in (Lookup, Hashed):
            if fields := encoder.transforms(transform, columns):
                theirs = graph.columns(keys, _inputs(fields), [one.name for one in columns])
                ids = encoder.rows(theirs, fields)
                encoder.add(fields, ids)
                encoder.add_unknown(fields, graph.cast(graph.Equal(ids, 0), np.float32))
        if frequencies := encoder.transforms(Frequency, columns):
            known = [encoder.vocabularies[one.table] for one in frequencies]
            values = (
                one.apply(np.arange(len(vocabulary)), vocabulary).astype(np.float32)
                for one, vocabulary in zip(frequencies, known, strict=True)
            )
            starts = np.cumsum([0, *map(len, known[:-1])])
            places = graph.Add(encoder.ids(_inputs(frequencies)), starts)
            encoder.add(frequencies, graph.Gather(encoder.stored(values), places))


def tokens_uses(tokens: Tokens) -> NDArray[np.int64]:
    """How often each distinct value occurs."""
    return np.bincount(tokens.codes, minlength=len(tokens.keys))


def plain_texts(cells: list[Any], format: FormatConfig) -> NDArray[np.object_]:
    """The cells as text. A ValueError unless the graph alone would read them as a parser does."""
    try:
        joined = "\n".join(cells)
    except TypeError:
        if not set(map(type, cells)) <= {str, int, type(None)}:
            raise ValueError from None
        cells = ["" if cell is None else str(cell) for cell in cells]
        joined = "\n".join(cells)
    if beyond_graph(joined, format):
        raise ValueError
    if len(joined.encode()) > MAX_CELL_BYTES and 4 * max(map(len, cells)) > MAX_CELL_BYTES:
        raise ValueError
    return np.fromiter(cells, object, len(cells))


def _inputs(transforms: Sequence[Any]) -> list[str]:
    return [one.input for one in transforms]
