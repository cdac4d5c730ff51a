"""`kind: vector`: a fixed number of floats, such as an image's embedding."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pydantic import Field

from xcrossnet_rec.cells import (
    BadCells,
    as_array,
    as_lists,
    distinct_texts,
    holds_lists,
    parse_numbers,
    refuse,
)
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.columns.base import Column, TrainingData
from xcrossnet_rec.columns.recognition import Cells, Decision
from xcrossnet_rec.columns.transforms import Encoding, Transforms, VectorTransform

if TYPE_CHECKING:
    from xcrossnet_rec.export.encoding import GraphEncoder

MAX_LENGTH = 8192
_LIMIT = np.float32(1e18)  # its square is still a float32
_CLIP = np.float32(20)
_BETWEEN_NUMBERS = r"\s*[|;^]\s*|,?\s+|,"
_FRACTION = r"\d\.\d*[1-9]|\d[eE]-\d"


class Centred(VectorTransform):
    """Less its mean, over one spread for all its values, so that angles keep their meaning."""

    type: Literal["centred"] = "centred"
    means: tuple[float, ...]
    std: float

    def encode(self, rows: Encoding) -> NDArray[np.float32]:
        centred = rows.cells[self.input] - np.array(self.means, np.float32)
        return np.nan_to_num((centred / np.float32(self.std)).clip(-_CLIP, _CLIP))


class Vector(Column):
    length: Annotated[int, Field(ge=1, le=MAX_LENGTH)]
    """How many numbers each cell holds, unless it is missing."""

    tensor: ClassVar[str] = "vector"
    datatype: ClassVar[str] = "FP32"

    @classmethod
    def recognise(cls, cells: Cells, format: FormatConfig) -> Decision | None:
        """Lists of fractions. They are never ids, even where their lengths differ."""
        # Two numbers and a comma may be one number.
        several = cells.share(r"^\[|\d[|;^]|\.\d+,? *-?\d*\.\d") > 0.5
        if not (several and cells.share(_FRACTION) > 0.5):
            return None
        try:
            _, lengths = _numbers(cells.present, format)
        except BadCells:
            return None
        sizes, counts = np.unique(lengths[lengths > 0], return_counts=True)
        length = int(sizes[counts.argmax()])
        if counts.max() >= 0.95 * counts.sum() and length <= MAX_LENGTH:
            return Decision({"kind": "vector", "length": length}, f"{length:,} numbers a row")
        return Decision(
            None,
            f"lists of {sizes[0]:,} to {sizes[-1]:,} numbers",
            "holds lists of numbers, and is left out. If each describes an item of a sequence, "
            "make it {kind: sequence, beside: NAME, buckets: log}.",
        )

    @property
    def width(self) -> int:
        return self.length

    def parse(self, cells: Any, format: FormatConfig) -> NDArray[np.float32]:
        """`[B, length]`, all NaN where the cell is missing."""
        numbers, lengths = _numbers(cells, format)
        if (wrong := ~np.isin(lengths, (0, self.length))).any():
            reason = f"has {lengths[wrong][0]:,} numbers, not {self.length:,}"
            refuse(wrong, reason, "Mend it, or change the column's length.")
        vectors = np.full((len(lengths), self.length), np.nan, np.float32)
        vectors[lengths > 0] = numbers.reshape(-1, self.length).clip(-_LIMIT, _LIMIT)
        gaps = np.isnan(vectors)
        fix = "Fill it in, or leave the whole cell empty."
        refuse(
            np.isin(gaps.sum(axis=1), (0, self.length), invert=True),
            "lacks some of its numbers",
            fix,
        )
        return vectors

    @classmethod
    def shortcut(
        cls, columns: Sequence[Self], cells: list[Any], format: FormatConfig
    ) -> NDArray[np.float32] | None:
        if set(map(type, cells)) != {list} or set(map(type, chain(*cells))) - {int, float}:
            return None
        vectors = np.array(cells, np.float64)
        if vectors.shape[1] != columns[0].length or np.isnan(vectors).any():
            return None
        return vectors.clip(-_LIMIT, _LIMIT).astype(np.float32)

    def fit(self, training: TrainingData) -> Transforms:
        rows, sums, squares = 0, np.zeros(self.length), np.zeros(self.length)
        for vectors in training.read(self.name, True):
            known = vectors[~np.isnan(vectors[:, 0])].astype(np.float64)
            rows, sums, squares = (
                rows + len(known),
                sums + known.sum(0),
                squares + (known**2).sum(0),
            )
        means = sums / max(rows, 1)
        variance = float(np.mean(squares / max(rows, 1) - means**2))
        # Rounded, since the order of the sums follows the chunks.
        std = float(np.float32(variance**0.5)) if variance > 1e-12 * np.mean(means**2) else 1.0
        centre = tuple(means.astype(np.float32).tolist())
        keys: Any = {"name": self.name, "input": self.name, "length": self.length}
        return Transforms(vectors=(Centred(**keys, means=centre, std=std or 1.0),))

    @classmethod
    def to_graph(cls, columns: Sequence[Self], raw: str, encoder: "GraphEncoder") -> None:
        graph, (vector,) = encoder.graph, encoder.transforms(Centred, columns)
        centred = graph.Sub(raw, np.array(vector.means, np.float32))
        scaled = graph.Clip(graph.Div(centred, np.float32(vector.std)), -_CLIP, _CLIP)
        encoder.add_vector(vector, graph.Where(graph.IsNaN(raw), np.float32(0), scaled))

    def example(self, row: int, _: Any) -> Any:
        return np.sin(np.arange(self.length) + row).round(3).tolist()


def _numbers(column: Any, format: FormatConfig) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Every cell's numbers end to end, and how many each has."""
    lists = as_array(column)
    if holds_lists(lists):
        lists = as_lists(lists, format, "|")
    else:
        texts, codes = distinct_texts(lists, format)
        texts = pc.replace_substring_regex(texts, r"^[\[({]\s*|,?\s*[\])}]$|['\"]", "")
        between = r"\s*[|;^]\s*|\s+" if format.decimal == "," else _BETWEEN_NUMBERS
        texts = pc.if_else(pc.equal(texts, ""), pa.scalar(None, texts.type), texts)
        lists = pc.split_pattern_regex(texts, between).take(codes)
    lengths = np.asarray(lists.value_lengths().fill_null(0), np.int64)
    try:  # a marker such as -1 is an ordinary value in a vector
        return parse_numbers(lists.flatten(), format.model_copy(update={"missing": ()})), lengths
    except BadCells as fault:
        owners = np.repeat(np.arange(len(lengths)), lengths)[fault.rows]
        rows = np.isin(np.arange(len(lengths)), owners)
        raise BadCells(rows, f"has an item that {fault.reason}", "Mend it.") from None
