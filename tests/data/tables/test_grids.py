"""The quick reader of regular CSV files agrees with the careful one."""

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import fedjax_ssp as fs
from fedjax_ssp.data.tables.formats import delimited, grid
from fedjax_ssp.data.tables.formats.table import TEXT, Table, Wanted
from fedjax_ssp.data.tables.numbers import sampled
from fedjax_ssp.errors import InputError

CELLS = st.sampled_from(
    ["1", "007", "", "NA", "é", "a b", "a ", '"a"', '" a"', '"a""b"', '"a"b', '5"', '""'] * 4 + ['"a', " a", '"a,b"']
)


def reading(path):
    try:
        return delimited.read_delimited(path, Wanted(["a"], {})).cells.to_dict("split")
    except InputError as error:
        return str(error)


def test_both_readers_give_the_same_cells_or_the_same_message(tmp_path, monkeypatch):
    path, read_grid, grids = tmp_path / "table.csv", delimited.read_grid, []

    @settings(max_examples=120)
    @example([("1", "1"), ('5"', '"a')], "", "\n", "", "utf-8")
    @example([("1", '"a'), ("1", '5"'), ("1", "1")], "", "\n", "\n", "utf-8")
    @given(
        st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
        st.sampled_from(["", "Ward 3\n\n", '"Ward 3\n']),
        st.sampled_from(["\n", "\r\n", "\r"]),
        st.sampled_from(["\n", ""]),
        st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    )
    def check(rows, title, newline, end, encoding):
        path.write_text(title + "a,b\n" + "\n".join(map(",".join, rows)) + end, encoding, newline=newline)
        monkeypatch.setattr(delimited, "read_grid", lambda *given: grids.append(read_grid(*given)) or grids[-1])
        quick = reading(path)
        monkeypatch.setattr(delimited, "read_grid", lambda *given: None)
        assert quick == reading(path)

    check()
    assert sum(cells is not None for cells in grids) > 30


@settings(max_examples=300)
@given(st.lists(st.text("aé0", max_size=11), min_size=1, max_size=8), st.integers(0, 8))
@example(["a12345678", "b12345678", "12345678"], 1)
@example(["", "x", ""], 2)
def test_repeats_are_found_wherever_a_cell_lies(cells, cut):
    whole = pa.array(["before", *cells], pa.large_string())[1:]
    column = pd.array(pa.chunked_array([whole[:cut], whole[cut:]]), TEXT)
    assert Table("rows", pd.DataFrame({"id": column})).has_repeats("id") == (len(set(cells)) < len(cells))


@pytest.mark.parametrize("odd", ['"a', 'a"', '"a\nb"', "\ufeffa", "", "007", "x"])
@pytest.mark.parametrize("row", range(1, 7))
def test_an_odd_cell_is_read_alike_wherever_a_block_ends(tmp_path, monkeypatch, odd, row):
    def read(path):
        try:
            table = delimited.read_delimited(path, Wanted(["a"], {}, may_be_numbers=lambda name: True))
        except InputError as error:
            return str(error)
        return [(line, table.cell(at, "a"), table.cell(at, "b")) for at, line in enumerate(table.cells.index)]

    for place in range(2):
        rows = [[str(number), str(10 + number)] for number in range(7)]
        rows[row][place] = odd
        (path := tmp_path / "table.csv").write_text("a,b\n" + "\n".join(map(",".join, rows)), "utf-8")
        with monkeypatch.context() as patch:
            patch.setattr(grid, "_BLOCK_BYTES", 8)
            patch.setattr(grid, "_BYTES_A_COLUMN", 0)
            patch.setattr(grid, "_numeric_at_the_top", lambda body, separator, columns, candidates: candidates)
            in_blocks = read(path)
            patch.setattr(delimited, "read_grid", lambda *given: None)
            assert in_blocks == read(path)


@pytest.mark.parametrize(("row", "unlabelled"), [("nan,nan,", 1), ("NA,NA,", 1), (",,", 0)])
def test_only_a_row_of_empty_cells_is_blank(tmp_path, row, unlabelled):
    lines = [f"{at},{at % 7},{'ab'[at % 2]}" for at in range(40)]
    (path := tmp_path / "rows.csv").write_text("\n".join(["u,v,label", *lines[:20], row, *lines[20:]]))
    data = fs.load_data(fs.Config(data={"source": str(path)}))
    assert (len(data.train.y), data.unlabelled) == (40, unlabelled)


def test_a_columns_sample_does_not_depend_on_its_chunks():
    whole = pa.array(range(1000))
    assert sampled(pa.chunked_array([whole[:3], whole[3:501], whole[501:]])).to_pylist() == [*range(0, 1000, 5)]
