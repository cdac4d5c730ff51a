"""Migrate a fitted encoder."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa

from xcrossnet_rec.arrays import MappedArrays
from xcrossnet_rec.checksums import once_if_large
from xcrossnet_rec.errors import DamagedFile
from xcrossnet_rec.hashing import text_keys
from xcrossnet_rec.migrations.reading import with_whole_seconds
from xcrossnet_rec.storage import RESTORE, Header, StoredFormat


def upgrade_schema(first: Header) -> Header:
    """Upgrade the schema that encoders and bundles of version 1 stored."""
    schema = first | {"format": first["format"] | {"verbatim_ids": True}}
    task = {"name": schema.pop("label"), **{k: schema.pop(k) for k in ("positive", "negative")}}
    return schema | {"tasks": [{"kind": "binary", **task}]}


def _from_version_1(spec: Header) -> Header:
    reading, layout = upgrade_schema(spec["reading"]), spec["layout"]
    task = reading["tasks"][0] | {"mean": layout["positive_rate"]}
    dense = [{"input" if k == "field" else k: v for k, v in one.items()} for one in spec["dense"]]
    return spec | {"reading": reading, "layout": layout | {"tasks": [task]}, "dense": dense}


FORMAT = StoredFormat(_from_version_1, with_whole_seconds, checksum_from=3)


def validate_parts(paths: Iterable[Path]) -> None:
    """Check the files of an encoder from before version 3, which has no checksums of them.

    That is all that can be checked, and enough to read them safely.
    """
    for path in paths:
        try:
            _validate(path)
        except (OSError, ValueError, LookupError, TypeError, pa.ArrowException) as error:
            raise DamagedFile(f"{path} is damaged: {error}. {RESTORE}") from error


@once_if_large
def _validate(path: Path) -> None:
    with pa.memory_map(str(path)) as file:
        table = pa.ipc.open_file(file).read_all()
    table.validate(full=True)
    if path.name.startswith("vocabulary-"):
        arrays = MappedArrays(path)
        values, counts, keys, rows = (arrays[x] for x in ("values", "frequency", "keys", "rows"))
        is_whole = (
            len(counts) == len(values)
            and np.array_equal(np.sort(rows), np.arange(1, len(values)))
            and np.array_equal(text_keys(values[1:])[rows - 1], keys)
            and np.all((counts >= 0) & (counts < np.log(2.0**63)))
        )
        if not is_whole:
            raise ValueError("its values, keys and counts disagree")
    elif path.name.startswith("history-"):
        table.select(["keys", "counts", "seen", "fresh_rows"])
    elif header := (table.schema.metadata or {}).get(b"xcrossnet.side_table"):
        stated = json.loads(header)
        if stated.keys() != {"format_version", "keys", "defaults", "cutoff", "notes"}:
            raise ValueError("its header is not a side table's")
        table["__key__"].to_numpy()
