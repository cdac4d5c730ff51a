"""Table formats, whose logs say which of a folder's files hold the current rows."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from xcrossnet_rec.errors import UserError

_MARKERS = {
    "Delta": "_delta_log",
    "Hudi": ".hoodie",
    "Iceberg": "metadata",
    "Paimon": "snapshot/LATEST",
}
_HIVE_CHANGES = re.compile(r"(delete_)?delta_\d{7}_\d{7}(_\d+)?")
_EXPORT = "Write its current rows to a new folder as Parquet, and name that."


@dataclass(frozen=True)
class TableFile:
    path: str
    partitions: dict[str, str] = field(default_factory=dict)  # as its table's log has them
    columns: tuple[str, ...] = ()  # its table's


def through_table_logs(
    system: Any, files: Sequence[TableFile], folder: str | None, rules: int
) -> list[TableFile]:
    """`files`, where those of a Delta table give way to its current ones. Other tables are refused.

    A table within `folder` is taken whole. Of any other, only the files that are in `files`.
    """
    files = list(files)
    for root, kind in _tables(system, files):
        if rules < 2:
            logging.getLogger("xcrossnet_rec").warning(
                f"{root} is a {kind} table. Reading rules 1 take every file in it, removed ones "
                "too. A new run reads it as a table."
            )
            continue
        if kind != "Delta":
            raise UserError(
                f"{root} is a table in {kind}'s format, which is not read: its folder may hold "
                f"deleted and rewritten rows. {_EXPORT}"
            )
        current = _delta_files(system, root)
        own = {file.path for file in files if file.path.startswith(f"{root}/")}
        if not (folder and PurePosixPath(root).is_relative_to(folder)):
            current = [file for file in current if file.path in own]
        at = next((at for at, file in enumerate(files) if file.path in own), len(files))
        files[at:] = [*current, *(file for file in files[at:] if file.path not in own)]
    return files


def _tables(system: Any, files: Sequence[TableFile]) -> Iterator[tuple[str, str]]:
    """Each table that a file lies in, however far above it."""
    folders = {PurePosixPath(file.path).parent for file in files}
    for folder in sorted(folders.union(*(folder.parents for folder in folders))):
        if _HIVE_CHANGES.fullmatch(folder.name):
            yield str(folder.parent), "Hive ACID"
        if not folder.name or ("=" in folder.name and "file" not in system.protocol):
            continue  # a request for each of a store's partitions would take minutes
        with suppress(PermissionError):  # above what the user may list
            for kind, marker in _MARKERS.items():
                if system.exists(f"{folder}/{marker}") and _confirmed(system, folder, kind):
                    yield str(folder), kind
                    break


def _confirmed(system: Any, folder: PurePosixPath, kind: str) -> bool:
    """Anyone may have a folder named `metadata`."""
    if kind != "Iceberg":
        return True
    names = system.ls(f"{folder}/metadata", detail=False)
    return any(re.search(r"/(v\d+|\d{5}-[-0-9a-f]+)(\.gz)?\.metadata\.json", one) for one in names)


def _delta_files(system: Any, root: str) -> list[TableFile]:
    """By partition, and then oldest first."""
    try:
        import deltalake
    except ImportError:
        raise UserError(
            f"{root} is a Delta table. To read it: pip install 'xcrossnet-rec[delta]'"
        ) from None
    table = deltalake.DeltaTable(
        root if "file" in system.protocol else system.unstrip_protocol(root)
    )
    if table.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
        raise UserError(f"The Delta table {root} uses column mapping, which is not read. {_EXPORT}")
    may_delete = "deletionVectors" in (table.protocol().reader_features or ())
    if may_delete and any(map(len, pa.RecordBatchReader.from_stream(table.deletion_vectors()))):
        raise UserError(
            f"The Delta table {root} has deletion vectors, which are not read. Apply them with "
            "REORG TABLE ... APPLY (PURGE)."
        )
    keys = table.metadata().partition_columns
    added = pa.table(table.get_add_actions(flatten=True))
    if not len(added):
        return []
    order = [*(f"partition.{key}" for key in keys), "modification_time", "path"]
    added = added.sort_by([(name, "ascending") for name in order])
    values = {
        key: added[f"partition.{key}"].cast(pa.string()).fill_null("").to_pylist() for key in keys
    }
    columns = tuple(one.name for one in table.schema().fields)
    return [
        TableFile(
            system._strip_protocol(path) if re.match(r"\w+:/|/", path) else f"{root}/{path}",
            {key: values[key][at] for key in keys},
            columns,
        )
        for at, path in enumerate(map(unquote, added["path"].to_pylist()))
    ]
