"""Stage a bundle beside its place, gate it, and only then put it there."""

from pathlib import Path
from typing import Literal

from xcrossnet_rec.bundle import replacement
from xcrossnet_rec.bundle.manifest import MANIFEST, Manifest
from xcrossnet_rec.bundle.rows import CATALOGUE, RowReader
from xcrossnet_rec.data.derive.feature_lookup import SideTables
from xcrossnet_rec.data.derive.state import shipped_tables
from xcrossnet_rec.data.read.files import Source
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.export import side_tables
from xcrossnet_rec.export.catalogue import catalogue_of, choose_catalogue
from xcrossnet_rec.export.report import Catalogue, Check, ExportReport
from xcrossnet_rec.export.triton import write_triton
from xcrossnet_rec.gate.promotion import Holdout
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
        if is_bundle:
            check, tables = Check(), side_tables.copy_bundle(Path(run), staged)
            former = tables.pop(CATALOGUE, None)
            tables = tables if state else shipped_tables(staged, tables, state=False)
        else:
            with explained_imports():
                from xcrossnet_rec.export import building, weights
            trained = load_run(run)
            if quantize or safetensors:
                weights.require_network(trained)
            check = building.build_bundle(trained, quantize or "fp32", holdout, staged)
            former, encoder = catalogue_of(place), trained.encoder
            tables = shipped_tables(encoder.folder, encoder.side_tables, state=state)
        schema, verdict = Manifest.read(staged).reading, None
        catalogue = choose_catalogue(RowReader(schema, tables), former, items, key, place)
        first = {} if catalogue is None else {CATALOGUE: catalogue}
        if baseline is not None and holdout is not None:
            # The gate sees state as it was when training ended. Only then does it move on.
            side_tables.store(staged, first | encoder.side_tables, encoded=False)
            verdict = Holdout.of_files(holdout).judge(staged, baseline, margins, trained.config)
            verdict.enforce()
        manifest = side_tables.store(staged, first | tables)
        if safetensors:
            weights.write_safetensors(trained, Path(safetensors))
        if triton:
            write_triton(staged, Path(triton))
        replaced = replacement.put_in_place(staged, place)
    return ExportReport(
        path=Path(out),
        bundle_id=manifest.id,
        bytes=sum(file.bytes for file in manifest.files.values()),
        replaced=replaced,
        catalogue=None if catalogue is None else Catalogue.of(catalogue, catalogue is former),
        cutoff=SideTables(tables, schema.format).cutoff,
        lacks_state=side_tables.leaves_state_out(place),
        gate=verdict,
        **vars(check),
    )
