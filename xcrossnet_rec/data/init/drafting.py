"""The steps of `init`: heading, sample, spelling, label, columns, recipe."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from xcrossnet_rec.columns.recognition import Cells, Decision
from xcrossnet_rec.columns.registry import decide
from xcrossnet_rec.config import Config, Overrides, load_config
from xcrossnet_rec.config.data import DataConfig
from xcrossnet_rec.config.format import FormatConfig
from xcrossnet_rec.data.cleaning import Cleaner, CleanRows, Schema
from xcrossnet_rec.data.init.labels import label_settings, label_warnings
from xcrossnet_rec.data.init.recipe import COMMENTS, recipe
from xcrossnet_rec.data.init.sampling import (
    CRITEO_NAMES,
    Heading,
    Sample,
    find_heading,
    read_sample,
)
from xcrossnet_rec.data.init.spelling import spelling_settings
from xcrossnet_rec.data.init.writing import lines_of, write_keeping_former
from xcrossnet_rec.data.prepare.features import checked_features
from xcrossnet_rec.data.read.blocks import plain_name
from xcrossnet_rec.data.read.files import list_files
from xcrossnet_rec.errors import UserError


@dataclass(frozen=True)
class InitReport:
    """What `init` decided."""

    path: Path
    config: Config
    findings: dict[str, str]
    """What the files are, and what the label is."""
    columns: dict[str, tuple[str, str]]
    """Each column's kind, or `left out`, and why."""
    warnings: list[str]


def init(
    source: str | Path,
    label: str | int,
    out: str | Path,
    positive: Sequence[str] = (),
    overrides: Overrides = (),
) -> InitReport:
    """Write to `out` a commented config for the file, folder, glob or URL `source`.

    `label` is a column's name, or its position from 0. `positive` lists the label's positive
    values where they are not obvious. Overrides are followed, and written into the config.
    """
    out, overrides = Path(out), overrides if isinstance(overrides, Mapping) else list(overrides)
    given = load_config({}, overrides).data
    files = list_files(source, given.format)
    if any(Path(file.name).resolve() == out.resolve() for file in files):
        raise UserError(f"{out} is one of the data files. Choose another --out.")
    heading = find_heading(files, given.format, str(label))
    layout: dict[str, Any] = {"separator": heading.separator} if heading.separator else {}
    layout |= {} if heading.has_header else {"names": tuple(heading.names)}
    repeats = Counter(heading.names)
    names = [name for name, times in repeats.items() if name and times == 1]
    names = [name for name in names if name != heading.label]
    sample = read_sample(files, given.format.model_copy(update=layout), [heading.label, *names])

    # No word counts as missing in the label, where `None` may be a class.
    [outcomes] = _columns(sample, [heading.label], FormatConfig(missing=()))
    positive = [positive] if isinstance(positive, str) else [*map(str, positive), *given.positive]
    classes = label_settings(outcomes, positive, given.negative)
    columns = _columns(sample, names, given.format)
    layout |= spelling_settings(columns, given.format)
    format = given.format.model_copy(update=layout)
    columns = _columns(sample, names, format) if "missing" in layout else columns
    decisions = {cells.name: _decision(cells, heading, given, format) for cells in columns}
    if not any(decision.settings for decision in decisions.values()):
        raise UserError(
            f"No column of {files[0].name} can be a feature: beside the label, all are constant "
            "or row ids. Check the file, or name one, as in data.columns.NAME=category."
        )

    values = recipe(sample.total_rows)
    values["data"] |= {
        "train": str(source) if "://" in str(source) else str(Path(source).expanduser().absolute()),
        "format": layout,
        "label": heading.label,
        "columns": {name: decision.settings for name, decision in decisions.items()},
    }
    config = load_config(load_config(values, overrides), {"data": classes})
    rows = _read_as_prepare_would(sample, config.data)
    labels = np.concatenate([np.asarray(part.labels) for part in rows])
    warnings = [
        *label_warnings(rows, labels),
        *(f"{name!r} {one.warning}" for name, one in decisions.items() if one.warning),
        *(f"{n} columns are named {name!r}: left out." for name, n in repeats.items() if n > 1),
    ]
    findings = {
        "Files": f"{len(files):,} of type {files[0].type}"
        + (f", separated by {heading.separator!r}" if heading.separator else "")
        + ("" if heading.has_header else ", with no header"),
        "Rows": f"{sample.extent} {sample.total_rows:,}".strip(),
        "Label": f"{heading.label!r}, positive ({', '.join(positive or ['1, true or yes'])}) in "
        f"{labels.mean():.2%} of {len(labels):,} sampled rows",
    }
    if backup := write_keeping_former(out, _text(config, findings["Rows"], decisions, warnings)):
        findings["Former config"] = f"kept as {backup}"
    kinds = {
        name: (one.settings["kind"] if one.settings else "left out", one.reason)
        for name, one in decisions.items()
    }
    return InitReport(out, config, findings, kinds, warnings)


def _columns(sample: Sample, names: Sequence[str], format: FormatConfig) -> list[Cells]:
    def part(table: pa.Table, name: str) -> Any:
        return table[name] if name in table.column_names else pa.nulls(len(table))

    return [
        Cells.of(name, [part(table, name) for table in sample.tables], format) for name in names
    ]


def _decision(cells: Cells, heading: Heading, given: DataConfig, format: FormatConfig) -> Decision:
    if cells.name in given.columns:
        own = given.columns[cells.name]
        return Decision(own.model_dump(mode="json") if own else None, "as given")
    if given.weight and plain_name(cells.name) == plain_name(given.weight):
        return Decision(None, "the sample weight")
    if {*map(plain_name, heading.names)} == {*map(plain_name, CRITEO_NAMES)}:
        return Decision({"kind": "number" if cells.name[0] in "Ii" else "category"}, "as in Criteo")
    return decide(replace(cells, named=heading.has_header or bool(given.format.names)), format)


def _read_as_prepare_would(sample: Sample, data: DataConfig) -> list[CleanRows]:
    """Any fault in the sample is raised now, with its line, rather than once training starts."""
    checked_features(data)
    cleaner = Cleaner(Schema.of(data), labelled=True, training=True)
    cleaned = [cleaner.clean(block) for block in sample.blocks]
    origin = sample.blocks[0].origin
    cleaner.schema.check_spellings([part.label_spellings for part in cleaned], origin)
    if not any(part.rows.size for part in cleaned):
        raise UserError(f"Every sampled row of {origin} is bad, first {cleaned[0].first_fault}")
    return [part.rows for part in cleaned]


def _text(config: Config, rows: str, decisions: dict[str, Decision], warnings: list[str]) -> str:
    notes = [
        f"Written by `xcrossnet init` for {rows} rows.",
        "Validation and test rows are cut at random. To choose them, set data.valid and data.test",
        "to files, or data.split.by to time. data.weight and data.group can each name a column.",
        *(f"Warning: {warning}" for warning in warnings),
    ]
    comments = COMMENTS | {("data", "columns", name): one.reason for name, one in decisions.items()}
    body = lines_of(config.model_dump(mode="json", by_alias=True, exclude_unset=True), comments)
    return "\n".join([*(f"# {note}" for note in notes), *body, ""])
