"""Compute metrics by the values of a column, and for new against known ids, in bounded memory.

Which values are common, and where a number's quarters end, shows only once all rows are seen. So
they wait in a folder, and are read once more for each column.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from xcrossnet_rec import cells
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.tasks import external_sort
from xcrossnet_rec.tasks.base import Floats, Metrics, Task
from xcrossnet_rec.tasks.collector import Collector

NEW, KNOWN, MISSING, OTHERS = "(new)", "(known)", "(missing)", "(all others)"
MOST_VALUES = 24
_PARTS = ("targets", "predictions", "weights", "groups", "popularity")
_VALUES_COUNTED = 10_000
_SAMPLE_ROWS = 100_000

Mask = NDArray[np.bool_]


def ranges(numbers: NDArray[Any], sample: NDArray[Any]) -> Iterator[tuple[str, Mask]]:
    """Mark the `numbers` in each quarter of `sample`, cut at round values."""
    edges = np.quantile(sample, [0.25, 0.5, 0.75], method="lower").tolist()
    # Times differ only in their last digits.
    digits = next((n for n in range(2, 16) if all(_is_near(edge, n, edges) for edge in edges)), 16)
    rounded = sorted({float(f"{edge:.{digits}g}") for edge in edges})
    for low, high in pairwise([-np.inf, *rounded, np.inf]):
        ends = {"over": low, "up to": high}
        name = ", ".join(f"{word} {end:,.15g}" for word, end in ends.items() if np.isfinite(end))
        low, high = np.array([low, high], numbers.dtype)  # a float32 of 0.1 is not over 0.1
        yield name, (numbers > low) & (numbers <= high)


def _is_near(edge: float, digits: int, edges: Sequence[float]) -> bool:
    return abs(float(f"{edge:.{digits}g}") - edge) <= (edges[-1] - edges[0]) / 50


def slices_of(column: pa.Array, unseen: Mask | None, is_number: bool) -> list[tuple[str, Mask]]:
    """Divide the rows of a parsed column in memory into named sets."""
    format, values = FormatConfig(missing=(), decimal="."), _Values(is_number)
    texts, codes = cells.distinct_categories(column, format)
    numbers = values.add(texts, codes, format)
    return values.slices(texts.take(codes), numbers, unseen)


class Slices:
    """Collects predictions beside raw columns, in a `folder` that it has to itself."""

    def __init__(self, tasks: Sequence[Task], folder: Path, format: FormatConfig) -> None:
        self._tasks, self._folder, self._format = tasks, folder, format
        self._blocks = 0
        self._columns: dict[str, _Values] = {}
        folder.mkdir(parents=True, exist_ok=True)

    def add(
        self,
        targets: NDArray[Any],
        predictions: Floats,
        weights: NDArray[Any] | None,
        groups: NDArray[np.int64] | None,
        popularity: Floats | None,
        columns: pa.Table,
        unseen: Mapping[str, Mask],
    ) -> None:
        """Store a block. `unseen` marks the rows whose category the model has no table row for."""
        arrays = dict(zip(_PARTS, (targets, predictions, weights, groups, popularity), strict=True))
        texts = []
        for at, name in enumerate(columns.column_names):
            try:
                distinct, codes = cells.distinct_categories(columns[name], self._format)
            except cells.BadCells as fault:
                raise UserError(
                    f"--by {name}: a cell {fault.reason}. Name another column."
                ) from None
            values = self._columns.setdefault(name, _Values(is_number=name not in unseen))
            arrays[f"numbers{at}"] = values.add(distinct, codes, self._format)
            arrays[f"unseen{at}"] = unseen.get(name)
            texts.append(distinct.take(codes))
        stored: Any = {name: array for name, array in arrays.items() if array is not None}
        np.savez(self._folder / f"{self._blocks}.npz", **stored)
        table = pa.table(texts, columns.column_names)
        with pa.ipc.new_file(str(self._folder / f"{self._blocks}.arrow"), table.schema) as file:
            file.write(table)
        self._blocks += 1

    def summary(self) -> dict[str, list[Metrics]]:
        """Return each slice's `value` and metrics, by column."""
        return {
            name: self._of_column(at, one) for at, (name, one) in enumerate(self._columns.items())
        }

    def _of_column(self, at: int, values: "_Values") -> list[Metrics]:
        collectors: dict[tuple[int, str], Collector] = {}
        held = external_sort.ROWS_IN_MEMORY // MOST_VALUES
        with TemporaryDirectory(dir=self._folder) as scratch:
            for block in range(self._blocks):
                with pa.OSFile(str(self._folder / f"{block}.arrow")) as file:
                    texts = pa.ipc.open_file(file).read_all()[at]
                with np.load(self._folder / f"{block}.npz") as stored:
                    rows = [stored.get(n) for n in _PARTS]
                    parts = values.slices(
                        texts, stored.get(f"numbers{at}"), stored.get(f"unseen{at}")
                    )
                for place, (name, members) in enumerate(parts):
                    if (place, name) not in collectors:
                        folder = Path(scratch, str(place))
                        collectors[place, name] = Collector(self._tasks, folder, held)
                    own: Any = [part if part is None else part[members] for part in rows]
                    collectors[place, name].add(*own)
            found = [{"value": name, **one.summary()} for (_, name), one in collectors.items()]
        return [
            one for one in found if any(t["rows"] for t in one.get("tasks", {"": one}).values())
        ]


class _Values:
    """Keeps a column's commonest values and, while all are numbers, a sample of them."""

    def __init__(self, is_number: bool) -> None:
        self._is_number = is_number
        self._counts: Counter[str] = Counter()
        self._sample = np.zeros((2, 0))  # random keys, and the numbers with the least of them
        self._random = np.random.default_rng(0)

    def add(self, texts: pa.Array, codes: NDArray[Any], format: FormatConfig) -> Floats | None:
        """Count a block, and give its numbers if it has them."""
        counts = np.bincount(codes, minlength=len(texts))
        common = np.argsort(-counts, kind="stable")[:_VALUES_COUNTED]
        for text, count in zip(
            texts.take(common).to_pylist(), counts[common].tolist(), strict=True
        ):
            self._counts[text] += count
        self._counts = Counter(dict(self._counts.most_common(_VALUES_COUNTED)))
        try:
            numbers = cells.parse_numbers(texts, format)[codes] if self._is_number else None
        except cells.BadCells:
            self._is_number, numbers = False, None
        if numbers is not None:
            known = numbers[np.isfinite(numbers)]
            both = np.hstack([self._sample, [self._random.random(len(known)), known]])
            self._sample = both[:, np.argsort(both[0])[:_SAMPLE_ROWS]]
        return numbers

    def slices(self, texts: Any, numbers: Any, unseen: Mask | None) -> list[tuple[str, Mask]]:
        missing = np.asarray(pc.equal(texts, ""))
        parts = []
        if unseen is not None:
            parts += [(NEW, unseen & ~missing), (KNOWN, ~unseen & ~missing)]
        values = [text for text, _ in self._counts.most_common() if text]
        if self._is_number and len(values) > MOST_VALUES and self._sample.size:
            parts += ranges(numbers, self._sample[1])
        else:
            shown = sorted(values, key=_naturally) if len(values) <= MOST_VALUES else values[:8]
            places = np.asarray(pc.index_in(texts, pa.array(shown, texts.type)).fill_null(-1))
            parts += [(text, places == at) for at, text in enumerate(shown)]
            parts.append((OTHERS, (places < 0) & ~missing))
        return [*parts, (MISSING, missing)]


def _naturally(text: str) -> tuple[int, str]:
    return len(text) * text.isdecimal(), text
