"""The graph encodes raw cells exactly as training does."""

from datetime import datetime

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serving.shop import COLUMNS, ITEMS, shop_config
from xcrossnet_rec import prepare
from xcrossnet_rec.bundle.feeding import Feeder, batches
from xcrossnet_rec.bundle.query import Query
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.cells.categories import beyond_graph
from xcrossnet_rec.cells.format import FormatConfig
from xcrossnet_rec.columns.vocabulary import Vocabulary
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.row_parser import Schema
from xcrossnet_rec.export import lookup
from xcrossnet_rec.export.encoding import GraphEncoder
from xcrossnet_rec.export.graph import Graph
from xcrossnet_rec.export.tables import first_rows
from xcrossnet_rec.export.texts import fingerprints, fingerprints_of

SCHEMAS = {
    "all kinds": COLUMNS,
    "no numbers": {name: COLUMNS[name] for name in ("item", "seen", "city")},
    "one list": {"tags": COLUMNS["tags"]},
    "one number": {"price": {"kind": "number"}},
}
SPACES = [chr(code) for code in range(0x3001) if chr(code).isspace()] + ["\u200b", "\ufeff", "\0"]
SPELLINGS = ["7.0", "7,0", "7.00", "7.", "7.5", "007.0", "-0.0", "-3.0", "+7.0", "True", "TRUE"]
SPELLINGS += [
    "tRUE",
    "FALSE",
    "NA",
    "na",
    "n/a (none)",
    "-999",
    "-999.0",
    "-999.00",
    "a\nb",
    "Oslo",
]

padding = st.text(st.sampled_from(SPACES), max_size=2)
text = st.one_of(
    st.sampled_from(ITEMS + SPELLINGS),
    st.builds("{}{}{}".format, padding, st.sampled_from(ITEMS + SPELLINGS), padding),
    st.text(st.characters(codec="utf-8"), max_size=12),
)
# Unicode's form and ids with exponents are left to the bare graph's caller.
bare_text = text.filter(lambda cell: not beyond_graph(cell.strip(), FormatConfig()))


def open_graph(graph, folder):
    (folder / "model.onnx").write_bytes(graph.model().SerializeToString())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(folder / "model.onnx", options)


class Both:
    """An encoder and its graph. With one-hot rows for tables, a vector shows the ids behind it."""

    def __init__(self, folder, columns):
        self.encoder = Encoder.load(prepare(shop_config(folder, columns)).encoder_path)
        self.reader = RowReader(self.encoder.spec.reading, {})
        self.feeder, self.layout = Feeder(self.reader), self.encoder.layout
        self.one_hot = np.eye(sum(self.layout.tables.values()), dtype=np.float32)
        graph = Graph()
        encoded = GraphEncoder(graph, self.encoder, folder / "vocabulary.bin")
        table = graph.constant(self.one_hot)
        graph.output(encoded.vectors(lambda ids: graph.Gather(table, ids)), np.float32, None)
        if self.layout.dense:
            graph.output(encoded.dense(), np.float32, None)
        self.session = open_graph(graph, folder)

    def assert_same(self, feed, rows):
        expected = self.encoder.transform(Query.of(self.reader, rows).parse())
        places = np.argsort(np.concatenate([np.arange(len(rows))[at] for at, _ in batches(feed)]))
        results = [self.session.run(None, batch) for _, batch in batches(feed)]
        vectors, *dense = (np.concatenate(parts)[places] for parts in zip(*results, strict=True))
        starts, ids = first_rows(self.layout.tables), iter(expected.ids)
        for at, field in enumerate(self.layout.fields):
            for row, length in enumerate(expected.lengths[at]):
                pooled = self.one_hot[[starts[field.table] + next(ids) for _ in range(length)]]
                pooled = pooled.sum(0) / (max(1, length) if field.pooling == "mean" else 1)
                assert np.abs(vectors[row, at] - pooled).max() < 1e-6, (field.name, rows[row])
        if dense:
            np.testing.assert_allclose(dense[0], expected.dense, atol=1e-6, equal_nan=False)

    def numbers(self):
        fitted = (*self.encoder.spec.dense, *self.encoder.spec.fields)
        edges = np.float32([0, -999, *(e for one in fitted for e in getattr(one, "edges", ()))])
        near = [edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)]
        return st.sampled_from(np.concatenate(near).tolist()) | st.floats(width=32)


@pytest.fixture(scope="module", params=SCHEMAS)
def both(request, tmp_path_factory):
    return Both(tmp_path_factory.mktemp("graph"), SCHEMAS[request.param])


@settings(max_examples=60)
@given(st.data())
def test_the_bare_graph_encodes_raw_cells_as_training_does(both, data):
    """Nothing of ours touches these cells on their way in."""
    count, features = data.draw(st.integers(1, 3)), both.encoder.spec.reading.inputs
    kinds = {
        "number": both.numbers(),
        "category": bare_text,
        "list": st.lists(bare_text, min_size=5, max_size=5),
        "timestamp": st.integers(10**8 + 1, 7 * 10**9).map(float) | st.just(np.nan),
    }
    cells = {}
    for one in features:
        if one.source not in cells:
            cells[one.source] = data.draw(st.tuples(*[kinds[one.kind]] * count))
    rows = [{name: column[row] for name, column in cells.items()} for row in range(count)]
    for row in rows:  # ten digits alone might spell a date
        if row.get("when", np.nan) > 0:
            row["when"] = str(np.datetime64(int(row["when"]), "s"))
    if "age" in cells:  # also a category, whose text is the caller's to make
        cells["age"] = [20.0] * count
        rows = [row | {"age": 20} for row in rows]

    def stacked(kind, dtype):
        columns = [cells[one.source] for one in features if one.kind == kind]
        columns = [
            ["20"] * count if dtype is object and c is cells.get("age") else c for c in columns
        ]
        return np.array(columns, dtype).T.copy()

    feed = {"numbers": stacked("number", "f4"), "categories": stacked("category", object)}
    feed["timestamps"] = stacked("timestamp", "f8")
    for at, one in enumerate(one for one in features if one.kind == "list"):
        feed[f"list_{at}"] = np.array(cells[one.source], object)
    both.assert_same({name: value for name, value in feed.items() if value.size}, rows)


