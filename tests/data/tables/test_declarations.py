"""What a table's file or the config declares: value labels, the order of levels, the event, and missing codes."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli.arguments import parse
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.federated import find_encoding
from fedjax_ssp.data.rules import Rules
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.examples import rows_to_predict
from fedjax_ssp.data.tables.formats import read_table
from fedjax_ssp.data.tables.schema.column import Column
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.report.columns import column_rows

SMOKING = {1: "Never", 2: "Former", 3: "Current", 9: "Refused"}
ROWS = 60
CYCLE = np.arange(ROWS)
FORMAT_3 = Encoding(None, (1,), (), rules=Rules(obeys_declarations=False))


def saved(folder, columns, labels=None, name="rows.sav"):
    """Write a table whose column `at` numbers its rows."""
    frame = pd.DataFrame({"label": CYCLE % 2, "at": 100 + CYCLE} | columns)
    path = folder / name
    if labels is None:
        frame.to_csv(path, index=False)
    else:
        write = pyreadstat.write_sav if path.suffix == ".sav" else pyreadstat.write_dta
        write(frame, path, variable_value_labels=labels)
    return path


def load(path, earlier=None, consent=None, **keys):
    return find_data(None, fs.Config(data={"source": str(path)} | keys), earlier, consent)


def column(data, name):
    """Return a column in the file's order, with None for a missing value."""
    values = data.train.x[np.argsort(data.train.x[:, data.tabular.names.index("at")]), data.tabular.names.index(name)]
    if name in data.tabular.categories:
        return [None if np.isnan(value) else data.tabular.categories[name][int(value)] for value in values]
    return [None if np.isnan(value) else value for value in values]


def encoding_of(path, **keys):
    return find_encoding(load(path, **keys), fs.Config(data=keys).data, False)


@pytest.mark.parametrize("name", ["rows.sav", "rows.dta"])
def test_a_partly_labelled_column_stays_numeric_and_a_wholly_labelled_one_is_in_the_order_of_its_codes(name, tmp_path):
    columns = {"packs": CYCLE % 5, "smoking": 1 + CYCLE % 3}
    data = load(saved(tmp_path, columns, {"packs": {0: "None", 4: "Most"}, "smoking": SMOKING}, name))
    assert column(data, "packs") == list(CYCLE % 5)
    assert column(data, "smoking") == ["never", "former", "current"] * 20
    assert data.tabular.levels == {"smoking": ["never", "former", "current", "refused"]}


@pytest.mark.parametrize("missing", [[9], ["refused"], {"smoking": [9.0]}, {"Smoking": "Refused"}])
def test_a_missing_code_is_named_by_its_code_or_its_label(missing, tmp_path):
    path = saved(tmp_path, {"smoking": np.resize([1, 2, 9], ROWS)}, {"smoking": SMOKING})
    data = load(path, missing=missing)
    assert column(data, "smoking") == ["never", "former", None] * 20
    assert data.tabular.levels == {"smoking": ["never", "former", "current"]}


@pytest.mark.parametrize("levels", [[3, 1, 2], ["current", "NEVER", 2]])
def test_listed_levels_win_over_the_files_and_are_named_by_code_or_label(levels, tmp_path):
    path = saved(tmp_path, {"smoking": 1 + CYCLE % 3}, {"smoking": SMOKING})
    assert load(path, levels={"smoking": levels}).tabular.levels == {"smoking": ["current", "never", "former"]}
    with pytest.raises(fs.InputError, match=r"row 2: smoking must be one of its levels .* but is 'Former'"):
        load(path, levels={"smoking": levels[:2]})


def test_labels_that_look_missing_or_alike_keep_their_values_apart(tmp_path):
    data = load(saved(tmp_path, {"x": CYCLE % 4}, {"x": {0: "N/A", 1: "Some", 2: "some", 3: "None"}}))
    assert column(data, "x")[:4] == ["n/a (0)", "some (1)", "some (2)", "none"]


def test_a_quantitys_code_for_unknown_is_refused_until_it_is_settled(tmp_path):
    path = saved(tmp_path, {"age": np.where(CYCLE == 7, 99, 30 + CYCLE)}, {"age": {99: "Unknown"}})
    with pytest.raises(fs.InputError, match="row 8: age has the code 99, whose label is 'Unknown'"):
        load(path)
    assert column(load(path, missing={"age": [99]}), "age")[7] is None
    assert column(load(path, missing={"age": []}), "age")[7] == 99


def test_a_code_is_found_in_a_stata_float(tmp_path):
    frame = pd.DataFrame({"at": CYCLE, "bmi": np.resize([22.1, 99.9], ROWS).astype("f4"), "label": CYCLE % 2})
    frame.to_stata(tmp_path / "rows.dta", write_index=False)
    assert column(load(tmp_path / "rows.dta", missing=[99.9]), "bmi") == [22.1, None] * 30


