"""A whole kind of column in one file: a field for how many words a text has."""

from typing import ClassVar, Literal

import numpy as np

from xcrossnet_rec.cells import parse_categories
from xcrossnet_rec.columns.base import Column
from xcrossnet_rec.columns.transforms import FieldTransform, Transforms


class WordCount(FieldTransform):
    type: Literal["word_count"] = "word_count"
    most: int

    def table_rows(self, vocabularies):
        return self.most + 1

    def apply(self, texts):
        counts = np.array([len(text.split()) for text in texts.values.to_pylist()], int)
        return counts.clip(max=self.most)[texts.codes]


class Words(Column):
    most: int = 5

    tensor: ClassVar[str] = "texts"
    datatype: ClassVar[str] = "BYTES"

    @property
    def parse(self):
        return parse_categories

    def fit(self, training):
        name = self.name
        return Transforms(fields=(WordCount(name=name, input=name, table=name, most=self.most),))

    def example(self, row, vocabularies):
        return "word " * row + "end"
