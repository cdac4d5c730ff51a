from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils import murmurhash3_32

from xcrossnet_rec.columns import cells
from xcrossnet_rec.columns.cells import BadCells
from xcrossnet_rec.columns.times import parse_times
from xcrossnet_rec.columns.values import column_of
from xcrossnet_rec.config.format import FormatConfig
from xcrossnet_rec.hashing import murmur3, permute, text_keys

FORMAT = FormatConfig()
MOMENT = datetime(2024, 3, 17, 14, 5, tzinfo=UTC)


def categories(column):
    tokens = cells.parse_categories(column, FORMAT)
    return tokens.values.take(tokens.codes).to_pylist()


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["7", "-3", "0", ""]),
        pa.array([" 7.0 ", "-3.00", "-0.0", "NaN"]),
        pa.array(["7,0", "-3,0", "0,0", None], pa.large_string()),
        pa.array(["7", "-3", "0", None], pa.string_view()),
        pa.array([7, -3, 0, None]),
        pa.array([7.0, -3.0, -0.0, np.nan]),
        pa.array([7.0, -3.0, 0.0, None], pa.float32()),
        pa.array([Decimal("7.00"), Decimal(-3), Decimal(0), None]),
        pa.array([b"7", b"-3", b"0", None]),
        pa.array(["7", "-3", "0", None]).dictionary_encode(),
        pa.chunked_array([["7"], ["-3", "0", "null"]]),
    ],
)
def test_a_category_is_the_same_in_any_type(column):
    assert categories(column) == ["7", "-3", "0", ""]


def test_codes_stay_as_typed():
    typed = ["007", "12e45678", "1e5", "007.0", "7.50", "1,000", "+7", "10000169349117863715", "É"]
    assert categories(pa.array(typed)) == typed
    assert categories(pa.array([1e16, 0.5])) == ["10000000000000000", "0.5"]
    assert categories(pa.array([True, False])) == categories(pa.array(["True", "FALSE"]))


@pytest.mark.parametrize(
    ("text", "decimal", "number"),
    [
        ("1.5", None, 1.5),
        ("1,5", None, 1.5),
        ("0,125", None, 0.125),
        ("1.125", None, 1.125),
        ("1,234.5", None, 1234.5),
        ("1.234,5", None, 1234.5),
        ("1,234,567", None, 1234567),
        ("1.234.567", None, 1234567),
        ("1 234,5", None, 1234.5),
        ("+2e3", None, 2000),
        ("\u22124", None, -4),
        (".5", None, 0.5),
        ("5.", None, 5),
        ("True", None, 1),
        ("1,234", ".", 1234),
        ("1,125", ",", 1.125),
        ("1.234", ",", 1234),
        ("1e999", None, np.finfo(np.float32).max),
        ("-Infinity", None, np.finfo(np.float32).min),
    ],
)
def test_spellings_of_numbers(text, decimal, number):
    parsed = cells.parse_numbers(pa.array([text, "", "NA"]), FormatConfig(decimal=decimal))
    np.testing.assert_equal(parsed, [number, np.nan, np.nan])


@pytest.mark.parametrize(
    "texts", [["1,234"], ["1.234", "2,5"], ["0x10"], ["12 apples"], ["1,2,3"], ["12 3456"]]
)
def test_unclear_numbers_are_refused(texts):
    with pytest.raises(BadCells) as caught:
        cells.parse_numbers(pa.array(["1", *texts]), FORMAT)
    assert np.flatnonzero(caught.value.rows).tolist() == [1]


def test_a_numeric_missing_marker_holds_for_typed_columns_too():
    format = FormatConfig(missing=["-999"])
    for column in (pa.array([-999, 1]), pa.array(["-999", "1"]), pa.array(["-999.00", "1.0"])):
        np.testing.assert_equal(cells.parse_numbers(column, format), [np.nan, 1])
        assert cells.parse_categories(column, format).missing.tolist() == [True, False]


@pytest.mark.parametrize(
    "column",
    [
        ["1", "0"],
        ["+1", "-1"],
        ["1.0", "0.0"],
        ["TRUE", "false"],
        [" Yes", "No."],
        [1, -1],
        [1.0, 0.0],
        [True, False],
    ],
)
def test_spellings_of_labels(column):
    assert cells.parse_labels(pa.array(column), FORMAT, (), ())[0].tolist() == [1, 0]


