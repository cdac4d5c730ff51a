"""What warehouses, Spark and pandas write gives the clean file's rows, or is refused by name."""

import gzip
import json
import pickle
import uuid
from decimal import Decimal

import deltalake
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import feather, orc, parquet

from tests.data.logs import as_text, make_rows, save
from xcrossnet_rec import UserError
from xcrossnet_rec.cells import as_lists, parse_categories
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.data.read.blocks import ReadRequest
from xcrossnet_rec.data.read.files import list_files
from xcrossnet_rec.data.read.formats import read_blocks, split_file
from xcrossnet_rec.frames import store_frame

ROWS = [{"n": at, "user": row["user"], "city": row["city"]} for at, row in enumerate(make_rows(90))]
TABLE = pa.Table.from_pylist(ROWS)


def texts(column):
    tokens = parse_categories(column, FormatConfig())
    return tokens.values.take(tokens.codes).to_pylist()


def blocks(source, names=TABLE.column_names, size=300, pieces=2**40, **format):
    request = ReadRequest(FormatConfig(**format), names, block_bytes=size)
    for file in list_files(source, request.format):
        for piece in pickle.loads(pickle.dumps(split_file(file, request, pieces))):
            for pending in read_blocks(piece, request):
                yield pickle.loads(pickle.dumps(pending))()


def read(source, names=TABLE.column_names, **options):
    found = [block.filled(names).table for block in blocks(source, names, **options)]
    return {name: [text for table in found for text in texts(table[name])] for name in names}


CLEAN = {name: texts(TABLE[name]) for name in TABLE.column_names}


def stream(path):
    with pa.ipc.new_stream(str(path), TABLE.schema) as writer:
        writer.write_table(TABLE, 20)


def text(content):
    return lambda path: path.write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )


def spark(rows):
    def cell(value):
        escaped = str(value).replace("\\", "\\\\").replace('"', '\\"')
        return "" if value is None else f'"{escaped}"' if {*'",\n'} & {*str(value)} else str(value)

    return "".join(",".join(map(cell, row)) + "\n" for row in [rows[0], *map(dict.values, rows)])


