"""The file that `predict` writes."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from xcrossnet_rec.errors import UserError
from xcrossnet_rec.storage import replacing

PROBABILITY = "probability"

_FORMULA = re.compile(r"'*\s*[-=+@]")
_NUMBER = re.compile(r"\s*[-+]?[\d.,]*([eE][-+]?\d+)?\s*")
_UNWRITTEN = {".gz", ".bz2", ".zst", ".zip", ".json", ".jsonl", ".xls", ".xlsx"}


def write_predictions(out: Path, tables: Iterator[pa.Table], keep: Sequence[str]) -> int:
    """Write tables of the `keep` columns and the probability, whole or not at all."""
    suffix = out.suffix.lower()
    if out.is_dir() or suffix in _UNWRITTEN:
        raise UserError(f"Cannot write {out}. For --out, name a .csv, .tsv or .parquet file.")
    empty = pa.schema([*((name, pa.string()) for name in keep), (PROBABILITY, pa.float64())])
    first = next(tables, empty.empty_table())
    with replacing(out) as scratch:
        if suffix in (".parquet", ".pq"):
            return _write_parquet(scratch, chain([first], tables), first.schema)
        rows = 0
        with scratch.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",")
            writer.writerow(map(_inert, first.column_names))
            for table in chain([first], tables):
                *kept, probabilities = (column.to_pylist() for column in table.columns)
                writer.writerows(zip(*(map(_inert, c) for c in kept), probabilities, strict=True))
                rows += len(table)
        return rows


def _write_parquet(path: Path, tables: Iterator[pa.Table], schema: pa.Schema) -> int:
    rows = 0
    with parquet.ParquetWriter(path, schema) as writer:
        for table in tables:
            try:
                writer.write_table(table.cast(schema))
            except pa.ArrowException as error:
                raise UserError(
                    f"A kept column changes its type after row {rows:,}: {error}. Write CSV."
                ) from None
            rows += len(table)
    return rows


def _inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe.

    So does such text after apostrophes of its own, which lets a program undo the change.
    """
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if isinstance(cell, bytes):
        cell = cell.decode(errors="backslashreplace")
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
