"""The CSV reader finds the same cells, on the same lines, as Python's `csv` module."""

import csv
import io

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fedjax_ssp as fs
from fedjax_ssp.data.tables.formats import delimited, read_table
from fedjax_ssp.data.tables.formats.table import Table
from fedjax_ssp.data.tables.formats.text_arrays import TEXT, sampled
from fedjax_ssp.errors import InputError

CELLS = st.sampled_from(
    ["1", "007", "", "NA", "é", "a b", "a ", '"a"', '" a"', '"a""b"', '"a"b', '5"', '""'] * 2
    + ['"a', " a", '"a,b"', ' "a,b"', '"a, ""b"""', '"a\nb"', '"a\n\n1\n"', '"a "', '"a, "', '  "a  "']
)
ROWS = st.lists(st.lists(CELLS, min_size=2, max_size=2) | st.lists(CELLS, max_size=3), min_size=1, max_size=5)


def by_us(path):
    try:
        cells = read_table(path, ["a"]).cells
    except InputError as error:
        return str(error)
    return dict(zip(cells.index, cells.to_numpy().tolist(), strict=True))


def by_python(body, first_line):
    """Return the cells of each row that is not blank, by its line, or else what the refusal must say."""
    reader = csv.reader(io.StringIO(body + "\nEND"), skipinitialspace=True)
    rows, line = {}, first_line
    for row in reader:
        rows[line] = [cell.lstrip(" ") for cell in row]
        line = first_line + reader.line_num
    if rows.popitem()[1] != ["END"]:
        return "a quote is never closed"
    if any(len(row) > 3 or "".join(row[2:]).strip() for row in rows.values()):
        return "more cells than the header"
    return {line: [*row, ""][:2] for line, row in rows.items() if "".join(row).strip()} or "no rows below the header"


def assert_same(ours, expected):
    if isinstance(expected, str):
        assert isinstance(ours, str) and (expected in ours or "swallows the rows below" in ours)
    elif isinstance(ours, str):
        assert "swallows the rows below" in ours
        assert any("\n" in cell for row in expected.values() for cell in row)
    else:
        assert ours == expected


def test_the_cells_and_their_lines_are_those_of_pythons_reader(tmp_path):
    path, outcomes = tmp_path / "table.csv", []

    @settings(max_examples=150)
    @example([["1", "1"], ['5"', '"a']], "", "\n", "", "utf-8")
    @example([["1", '"a'], ["1", '5"'], ["1", "1"]], "", "\n", "\n", "utf-8")
    @example([["1"], ['"a\n\n1\n"', "1"], ["1"], [], ["1", "1", ""]], "", "\n", "\n", "utf-8")
    @example([["1", "1", ""], ["1", "1", "a"]], "", "\n", "\n", "utf-8")
    @example([["1", "1", ""], ["1", "1", ""], ["1"]], "", "\n", "\n", "utf-8")
    @given(
        ROWS,
        st.sampled_from(["", "Ward 3\n\n", '"Ward 3\n']),
        st.sampled_from(["\n", "\r\n", "\r"]),
        st.sampled_from(["\n", ""]),
        st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    )
    def check(rows, title, newline, end, encoding):
        body = "\n".join(map(",".join, rows))
        path.write_text(title + "a,b\n" + body + end, encoding, newline=newline)
        outcomes.append(by_us(path))
        assert_same(outcomes[-1], by_python(body, title.count("\n") + 2))

    check()
    assert sum(isinstance(outcome, dict) for outcome in outcomes) > 30


@pytest.mark.parametrize("odd", ['"a', 'a"', '"a\nb"', "\ufeffa", "", "007", "x", "1,", "\n"])
@pytest.mark.parametrize("row", range(1, 7))
def test_an_odd_cell_is_read_alike_wherever_a_block_ends(tmp_path, monkeypatch, odd, row):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 13)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES_PER_COLUMN", 0)
    for place in range(2):
        rows = [[str(number), str(10 + number)] for number in range(7)]
        rows[row][place] = odd
        body = "\n".join(map(",".join, rows))
        (path := tmp_path / "table.csv").write_text("a,b\n" + body, "utf-8")
        assert_same(by_us(path), by_python(body, 2))