@settings(max_examples=60)
@given(st.data())
def test_python_values_encode_as_training_does(both, data):
    """Whether they take the straight way into the graph or are parsed first."""
    number = data.draw(
        st.sampled_from(
            [
                both.numbers() | st.floats() | st.integers(),
                st.sampled_from(["5", "-1.5", ".5", "5.", "", "-999", "9" * 50]),
                st.sampled_from([" 5", "1e3", "1,5", "NA", "inf", True, 2.5, 10**400]),
            ]
        )
    )
    category = data.draw(st.sampled_from([text, st.integers(-3, 9), st.floats() | st.booleans()]))
    moments = st.datetimes(datetime(1900, 1, 1), datetime(2199, 1, 1))
    joined = st.builds(str.join, st.sampled_from("|;"), st.lists(text, max_size=5))
    kinds = {
        "number": number,
        "category": category,
        "list": data.draw(st.sampled_from([joined, st.lists(category, max_size=5)])),
        "timestamp": st.sampled_from(["1901-02-03", "29 Feb 2024 23:59", 1700000000123, ""])
        | st.integers(10**9, 21 * 10**8)
        | st.integers(10**12, 21 * 10**11)
        | st.builds("{}{}".format, moments.map(datetime.isoformat), st.sampled_from(["", "Z"])),
    }
    features = reversed(both.encoder.spec.reading.inputs)
    row = st.fixed_dictionaries({one.source: st.none() | kinds[one.kind] for one in features})
    rows = data.draw(st.lists(row, min_size=1, max_size=3))
    both.assert_same(both.feeder.from_query(Query.of(both.reader, rows)), rows)
    both.assert_same(both.feeder.from_parsed(Query.of(both.reader, rows).parse()), rows)


def test_every_edge_and_its_neighbours_fall_in_the_right_bucket(tmp_path):
    both = Both(tmp_path, {"visits": COLUMNS["visits"]})
    fitted = (*both.encoder.spec.dense, *both.encoder.spec.fields)
    edges = np.float32([edge for one in fitted for edge in one.edges])
    near = np.concatenate([edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)])
    rows = [{"visits": value} for value in near.tolist()]
    assert len(rows) > 100
    both.assert_same(both.feeder.from_query(Query.of(both.reader, rows)), rows)


def test_a_long_list_is_not_padded_onto_many_rows(tmp_path):
    both = Both(tmp_path, SCHEMAS["one list"])
    rows = [{"tags": ["a"] * (5000 if at == 40 else at % 3)} for at in range(600)]
    feed = both.feeder.from_query(Query.of(both.reader, rows))
    assert sum(batch["list_0"].size for _, batch in batches(feed)) < 50_000
    both.assert_same(feed, rows)


@pytest.mark.parametrize("decimal", [None, ",", "."])
def test_a_float_is_never_read_as_thousands(decimal, tmp_path):
    data = shop_config(tmp_path, SCHEMAS["one number"], format={"decimal": decimal}).data
    reader = RowReader(Schema.of(data), {})
    rows = [{"price": 1.234}, {"price": "2.5" if decimal == "." else "2,5"}, {"price": np.nan}]
    query = Query.of(reader, rows)
    for read in (query.parse().columns["price"], Feeder(reader).from_query(query)["numbers"]):
        np.testing.assert_equal(read.ravel(), np.float32([1.234, 2.5, np.nan]))


def vocabulary_of(values):
    return Vocabulary(pa.array([None, *values], pa.large_string()), None, None, None)


def test_a_large_vocabulary_finds_each_value_and_nothing_else(tmp_path):
    values = [f"{number:08x}" for number in range(200_000)]
    known = {"few": vocabulary_of(["x"]), "many": vocabulary_of(values[::2])}
    graph = Graph()
    lookups = lookup.Lookups(graph, known, tmp_path / "vocabulary.bin")
    keys = fingerprints(graph, graph.input("cells", object, ["rows", 1]), [], lookups.salt)
    graph.output(lookups.find(keys, ["many"]), np.int64, None)
    (found,) = open_graph(graph, tmp_path).run(None, {"cells": np.array(values, object)[:, None]})
    assert found[::2, 0].tolist() == list(range(1, 100_001))
    assert not found[1::2].any()


def test_values_that_share_a_fingerprint_make_export_take_another_salt(tmp_path, monkeypatch):
    def clashing(values, salt):
        return fingerprints_of(values, salt) * (salt != "a")

    monkeypatch.setattr(lookup, "fingerprints_of", clashing)
    assert lookup.Lookups(Graph(), {"t": vocabulary_of("xy")}, tmp_path / "v.bin").salt == "b"
