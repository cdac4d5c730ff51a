"""Parsed rows on disk, to be read a column at a time."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from typing import Any

import numpy as np
import pyarrow as pa

from xcrossnet_rec.columns.base import Parsed
from xcrossnet_rec.columns.cells import Tokens
from xcrossnet_rec.data.cleaning import CleanRows
from xcrossnet_rec.data.executors.workspace import Workspace
from xcrossnet_rec.errors import UserError

EXTRAS = ("targets", "weights", "groups", "times")


def write_batches(folder: Workspace, name: str, batches: Iterable[pa.RecordBatch]) -> None:
    """At least one batch, all of one schema."""
    with folder.write(name) as path, ExitStack() as stack:
        writer = None
        for batch in batches:
            writer = writer or stack.enter_context(pa.ipc.new_file(str(path), batch.schema))
            writer.write_batch(batch)


@contextmanager
def open_batches(
    folder: Workspace, name: str, columns: Collection[str] | None = None
) -> Iterator[pa.ipc.RecordBatchFileReader]:
    """From an object store, only the batches that are read are fetched, and only `columns`."""
    try:
        with folder.open(name) as file:
            reader = pa.ipc.open_file(file)
            if columns is not None and not isinstance(file, pa.MemoryMappedFile):
                wanted = [at for at, column in enumerate(reader.schema.names) if column in columns]
                reader = pa.ipc.open_file(
                    file, options=pa.ipc.IpcReadOptions(included_fields=wanted)
                )
            yield reader
    except (FileNotFoundError, pa.ArrowInvalid) as error:
        raise UserError(
            f"{folder.location}/{name} is missing or damaged: {error}. Delete that entry of the "
            "cache, and run again."
        ) from error


def write_columns(folder: Workspace, name: str, columns: Mapping[str, Parsed | None]) -> None:
    """As one row, in which each column is a struct of its arrays."""
    stored = {}
    for key, column in columns.items():
        if column is None:
            continue
        if isinstance(column, Tokens):
            arrays = {part: array for part, array in vars(column).items() if array is not None}
        else:
            arrays = {"numbers": column.ravel(), "shape": np.array(column.shape)}
        lists = [pa.LargeListArray.from_arrays([0, len(x)], x) for x in arrays.values()]
        stored[key] = pa.StructArray.from_arrays(lists, list(arrays))
    write_batches(folder, name, [pa.record_batch(stored)])


def read_columns(folder: Workspace, name: str, keys: Collection[str]) -> dict[str, Any]:
    """Those of `keys` that are stored, with no copy."""
    with open_batches(folder, name, keys) as reader:
        batch = reader.get_batch(0)
    columns: dict[str, Any] = {}
    for key in (key for key in keys if batch.schema.get_field_index(key) >= 0):
        arrays = {}
        for part, stored in zip(batch[key].type, batch[key].flatten(), strict=True):
            is_text = not pa.types.is_primitive(stored.values.type)
            arrays[part.name] = stored.values if is_text else stored.values.to_numpy()
        if "numbers" in arrays:
            columns[key] = arrays["numbers"].reshape(arrays["shape"])
        else:
            columns[key] = Tokens(*(arrays.get(part.name) for part in fields(Tokens)))
    return columns


def column_key(name: str) -> str:
    return f"column/{name}"


def write_rows(folder: Workspace, name: str, rows: CleanRows, **more: Any) -> None:
    columns = {column_key(key): column for key, column in rows.columns.items()}
    write_columns(folder, name, columns | {key: getattr(rows, key) for key in EXTRAS} | more)


def read_rows(folder: Workspace, name: str, columns: Collection[str]) -> CleanRows:
    stored = read_columns(folder, name, [*EXTRAS, *map(column_key, columns)])
    parsed = {key: stored[column_key(key)] for key in columns}
    return CleanRows(len(stored["targets"]), parsed, *map(stored.get, EXTRAS))