@pytest.mark.parametrize("cell", ['"a "', '"a   "', ' "a,b"', '     "a,b"', '"a, "', '" "'])
@pytest.mark.parametrize("scanned", [1, 2, 3, 7, 100])
def test_spaces_before_a_quote_are_read_alike_wherever_a_scan_ends(tmp_path, monkeypatch, cell, scanned):
    monkeypatch.setattr(delimited, "_SCAN_BYTES", scanned)
    for body in (f"1,2\n3,{cell}", f"1,2\n{cell},4", f"{cell},2"):
        (path := tmp_path / "table.csv").write_text("a,b\n" + body)
        assert by_us(path) == by_python(body, 2)


def test_a_row_that_is_longer_than_the_parser_takes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 16)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES_PER_COLUMN", 0)
    (path := tmp_path / "table.csv").write_text(f"a,b\n1,2\n3,{'x' * 100}\n5,6\n")
    assert "a row is longer than the limit" in by_us(path)


def test_runs_of_spaces_and_tabs_are_one_separator(tmp_path):
    (path := tmp_path / "table.data").write_text('  1   "a  b"  \n\n2\tc\n3 \n')
    table = read_table(path, ["a"], headers=[["a", "b"]])
    assert table.cells.to_dict("index") == {1: {"a": "1", "b": "a  b"}, 3: {"a": "2", "b": "c"}, 4: {"a": "3", "b": ""}}
    assert table.cut_short == {"b": 4}


@pytest.mark.parametrize(
    ("text", "lines"), [("a,b\n1,2\n\n,\n3,4\n,\n\n", [2, 4, 5, 6]), ('a\n1\n\n2\n""\n\n', [2, 3, 4, 5])]
)
def test_rows_that_are_due_a_prediction_may_be_empty(text, lines, tmp_path):
    (path := tmp_path / "table.csv").write_text(text)
    assert read_table(path, ["a"], keeps_empty_rows=True).cells.index.tolist() == lines


@pytest.mark.parametrize("cell", ["202001{:02}.0", "202001{:02}1230", "16000000{:02}123"])
def test_dates_that_are_written_as_numbers_are_no_feature(cell, tmp_path):
    rows = "".join(f"{cell.format(day)},{day},{day % 2}\n" for day in range(1, 29))
    (path := tmp_path / "rows.csv").write_text("start_time,dose,label\n" + rows)
    assert fs.load_data(fs.Config(data={"source": str(path)})).tabular.left_out == {
        "start_time": "it holds dates or times"
    }


@settings(max_examples=300)
@given(st.lists(st.text("aé0", max_size=11), min_size=1, max_size=8), st.integers(0, 8))
@example(["a12345678", "b12345678", "12345678"], 1)
@example(["", "x", ""], 2)
def test_repeats_are_found_wherever_a_cell_lies(cells, cut):
    whole = pa.array(["before", *cells], pa.large_string())[1:]
    column = pd.array(pa.chunked_array([whole[:cut], whole[cut:]]), TEXT)
    assert Table("rows", pd.DataFrame({"id": column})).has_repeats("id") == (len(set(cells)) < len(cells))


@pytest.mark.parametrize(("row", "unlabelled"), [("nan,nan,", 1), ("NA,NA,", 1), (",,", 0)])
def test_only_a_row_of_empty_cells_is_blank(tmp_path, row, unlabelled):
    lines = [f"{at},{at % 7},{'ab'[at % 2]}" for at in range(40)]
    (path := tmp_path / "rows.csv").write_text("\n".join(["u,v,label", *lines[:20], row, *lines[20:]]))
    data = fs.load_data(fs.Config(data={"source": str(path)}))
    assert (len(data.train.y), data.unlabelled) == (40, unlabelled)


def test_a_columns_sample_does_not_depend_on_its_chunks():
    whole = pa.array(range(1000))
    assert sampled(pa.chunked_array([whole[:3], whole[3:501], whole[501:]])).to_pylist() == [*range(0, 1000, 5)]
