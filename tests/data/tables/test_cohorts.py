"""Eligibility criteria, derived variables and a chosen test split, as a table's reader obeys them."""

import tomllib

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.data.dataset import Reading
from fedjax_ssp.data.flow import Excluded
from fedjax_ssp.data.sources.load import read_data
from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.disclosure.site_file import SiteFile
from fedjax_ssp.errors import Declined, MissingColumn
from tests.helpers import code_blocks

_RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {
        "patient_id": [f"P{number}" for number in range(120)],
        "age": np.tile(np.arange(10, 70), 2),
        "weight": _RANDOM.normal(70, 9, 120).round(1),
        "sex": ["F", "m"] * 60,
        "year": [2023] * 90 + [2024] * 30,
        "label": _RANDOM.integers(0, 2, 120),
    }
)
PRIVATE = {"level": "example", "epsilon": 3, "public": {"label": [0, 1], "sex": ["f", "m"]}}


@pytest.fixture
def read(tmp_path):
    def read(rows=ROWS, how=None, suffix="csv", sections=None, **keys):
        path = tmp_path / f"rows.{suffix}"
        if isinstance(rows, str):
            path.write_text(rows)
        elif rows is not None:
            rows.to_csv(path, index=False)
        return read_data(None, fs.Config(data={"source": str(path), **keys}, **sections or {}), how or Reading())

    return read


def column(data, name):
    return data.train.x[:, data.tabular.names.index(name)]


def test_a_variable_is_exact_and_no_check_guesses_about_it(read):
    derive = {
        "visit_id": "weight / 3e7",
        "date": "20200100 + floor(age / 3)",
        "code": "if_else(age > 60, 99, age / 99)",
    }
    data = read(
        derive=derive | {"band": "if_else(age < 30, 'young', if_else(age < 50, 'middle', 'Old'))"}, missing=[99]
    )
    np.testing.assert_array_equal(column(data, "visit_id"), column(data, "weight") / 3e7)
    assert (column(data, "code") == 99).sum() == 18 and column(data, "date").min() == 20200103
    assert data.tabular.levels["band"] == ["young", "middle", "old"]


def test_an_ineligible_row_cannot_spoil_the_table(read):
    rows = ROWS.astype({"weight": object, "label": object, "age": object})
    rows.loc[0, ["weight", "label"]] = "heavy", ""
    rows.loc[1, "weight"], rows.loc[20, "age"], rows.loc[21, "label"] = 0, "", ""
    data = read(rows, where=["age >= 18", "sex == 'f' or log(weight) > 0"])
    assert data.excluded == {"": Excluded([16, 1, 0, 0], 1, 1)} and len(data.train.y) == 102


def test_cells_are_read_by_the_rules_of_other_columns(read):
    lines = [f"{age},5 kg;{'YES' if age % 2 else 'no'}; Stage  II ;{age % 2}" for age in range(20, 30)]
    text = "\n".join(["mass;smokes;stage;label", *lines, "999 kg;.;?;1", "30,5 kg;yes;III;0"])
    derive = {"double": "2 * mass", "a": "smokes == 'yes'", "b": "smokes == 1", "c": "stage in ['stage ii']"}
    data = read(text, derive=derive, features=list(derive), missing={"mass": [999]})
    rows = pd.DataFrame(data.train.x, columns=data.tabular.names).sort_values("double").fillna(-1).to_numpy().tolist()
    assert rows[:2] == [[41, 0, 0, 1], [43, 1, 1, 1]] and rows[-2:] == [[61, 1, 1, 0], [-1, -1, -1, -1]]


def test_a_code_and_its_value_label_both_match(read, tmp_path):
    rows = ROWS.assign(sex=np.int8([1, 2, 2] * 40)).drop(columns="patient_id")
    rows.to_stata(tmp_path / "rows.dta", write_index=False, value_labels={"sex": {1: "Female", 2: "Male"}})
    for criterion in ("sex == 'female'", "sex == 1", "sex == '1'", "sex < 2", "sex != 'Male'"):
        data = read(None, suffix="dta", where=[criterion], derive={"gender": "sex"})
        assert len(data.train.y) == 40 and data.tabular.spellings["gender"] == ["Female"]


def test_a_site_evaluates_in_the_names_codes_and_units_of_the_study(read):
    translation = Translation({"years": "age"}, {"sex": {"F": "female"}}, {"age": [12]})
    how = Reading(Consent(translation=translation), translation=translation)
    assert len(read(ROWS.rename(columns={"age": "years"}), how, where=["age >= 720 and sex == 'female'"]).train.y) == 10


