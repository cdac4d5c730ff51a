"""Requests and `model.onnx` encode raw cells exactly as training does."""

import re
import unicodedata
from datetime import datetime

import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.serving.shop import COLUMNS, ITEMS, shop_config
from xcrossnet_rec import prepare
from xcrossnet_rec.bundle.network import batches
from xcrossnet_rec.bundle.request import ScoringRequest
from xcrossnet_rec.bundle.rows import RowReader
from xcrossnet_rec.bundle.tensors import as_tensors, cell_encoder
from xcrossnet_rec.columns.vocabulary import Vocabulary
from xcrossnet_rec.data.encoder import Encoder
from xcrossnet_rec.data.row_parser import Schema
from xcrossnet_rec.export.graph import Graph
from xcrossnet_rec.export.standalone import lookup
from xcrossnet_rec.export.standalone.encoder import GraphEncoder
from xcrossnet_rec.export.standalone.kinds import add_columns
from xcrossnet_rec.export.standalone.model import misread_columns
from xcrossnet_rec.export.standalone.texts import fingerprints
from xcrossnet_rec.hashing import fingerprints_of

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
bare_text = text.filter(
    lambda cell: unicodedata.is_normalized("NFC", cell) and not re.search(r"\d[eE]\+?\d", cell)
)


def open_graph(graph, folder):
    (folder / "model.onnx").write_bytes(graph.model().SerializeToString())
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(folder / "model.onnx", options)


class Both:
    """An encoder and its graph."""

    def __init__(self, folder, columns):
        self.encoder = Encoder.load(prepare(shop_config(folder, columns)).encoder_path)
        spec, graph = self.encoder.spec, Graph()
        self.reader = RowReader(spec.reading, {})
        self.encoded = encoded = GraphEncoder(graph, self.encoder, folder / "vocabulary.bin")
        add_columns(encoded)
        for one in spec.fields:
            is_list = one.key in encoded.lists
            ids = graph.Where(*encoded.lists[one.key][::-1], -1) if is_list else None
            graph.output(ids or encoded.features([one.key]), np.int64, None)
        if spec.dense:
            graph.output(encoded.features([one.key for one in spec.dense]), np.float32, None)
        self.session = open_graph(graph, folder)

    def as_a_file(self, rows):
        request = ScoringRequest.of_rows(self.reader, rows)
        return self.encoder.transform(self.reader.parse(request.whole_rows(), request.place))

    def assert_graph_agrees(self, feed, rows):
        expected, results = self.as_a_file(rows), self.session.run(None, feed)
        for ids, lengths in zip(results, expected.lengths, strict=False):
            assert (ids >= 0).sum(axis=1).tolist() == lengths.tolist(), rows
        found = [ids[ids >= 0] for ids in results[: len(expected.lengths)]]
        assert np.concatenate(found).tolist() == expected.ids.tolist(), rows
        if expected.dense.size:
            np.testing.assert_allclose(results[-1], expected.dense, atol=1e-6, equal_nan=False)

    def assert_all_agree(self, rows):
        """A request, a file and the graph."""
        own, features = ScoringRequest.of_rows(self.reader, rows).own, self.encoder.features
        found = self.encoder.as_rows(features.combine(features.encode(own, "{}")), len(rows))
        for part in ("ids", "lengths", "dense"):
            np.testing.assert_equal(getattr(found, part), getattr(self.as_a_file(rows), part))
        cells = cell_encoder(self.reader.schema).encode(own, "{}")
        self.assert_graph_agrees(as_tensors(self.encoded.inputs, cells), rows)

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
    both.assert_graph_agrees({name: value for name, value in feed.items() if value.size}, rows)


@settings(max_examples=60)
@given(st.data())
def test_python_values_encode_as_training_does(both, data):
    """A request parses all the columns of a kind in one call, and a file each by itself."""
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
    both.assert_all_agree(rows)


def test_every_edge_and_its_neighbours_fall_in_the_right_bucket(tmp_path):
    both = Both(tmp_path, {"visits": COLUMNS["visits"]})
    fitted = (*both.encoder.spec.dense, *both.encoder.spec.fields)
    edges = np.float32([edge for one in fitted for edge in one.edges])
    near = np.concatenate([edges, np.nextafter(edges, -np.inf), np.nextafter(edges, np.inf)])
    rows = [{"visits": value} for value in near.tolist()]
    assert len(rows) > 100
    both.assert_all_agree(rows)


def test_a_long_list_is_not_padded_onto_many_rows(tmp_path):
    both = Both(tmp_path, SCHEMAS["one list"])
    rows = [{"tags": ["a"] * (5000 if at == 40 else at % 3)} for at in range(600)]
    features = both.encoder.features.encode(ScoringRequest.of_rows(both.reader, rows).own, "{}")
    parts = [batch["ids/tags"].padded()[0] for _, _, batch in batches(features, len(rows))]
    assert sum(part.size for part in parts) < 50_000 and sum(map(len, parts)) == len(rows)


@pytest.mark.parametrize("decimal", [None, ",", "."])
def test_a_float_is_never_read_as_thousands(decimal, tmp_path):
    data = shop_config(tmp_path, SCHEMAS["one number"], format={"decimal": decimal}).data
    reader = RowReader(Schema.of(data), {})
    rows = [{"price": 1.234}, {"price": "2.5" if decimal == "." else "2,5"}, {"price": np.nan}]
    own = ScoringRequest.of_rows(reader, rows).own
    (of_request,) = cell_encoder(reader.schema).encode(own, "{}").values()
    for read in (reader.parse(own, "{}").columns["price"], of_request):
        np.testing.assert_equal(read, np.float32([1.234, 2.5, np.nan]))


def test_export_names_the_ids_that_the_bare_graph_reads_otherwise(tmp_path):
    schema = Schema.of(shop_config(tmp_path).data)
    usual = {"item": [" 7.0", "NA", None], "seen": ["True|\u00e9", "", "a"], "age": [1.0, 2, 3]}
    assert not list(misread_columns(schema, pa.table(usual)))
    odd = usual | {"item": ["7", "1.2345678E7", None], "seen": ["a|e\u0301", "", "a"]}
    item, seen = misread_columns(schema, pa.table(odd))
    assert "'1.2345678E7' in 'item' as '12345678'" in item and "'seen'" in seen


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
