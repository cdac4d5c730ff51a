"""Migrate a benchmark adapter's side tables."""

import json

import numpy as np
import pyarrow as pa

from xcrossnet_rec.hashing import text_keys

_HEADER = b"xcrossnet.side_table"


def upgrade_side_table(table: pa.Table) -> pa.Table:
    """Order a table by the hash of its key, in memory.

    Before version 3 it was a plain table, in the order of its first column, which is the key.
    """
    if _HEADER in (table.schema.metadata or {}):
        return table
    keys = text_keys(table[0].combine_chunks().cast(pa.large_string()))
    header = json.dumps({"format_version": 1, "keys": table.column_names[:1]})
    table = table.add_column(0, "__key__", pa.array(keys)).take(np.argsort(keys))
    return table.combine_chunks().replace_schema_metadata({_HEADER: header})
