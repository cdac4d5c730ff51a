"""A category's transforms, which serve the items of a list as well."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import model_validator

from xcrossnet_rec.columns.transforms import MISSING, Encoding, FieldTransform, Standardised
from xcrossnet_rec.columns.vocabulary import Vocabulary
from xcrossnet_rec.hashing import murmur3


class Lookup(FieldTransform):
    """A value's row in its table's vocabulary, or row 0."""

    type: Literal["lookup"] = "lookup"

    @property
    def vocabulary(self) -> str:
        return self.table

    def table_rows(self, vocabularies: Mapping[str, Vocabulary]) -> int:
        return len(vocabularies[self.table])

    def encode(self, rows: Encoding) -> NDArray[np.integer]:
        tokens = rows.cells[self.input]
        return rows.vocabularies[self.table].find(tokens.keys).take(tokens.codes)

    def describe(self, result: Any, vocabularies: Mapping[str, Vocabulary]) -> str:
        value = vocabularies[self.table].values[result].as_py()
        return "(rare or unseen)" if value is None else value or MISSING


class Hashed(FieldTransform):
    """The text's unsigned MurmurHash3, modulo `size`. A missing category is the empty text."""

    type: Literal["hashed"] = "hashed"
    size: int

    def table_rows(self, _: Any) -> int:
        return self.size

    def encode(self, rows: Encoding) -> NDArray[np.integer]:
        tokens = rows.cells[self.input]
        return (murmur3(tokens.values) % np.uint32(self.size)).take(tokens.codes)

    def describe(self, result: Any, _: Any) -> str:
        return f"(hash {result})"


class Frequency(Standardised):
    """`Vocabulary.frequency` at a category's row, standardised and clipped."""

    type: Literal["frequency"] = "frequency"
    table: str
    oov_is_mean: bool = False
    """Whether the OOV row gets 0. As a count of one, it may lie far outside what training saw."""

    @model_validator(mode="before")
    @classmethod
    def _field_is_input(cls, values: Any) -> Any:
        """As version 1 called it."""
        return {"input" if key == "field" else key: value for key, value in dict(values).items()}

    def encode(self, rows: Encoding) -> NDArray[np.float64]:
        return self.apply(rows.ids[self.input], rows.vocabularies[self.table])

    def apply(self, ids: NDArray[np.integer], vocabulary: Vocabulary) -> NDArray[np.float64]:
        values = self.standardise(vocabulary.frequency.take(ids).astype(np.float64))
        return values * (ids > 0) if self.oov_is_mean else values
