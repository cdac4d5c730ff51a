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

    def encode(self, rows):
        texts = rows.cells[self.input]
        counts = np.array([len(text.split()) for text in texts.values.to_pylist()])
        return counts.clip(max=self.most)[texts.codes]


class Words(Column):
    most: int = 5

    tensor: ClassVar[str] = "texts"
    datatype: ClassVar[str] = "BYTES"

    def parse(self, cells, format):
        return parse_categories(cells, format)

    def fit(self, training):
        name = self.name
        return Transforms(fields=(WordCount(name=name, input=name, table=name, most=self.most),))

    @classmethod
    def to_graph(cls, columns, raw, encoder):
        graph, fields = encoder.graph, encoder.transforms(WordCount, columns)
        _, counts = graph.StringSplit(raw, delimiter=" ", results=2)
        encoder.add(fields, graph.Min(counts, [field.most for field in fields]))

    def example(self, row, encoder):
        return "word " * row + "end"
