"""Remove forgotten ids from a request log, and tell `forget` where a bundle's logs are."""

import os
from hashlib import sha256
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from pydantic_core import to_json

from xcrossnet_rec.bundle.ledger import LOGS, ledger_folder
from xcrossnet_rec.data.forgotten import Forgotten
from xcrossnet_rec.errors import DamagedFile
from xcrossnet_rec.request_log.folder import (
    SPOOLS,
    LogFolder,
    forgotten_cells,
    read_records,
    size_of,
    without,
    write_tables,
)
from xcrossnet_rec.request_log.layout import LogLayout
from xcrossnet_rec.storage import remove_leftovers, replacing, write_text

_RECORDS_AT_A_TIME = 2000


def enter_log(bundle: Path, log: Path) -> None:
    """Note the log in the bundle's ledger, by a relative path, so that a project can be moved."""
    place = os.path.relpath(log.resolve(), bundle.parent)
    entry = ledger_folder(bundle) / LOGS / sha256(os.fsencode(place)).hexdigest()[:16]
    if not entry.exists():
        write_text(entry, place)


def logs_of(bundle: Path) -> list[Path]:
    entries = sorted((ledger_folder(bundle) / LOGS).glob("[!.]*"))
    return [Path(os.path.normpath(bundle.parent / one.read_text("utf-8"))) for one in entries]


def forget_in_log(path: Path, ids: Forgotten) -> int:
    """Remove these ids' rows and return their number. Servers log no more of them."""
    folder, rows = LogFolder(path), 0
    if not ids - Forgotten.parse(LogLayout.read(path).cleared):
        return 0
    with folder.lock("files"):
        with folder.lock("append"):
            (folder.forgotten() | ids).write(folder.pending)
        for spool in (folder.spool(closes, kind) for closes in folder.periods() for kind in SPOOLS):
            with folder.lock("append"):
                rows += _in_spool(spool, ids) if spool.exists() else 0
        for day in path.glob("????-??-??"):
            remove_leftovers(day)
        for file in folder.files():
            try:
                rows += _in_file(file, ids) * (file != folder.unsettled)  # which only has copies
            except pa.ArrowException as error:
                raise DamagedFile(f"{file} is damaged ({error}).") from None
        layout = LogLayout.read(path)
        layout.write(path, cleared=(Forgotten.parse(layout.cleared) | ids).stored())
    return rows


def _in_spool(spool: Path, ids: Forgotten) -> int:
    records, rows = read_records(spool), 0
    with replacing(spool) as scratch, scratch.open("wb") as file:
        while some := list(islice(records, _RECORDS_AT_A_TIME)):
            left = without(some, ids)
            rows += sum(map(size_of, some)) - sum(map(size_of, left))
            file.writelines(b"\n" + to_json(one) for one in left)
    return rows


def _in_file(path: Path, ids: Forgotten) -> int:
    with parquet.ParquetFile(path) as file:
        names = [name for name in file.schema_arrow.names if name in ids]
        gone = []
        for group in range(file.num_row_groups) if names else ():
            cells = file.read_row_group(group, names)
            gone.append(np.any([forgotten_cells(ids, x, cells[x]) for x in names], axis=0))
        if rows := sum(int(marks.sum()) for marks in gone):
            left = (file.read_row_group(at).filter(~marks) for at, marks in enumerate(gone))
            write_tables(path, file.schema_arrow, left)
    return rows