@pytest.mark.parametrize(
    ("keys", "positive"),
    [
        ({}, "Dead"),
        ({"positive": ["alive"]}, "Alive"),
        ({"positive": [0]}, "0"),
        ({"levels": {"label": [1, 0]}}, "Alive"),
    ],
)
def test_the_positive_class_follows_the_code_and_not_the_rarer_label(keys, positive, tmp_path):
    path = saved(tmp_path, {"label": 1 * (CYCLE > 10)}, {"label": {0: "Alive", 1: "Dead"}})
    assert encoding_of(path, **keys).classes[1] == positive


def test_an_outcome_whose_words_contradict_its_codes_is_refused(tmp_path):
    path = saved(tmp_path, {"label": 1 + CYCLE % 2}, {"label": {1: "Yes", 2: "No"}})
    with pytest.raises(fs.InputError, match=r'data.positive = \["Yes"\]'):
        load(path)
    assert encoding_of(path, positive=["Yes"]).classes == ["No", "Yes"]


def test_a_labelled_event_and_a_labelled_target_are_read_by_their_codes(tmp_path):
    path = saved(tmp_path, {"days": 1 + CYCLE}, {"label": {0: "Alive", 1: "Dead"}})
    assert sorted(load(path, time_column="days").train.y) == sorted(np.where(CYCLE % 2, 1 + CYCLE, -1 - CYCLE))
    assert load(path, task="regression").train.y.sum() == 30


def test_a_model_reads_codes_and_labels_alike_and_an_older_one_as_it_did(tmp_path):
    columns = {"smoking": 1 + CYCLE % 2, "packs": CYCLE % 2}
    labelled = saved(tmp_path, columns, {"smoking": SMOKING, "packs": {0: "None"}})
    table = [Column("smoking", ["former", "never"]), Column("packs")]
    encoding = encoding_of(labelled).with_fields(table=table)
    words = saved(tmp_path, columns | {"smoking": ["never", "Former"] * 30}, name="words.csv")
    for path in (labelled, saved(tmp_path, columns, name="codes.csv"), words):
        assert rows_to_predict(read_table(path, []), encoding)[:2].tolist() == [[1, 0], [0, 1]]
    on_codes = encoding.with_fields(table=[Column("smoking", ["1", "2"])], value_labels={})
    assert rows_to_predict(read_table(labelled, []), on_codes)[:2].tolist() == [[0], [1]]
    older = rows_to_predict(read_table(labelled, []), FORMAT_3.with_fields(table=table))
    np.testing.assert_array_equal(older[:2], [[1, np.nan], [0, 1]])
    assert column(load(labelled, FORMAT_3), "packs")[:2] == [None, 1]


def test_a_sites_policy_recodes_by_code_or_label(tmp_path):
    path = saved(tmp_path, {"smoking": 1 + CYCLE % 3}, {"smoking": SMOKING})
    consent = Consent(translation=Translation(codes={"smoking": {"2": "ever", "current": "ever"}}))
    assert column(load(path, consent=consent), "smoking")[:3] == ["never", "ever", "ever"]


def test_a_categorical_declares_its_order_also_in_parquet(tmp_path):
    levels = ["never", "former", "current", "pipe"]
    frame = pd.DataFrame({"smoking": pd.Categorical.from_codes(CYCLE % 3, levels), "label": CYCLE % 2})
    frame.to_parquet(tmp_path / "rows.parquet", row_group_size=25)
    assert load(tmp_path / "rows.parquet").tabular.levels == {"smoking": levels}
    assert find_data(fs.from_frame(frame), fs.Config()).tabular.levels == {"smoking": levels}


def test_files_that_order_the_levels_differently_are_refused(tmp_path):
    for name, labels in (("a.sav", {0: "Low", 1: "High"}), ("b.sav", {0: "High", 1: "Low"})):
        saved(tmp_path, {"dose": CYCLE % 2, "at": CYCLE + 100 * ord(name[0])}, {"dose": labels}, name)
    with pytest.raises(fs.InputError, match="declare the levels of dose in different orders"):
        load(tmp_path)
    assert load(tmp_path, levels={"dose": ["low", "high"]}).tabular.levels == {"dose": ["low", "high"]}


@pytest.mark.parametrize("keys", [{}, {"time_column": "at"}])
def test_a_positive_code_that_no_row_has_is_refused(keys, tmp_path):
    path = saved(tmp_path, {"label": CYCLE % 3, "x": CYCLE % 7}, name="rows.csv")
    with pytest.raises(fs.InputError, match=r"has the label '4'.*data.positive = \[1\]"):
        encoding_of(path, positive=[1, 4], **keys)


