"""Export: write a bundle beside its place, check it, and only then put it there."""

import shutil
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from xcrossnet_rec.bundle import replacement, side_tables
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.manifest import MANIFEST, Manifest
from xcrossnet_rec.bundle.query import quoted
from xcrossnet_rec.bundle.rows import CATALOGUE, RowReader
from xcrossnet_rec.data.derive.feature_lookup import SideTables
from xcrossnet_rec.data.derive.side_table import SideTable
from xcrossnet_rec.data.derive.state import shipped_tables
from xcrossnet_rec.data.read.files import Source
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.export.report import Catalogue, ExportReport
from xcrossnet_rec.export.triton import write_triton
from xcrossnet_rec.gate.promotion import Gate, Holdout
from xcrossnet_rec.gate.verdict import Margins
from xcrossnet_rec.install import explained_imports
from xcrossnet_rec.learners.registry import load_run
from xcrossnet_rec.storage import explained_os_errors


@explained_os_errors()
def export_bundle(
    run: str | Path,
    out: str | Path,
    *,
    quantize: Literal["int8", "fp16"] | None = None,
    baseline: str | Path | None = None,
    holdout: Source | None = None,
    auc_margin: float | None = None,
    calibration_margin: float | None = None,
    triton: str | Path | None = None,
    safetensors: str | Path | None = None,
    items: Source | Literal[False] | None = None,
    key: str | None = None,
    state: bool | None = None,
) -> ExportReport:
    """Turn a run into a bundle that scores raw rows. On any failure, `out` stays as it was.

    With a `baseline` model, raises `GateRefused` if the new one does worse on `holdout` by more
    than a margin, and than chance explains unless the margin is given. `triton` names a model
    repository to add it to, `safetensors` a weights file.

    `items` is a catalogue of items by the column `key`, or False for none. `state` says whether to
    store histories and counters. Unset, each stays as in the bundle at `out`. `run` may also be a
    bundle, to change only these.
    """
    place = Path(out).resolve()
    if quantize not in (None, "int8", "fp16"):
        raise UserError(f"--quantize is int8 or fp16, not '{quantize}'.")
    if baseline is not None and holdout is None:
        raise UserError("--baseline needs --holdout: labelled rows that neither model trained on.")
    margins = Margins(auc_margin, calibration_margin)
    for other in filter(None, (triton, safetensors)):
        if Path(other).resolve().is_relative_to(place):
            raise UserError(f"{other} lies inside the bundle. Choose a place outside {out}.")
    if key is not None and (items is None or items is False):
        raise UserError("--key names the column of ids in --items. Give both.")
    replacement.require_replaceable(place)
    is_bundle = (Path(run) / MANIFEST).exists()
    if is_bundle and (quantize or safetensors or baseline or state):
        raise UserError(
            f"{run} is a bundle. --quantize, --safetensors, --baseline and --state need its run."
        )
    state = not side_tables.leaves_state_out(place) if state is None else state

    with replacement.staging(place) as staged:
        findings: dict[str, Any] = {}
        if is_bundle:
            manifest = _copy(Path(run), staged)
            tables = side_tables.read_side_tables(staged, manifest)
            former = tables.pop(CATALOGUE, None)
            tables = tables if state else shipped_tables(staged, tables, state=False)
        else:
            with explained_imports():
                from xcrossnet_rec.export import checking, weights, writing
            trained = load_run(run)
            if quantize or safetensors:
                weights.require_network(trained)
            sample = checking.find_sample(trained, holdout)
            manifest = writing.write_bundle(trained, quantize or "fp32", staged)
            findings = checking.check(trained, Bundle(staged, threads=1), sample)
            former, encoder = side_tables.catalogue_of(place), trained.encoder
            tables = shipped_tables(encoder.folder, encoder.side_tables, state=state)
        catalogue = choose_catalogue(RowReader(manifest.reading, tables), former, items, key, place)
        first = {} if catalogue is None else {CATALOGUE: catalogue}
        if catalogue is not None:
            findings["catalogue"] = Catalogue.of(catalogue, is_carried=catalogue is former)
        if baseline is not None and holdout is not None:
            # The gate sees state as it was when training ended. Only then does it move on.
            if first:
                manifest = side_tables.store(staged, manifest, first | encoder.side_tables)
            gate = Gate(baseline, Holdout.of_files(holdout), margins, trained.config)
            findings["gate"] = gate.judge(staged)
            findings["gate"].enforce()
        manifest = side_tables.store(staged, manifest, first | tables)
        if safetensors:
            weights.write_safetensors(trained, Path(safetensors))
        if triton:
            write_triton(staged, Path(triton))
        replaced = replacement.put_in_place(staged, place)
    size = sum(file.bytes for file in manifest.files.values())
    findings["cutoff"] = SideTables(tables, manifest.reading.format).cutoff
    findings["lacks_state"] = side_tables.leaves_state_out(place)
    return ExportReport(Path(out), manifest.id, size, replaced, **findings)


def _copy(bundle: Path, staged: Path) -> Manifest:
    manifest = Manifest.read(bundle)
    manifest.verify(bundle)
    for name in (MANIFEST, *manifest.files):
        shutil.copyfile(bundle / name, staged / name)
    return manifest


def choose_catalogue(
    reader: RowReader, former: pa.Table | None, items: Any, key: str | None, place: Path
) -> pa.Table | None:
    former_key = None if former is None else SideTable(former).keys[0]
    if items is False or (items is None and former_key not in reader.known):
        return None
    if items is None:
        return side_tables.readable(former, reader)
    if not (key := key or former_key):
        raise UserError("--items needs --key: the column that holds each item's id.")
    catalogue = side_tables.read_catalogue(items, side_tables.find_key(reader, key), reader, place)
    relied_on = set() if former is None else set(SideTable(former).columns) & set(reader.columns)
    if lost := sorted(relied_on - {key, *catalogue.column_names}):
        raise UserError(
            f"--items has no column {quoted(lost)}, which the catalogue that it replaces has, so "
            "requests by id would fail. Add it, or first export with --no-items."
        )
    return catalogue
