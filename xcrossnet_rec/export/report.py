"""Describe what an export did."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from xcrossnet_rec.data.derive.side_table import SideTable
from xcrossnet_rec.gate.verdict import Verdict


@dataclass(frozen=True)
class Quantization:
    """What storing the tables at a lower precision saves and costs."""

    bytes_before: int
    bytes_after: int
    before: dict[str, Any]
    after: dict[str, Any]
    """The metrics on the validation split, or else on the checked rows."""

    @property
    def rows(self) -> int:
        return int(self.before["rows"])

    @property
    def auc_before(self) -> float | None:
        return self.before.get("auc")

    @property
    def auc_after(self) -> float | None:
        return self.after.get("auc")


@dataclass(frozen=True)
class Catalogue:
    key: str
    items: int
    columns: tuple[str, ...]
    is_carried: bool
    """Whether it comes from the bundle that was replaced."""

    @classmethod
    def of(cls, table: pa.Table, is_carried: bool) -> Self:
        stored = SideTable(table)
        return cls(stored.keys[0], len(stored), stored.columns, is_carried)


@dataclass(frozen=True, kw_only=True)
class Check:
    """How a new bundle compares with its run."""

    largest_difference: float = 0.0
    """Between the run's predictions, and those of the bundle and of its `model.onnx`."""
    checked_rows: int = 0
    """0 if it was made of another bundle, whose model it keeps."""
    checked_source: str | None = None
    """None if the run's files are gone and no holdout was given: then the rows were made up."""
    quantization: Quantization | None = None
    graph_limits: tuple[str, ...] = ()
    """Where `model.onnx` cannot equal the bundle, a sentence each."""


@dataclass(frozen=True, kw_only=True)
class ExportReport(Check):
    """What `export_bundle` returns."""

    path: Path
    bundle_id: str
    bytes: int
    replaced: bool
    """Whether another bundle was there, which is now the previous one."""
    catalogue: Catalogue | None
    cutoff: float | None
    """Its histories and counters hold the rows from before this second."""
    lacks_state: bool
    gate: Verdict | None
