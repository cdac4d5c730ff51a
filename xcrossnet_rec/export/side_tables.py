"""Change a bundle's side tables, which needs neither its run nor torch."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from xcrossnet_rec.bundle.feature_store import FeatureStore
from xcrossnet_rec.bundle.loaded import map_file, read_encoder
from xcrossnet_rec.bundle.manifest import MANIFEST, Manifest, features_file, side_file
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.data.derive.state import state_name
from xcrossnet_rec.data.encoder import SPEC_FILE, open_side_table, write_side_table
from xcrossnet_rec.errors import UserError


def read_side_tables(folder: Path, manifest: Manifest) -> dict[str, pa.Table]:
    """Return them checked and memory-mapped."""
    manifest.verify(folder, manifest.side_files.values())
    return {name: open_side_table(folder / file) for name, file in manifest.side_files.items()}


def copy_bundle(bundle: Path, folder: Path) -> dict[str, pa.Table]:
    """Copy a bundle to an empty folder, and return the copy's side tables."""
    manifest = Manifest.read(bundle)
    manifest.verify(bundle)
    for name in (MANIFEST, *manifest.files):
        shutil.copyfile(bundle / name, folder / name)
    return read_side_tables(folder, manifest)


def store(folder: Path, tables: Mapping[str, pa.Table], *, encoded: bool = True) -> Manifest:
    """Give a bundle that is not yet in its place these side tables, in place of its own."""
    for path in folder.glob(side_file("*")):
        path.unlink()  # it stays readable where it is mapped
    for position, table in enumerate(tables.values()):
        write_side_table(folder / side_file(position), table)
    return describe_again(folder, list(tables), encoded=encoded)


def describe_again(folder: Path, names: Sequence[str], *, encoded: bool = True) -> Manifest:
    """Encode the side tables and write the manifest anew, once those tables have changed."""
    manifest = Manifest.read(folder)
    for path in folder.glob(features_file("*")):
        path.unlink()
    changed = {file(at) for at in range(len(names)) for file in (side_file, features_file)}
    unchanged = {name: file for name, file in manifest.files.items() if name not in changed}
    if encoded and names and SPEC_FILE in manifest.files:
        tables = {name: open_side_table(folder / side_file(at)) for at, name in enumerate(names)}
        encoder = read_encoder(folder, lambda name: map_file(folder / name))
        features = FeatureStore(RowReader(manifest.reading, tables), encoder, {})
        for name, table in features.tables.items():
            table.write(folder / features_file(names.index(name)))
    keys = {key: value for key, value in manifest if key not in ("id", "files")}
    return Manifest.write(folder, unchanged, **keys | {"side_tables": names})


def leaves_state_out(bundle: Path) -> bool:
    """Whether the folder holds a bundle that was exported without its histories and counters."""
    with suppress(UserError):
        manifest = Manifest.read(bundle)
        has_state = any(name.startswith(state_name("")) for name in manifest.side_tables)
        return any(one.derivation for one in manifest.reading.inputs) and not has_state
    return False
