"""What `prepare` reports of each column."""

from collections import Counter

import numpy as np

from xcrossnet_rec.cells import Tokens
from xcrossnet_rec.columns.vocabulary import IdStatistics
from xcrossnet_rec.data.encoder import Encoder, EncoderSpec, part_name
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.data.prepare.staging import SPLITS
from xcrossnet_rec.data.row_parser import ParsedRows
from xcrossnet_rec.data.store.dataset import ColumnDrift, ColumnStatistics


def count_unknown(encoder: Encoder, rows: ParsedRows, split: str) -> dict[str, int]:
    """For each vocabulary's column, its values that are not missing, and those with no row."""
    counts = {}
    for field in encoder.spec.id_fields:
        tokens = rows.columns.get(field.input)
        if field.vocabulary and isinstance(tokens, Tokens):
            unknown = encoder.vocabularies[field.table].find(tokens.keys) == 0
            blanks = np.flatnonzero(tokens.is_blank).tolist()
            unknown[blanks] = False
            missing = sum(np.count_nonzero(tokens.codes == blank) for blank in blanks)
            counts[f"{split}/values/{field.input}"] = len(tokens.codes) - int(missing)
            counts[f"{split}/unknown/{field.input}"] = int(
                np.count_nonzero(unknown.take(tokens.codes))
            )
    return counts


def _oov_rate(counts: Counter[str], split: str, name: str) -> float | None:
    if f"{split}/values/{name}" not in counts:
        return None
    return counts[f"{split}/unknown/{name}"] / max(counts[f"{split}/values/{name}"], 1)


def describe_columns(spec: EncoderSpec, counts: Counter[str]) -> tuple[ColumnStatistics, ...]:
    table_rows: Counter[str] = Counter()
    for field in spec.id_fields:
        table_rows[field.input] += spec.layout.tables[field.table]
    columns = []
    for one in spec.reading.inputs:
        rates = {split: _oov_rate(counts, split, one.name) for split in SPLITS}
        columns.append(
            ColumnStatistics(
                name=one.name,
                kind=one.kind,
                table_rows=table_rows[one.name],
                missing_rate=spec.missing_rates[one.name],
                oov_rates={split: rate for split, rate in rates.items() if rate is not None},
            )
        )
    return tuple(columns)


def describe_drift(
    spec: EncoderSpec, folder: Workspace, parent: EncoderSpec, counts: Counter[str]
) -> tuple[ColumnDrift, ...]:
    tables = {field.input: field.table for field in spec.id_fields if field.vocabulary}
    drift = []
    for name, missing_rate in spec.missing_rates.items():
        fresh, former_rows = np.zeros(0, np.int32), 0
        if name in tables:
            history = part_name("history", spec.vocabularies.index(tables[name]))
            fresh = IdStatistics.load(folder.read(history)).fresh_rows
            former_rows = parent.layout.tables.get(tables[name], 0)
        drift.append(
            ColumnDrift(
                name=name,
                oov_rate=_oov_rate(counts, "parent", name),
                missing_rate=missing_rate,
                parent_missing_rate=parent.missing_rates.get(name, missing_rate),
                added=len(fresh),
                evicted=int((fresh < former_rows).sum()),
            )
        )
    return tuple(drift)
