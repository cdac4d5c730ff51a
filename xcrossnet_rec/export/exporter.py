"""Export: write a bundle beside its place, check it, and only then put it there."""

import shutil
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from xcrossnet_rec.bundle import replacement, side_tables
from xcrossnet_rec.bundle.loaded import Bundle
from xcrossnet_rec.bundle.manifest import MANIFEST, TABLES, Manifest
from xcrossnet_rec.bundle.rows import CATALOGUE, RowReader
from xcrossnet_rec.data.derive.side_table import SideTable
from xcrossnet_rec.data.read.files import Source
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.export.gate import Gate
from xcrossnet_rec.export.report import Catalogue, ExportReport
from xcrossnet_rec.export.triton import write_triton
from xcrossnet_rec.install import explained_imports
from xcrossnet_rec.learners.registry import load_run
from xcrossnet_rec.scoring import evaluate
from xcrossnet_rec.storage import explained_os_errors


@explained_os_errors()
def export_bundle(
    run: str | Path,
    out: str | Path,
    *,
    quantize: Literal["int8", "fp16"] | None = None,
    baseline: str | Path | None = None,
    holdout: Source | None = None,
    auc_margin: float = 0.002,
    calibration_margin: float = 0.05,
    triton: str | Path | None = None,
    safetensors: str | Path | None = None,
    items: Source | Literal[False] | None = None,
    key: str | None = None,
) -> ExportReport:
    """Turn a run into a bundle that scores raw rows. On any failure, `out` stays as it was.

    With a `baseline` model, raises `GateRefused` if the new one does worse on `holdout` by more
    than a margin. `triton` names a model repository to add it to, `safetensors` a weights file.

    `items` is a catalogue of items by the column `key`. Unset, that of the bundle at `out` is
    carried forward, and False stores none. `run` may be a bundle, to change only its side tables.
    """
    place = Path(out).resolve()
    if quantize not in (None, "int8", "fp16"):
        raise UserError(f"--quantize is int8 or fp16, not '{quantize}'.")
    if baseline is not None and holdout is None:
        raise UserError("--baseline needs --holdout: labelled rows that neither model trained on.")
    if not (auc_margin >= 0 and calibration_margin >= 0):
        raise UserError("--auc-margin and --calibration-margin must be 0 or more.")
    for other in filter(None, (triton, safetensors)):
        if Path(other).resolve().is_relative_to(place):
            raise UserError(f"{other} lies inside the bundle. Choose a place outside {out}.")
    if key is not None and (items is None or items is False):
        raise UserError("--key names the column of ids in --items. Give both.")
    replacement.require_replaceable(place)
    is_bundle = (Path(run) / MANIFEST).exists()
    if is_bundle and (quantize or safetensors):
        raise UserError(f"{run} is a bundle, and --quantize and --safetensors need its run.")

    with replacement.staging(place) as staged:
        if is_bundle:
            manifest, findings = _copy(Path(run), staged), {}
        else:
            manifest, findings = _from_run(Path(run), staged, quantize, holdout, safetensors)
        tables = side_tables.read_side_tables(staged, manifest)
        former = tables.pop(CATALOGUE, None) if is_bundle else side_tables.catalogue_of(place)
        catalogue = _catalogue(RowReader(manifest.reading, tables), former, items, key, place)
        if baseline is not None and holdout is not None:
            figures = (evaluate(staged, holdout), evaluate(baseline, holdout))
            findings["gate"] = gate = Gate(*figures, auc_margin, calibration_margin)
            gate.enforce()
        if catalogue is not None:
            tables = {CATALOGUE: catalogue, **tables}
            stored = SideTable(catalogue)
            findings["catalogue"] = Catalogue(
                stored.keys[0], len(stored), stored.columns, catalogue is former
            )
        manifest = side_tables.with_side_tables(staged, manifest, tables)
        if triton:
            write_triton(staged, Path(triton))
        replaced = replacement.put_in_place(staged, place)
    size = sum(file.bytes for file in manifest.files.values())
    return ExportReport(Path(out), manifest.id, size, replaced, **findings)


def _from_run(
    path: Path, staged: Path, quantize: Any, holdout: Source | None, safetensors: str | Path | None
) -> tuple[Manifest, dict[str, Any]]:
    with explained_imports():
        from xcrossnet_rec.export import checking
        from xcrossnet_rec.export.weights import write_safetensors
        from xcrossnet_rec.export.writing import write_bundle
        from xcrossnet_rec.runs.trained import TrainedRun

    run = load_run(path)
    if (quantize or safetensors) and not isinstance(run, TrainedRun):
        raise UserError(f"{path} holds no network, which --quantize and --safetensors are for.")
    sample = checking.find_sample(run, holdout)
    manifest = write_bundle(run, quantize or "fp32", staged)
    findings: dict[str, Any] = {
        "largest_difference": checking.largest_difference(run, Bundle(staged, threads=1), sample),
        "checked_rows": sample.rows.size,
        "checked_source": sample.source,
    }
    if quantize:
        size = manifest.files[TABLES].bytes
        findings["quantization"] = checking.quantization(run, quantize, size, sample)
    if safetensors and isinstance(run, TrainedRun):
        write_safetensors(run, Path(safetensors))
    return manifest, findings


def _copy(bundle: Path, staged: Path) -> Manifest:
    manifest = Manifest.read(bundle)
    manifest.verify(bundle)
    for name in (MANIFEST, *manifest.files):
        shutil.copyfile(bundle / name, staged / name)
    return manifest


def _catalogue(
    reader: RowReader, former: pa.Table | None, items: Any, key: str | None, place: Path
) -> pa.Table | None:
    former_key = None if former is None else SideTable(former).keys[0]
    if items is False or (items is None and former_key not in reader.known):
        return None
    if items is None:
        return side_tables.readable(former, reader)
    if not (key := key or former_key):
        raise UserError("--items needs --key: the column that holds each item's id.")
    return side_tables.read_catalogue(items, side_tables.find_key(reader, key), reader, place)
