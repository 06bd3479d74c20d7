"""Files that would train, on the wrong thing."""

import json

import pytest

import fedjax_ssp as fs
from tests.helpers import experiment, write

ROWS = [f"{at},{'xy'[at % 2]}\n" for at in range(40)]


def prepared(tmp_path, text, name="a.csv", **keys):
    keys = {"data.source": write(tmp_path / name, text), "data.devices": 2} | keys
    return experiment(keys, data=None).federation.data


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,label\n" + "".join([*ROWS[:5], '5,"x\n', *ROWS[6:20], '20,x"\n', *ROWS[21:]]), "line 7: a quote opens"),
        ("a,label\n" + "".join([*ROWS[:5], '"5,x\n', '6",y\n', *ROWS[7:]]), "line 7: a quote opens"),
        ("a,label\n" + "".join([*ROWS[:5], '5,"x\n', *ROWS[6:]]), "line 7: a quote is never closed"),
        ("a,label\n" + "".join([*ROWS[:5], "5\0009,x\n"]), "line 7: holds a NUL"),
        ("a,label\n" + "".join([*ROWS[:5], "5,x,,7\n"]), "line 7: more cells"),
        ("a,label\n5,x,,7\n" + "".join(ROWS), "line 2: more cells"),
        ('a,label\n1,"two\nlines"\n2,x\n?!,x\n', "line 5: a must be a finite number"),
        ("a,label\n1,0\n2,1\n3\n4,0\n", "line 4: the row ends before the column label"),
        ("a,label\n" + "".join(ROWS) + f"1,{'z' * 100_000}\n", "line 42: label may have 1,000 characters"),
    ],
    ids=range(9),
)
def test_every_line_is_a_row_or_is_named(text, message, tmp_path):
    with pytest.raises(fs.InputError, match=message):
        prepared(tmp_path, text)


def test_text_that_really_spans_lines_loads(tmp_path):
    text = 'note,a,label\n"Dear sir,\nwell, well, well\n\nyours",7,x\n' + "".join(f"hello,{row}" for row in ROWS)
    assert prepared(tmp_path, text, **{"data.ignore_columns": ["note"]}).examples == 41


def test_equal_numbers_are_one_class(tmp_path):
    data = prepared(tmp_path, "a,label\n" + "".join(f"{at},{['0', '1', '0.0', '+1.00'][at % 4]}\n" for at in range(40)))
    assert data.encoding.classes == ["0", "1"] and data.y.sum() == 20
    spelt = fs.from_arrays(range(8), ["1", "1.0", "no", "2"] * 2)
    assert experiment({"data.devices": 2}, spelt).federation.data.encoding.classes == ["1", "2", "no"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"user_data": {"a": {"x": ["1.jpg", "2.jpg"], "y": [0, 1]}}}), "names of image files"),
        ('{"user_data": {"a": {"x": [1], "y": [0]}, "a": {"x": [2], "y": [1]}}}', "'a' appears twice"),
        (json.dumps({"user_data": {"a": {"x": [1, 2], "y": ["z" * 100_000, "b"]}}}), "more than 1,000 characters"),
    ],
    ids=range(3),
)
def test_a_leaf_file_that_would_be_misread_is_refused(text, message, tmp_path):
    with pytest.raises(fs.InputError, match=message):
        prepared(tmp_path, text, "a.json")