def test_declared_labels():
    column = pa.array([">50K.", "<=50K", ">50k", "other"])
    assert cells.parse_labels(column, FORMAT, [">50K"], ())[0].tolist() == [1, 0, 1, 0]
    with pytest.raises(BadCells) as caught:
        cells.parse_labels(column, FORMAT, [">50K"], ["<=50K"])
    assert caught.value.rows.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    "column",
    [
        ["a b|7|c", "", "7"],
        [" a b | 7.0 ||c", None, "7.0"],
        ["['a b', '7', 'c']", "[]", "[7]"],
        ['["a b","7","c"]', "[ ]", "[7.0]"],
        ["['a b' '7' 'c']", "[]", "[7.]"],
        ['["a b", 7, "c"]', "[null]", "[7]"],
        [["a b", "7", None, "c"], None, ["7"]],
    ],
)
def test_spellings_of_lists(column):
    tokens = cells.parse_lists(pa.array(column), FORMAT, "|", 2)
    assert tokens.values.take(tokens.codes).to_pylist() == ["a b", "7", "7"]
    assert tokens.lengths.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    "column",
    [
        ["a|b||c", "", "7"],
        ["['a', 'b', None, 'c']", "[ ]", "[7]"],
        [["a", "b", None, "c"], [], [7.0]],
        ["a|b|NA|c", None, np.array([7])],
    ],
)
def test_a_list_can_keep_its_end_and_its_gaps(column):
    tokens = cells.parse_lists(column_of(column), FORMAT, "|", 3, keep_last=True, keep_missing=True)
    assert tokens.values.take(tokens.codes).to_pylist() == ["b", "", "c", "7"]
    assert tokens.lengths.tolist() == [3, 0, 1]


def test_python_values_are_spelled_as_in_a_file():
    values = [2.50, np.float32(0.1), 7.0, np.int8(7), 10**30, True, Decimal("1E+3"), np.nan, "a"]
    assert categories(column_of(values)) == [
        *("2.5", "0.1", "7", "7", str(10**30), "true", "1000", "", "a")
    ]
    numbers = column_of([1.234, "1.234", Decimal("1.234")], numbers=True)
    assert cells.parse_numbers(numbers, FormatConfig(decimal=",")) == pytest.approx(
        [1.234, 1234, 1.234]
    )


@pytest.mark.parametrize("cell", [{"a": 1}, [[1]], "\ud800", object(), ["a", {}]])
def test_a_value_that_is_no_cell_is_refused(cell):
    with pytest.raises(BadCells) as caught:
        column_of([["a", "b"], None, cell, "c"])
    assert caught.value.rows.argmax() == 2


@pytest.mark.parametrize(
    ("cell", "pattern"),
    [
        ("2024-03-17 14:05:00", None),
        ("2024-03-17T14:05:00.250Z", None),
        ("2024-03-17T16:05:00+02:00", None),
        ("2024/3/17 14:05", None),
        ("17.03.2024 14:05", None),
        ("17/03/2024 14:05", None),
        ("3/17/2024 2:05 PM", None),
        ("3/17/24 14:05", None),
        ("17-Mar-24 14:05", None),
        ("March 17th, 2024 14:05", None),
        ("Sun, 17 Mar 2024 14:05:00 GMT", None),
        ("17/Mar/2024:14:05:00 +0000", None),
        ("20240317140500", None),
        ("20240317T140500Z", None),
        (20240317140500123, None),
        (1710684300, None),
        ("1710684300.0", None),
        (1710684300123, None),
        ("1710684300123456789", "epoch"),
        ("2403171405", "%y%m%d%H%M"),
        ("2024-03-17 14:05", "%d/%m/%Y %H:%M"),
        (MOMENT.replace(tzinfo=None), None),
        (MOMENT.astimezone(timezone(timedelta(hours=-5))), None),
    ],
)
def test_spellings_of_times(cell, pattern):
    parsed = parse_times(pa.array([cell, None]), FORMAT, pattern)
    np.testing.assert_equal(parsed, [MOMENT.timestamp(), np.nan])


def test_dates_and_hours():
    midnight = datetime(2024, 2, 1, tzinfo=UTC).timestamp()
    for cell, pattern in (
        (date(2024, 2, 1), None),
        ("20240201", None),
        ("01/02/2024", "%d/%m/%Y"),
        ("02/01/2024", "%m/%d/%Y"),
        (24020100, "%y%m%d%H"),
    ):
        assert parse_times(pa.array([cell]), FORMAT, pattern) == [midnight]


@pytest.mark.parametrize("text", ["01/02/2024", "2024-02-30", "14102100", "24-03-17", "soon"])
def test_unclear_times_are_refused(text):
    with pytest.raises(BadCells):
        parse_times(pa.array([text]), FORMAT, None)


@given(st.lists(st.text(max_size=20), min_size=1))
def test_hashes(texts):
    array = pa.array(["sliced off", *texts])[1:]
    assert murmur3(array).tolist() == [murmurhash3_32(text, positive=True) for text in texts]
    keys = text_keys(array).tolist()
    assert keys == [text_keys(pa.array([text]))[0] for text in texts]
    assert len(set(keys)) == len(set(texts))


@given(st.integers(1, 3000), st.integers(0, 2**70))
def test_permute_is_a_permutation(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))
