"""Read the rows of a request log that were shown."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.data.read.blocks import ReadRequest
from xcrossnet_rec.data.read.files import Source, list_files
from xcrossnet_rec.data.read.formats import read_blocks
from xcrossnet_rec.data.served import PROPENSITY

_BLOCK_BYTES = 8 * 2**20


def read_log(
    source: Source, columns: Sequence[str], *, every_row: bool = False
) -> Iterator[pa.Table]:
    """Yield these columns in order. Late events and those with no request need `every_row`.

    A column that a file lacks is null. A request's rows are consecutive, but may span two tables.
    """
    names = list(dict.fromkeys([*columns, PROPENSITY]))
    request = ReadRequest(FormatConfig(optional=tuple(names)), names, block_bytes=_BLOCK_BYTES)
    for file in list_files(source, request.format):
        for pending in read_blocks(file, request):
            table = pending().table
            table = table if every_row else table.filter(table[PROPENSITY].is_valid())
            yield table.select(list(dict.fromkeys(columns)))
