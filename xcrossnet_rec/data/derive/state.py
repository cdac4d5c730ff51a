"""Find the state of histories and counters in an encoder's folder.

Each derived column has two side tables: its values at the training cut-off, which validation and
every check use, and its values at the end of the event log, which a bundle ships.
"""

from collections.abc import Mapping
from pathlib import Path

import pyarrow as pa

from xcrossnet_rec.data.derive.side_table import SideTable

AT_CUTOFF, LATEST = "side", "latest"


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
