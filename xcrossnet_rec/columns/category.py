"""Define `kind: category`, and what every kind whose cells are ids shares."""

from typing import Annotated, Any, ClassVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from xcrossnet_rec.cells import Tokens, parse_categories
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.columns.base import Column, DataSection, Parser, TrainingData
from xcrossnet_rec.columns.recognition import Cells, Decision
from xcrossnet_rec.columns.standard_transforms import Frequency, Hashed, Lookup
from xcrossnet_rec.columns.transforms import FieldTransform, Transforms, Vocabularies, moments
from xcrossnet_rec.settings import Text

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
        """Return how often training looks up each row of its vocabulary."""
        vocabulary = training.vocabularies[str(self.table)]
        uses = np.zeros(len(vocabulary), np.int64)
        for tokens in training.read(self.name, sampled):
            np.add.at(uses, vocabulary.find(tokens.keys), tokens_uses(tokens))
        return uses

    def example(self, row: int, vocabularies: Vocabularies) -> Any:
        """Rows run down the vocabulary, from its commonest value."""
        known = vocabularies.get(str(self.table))
        value = (known.values[(row + 1) % len(known)].as_py() or "") if known else f"id{row}"
        return [value] if self.is_jagged else value


class Category(Ids):
    tensor: ClassVar[str] = "categories"
    is_one_id: ClassVar[bool] = True

    @classmethod
    def recognise(cls, cells: Cells, format: FormatConfig) -> Decision:
        return cells.as_category()

    @property
    def parse(self) -> Parser:
        return parse_categories

    def to_catalogue(self, parsed: Tokens) -> pa.Array:
        return parsed.values.cast(pa.large_string()).take(parsed.codes)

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


def tokens_uses(tokens: Tokens) -> NDArray[np.int64]:
    """Return how often each distinct value occurs."""
    return np.bincount(tokens.codes, minlength=len(tokens.keys))