def test_the_labels_on_both_sides_are_printed():
    encoding = Encoding([0, 1], (1,), ()).with_fields(table=[Column("x")], positive=["ill"], negative=["mild", "well"])
    assert column_rows(encoding)[-1] == ("the label", "positive if ill; negative if mild, well")


@pytest.mark.parametrize("name", ["censored", "is_censored", "cnsr", "os_cens"])
def test_a_censoring_flag_is_not_taken_for_the_event(name, tmp_path):
    path = saved(tmp_path, {name: 1 * (CYCLE < 20), "days": 1 + CYCLE}, name="rows.csv")
    with pytest.raises(fs.InputError, match="named like a censoring flag"):
        load(path, label_column=name, time_column="days")
    assert (load(path, label_column=name, time_column="days", positive=[0]).train.y > 0).sum() == 40


def test_an_invalid_result_is_not_negative_unless_the_config_says_so(tmp_path):
    path = saved(tmp_path, {"label": ["positive", "negative", "Invalid"] * 20}, name="rows.csv")
    with pytest.raises(fs.InputError, match="line 4: label must be a known outcome"):
        load(path, positive=["positive"])
    assert len(load(path, positive=["positive"], missing={"label": ["invalid"]}).train.y) == 40
    assert len(load(path, positive=["positive"], missing={"label": []}).train.y) == 60


@pytest.mark.parametrize(
    ("extremes", "codes"),
    [
        ([-200] * 10, "-200"),
        ([-1] * 10, "-1"),
        ([999] * 10 + [998], "998, 999"),
        ([-9] * 10 + [999] * 10, "-9, 999"),
        ([141] * 10, "141"),
        ([140] * 10, None),  # no farther than the range
        ([-200] * 9, None),  # under 1% of the rows
        ([0] * 100, None),
    ],
)
def test_a_shared_value_far_from_all_others_is_refused(extremes, codes):
    ages = np.resize(np.arange(60, 101), 1000 - len(extremes))
    frame = fs.from_frame(pd.DataFrame({"age": [*ages, *extremes], "label": np.arange(1000) % 2}))
    if codes:
        with pytest.raises(fs.InputError, match=rf"data.missing = {{ age = \[{codes}\] }}"):
            find_data(frame, fs.Config())
    data = find_data(frame, fs.Config(data={"missing": {"age": []}} if codes else {}))
    assert not np.isnan(data.train.x).any()


def test_a_columns_own_code_leaves_other_columns_alone(tmp_path):
    path = saved(tmp_path, {"age": 90 + CYCLE % 10, "school": np.resize([99, 12, -1], ROWS)}, name="rows.csv")
    data = load(path, missing={"school": [99], "*": [-1]})
    assert None not in column(data, "age") and column(data, "school")[:3] == [None, 12, None]
    with pytest.raises(fs.InputError, match=r"data.missing: .* has no column shool. Did you mean"):
        load(path, missing={"shool": [99]})


def test_the_end_of_follow_up_is_no_missing_code(tmp_path):
    path = saved(tmp_path, {"days": np.where(CYCLE % 2, 1 + CYCLE, 365)}, name="rows.csv")
    assert (load(path, time_column="days").train.y == -365).sum() == 30


@pytest.mark.parametrize("units", ["years,kg,", "-,%,", "[y],10^3 g,0/1"])
def test_a_row_of_units_is_no_patient(units, tmp_path):
    rows = "".join(f"{20 + row},{50 + row % 7},{row % 2}\n" for row in CYCLE)
    (tmp_path / "rows.csv").write_text(f"age,weight,label\n{units}\n{rows}")
    with pytest.raises(fs.InputError, match="line 2: looks like a row of units"):
        load(tmp_path / "rows.csv", missing=["years", "kg"])


def test_phone_numbers_and_serial_dates_are_identifiers_but_answers_under_such_names_are_not(tmp_path):
    columns = {"phone": 5551230000 + 7 * CYCLE, "birth_dt": 12000 + 300 * CYCLE, "admitted": 44000 + CYCLE}
    columns |= {"mobile": CYCLE % 2, "discharged": CYCLE % 2, "birth_weight": 3000 + 9 * CYCLE}
    path = saved(tmp_path, columns, name="rows.csv")
    assert list(load(path).tabular.left_out) == ["phone", "birth_dt", "admitted"]
    assert not load(path, FORMAT_3).tabular.left_out
    assert load(path, features=["admitted"]).tabular.names == ["admitted"]
    with pytest.raises(fs.InputError, match="add --allow-column admitted"):
        load(path, consent=Consent(), features=["admitted"])
    assert "admitted" not in load(path, consent=Consent(columns=["admitted"]), features=["admitted"]).tabular.categories


