"""Choose a bundle's item catalogue: a new one, or that of the bundle which it replaces."""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from xcrossnet_rec.bundle.manifest import Manifest
from xcrossnet_rec.bundle.rows import CATALOGUE, RowReader, quoted
from xcrossnet_rec.cells import BadCells
from xcrossnet_rec.cells.format import OF_THE_MODEL
from xcrossnet_rec.config.derive import JoinConfig
from xcrossnet_rec.data.derive.joining import write_join
from xcrossnet_rec.data.derive.side_table import SideTable
from xcrossnet_rec.data.read.blocks import match_columns
from xcrossnet_rec.data.read.files import Source, list_files
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.export.side_tables import read_side_tables


def catalogue_of(bundle: Path) -> pa.Table | None:
    """Return None if the folder holds no valid bundle, or one with no catalogue."""
    with suppress(UserError):
        if CATALOGUE in (manifest := Manifest.read(bundle)).side_tables:
            return read_side_tables(bundle, manifest)[CATALOGUE]
    return None


def choose_catalogue(
    reader: RowReader, former: pa.Table | None, items: Any, key: str | None, place: Path
) -> pa.Table | None:
    """Return the catalogue that `export_bundle` stores for these arguments."""
    former_key = None if former is None else SideTable(former).keys[0]
    if items is False or (items is None and former_key not in reader.known):
        return None
    if items is None:
        return _readable(former, reader)
    if not (key := key or former_key):
        raise UserError("--items needs --key: the column that holds each item's id.")
    catalogue = _read_catalogue(items, _find_key(reader, key), reader, place)
    relied_on = set() if former is None else set(SideTable(former).columns) & set(reader.columns)
    if lost := sorted(relied_on - {key, *catalogue.column_names}):
        raise UserError(
            f"--items has no column {quoted(lost)}, which the catalogue that it replaces has, so "
            "requests by id would fail. Add it, or first export with --no-items."
        )
    return catalogue


def _find_key(reader: RowReader, key: str) -> str:
    """Return the model's spelling of a column by which items are to be known."""
    found = [name for name in reader.known if match_columns([key], [name], "--key")]
    if not found:
        some = ", ".join(map(repr, reader.columns[:50]))
        raise UserError(f"--key names '{key}', which this model does not read. It reads {some}.")
    return key if key in found else found[0]


def _read_catalogue(items: Source, key: str, reader: RowReader, beside: Path) -> pa.Table:
    """The columns of `items` that the model reads, each checked as training would check it."""
    schema, unwanted = reader.schema, {*reader.with_keys([key]), *reader.fixed, reader.time}
    wanted = {
        name: [one.parse for one in schema.inputs if one.source == name]
        for name in sorted(reader.known - unwanted)
    }
    # The items' file has a header and a separator of its own, and the log's way to spell a cell.
    own = schema.format.model_dump(include={"missing", "decimal", *OF_THE_MODEL})
    format = type(schema.format)(**own)
    with TemporaryDirectory(dir=beside.parent, prefix=".items-") as scratch:
        path, join = Path(scratch, "items.arrow"), JoinConfig(files="--items", key=(key,))
        write_join(path, join, list_files(items, format), format, wanted)
        return SideTable.open(path).table


def _readable(catalogue: pa.Table, reader: RowReader) -> pa.Table:
    """Return a catalogue that was stored for another model, if this one can read it too."""
    for one in reader.schema.inputs:
        for cells in catalogue[one.source].chunks if one.source in catalogue.schema.names else ():
            try:
                one.parse(cells, reader.schema.format)
            except BadCells as fault:
                raise UserError(
                    f"In the catalogue of the bundle being replaced, a value of '{one.source}' "
                    f"{fault.reason}. Give --items again, or --no-items."
                ) from None
    return catalogue