def test_a_derived_label_has_two_classes_and_its_sources_are_no_features(read):
    data = read(ROWS.drop(columns="label"), derive={"label": "weight > 70", "old": "age >= 65"})
    assert set(data.train.y) == {"0", "1"} and data.tabular.names == ["age", "sex", "year", "old"]
    config = fs.Config(data={"derive": {"heavy": "weight > 70"}, "label_column": "heavy"})
    assert (read_data(fs.from_frame(ROWS, label=None), config, Reading()).train.y == "1").sum() == (
        data.train.y == "1"
    ).sum()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"derive": {"x": "log(age - 10)"}}, r"line 2: data.derive.x: log\(age - 10\) is undefined, where age is 10"),
        ({"derive": {"y": "1 / (age - 10)"}, "label_column": "y"}, "line 2: data.derive.y: .* is undefined"),
        ({"where": ["sex > 1"]}, "line 2: sex must be a finite number or empty, for data.where, but is 'F'"),
        ({"where": ["age"]}, "neither 0 nor 1"),
        ({"where": ["age > 1 and wieght > 1"]}, "at character 13: .* no column wieght. Did you mean weight?"),
        ({"where": ["sex != 'female'"]}, "(?s)at character 8: sex never has this value.*It has F, m"),
        ({"where": ["sex == 1"]}, "sex never has this value"),
        ({"where": ["age > 99"]}, "no row of .* is left after age > 99"),
        ({"derive": {"Weight": "age"}}, "has a column weight already"),
        ({"derive": {"x": "age"}, "group_column": "x"}, "data.group_column: is for a column of the file"),
        ({"derive": {"x": "if_else(age > 9, 'n/a', 'b')"}}, "read as a missing value"),
        ({"test_where": "year > 2030"}, "no row of .* meets it"),
        ({"test_where": "year > 2000"}, "no row of .* to train on"),
        ({"test_where": "year > 2023", "test_share": 0.3}, "leave out data.test_share"),
        ({"test_where": "if_else(age > 10, year > 2023, blank())"}, "line 2: data.test_where: is neither true nor"),
        ({"test_where": "year > 2023", "sections": {"privacy": PRIVATE}}, "privacy.level = example refuses it"),
    ],
)
def test_a_mistake_is_refused_with_its_place(read, keys, message):
    with pytest.raises(fs.InputError, match=message):
        read(**keys)


def test_a_missing_code_behind_a_variable_is_found(read):
    with pytest.raises(fs.InputError, match="weight lies from"):
        read(ROWS.assign(weight=[999] * 5 + [*ROWS.weight[5:]]), derive={"x": "log(weight)"}, features=["x"])


def test_an_undefined_value_does_not_matter_in_a_row_without_a_label(read):
    assert read(ROWS.assign(label=ROWS.label.mask(ROWS.age == 10)), derive={"x": "log(age - 10)"}).unlabelled == 2


def test_nobody_is_in_both_splits(read):
    visits = ROWS.assign(patient_id=[f"P{number % 60}" for number in range(120)])
    with pytest.raises(fs.InputError, match=r"line 92: data\.test_where: holds out a row of someone who is trained on"):
        read(visits, test_where="year == 2024")
    data = read(visits, test_where="age >= 60")
    np.testing.assert_array_equal(data.train.is_test, column(data, "age") >= 60)


@pytest.mark.parametrize("key", [{"where": ["x > 1"]}, {"derive": {"y": "x"}}, {"test_where": "x > 1"}, {"by": "x"}])
def test_other_data_refuses_the_keys(key):
    with pytest.raises(fs.InputError, match=f"data.{next(iter(key))}: is for the"):
        read_data(fs.from_arrays(np.eye(4), [0, 1, 0, 1]), fs.Config(data=key), Reading())


def test_subgroups_follow_their_rows(read):
    data = read(how=Reading(describes=True), by="year", features=["age"])
    assert data.tabular.subgroups.categories == ["2023", "2024"] == data.tabular.categories["year"]
    np.testing.assert_array_equal(data.train.by, column(data, "year"))


