"""Compute metrics by the values of a column, and for new against known ids, in bounded memory.

Which values are common, and where a number's quarters end, shows only once all rows are seen. So
they wait in a folder, and are read once more for each column.
"""

import pickle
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
from xcrossnet_rec.tasks.base import Metrics
from xcrossnet_rec.tasks.collector import Collector
from xcrossnet_rec.tasks.held_out import HeldOut

NEW, KNOWN, MISSING, OTHERS = "(new)", "(known)", "(missing)", "(all others)"
MOST_VALUES = 24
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
    values = _Values(is_number)
    return values.slices(*values.add(column, FormatConfig(missing=(), decimal=".")), unseen)


class Slices:
    """Collects predictions beside raw columns, in a temporary `folder` that only it can write."""

    def __init__(self, folder: Path, format: FormatConfig) -> None:
        self._folder, self._format = folder, format
        self._blocks: list[Path] = []
        self._columns: dict[str, _Values] = {}

    def add(self, scored: HeldOut, columns: pa.Table, unseen: Mapping[str, Mask]) -> None:
        """Store a block. `unseen` marks the rows whose category the model has no table row for."""
        parsed = {}
        for name in columns.column_names:
            values = self._columns.setdefault(name, _Values(is_number=name not in unseen))
            try:
                parsed[name] = *values.add(columns[name], self._format), unseen.get(name)
            except cells.BadCells as fault:
                raise UserError(
                    f"--by {name}: a cell {fault.reason}. Name another column."
                ) from None
        self._blocks.append(self._folder / f"block-{len(self._blocks)}")
        self._blocks[-1].write_bytes(pickle.dumps((scored, parsed)))

    def summary(self) -> dict[str, list[Metrics]]:
        """Return each slice's `value` and metrics, by column."""
        return {column: self._of_column(column) for column in self._columns}

    def _of_column(self, column: str) -> list[Metrics]:
        collectors: dict[tuple[int, str], Collector] = {}
        held = external_sort.ROWS_IN_MEMORY // MOST_VALUES
        with TemporaryDirectory(dir=self._folder) as scratch:
            for block in self._blocks:
                scored, parsed = pickle.loads(block.read_bytes())
                parts = self._columns[column].slices(*parsed[column])
                for place, (name, members) in enumerate(parts):
                    if (place, name) not in collectors:
                        folder = Path(scratch, str(place))
                        collectors[place, name] = Collector(scored.tasks, folder, held)
                    scored.take(members).add_to(collectors[place, name])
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

    def add(self, column: Any, format: FormatConfig) -> tuple[pa.Array, NDArray[Any] | None]:
        """Count a block's cells. Return them as texts and, while all are numbers, as numbers."""
        texts, codes = cells.distinct_categories(column, format)
        counts = np.bincount(codes, minlength=len(texts))
        common = np.argsort(-counts, kind="stable")[:_VALUES_COUNTED]
        names = texts.take(common).to_pylist()
        self._counts.update(dict(zip(names, counts[common].tolist(), strict=True)))
        self._counts = Counter(dict(self._counts.most_common(_VALUES_COUNTED)))
        try:
            numbers = cells.parse_numbers(texts, format)[codes] if self._is_number else None
        except cells.BadCells:
            self._is_number, numbers = False, None
        if numbers is not None:
            known = numbers[np.isfinite(numbers)]
            both = np.hstack([self._sample, np.stack([self._random.random(len(known)), known])])
            self._sample = both[:, np.argsort(both[0])[:_SAMPLE_ROWS]]
        return texts.take(codes), numbers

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
