"""Remove what a run or a bundle stores about some users."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from xcrossnet_rec.bundle import replacement
from xcrossnet_rec.bundle.manifest import MANIFEST, Manifest
from xcrossnet_rec.data.derive.feature_lookup import SideTables
from xcrossnet_rec.data.encoder import SPEC_FILE, Encoder, EncoderSpec, is_part
from xcrossnet_rec.data.forgotten import Forgotten, id_hashes
from xcrossnet_rec.data.store.removal import remove_keys, remove_rows
from xcrossnet_rec.errors import UserError
from xcrossnet_rec.export import side_tables
from xcrossnet_rec.runs.folder import RunFolder
from xcrossnet_rec.storage import (
    exchange_folders,
    explained_os_errors,
    flush_to_disk,
    remove_folder,
)


@explained_os_errors()
def forget(model: str | Path, key: str, ids: Iterable[Any]) -> int:
    """Remove the rows that a run or a bundle stores under these values of the column `key`.

    They go from its joins, histories and counters, and from a bundle's previous one too. Returns
    how many there were. What training learnt from them stays in the weights.
    """
    path, keys = Path(model).resolve(), {key: [ids] if isinstance(ids, str | int) else list(ids)}
    if (run := RunFolder(path)).header_file.exists():
        with run.locked():
            format = EncoderSpec.load(run.encoder).reading.format
            removed = _rewrite_encoder(run.encoder, keys)
            for copy in list(run.path.glob(f"*/**/{run.encoder.name}")):  # its parent's, for one
                if key in SideTables(Encoder.load(copy).side_tables, format).keys:
                    removed += _rewrite_encoder(copy, keys)
            return removed
    Manifest.read(path)
    with replacement.staging(path) as staged:
        bundles = [path, *filter(Path.is_dir, [replacement.previous_of(path)])]
        holders = [one for one in bundles if key in _keys_of(one)]
        if not holders:
            known = ", ".join(_keys_of(path)) or "no column"
            raise UserError(f"{model} stores nothing by '{key}'. Its side tables go by {known}.")
        return sum(_rewrite(one, staged / one.name, keys) for one in holders)


def _hashed(keys: dict[str, list[Any]]) -> Forgotten:
    return Forgotten({key: id_hashes(list(map(str, ids))).ravel() for key, ids in keys.items()})


def _keys_of(bundle: Path) -> tuple[str, ...]:
    manifest = Manifest.read(bundle)
    return SideTables(side_tables.read_side_tables(bundle, manifest), manifest.reading.format).keys


def _rewrite_encoder(folder: Path, keys: dict[str, list[Any]]) -> int:
    """Its files and their checksums change in one step, so that a crash leaves them true."""
    spec, staged = EncoderSpec.load(folder), folder.with_name(f".{folder.name}.forgetting")
    spec.verify(folder)  # or new checksums would vouch for old damage
    remove_folder(staged)
    try:
        shutil.copytree(folder, staged, copy_function=os.link)
        removed = remove_rows(staged, spec, _hashed(keys))
        if removed:
            RunFolder(folder.parent).tree_rows.unlink(missing_ok=True)  # encoded, so with no keys
            spec.save(staged / SPEC_FILE, [x for x in staged.iterdir() if is_part(x.name)])
            flush_to_disk(staged)
            exchange_folders(staged, folder)
            flush_to_disk(folder.parent)
        return removed
    finally:
        remove_folder(staged)


def _rewrite(bundle: Path, staged: Path, keys: dict[str, list[Any]]) -> int:
    manifest = Manifest.read(bundle)
    staged.mkdir()
    for name in (MANIFEST, *manifest.files):
        os.link(bundle / name, staged / name)  # the old folder goes, so nothing stays shared
    removed = sum(remove_keys(x, x, _hashed(keys)) for x in staged.glob("side-*.arrow"))
    if removed:
        side_tables.describe_again(staged, manifest.side_tables)
        for path in (*staged.iterdir(), staged):
            flush_to_disk(path)
        exchange_folders(staged, bundle)
        flush_to_disk(bundle.parent)
    return removed