@pytest.mark.parametrize(
    "keys",
    [
        {"where": ["not missing({})"]},
        {"test_where": "missing({})"},
        {"derive": {"x": "{}"}},
        {"derive": {"unused": "missing({})"}, "features": ["age"]},
        {"by": "{}"},
    ],
)
@pytest.mark.parametrize(
    ("name", "consent"),
    [
        ("patient_id", Consent()),
        ("seen", Consent()),
        ("weight", Consent(group_column="weight")),
        ("weight", Consent(forbidden=["weight"])),
        ("weight", Consent(only=["age", "label"])),
    ],
)
def test_no_expression_reads_what_a_site_does_not_release(read, keys, name, consent):
    def filled(value):
        if isinstance(value, dict):
            return {key: filled(part) for key, part in value.items()}
        return [*map(filled, value)] if isinstance(value, list) else value.format(name)

    with pytest.raises(Declined, match=f"the column {name}, which this site"):
        read(ROWS.assign(seen="2024-01-31"), Reading(consent, describes=True), **filled(keys))


def test_a_site_judges_a_variable_by_its_sources(read, caplog):
    how = Reading(Consent(only=["age", "sex", "label", "seen"], columns=["seen"]))
    keys = {"derive": {"old": "age > 50"}, "where": ["sex != 'x'", "not missing(seen)"], "features": ["old"]}
    assert read(ROWS.assign(seen="2024-01-31"), how, **keys).tabular.names == ["old"]
    assert "sex never has this value" in caplog.text


@pytest.mark.parametrize("name", ["patient_id", "token"])
def test_a_filter_cannot_pass_one_persons_visits_off_as_people(read, name):
    visits = pd.concat([ROWS[:40].assign(year=2000 + visit) for visit in range(8)])
    visits = visits.rename(columns={"patient_id": name})
    data = read(visits, Reading(Consent()), where=["age <= 14"])
    assert data.group_column == name and len(set(data.train.group)) == 5 and name not in data.tabular.names
    with pytest.raises(Declined, match="too few people"):
        read(visits, Reading(Consent()), where=["age <= 11"])


def test_a_site_tells_the_coordinator_no_cell(read):
    with pytest.raises(fs.InputError, match=f"weight is {ROWS.weight[1]}") as refusal:
        read(how=Reading(Consent()), derive={"x": "weight / (age - 11)"})
    assert not isinstance(refusal.value, Declined)  # whose message the coordinator would get
    with pytest.raises(MissingColumn) as absent:
        read(how=Reading(Consent()), where=["wieght > 1"])
    assert "weight" not in absent.value.for_coordinator()


def test_a_row_keeps_its_identity_under_any_cohort(read):
    how = Reading(Consent(site="north"))
    some = read(how=how, where=["age > 40", "site == 'north'"], derive={"x": "age / 2"}).tabular.row_identities
    assert len(some) == 58 and set(some) < set(read(how=how).tabular.row_identities)


def test_under_example_level_privacy_no_row_can_stop_the_study(read):
    data = read(sections={"privacy": PRIVATE}, derive={"x": "log(age - 10)", "y": "exp(age + 20)", "z": "sex + 1"})
    assert [np.isnan(column(data, name)).sum() for name in "xyz"] == [2, 2, 120]
    for keys in ({"where": ["age > 1"]}, {"derive": {"y": "age > 40"}, "label_column": "y"}):
        with pytest.raises(Declined, match="example refuses it"):
            read(sections={"privacy": PRIVATE}, **keys)


def test_a_site_that_codes_a_column_otherwise_declines(read):
    with pytest.raises(Declined, match="sex holds nothing like this in this site's table"):
        read(ROWS.assign(sex=[1, 2] * 60), Reading(Consent()), derive={"woman": "sex == 'f'"})


@pytest.mark.parametrize(("people", "ineligible", "rounding"), [(4, [35, 0], 5), (6, [36, 0], 1)])
def test_an_exclusion_of_a_few_people_rounds_all_counts(tmp_path, people, ineligible, rounding):
    children = ROWS[:36].assign(age=5, patient_id=[f"C{number % people}" for number in range(36)])
    pd.concat([ROWS[:111], children]).to_csv(tmp_path / "rows.csv", index=False)
    config = fs.Config(data={"where": ["age > 5"], "test_share": 0, "validation_share": 0}, eval={"keep": "last"})
    summary = SiteFile(config, str(tmp_path / "rows.csv"), 0, b"secret", Consent(group_column="patient_id")).summary()
    assert (summary.ineligible, summary.rounding, summary.examples) == (
        ineligible,
        rounding,
        111 // rounding * rounding,
    )


def test_the_manuals_config_is_valid():
    ((_, text),) = code_blocks("docs/how-to/cohorts.md")
    expressions = fs.Config(**tomllib.loads(text)).expressions
    assert sorted(expressions.variables.raw_columns(["bmi", "band", "sex"])) == ["age", "height", "sex", "weight"]
