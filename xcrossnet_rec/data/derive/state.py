"""Find the state of histories and counters in an encoder's folder, and remove keys from it.

Each derived column has three side tables: its values at the training cut-off, which validation
and every check use; its values after the last row, which a bundle ships; and the events from which
the next day carries on.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.data.derive.side_table import NO_KEY, SideTable, hash_cells
from xcrossnet_rec.errors import UserError

AT_CUTOFF, LATEST, EVENTS = "side", "latest", "events"


def state_name(column: str) -> str:
    """Return its name among the encoder's side tables."""
    return f"state/{column}"


def shipped_tables(
    folder: Path, side: Mapping[str, pa.Table], *, state: bool = True
) -> dict[str, pa.Table]:
    """Return an encoder's side tables, advanced over all its rows, or with no state."""
    tables = {}
    for position, (name, table) in enumerate(side.items()):
        if not name.startswith(state_name("")):
            tables[name] = table
        elif state:
            tables[name] = SideTable.open(folder / f"{LATEST}-{position}.arrow").table
    return tables


def forget(folder: Path, keys: Mapping[str, Iterable[Any]], format: FormatConfig) -> dict[str, int]:
    """Remove, from each side table in `folder`, the rows keyed by one of a column's values.

    Returns the count by file. Each file is replaced whole, so a reader that has it open keeps it.
    """
    unwanted = {}
    for column, values in keys.items():
        hashes = hash_cells(pa.array(list(map(str, values)), pa.string()), format)
        unwanted[column] = hashes[hashes != NO_KEY]
    paths = [
        path for part in (AT_CUTOFF, LATEST, EVENTS) for path in folder.glob(f"{part}-*.arrow")
    ]
    tables = {path: SideTable.open(path) for path in sorted(paths) if SideTable.is_stored_in(path)}
    known = list(dict.fromkeys(key for table in tables.values() for key in table.keys))
    for column in unwanted.keys() - set(known):
        raise UserError(
            f"Nothing in this model is stored by '{column}'. Its side tables go by "
            f"{', '.join(known) or 'no column'}."
        )
    return {
        path.name: table.write_without(path, unwanted)
        for path, table in tables.items()
        if unwanted.keys() & set(table.keys)
    }
