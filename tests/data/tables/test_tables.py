"""Tables as they come: what is read, and what is refused."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.data.federated import federate
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.data.tables.formats import read_table
from tests.helpers import PATIENTS, write, write_sites

NAMES = ["age", "smokes", "ward", "ill", "hospital"]
KEYS = {"label_column": "ill", "device_column": "hospital"}


def load(source, **keys):
    return fs.load_data(fs.Config(data={"source": str(source), **keys}))


def federated(source, **keys):
    config = fs.Config(data={"source": str(source), "standardise": True, **keys})
    return federate(fs.load_data(config), config.data, np.ones(1), 0, False, {})


def text(frame=PATIENTS, **options):
    return frame.to_csv(index=False, **options)


@pytest.fixture
def clean(tmp_path):
    return load(write(tmp_path / "clean.csv", text()), **KEYS)


@pytest.mark.parametrize(
    ("name", "save", "keys"),
    [
        ("a.tsv", lambda path: write(path, text(sep="\t", na_rep="NA")), {}),
        (
            "a.csv",
            lambda path: write(path, text(sep=";", decimal=",").replace("True", "YES").replace("False", "0")),
            {},
        ),
        ("a.csv", lambda path: write(path, text().replace("lung", " Lung ")), {}),
        ("a.data", lambda path: write(path, "\n" + text(header=False, na_rep="?")), {"columns": NAMES}),
        ("a.data", lambda path: write(path, text()), {"columns": NAMES}),
        ("a.txt", lambda path: write(path, text(header=False, na_rep="?").replace(",", "  ")), {"columns": NAMES}),
        ("a.parquet", lambda path: PATIENTS.sample(frac=1, random_state=0).to_parquet(path), {}),
        ("a.xlsx", lambda path: PATIENTS.to_excel(path, startrow=3, startcol=1), {}),
        ("a.xlsx", lambda path: PATIENTS.to_excel(path, header=False, index=False), {"columns": NAMES}),
    ],
)
def test_every_form_of_a_table_is_the_clean_one(name, save, keys, clean, tmp_path):
    save(tmp_path / name)
    data = load(tmp_path / name, **KEYS, **keys)
    assert data.digest() == clean.digest() and data.tabular.categories == {"ward": ["heart", "lung", "skin"]}


def test_a_folder_of_sites_and_a_data_frame_are_the_clean_table(clean, tmp_path, caplog):
    folder = write_sites(tmp_path / "sites", PATIENTS)
    for stray in (".DS_Store", "~$west.xlsx", "notes.pdf"):
        write(tmp_path / "sites" / stray, "no table")
    assert load(folder, label_column="ill").digest() == clean.digest()
    assert caplog.text.count("is not read") == 1 and "notes.pdf" in caplog.text
    assert find_data(fs.from_frame(PATIENTS, label="ill", device="hospital"), fs.Config()).digest() == clean.digest()


def test_features_are_those_worked_out_by_hand(tmp_path):
    train = "size,colour,zip,label,device\n1,red,10,a,p\n,blue,10.0,b,p\n5,,20,a,q\n3,Red,20,b,q\n"
    test = write(tmp_path / "test.csv", "label,zip,colour,size\na,30,green,\nb,10,blue,7\n")
    data = federated(write(tmp_path / "a.csv", train), test=test, categories=["zip"])
    z = 2 / np.sqrt(8 / 3)  # the sizes have mean 3 and variance 8/3
    # size, no size, blue, red, no colour, zip 10, zip 20
    expected = [[-z, 0, 0, 1, 0, 1, 0], [0, 1, 1, 0, 0, 1, 0], [0, 0, 0, 1, 0, 0, 1], [z, 0, 0, 0, 1, 0, 1]]
    np.testing.assert_allclose(sorted(data.encoding.finish(data.x).tolist()), sorted(expected), atol=1e-6)
    expected = [[2 * z, 0, 1, 0, 0, 1, 0], [0, 1, 0, 0, 0, 0, 0]]
    np.testing.assert_allclose(data.encoding.finish(data.test.x), expected, atol=1e-6)
    assert data.x.shape == (4, 4)  # a column of categories is stored as one code
    assert data.test.y.tolist() == [1, 0] and not data.test_is_held_out


def test_ids_free_text_and_empty_columns_are_left_out_unless_declared(tmp_path):
    frame = PATIENTS.assign(tag=[f"P-{number}" for number in range(len(PATIENTS))], unused=None)
    path = write(tmp_path / "a.csv", text(frame))
    encoding = federated(path, **KEYS).encoding
    assert encoding.tabular.names == ["age", "smokes", "ward"]
    assert "id or free text" in encoding.tabular.left_out["tag"] and "empty" in encoding.tabular.left_out["unused"]
    assert "tag" in federated(path, **KEYS, categories=["tag"]).encoding.tabular.names


def test_a_word_that_many_rows_share_makes_numbers_categories(tmp_path):
    path = write(tmp_path / "a.csv", "doors,label\n" + "2,a\n3,b\n4,a\n5more,b\n" * 5)
    assert load(path).tabular.categories == {"doors": ["2", "3", "4", "5more"]}


@pytest.mark.parametrize(
    ("labels", "positive", "classes", "codes"),
    [("0 1 2.0 3", [2, 3], [0, 1], [0, 0, 1, 1]), ("Ill well Ill well", ["ill"], ["well", "Ill"], [1, 0, 1, 0])],
)
def test_positive_labels_are_the_second_class(labels, positive, classes, codes, tmp_path):
    path = write(tmp_path / "a.csv", "a,label\n" + "".join(f"{at},{one}\n" for at, one in enumerate(labels.split())))
    data = federated(path, positive=positive)
    assert data.encoding.classes == classes and data.y.tolist() == codes


def test_a_frames_labels_keep_their_type_and_its_categories_are_kept():
    frame = pd.DataFrame({"zip": pd.Categorical([10, 20] * 4), "Grade": [1, 2] * 4})
    config = fs.Config(data={"standardise": True})
    data = federate(find_data(fs.from_frame(frame, "Grade"), config), config.data, np.ones(1), 0, False, {})
    assert data.encoding.classes == [1, 2] and data.encoding.tabular.columns[0].categories == ["10", "20"]
    with pytest.raises(fs.InputError, match="no column grades"):
        fs.from_frame(frame, "grades")


ROWS = "".join(f"{number},{number % 3},{'ab'[number % 2]}\n" for number in range(30))


@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ({"p.csv": "a,b,label\n" + ROWS, "q.csv": "a,label\n1,a\n"}, {}, r"q\.csv: no column b, which .*p\.csv has"),
        ({"p.csv": "a,label\n1,a\n", "q.csv": "a,b,label\n" + ROWS}, {}, r"p\.csv: no column b"),
        ({"p.csv": "a,b,label\n" + ROWS, "q.csv": "a,b,label\n1,m,a\n"}, {}, r"q\.csv: the column b holds text"),
        ({"p.csv": "a,b,label\n" + ROWS, "p.tsv": "a,b,label\n" + ROWS}, {}, "already has the table"),
        ({"p.csv": "a,b,label\n" + ROWS + "<5,1,a\n"}, {}, r"line 32: a must be .*'<5'.* data\.categories"),
        ({"p.csv": "a,b,label\n" + ROWS + "inf,1,a\n"}, {}, "line 32: a must be"),
        ({"p.csv": "a,b,label\n" + ROWS + "a,b,label\n" + ROWS}, {}, "line 32"),
        ({"p.csv": "a,b,label\n" + "x,y,z\nv,w,u\na,b,label\n"}, {}, "line 4: repeats the header"),
        ({"p.csv": "label,a,b\na,1,2\nb,1\n"}, {}, "line 3: the row ends before the column b"),
        ({"p.data": ROWS}, {}, r"no column label.* data\.columns"),
        ({"p.data": ROWS}, {"columns": ["a", "label"]}, r"data\.columns names 2 columns"),
        ({"p.data": ROWS}, {"columns": ["a", "b", "c"]}, r"data\.label_column"),
        ({"p.csv": "a,b,label\n" + ROWS}, {"categories": ["c"]}, r"data\.categories: .* no column c"),
        ({"p.csv": "a,b,label\n" + ROWS}, {"positive": ["c"]}, r"data\.positive: .*'a', 'b'"),
        ({"p.csv": "a,b,label\n" + ROWS}, {"class_weights": {"c": 2}}, r"data\.class_weights: no class 'c'"),
        ({"p.csv": "a,b,label\n" + ROWS}, {"text_column": "a"}, r"needs model\.pretrained"),
        ({"p.csv": "a,label\n" + "".join(f"note {n},a\n" for n in range(30))}, {}, r"a is left out.*data\.text_column"),
        ({"p.parquet": "PAR1"}, {}, "cannot be read as Parquet"),
        ({"p.xlsx": "PK"}, {}, "cannot be read as a workbook"),
        ({"train.csv": "", "test.csv": ""}, {}, r"test as data\.test"),
        ({"p.pdf": ""}, {}, "holds neither tables"),
    ],
)
def test_what_cannot_be_understood_is_refused_with_its_place_and_key(files, keys, message, tmp_path):
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(fs.InputError, match=message):
        federated(tmp_path, **keys)


def test_of_a_workbooks_sheets_exactly_one_must_hold_the_table(clean, tmp_path):
    def save(**sheets):
        with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
            for title, frame in sheets.items():
                frame.to_excel(book, sheet_name=title, index=False)
        return load(tmp_path / "a.xlsx", **KEYS)

    assert save(about=pd.DataFrame({"note": ["see over"]}), rows=PATIENTS).digest() == clean.digest()
    with pytest.raises(fs.InputError, match="the sheets may, june each"):
        save(may=PATIENTS, june=PATIENTS)


@pytest.mark.parametrize(
    "names",
    [("x_train", "y_train", "x_test", "y_test"), ("train_images", "train_labels", "test_images", "test_labels")],
)
def test_arrays_as_keras_and_medmnist_name_them(names, tmp_path):
    arrays = (
        np.full((6, 4, 4), 200, np.uint8),
        np.arange(6)[:, None] % 2,
        np.zeros((2, 4, 4), np.uint8),
        np.ones((2, 1), int),
    )
    np.savez(tmp_path / "a.npz", **dict(zip(names, arrays, strict=True)))
    data = federated(tmp_path / "a.npz")
    assert data.y.tolist() == [0, 1] * 3 and data.test.y.tolist() == [1, 1] and data.encoding.images.pixels


@pytest.mark.parametrize("separator", [";", "\t", " "])
def test_decimal_commas_do_not_split_a_file_with_no_header(separator, tmp_path):
    rows = "".join(separator.join([f"{n},5", f"{n % 7},25", str(n % 2)]) + "\n" for n in range(40))
    data = load(write(tmp_path / "a.csv", rows), columns=["a", "b", "label"])
    assert sorted(data.train.x.tolist()) == [[n + 0.5, n % 7 + 0.25] for n in range(40)]


def test_a_cell_that_holds_its_columns_name_makes_no_header(tmp_path):
    rows = "".join(f"{n},{'smoker' if n % 3 else 'no'},{'ill' if n % 2 else 'well'}\n" for n in range(40))
    data = load(write(tmp_path / "a.csv", rows), columns=["age", "smoker", "ill"], label_column="ill")
    assert data.tabular.names == ["age", "smoker"] and sorted(data.train.x[:, 0]) == list(range(40))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([str(n) for n in range(30)] + [">60"] * 70, "line 32: a must be a finite number or empty, but is '>60'"),
        (["987,5", "1.234", "12.500"], "line 3: a must not look as if it had a thousands separator"),
    ],
)
def test_numbers_that_read_two_ways_are_refused(cells, message, tmp_path):
    rows = "".join(f"{cell}\t{n % 2}\n" for n, cell in enumerate(cells))
    with pytest.raises(fs.InputError, match=message):
        load(write(tmp_path / "a.tsv", "a\tlabel\n" + rows))


@pytest.mark.parametrize(
    ("content", "keys", "said"),
    [
        ("a,label\n1,1.1\n2,1.10\n3,2\n", {"task": "classification"}, "line 3: the labels '1.10' and '1.1' look alike"),
        ("a,,label\n1,5,0\n2,6,1\n", {}, "column 2 has no name"),
        ("a,device,label\n1,stent,0\n2,valve,1\n", {}, "its column device has several values"),
    ],
)
def test_what_would_be_merged_or_not_read_is_refused(content, keys, said, tmp_path):
    write(tmp_path / "a.csv", content)
    with pytest.raises(fs.InputError, match=said):
        federated(tmp_path, **keys)


def test_a_data_frame_takes_its_devices_from_the_config():
    data = find_data(fs.from_frame(PATIENTS, "ill"), fs.Config(data=KEYS))
    assert data.device_names() == sorted(set(PATIENTS.hospital)) and "hospital" not in data.tabular.names


def test_an_empty_last_cell_does_not_shift_a_row_that_may_lack_its_label(tmp_path):
    headers = [["label", "age", "bp"], ["age", "bp"]]
    with pytest.raises(fs.InputError, match="may or may not have the column label"):
        read_table(Path(write(tmp_path / "a.csv", "63,145,\n50,120,\n")), headers[1], headers=headers)
    rows = read_table(Path(write(tmp_path / "b.csv", "1,63,\n0,50,120\n")), headers[1], headers=headers)
    assert rows.numbers("age").tolist() == [63, 50]


@pytest.mark.parametrize("space", [" ", "\N{NO-BREAK SPACE}", "\N{NARROW NO-BREAK SPACE}"])
def test_spaces_between_thousands_are_read(space, tmp_path):
    rows = "income;label\n950;0\n38 643,5;1\n-1 200 000;2\n".replace(" ", space)
    assert load(write(tmp_path / "table.csv", rows)).train.x[:, 0].tolist() == [-1200000, 950, 38643.5]
