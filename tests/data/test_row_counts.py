"""No row is lost: those read, skipped and reported add up to those written, in every format."""

import csv
import io
import json

import deltalake
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import feather, orc, parquet

from xcrossnet_rec import UserError, load_config
from xcrossnet_rec.data.read.files import list_files
from xcrossnet_rec.data.read.formats import read_blocks, split_file
from xcrossnet_rec.data.row_parser import RowParser, Schema

NAMES = ["label", "n", "note"]
DATA = {"columns": {"n": "number", "note": "category"}, "format": {"bad_rows": "skip"}}
CLEANER = RowParser(Schema.of(load_config({"data": DATA}).data), labelled=True, training=True)
STATES = st.sampled_from(["good", "good", "bad label", "bad number", "empty", "malformed"])
# With a row's worth of commas around a line break, a cell is refused as a stray quote's.
NOTES = st.text('ab ,"\\\n\r\té', max_size=5).filter(lambda note: note.count(",") < 2)
ROWS = st.lists(st.tuples(STATES, NOTES), max_size=25)


def cells(at, state, note):
    label = None if state == "empty" else "x" if state == "bad label" else str(at % 2)
    return [label, label and ("x" if state == "bad number" else str(at)), label and note]


def write_text(path, rows, separator=",", **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, **options)
    writer.writerow(NAMES)
    for at, (state, note) in enumerate(rows):
        writer.writerow(["1"] if state == "malformed" else cells(at, state, note))
    with pa.output_stream(str(path)) as file:
        file.write(text.getvalue().encode())


def write_jsonl(path, rows):
    lines = (
        "{"
        if state == "malformed"
        else json.dumps(dict(zip(NAMES, cells(at, state, note), strict=True)))
        for at, (state, note) in enumerate(rows)
    )
    path.write_text("\n".join(lines))


def table(rows):
    """A typed file has no malformed rows, so a bad label stands in."""
    rows = [
        cells(at, state.replace("malformed", "bad label"), note)
        for at, (state, note) in enumerate(rows)
    ]
    return pa.table(
        {name: pa.array([row[at] for row in rows], "string") for at, name in enumerate(NAMES)}
    )


WRITERS = {
    "a.csv": write_text,
    "a.csv.gz": lambda path, rows: write_text(path, rows, quoting=csv.QUOTE_ALL),
    "ctrl-a": lambda path, rows: write_text(path, rows, "\x01"),
    "a.jsonl": write_jsonl,
    "a.parquet": lambda path, rows: parquet.write_table(table(rows), path, 4),
    "a.orc": lambda path, rows: orc.write_table(table(rows), path),
    "a.arrow": lambda path, rows: feather.write_feather(table(rows), path, chunksize=4),
    "delta": lambda path, rows: deltalake.write_deltalake(path, table(rows)),
    "frame": lambda _, rows: table(rows).to_pandas(),
}


def cleaned_blocks(source, block_bytes):
    request = CLEANER.request(block_bytes)
    for file in list_files(source, request.format):
        for piece in split_file(file, request, 3 * block_bytes):
            yield from (CLEANER.parse(pending()) for pending in read_blocks(piece, request))


def counted(blocks):
    read = [int(n) for block in blocks for n in block.rows.columns["n"]]
    reported = sum(sum(block.remarks.get("", {}).values()) for block in blocks)
    return read, sum(block.skipped for block in blocks), reported


@pytest.mark.parametrize("name", WRITERS)
@settings(max_examples=10)
@given(rows=ROWS, block_bytes=st.sampled_from([40, 150, 10_000]))
def test_rows_add_up(name, rows, block_bytes, tmp_path_factory):
    rows, path = [("good", "a"), *rows], tmp_path_factory.mktemp("rows") / name
    frame = WRITERS[name](path, rows)
    read, skipped, reported = counted(
        [*cleaned_blocks(path if frame is None else frame, block_bytes)]
    )
    states = [state for state, _ in rows]
    assert read == [at for at, state in enumerate(states) if state == "good"]
    assert (reported, len(read) + skipped + reported) == (states.count("empty"), len(rows))


@settings(max_examples=60)
@given(
    quotes=st.lists(st.tuples(st.integers(0, 7), st.integers(0, 6)), min_size=1, max_size=3),
    block_bytes=st.sampled_from([16, 10_000]),
)
def test_stray_quotes_never_take_rows_unseen(quotes, block_bytes, tmp_path_factory):
    lines = [f"1,{at},ab" for at in range(8)]
    for row, place in quotes:
        lines[row] = f'{lines[row][:place]}"{lines[row][place:]}'
    path = tmp_path_factory.mktemp("rows") / "a.csv"
    path.write_text("\n".join([",".join(NAMES), *lines]))
    try:
        read, skipped, reported = counted([*cleaned_blocks(path, block_bytes)])
    except UserError as error:
        assert "a quote opens" in str(error)
    else:
        assert len(read) + skipped + reported == len(lines)