def test_a_column_in_data_features_is_used_or_refused(tmp_path):
    path = saved(tmp_path, {"hospital": CYCLE % 3, "patient_id": CYCLE}, name="rows.csv")
    data = load(path, device_column="hospital", features=["at", "hospital"])
    assert column(data, "hospital") == ["0", "1", "2"] * 20 and data.device_names() == ["0", "1", "2"]
    with pytest.raises(fs.InputError, match=r"data\.features: patient_id is no feature"):
        load(path, features=["at", "patient_id"])


def test_a_table_valued_flag_takes_several_entries():
    line = "train --model.reference ward=y arm=t --data.levels arm=t,c --data.missing age=-200,999 bmi="
    config = parse(line.split()).config
    assert config.model.reference == {"ward": "y", "arm": "t"}
    assert config.data.levels == {"arm": ["t", "c"]}
    assert config.data.missing == {"age": ["-200", "999"], "bmi": []}
    assert parse(["train", "--data.missing", "[]"]).config.data.missing == []


def test_a_transport_file_in_windows_1252_is_read(tmp_path):
    pyreadstat.write_xport(pd.DataFrame({"town": ["cafX", "b"], "label": [0.0, 1.0]}), path := tmp_path / "rows.xpt")
    path.write_bytes(path.read_bytes().replace(b"cafX", "café".encode("cp1252")))
    assert load(path).tabular.categories == {"town": ["b", "café"]}


@pytest.mark.parametrize(
    "header", ['"Age\n(years)",label,x', 'x,label,"Age\n(years)"', 'A title\nx,"Age\n(years)",label']
)
def test_a_header_cell_may_have_a_line_break(header, tmp_path):
    (tmp_path / "rows.csv").write_text(f"{header}\n0,0,0\n1,1,1\n")
    table = read_table(tmp_path / "rows.csv", ["label"])
    assert sorted(table.columns) == ["age_(years)", "label", "x"]
    assert table.place(0) == f"line {header.count(chr(10)) + 2}"


def test_a_table_with_too_many_columns_is_refused(tmp_path):
    (tmp_path / "rows.csv").write_text("".join(f"x{at}," for at in range(200_000)) + "label\n" + "1," * 200_000 + "0\n")
    with pytest.raises(fs.InputError, match="line 1: has 200,001 columns, and the limit is"):
        load(tmp_path / "rows.csv")


def test_a_repeated_value_among_other_large_ones_is_no_missing_code():
    counts = np.r_[np.arange(84) * 40_000, 10_900_000, 10_900_000, 11_800_000, 14_700_000]
    table = fs.describe(fs.from_frame(pd.DataFrame({"bacteria": counts, "label": np.arange(88) % 2})))
    assert table[0]["count"] == 88


def test_the_line_that_a_refusal_prints_names_a_code_with_all_its_digits():
    code = 0.3166815042495727
    rows = fs.from_frame(pd.DataFrame({"rate": np.r_[np.arange(90) / 1000, [code] * 10], "label": np.arange(100) % 2}))
    with pytest.raises(fs.InputError, match=repr(code)):
        fs.describe(rows)
    assert fs.describe(rows, fs.Config(data={"missing": {"rate": [code]}}))[0]["missing"] == 10


def test_an_ignored_flag_is_no_id_whatever_its_name():
    rows = pd.DataFrame({"person": np.arange(100) % 3 == 0, "age": np.arange(100), "label": np.arange(100) % 2})
    assert fs.describe(fs.from_frame(rows), fs.Config(data={"features": ["age"]}))[0]["count"] == 100


def test_a_run_of_format_3_keeps_a_feature_of_long_timestamps(tmp_path):
    path = saved(tmp_path, {"start_time": 1_600_000_000_000 + 7919 * CYCLE}, name="rows.csv")
    assert load(path).tabular.names == ["at"]
    assert load(path, FORMAT_3.with_fields(columns=["at", "start_time"])).tabular.names == ["at", "start_time"]


@pytest.mark.parametrize(
    ("columns", "keys", "message"),
    [
        ({"age": np.where(CYCLE < 3, 999, 20 + CYCLE)}, {}, "age lies from 23 to 79"),
        ({"days": 1 + CYCLE, "cens": CYCLE % 2}, {"time_column": "days", "label_column": "cens"}, "censoring flag"),
        ({"label": np.array(["ill", "well", "pending"])[CYCLE % 3]}, {"positive": ["ill"]}, "a known outcome"),
    ],
)
def test_a_run_of_format_3_is_spared_the_checks_that_came_later(columns, keys, message, tmp_path):
    path = saved(tmp_path, columns, name="rows.csv")
    with pytest.raises(fs.InputError, match=message):
        load(path, **keys)
    assert len(load(path, FORMAT_3, **keys).train.y) == ROWS


def test_a_missing_time_is_matched_as_a_number(tmp_path):
    path = saved(tmp_path, {"days": ["99.90", *(f"{day}.50" for day in CYCLE[1:])]}, name="rows.csv")
    assert load(path, time_column="days", missing=["99.9"]).unlabelled == 1
