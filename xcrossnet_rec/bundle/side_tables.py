"""Changing a bundle's side tables, which needs neither its run nor torch."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa

from xcrossnet_rec.bundle.manifest import Manifest, side_file
from xcrossnet_rec.bundle.rows import CATALOGUE, RowReader
from xcrossnet_rec.cells import BadCells
from xcrossnet_rec.config.derive import JoinConfig
from xcrossnet_rec.data.derive.feature_lookup import SideTables
from xcrossnet_rec.data.derive.joining import write_join
from xcrossnet_rec.data.derive.side_table import SideTable
from xcrossnet_rec.data.derive.state import state_name
from xcrossnet_rec.data.encoder import write_side_table
from xcrossnet_rec.data.read.blocks import match_columns
from xcrossnet_rec.data.read.files import Source, list_files
from xcrossnet_rec.errors import UserError

Tables = Mapping[str, pa.Table]


def read_side_tables(folder: Path, manifest: Manifest) -> dict[str, pa.Table]:
    """Checked and memory-mapped."""
    manifest.verify(folder, manifest.side_files.values())
    return {
        name: pa.ipc.open_file(pa.memory_map(str(folder / file))).read_all()
        for name, file in manifest.side_files.items()
    }


def write_side_tables(folder: Path, tables: Tables) -> tuple[str, ...]:
    """In place of those that are there, which stay readable where they are mapped."""
    for path in folder.glob(side_file("*")):
        path.unlink()
    for position, table in enumerate(tables.values()):
        write_side_table(folder / side_file(position), table)
    return tuple(tables)


def store(folder: Path, manifest: Manifest, tables: Tables) -> Manifest:
    """Give a bundle that is not yet in its place these side tables."""
    return describe_again(folder, manifest, write_side_tables(folder, tables))


def describe_again(folder: Path, manifest: Manifest, side_tables: Sequence[str]) -> Manifest:
    """Write the manifest anew, once the side tables have changed."""
    unchanged = {k: v for k, v in manifest.files.items() if k not in manifest.side_files.values()}
    keys = {key: value for key, value in manifest if key not in ("id", "files")}
    return Manifest.write(folder, unchanged, **keys | {"side_tables": side_tables})


def keys_of(bundle: Path) -> tuple[str, ...]:
    manifest = Manifest.read(bundle)
    return SideTables(read_side_tables(bundle, manifest), manifest.reading.format).keys


def catalogue_of(bundle: Path) -> pa.Table | None:
    """None if the folder holds no sound bundle, or one with no catalogue."""
    with suppress(UserError):
        if CATALOGUE in (manifest := Manifest.read(bundle)).side_tables:
            return read_side_tables(bundle, manifest)[CATALOGUE]
    return None


def leaves_state_out(bundle: Path) -> bool:
    """Whether the folder holds a bundle that was exported without its histories and counters."""
    with suppress(UserError):
        manifest = Manifest.read(bundle)
        has_state = any(name.startswith(state_name("")) for name in manifest.side_tables)
        return any(one.derivation for one in manifest.reading.inputs) and not has_state
    return False


def find_key(reader: RowReader, key: str) -> str:
    """The model's spelling of a column by which items are to be known."""
    found = [name for name in reader.known if match_columns([key], [name], "--key")]
    if not found:
        some = ", ".join(map(repr, reader.columns[:50]))
        raise UserError(f"--key names '{key}', which this model does not read. It reads {some}.")
    return key if key in found else found[0]


def read_catalogue(items: Source, key: str, reader: RowReader, beside: Path) -> pa.Table:
    """The columns of `items` that the model reads, each checked as training would check it."""
    schema, unwanted = reader.schema, {*reader.with_keys([key]), *reader.fixed, reader.time}
    wanted = {
        name: [one.parse for one in schema.inputs if one.source == name]
        for name in sorted(reader.known - unwanted)
    }
    # The items' file has a header and a separator of its own, and the log's way to spell a cell.
    own = schema.format.model_dump(include={"missing", "decimal", "verbatim_ids"})
    format = type(schema.format)(**own)
    with TemporaryDirectory(dir=beside.parent, prefix=".items-") as scratch:
        path, join = Path(scratch, "items.arrow"), JoinConfig(files="--items", key=(key,))
        write_join(path, join, list_files(items, format), format, wanted)
        return SideTable.open(path).table


def readable(catalogue: pa.Table, reader: RowReader) -> pa.Table:
    """A catalogue that was stored for another model, if this one can read it too."""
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