WRITERS = {
    "a.csv": text(as_text([{**row, "note": "one,\ntwo,\n" * (row["n"] % 2)} for row in ROWS])),
    "a.jsonl": lambda path: save(path, ROWS),
    "a.parquet": lambda path: parquet.write_table(TABLE, path, 10),
    "a.orc": lambda path: orc.write_table(TABLE, path, stripe_size=64, batch_size=10),
    "a.feather": lambda path: feather.write_feather(TABLE, path, chunksize=10),
    "polars.arrow": lambda path: pl.DataFrame(TABLE).write_ipc(path),
    "stream.arrow": stream,
    "000000_0": lambda path: parquet.write_table(TABLE, path),
    "000001_0": lambda path: orc.write_table(TABLE, path),
    "000002_0": lambda path: orc.write_table(TABLE, path, compression="zlib"),
    "000003_0": text(gzip.compress(as_text(ROWS).encode())),
    "000004_0": text("".join(json.dumps(row) + "\n" for row in ROWS)),
    "000005_0": text(as_text(ROWS, "\x01")),
    "a.parquet.gzip": lambda path: parquet.write_table(TABLE, path, compression="gzip"),
    "spark.csv": text(
        spark([{"note": 'a \\ 24",\nscreen\\' * (row["n"] % 2), **row} for row in ROWS])
    ),
    "a.inter": text("n:float\tuser:token\tcity:token\n" + as_text(ROWS, "\t").split("\n", 1)[1]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_gives_the_same_rows_whole_or_in_pieces(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path) == read(tmp_path, pieces=400) == CLEAN


@pytest.mark.parametrize(
    "name", ["a.csv", "spark.csv", "a.jsonl", "a.parquet", "a.orc", "a.feather"]
)
def test_a_large_file_has_several_pieces(name, tmp_path):
    WRITERS[name](tmp_path / name)
    [file] = list_files(tmp_path, FormatConfig())
    assert len(split_file(file, ReadRequest(FormatConfig(), ["n", "user"]), 400)) > 2


@pytest.mark.parametrize("write", [pl.DataFrame.write_parquet, pl.DataFrame.write_ipc])
def test_integers_of_128_bits_are_read_from_a_frame_and_refused_in_a_file(write, tmp_path):
    wide = pl.DataFrame(TABLE).cast({"user": pl.Int128})
    write(wide, tmp_path / "wide")
    with pytest.raises(UserError, match=r"more than 64 bits.*Save such columns as text"):
        read(tmp_path)
    write(wide.cast({"user": pl.String}), tmp_path / "wide")
    assert read(tmp_path) == read(wide) == CLEAN


def test_a_fault_in_a_piece_can_be_found(tmp_path):
    content = as_text(ROWS) + "short\n"
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(UserError, match=r"a\.csv from byte \d+, line \d+") as error:
        read(tmp_path, pieces=400)
    byte, line = (int(word.strip(",:")) for word in str(error.value).split()[3:6:2])
    assert content.encode()[byte:].splitlines()[line - 1] == b"short"


@pytest.mark.parametrize("frame", [pa.table, pl.DataFrame, pl.LazyFrame, pa.Table.to_pandas])
def test_frames_are_read_as_files_are(frame, tmp_path):
    stored = store_frame(frame(TABLE), tmp_path)
    assert read(frame(TABLE)) == read(stored) == CLEAN
    assert store_frame(frame(TABLE), tmp_path) == stored != store_frame(frame(TABLE[1:]), tmp_path)


def test_a_pandas_frame_of_loose_types(tmp_path):
    id = uuid.UUID(int=7)
    columns = {
        "mixed": [7, "a", 2.50],
        "huge": [2**70, None, 1],
        "id": [id, id, None],
        "money": [Decimal("1.5"), None, Decimal(2)],
        "band": pd.cut([1, 5, 5], [0, 2, 9]),
        "user": ["u", "v", "w"],
    }
    frame = pd.DataFrame(columns).set_index("user")
    expected = {
        "mixed": ["7", "a", "2.5"],
        "huge": [str(2**70), "", "1"],
        "id": [str(id), str(id), ""],
        "money": ["1.5", "", "2"],
        "band": ["(0, 2]", "(2, 9]", "(2, 9]"],
        "user": ["u", "v", "w"],
    }
    assert read(frame.assign(unused=object()), list(columns)) == expected
    assert read(store_frame(frame, tmp_path), list(columns)) == expected
    with pytest.raises(UserError, match="row 1, column 'user': the value is not text"):
        read(frame.assign(user=object()), ["user"])


def test_a_delta_table_is_read_through_its_log(tmp_path):
    table = tmp_path / "lake/clicks"
    deltalake.write_deltalake(table, TABLE[:50].drop_columns("user"), partition_by=["city"])
    deltalake.write_deltalake(table, TABLE[50:], mode="append", schema_mode="merge")
    deltalake.DeltaTable(table).delete("n < 10")
    rows = {n: (user * (int(n) >= 50), city) for n, user, city in zip(*CLEAN.values(), strict=True)}
    for source in (table, table.parent, table / "*/*.parquet"):
        found = read(source)
        assert sorted(zip(*found.values(), strict=True)) == sorted(
            (n, *rest) for n, rest in rows.items() if int(n) >= 10
        )
    assert sorted(read(table / "city=Oslo")["n"]) == sorted(
        n for n, (_, city) in rows.items() if city == "Oslo" and int(n) >= 10
    )


def test_a_delta_table_whose_files_do_not_say_all(tmp_path):
    deltalake.write_deltalake(tmp_path, TABLE)
    [log] = tmp_path.glob("_delta_log/*.json")
    actions = [json.loads(line) for line in log.read_text().splitlines()]
    for action in actions:
        if "protocol" in action:
            features = dict.fromkeys(("readerFeatures", "writerFeatures"), ("deletionVectors",))
            action["protocol"] = {"minReaderVersion": 3, "minWriterVersion": 7, **features}
    log.write_text("\n".join(map(json.dumps, actions)))
    assert read(tmp_path) == CLEAN
    [added] = (action["add"] for action in actions if "add" in action)
    bitmap = "^Bg9^0rr910000000000iXQKl0rr91000f55c8Xg0@@D72lkbi5=-{L"
    added["deletionVector"] = {
        "storageType": "i",
        "pathOrInlineDv": bitmap,
        "sizeInBytes": 44,
        "cardinality": 6,
    }
    log.write_text("\n".join(map(json.dumps, actions)))
    with pytest.raises(UserError, match="has deletion vectors"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("marker", "name"),
    [
        ("metadata/v1.metadata.json", "Iceberg"),
        (f"metadata/00000-{uuid.UUID(int=1)}.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("data/delete_delta_0000002_0000002_0000/bucket_0", "Hive ACID"),
    ],
)
def test_other_tables_are_refused_by_name(marker, name, tmp_path):
    part = save(tmp_path / "table/data/part-0.parquet", ROWS)
    (tmp_path / "table" / marker).parent.mkdir(exist_ok=True)
    (tmp_path / "table" / marker).write_text("{}")
    for source in (tmp_path, tmp_path / "table", tmp_path / "table/data"):
        with pytest.raises(UserError, match=f"in {name}'s format"):
            read(source)
    assert read(part) == CLEAN


def test_a_column_that_some_files_lack(tmp_path):
    parquet.write_table(TABLE[:50].drop_columns("user"), tmp_path / "0.parquet")
    save(tmp_path / "1.csv", ROWS[50:])
    with pytest.raises(UserError, match=r"0\.parquet has no column 'user'.*data\.format\.optional"):
        next(blocks(tmp_path)).require(["user"])
    assert read(tmp_path, optional=["user"]) == CLEAN | {"user": [""] * 50 + CLEAN["user"][50:]}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_nested_records_are_dotted_columns(name, tmp_path):
    rows = [
        {"user": {"id": 1, "geo": {"city": "Oslo"}}, "seen": [{"id": 5, "s": 2}, {"id": 6}]},
        {"user": None, "seen": None},
        {"user": {"id": 2, "geo": None}, "seen": [{"id": 7, "s": 3}]},
    ]
    path = save(tmp_path / name, rows)
    assert read(path, ["user.id", "User.Geo.City"]) == {
        "user.id": ["1", "", "2"],
        "User.Geo.City": ["Oslo", "", ""],
    }
    [block] = blocks(path, ["seen.s"], size=2**20)
    lists = as_lists(block.table["seen.s"], FormatConfig(), "|")
    assert lists.cast(pa.list_(pa.int8())).to_pylist() == [[2, None], None, [3]]
    assert {"user.id", "user.geo.city", "seen.id", "seen.s"} == set(block.header)


def test_json_may_mix_real_lists_with_written_ones(tmp_path):
    path = save(tmp_path / "a.jsonl", [{"x": ["a|b", 2.50]}, {"x": "c|d"}])
    [block] = blocks(path, ["x"], size=2**20)
    found = as_lists(block.table["x"], FormatConfig(), "|").to_pylist()
    assert found == [["a|b", "2.5"], ["c", "d"]]


def test_verbatim_ids_keep_the_spelling_of_json_and_of_written_lists(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 2.50, "x": "{1,2}"}\n')
    for is_verbatim, expected in {False: ("2.5", ["1", "2"]), True: ("2.50", ["{1,2}"])}.items():
        [block] = blocks(tmp_path, ["id", "x"], verbatim_ids=is_verbatim)
        [items] = as_lists(block.table["x"], FormatConfig(verbatim_ids=is_verbatim), "|")
        assert (block.table["id"][0].as_py(), items.as_py()) == expected


def test_a_block_of_long_lists_has_fewer_rows(tmp_path):
    table = pa.table({"items": [list(range(200))] * 300})
    parquet.write_table(table, tmp_path / "a.parquet")
    feather.write_feather(table, tmp_path / "a.arrow")
    sizes = [len(block.table) for block in blocks(tmp_path, ["items"], size=2**17)]
    assert sum(sizes) == 600
    assert max(sizes) * 200 * 8 < 2**17


@pytest.mark.parametrize("separator", [",", ";", "\t", "|", "::", "\x01", " "])
@pytest.mark.parametrize(
    "content",
    [
        "n~user~city\n1~2~a\n",
        'Clicks by user, March\n"n"~"user"~"city"\n"1"~"2"~"a"\n',
        "n~user~city~note\n1~2~a~'x'/'y'\nshort\n",
        'note~n~user~city\n"a;b,c|\nd e"~1~2~a\n',
    ],
    ids=["one row", "a title", "apostrophes and a ragged row", "other marks in quotes"],
)
def test_the_separator_is_found_where_a_bare_sniffer_errs(content, separator, tmp_path):
    (tmp_path / "a.csv").write_text(content.replace("~", separator))
    assert read(tmp_path, bad_rows="skip") == {"n": ["1"], "user": ["2"], "city": ["a"]}


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_bytes_of_another_encoding_are_traced_to_their_line(name, tmp_path):
    start, row = ("n,user,city\n", "1,2,{}\n") if name == "a.csv" else ("\n", '{{"city": "{}"}}\n')
    content = start + row.format("a" * 100) * 30_000 + row.format("é")
    (tmp_path / name).write_text(content, "latin-1")
    with pytest.raises(UserError, match="line 30002, is not utf-8 text"):
        read(tmp_path, size=2**22)


HEAD = "n,user,city\n"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", HEAD + '1,2,a\n1,2,"b\n1,2,c\n1,2', "line 3: a quote opens"),
        ("a.csv", HEAD + '1,2,"b\n1,2,c\n1,2,"d\n', "line 2: a quote opens"),
        ("a.csv", HEAD + '1,"2,b\n1,2,c\n1,2,d"\n', "line 2: a quote opens"),
        ("a.csv", HEAD + '1,2,"5" disk\n', "line 2: a quote opens"),
        ("a.csv", HEAD + "1,2,abcdefgh\n" * 2**17 + '1,2,"5\\" a"\n', "data.format.escaped=true"),
        ("a.csv", f"1,2,a\n{HEAD}3,4,b\n", "header on line 2, below rows of data"),
        ("a.csv", '{"n": 1}\n', "is JSON Lines"),
        ("a.txt", "1 0:5:1 1:7:1 2:0:0.5\n0 0:6:1 1:8:1\n", "libffm"),
        ("a.txt", "+1 3:1 17:0.25\n-1 4:1e-3\n", "libsvm"),
        ("a.txt", "1 |user a b |ad c\n-1 |user d\n", "Vowpal"),
        ("a.avro", "Obj\x01", "is a .avro file"),
        ("a.orc", HEAD, "Cannot read .* as orc"),
        ("a.arrow", HEAD, "Cannot read .* as arrow"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_would_lose_or_garble_rows_is_refused(name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read(tmp_path, size=2**20, bad_rows="skip")


@pytest.mark.parametrize("depth", [101, 990, 100_000])
def test_deep_json_meets_a_limit(depth, tmp_path):
    nested = '{"n":' * depth + "1" + "}" * depth
    (tmp_path / "a.jsonl").write_text(f'{{"n": 1, "city": "{"[" * 200}"}}\n{nested}\n')
    with pytest.raises(UserError, match="line 2: the line is nested deeper than the limit of 100"):
        read(tmp_path, size=2**24)


def test_text_blocks_shrink_where_rows_are_short_or_lists_are_long(tmp_path):
    cells = {"short": "1", "plain": "x" * 15, "long": "|".join(["1234"] * 200)}
    sizes = {}
    for name, cell in cells.items():
        row = ",".join([cell] * 10) + "\n"
        rows = 2**21 // len(row)
        (path := tmp_path / f"{name}.csv").write_text(",".join("abcdefghij") + "\n" + row * rows)
        counts = [len(block.table) for block in blocks(path, ["a"], size=2**19)]
        assert sum(counts) == rows
        sizes[name] = max(counts) * len(row) / 2**19
    assert sizes == pytest.approx({"short": 20 / 128, "plain": 1, "long": 1 / 8}, abs=0.02)
