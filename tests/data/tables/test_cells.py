"""Numbers, codes and categories as people type them, and sites that type them differently."""

import numpy as np
import openpyxl
import pandas as pd
import pytest

import fedjax_ssp as fs
from tests.helpers import prepared, write


def column(tmp_path, cells, beside="1", separator="\t", **keys):
    rows = "".join(separator.join([cell, beside, str(at % 2)]) + "\n" for at, cell in enumerate(cells))
    source = write(tmp_path / "a.csv", separator.join(["a", "b", "label\n"]) + rows)
    data = fs.load_data(fs.Config(data={"source": source, "group_column": "none", **keys}))
    return data.tabular.categories.get("a") or sorted(set(np.nan_to_num(data.train.x[:, 0], nan=-1).tolist()))


@pytest.mark.parametrize(
    ("cells", "beside", "expected"),
    [
        ("12%|7.5%|", "1", [-1, 7.5, 12]),
        ("$123|-$5|$1,200.50|$2,000", "1", [-5, 123, 1200.5, 2000]),
        ("70 kg|81,5 kg", "1", [70, 81.5]),
        ("1.234,5|1.200|950", "70,5", [950, 1200, 1234.5]),
        ("1,200|950", "70,5", [1.2, 950]),
        ("1.200|950", "70.5", [1.2, 950]),
        ("1'200|950", "1", [950, 1200]),
        ("18_25|26_40", "1", ["18_25", "26_40"]),
        ("0389|389|420.0", "1", ["0389", "389", "420"]),
        ("2a|2b|3", "1", ["2a", "2b", "3"]),
        ("AA|Aa|aa", "1", ["AA", "Aa", "aa"]),
        ("Male|male|MALE|Female", "1", ["female", "male"]),
        ("M|" * 20 + "m|F", "1", ["f", "m"]),
        ("AA|" * 40 + "Aa", "1", ["AA", "Aa"]),
        ("CO|Co", "1", ["CO", "Co"]),
        ("0|99999|99999|41310", "1", [0, 41310, 99999]),
        ("0|0|5000|5000", "1", [0, 5000]),
    ],
)
def test_cells_as_typed(cells, beside, expected, tmp_path):
    assert column(tmp_path, cells.split("|"), beside) == expected


@pytest.mark.parametrize(
    ("cells", "beside", "message"),
    [
        ("950|1.200", "70,5", "line 3: a must not look as if it had a thousands separator"),
        ("950|1,200", "70.5", "line 3: a must not look"),
        ("|".join(f"{60 + at} kg" for at in range(30)) + "|150 lb", "1", "line 32: a must have one unit"),
        ("3|99999999|70|99999999", "1", r"line 3: .*\n.*data\.missing = \{ a = \[99999999\] \}"),
        ("3|-9999998|70|9999999", "1", r"line 3: .*\n.*data\.missing = \{ a = \[-9999998, 9999999\] \}"),
        ("|".join(map(str, range(200))) + "|07", "1", "line 202: a must have no leading zero"),
    ],
    ids=range(6),
)
def test_what_reads_two_ways_is_refused(cells, beside, message, tmp_path):
    with pytest.raises(fs.InputError, match=message):
        column(tmp_path, cells.split("|"), beside)


def test_missing_codes_are_gaps_or_else_real(tmp_path):
    cells = ["3", "99999999", "70", "99999999"]
    assert column(tmp_path, [*cells, "unknown"], missing=[99999999, "Unknown"]) == [-1, 3, 70]
    assert column(tmp_path, cells, missing=[]) == [3, 70, 99999999]


def test_a_merged_cell_fills_its_rows(tmp_path):
    book = openpyxl.Workbook()
    for row in [("Our wards",), ("ward", "age", "label"), *((("icu", "day")[at // 3], at, at % 2) for at in range(6))]:
        book.active.append(row)
    for cells in ("A1:C1", "A3:A5", "A6:A8"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "a.xlsx")
    data = fs.load_data(fs.Config(data={"source": str(tmp_path / "a.xlsx")}))
    assert sorted(data.train.x[:, ::-1].tolist()) == [[0, 1], [1, 1], [2, 1], [3, 0], [4, 0], [5, 0]]


def site(seed, rows=60):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"glucose": rng.normal(110, 20, rows).round(1), "ward": rng.choice([*"abc"], rows)})
    return frame.assign(label=np.arange(rows) % 2)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("glucose", lambda rows: rows.glucose / 18),
        ("glucose", lambda rows: rows.glucose * 1000),
        ("glucose", lambda rows: rows.glucose / 18 * (rows.index % 4 == 0)),
        ("label", lambda rows: rows.label + 1),
    ],
)
def test_a_site_in_another_unit_or_code_is_refused_until_accepted(name, change, tmp_path):
    sites = {"east": site(0), "north": site(1).assign(**{name: change}), "west": site(2)}
    with pytest.raises(fs.InputError, match=rf"^[^\n]*'north'.* {name} .*data\.accept_differences\.$"):
        prepared(tmp_path, sites)
    assert len(prepared(tmp_path, sites, accept_differences=[name]).sizes) == 3


@pytest.mark.parametrize("change", [{"glucose": 0}, {"glucose": 5}, {"ward": "z"}, {"label": 1}])
def test_constants_other_categories_and_missing_classes_pass(change, tmp_path):
    assert len(prepared(tmp_path, {"east": site(0), "north": site(1).assign(**change), "west": site(2)}).sizes) == 3


def test_a_folders_file_that_cannot_be_read_is_not_left_out(tmp_path):
    write(tmp_path / "south.xls", "")
    with pytest.raises(fs.InputError, match=r"south\.xls: cannot be read"):
        prepared(tmp_path, {"east": site(0)})
