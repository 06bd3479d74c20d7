"""One person's rows stay together, and what could name a person is no feature."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.neighbors import KNeighborsClassifier

import fedjax_ssp as fs
from fedjax_ssp.data.checks.identifiers import reason_by_name
from tests.helpers import experiment, prepared, visits, write

VISITS = visits()


def memorised(data):
    """The AUC of a model that does nothing but recognise rows."""
    nearest = KNeighborsClassifier(1).fit(data.x[data.rows], data.y[data.rows])
    return roc_auc_score(data.test.y, nearest.predict(data.test.x))


def from_python(given, seed):
    return experiment({"seed": seed, "data.standardise": True}, given).federation.data


SOURCES = {
    "file": lambda rows, folder, seed: prepared(folder, rows, seed=seed, devices=4),
    "numbers": lambda rows, folder, seed: prepared(
        folder, rows.assign(patient=rows.patient.factorize()[0] * 7).rename(columns={"patient": "MRN"}), seed=seed
    ),
    "unnamed": lambda rows, folder, seed: prepared(folder, rows.rename(columns={"patient": "code"}), seed=seed),
    "ignored": lambda rows, folder, seed: prepared(folder, rows, seed=seed, ignore_columns=["patient"]),
    "copies": lambda rows, folder, seed: prepared(
        folder, rows.groupby("patient").transform("first").drop(columns="admitted"), seed=seed
    ),
    "folder": lambda rows, folder, seed: prepared(folder, {"a": rows[:180], "b": rows[180:]}, seed=seed),
    "scattered": lambda rows, folder, seed: prepared(
        folder, {"a": rows[::2], "b": rows[1::2].assign(height=lambda one: one.height + 0.01)}, seed=seed
    ),
    "frame": lambda rows, folder, seed: from_python(fs.from_frame(rows.astype({"patient": "category"})), seed),
    "arrays": lambda rows, folder, seed: from_python(
        fs.from_arrays(rows[["weight", "height"]], rows.label, group=rows.patient), seed
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_coin_flips_with_repeated_rows_score_near_chance(source, tmp_path):
    scores = [memorised(SOURCES[source](visits(seed=seed), tmp_path, seed)) for seed in range(10)]
    assert np.mean(scores) == pytest.approx(0.5, abs=0.13)


def test_as_independent_rows_the_same_table_is_memorised(tmp_path):
    data = prepared(tmp_path, VISITS, group_column="none")
    assert memorised(data) > 0.9 and data.encoding.tabular.names == ["weight", "height"]


@pytest.mark.slow
@pytest.mark.usefixtures("one_accelerator")
def test_a_default_run_names_its_group_and_scores_near_chance():
    summary = fs.train(None, fs.from_frame(visits(400)), fs.Config()).summary
    assert summary["auc"] == pytest.approx(0.5, abs=0.18)  # three standard errors, for 80 people
    assert summary["group_column"] == "patient" and summary["test_examples"] == 480


def test_a_person_is_on_one_device_and_in_one_part(tmp_path):
    rows = VISITS.assign(who=VISITS.patient.factorize()[0])
    keys = {"devices": 5, "partition": "dirichlet", "validation_share": 0.2, "standardise": False}
    data = prepared(tmp_path, rows, **keys)
    parts = [*np.split(data.x[data.rows], np.cumsum(data.sizes)[:-1]), data.test.x, data.validation.x]
    assert sorted(who for part in parts for who in set(part[:, 2])) == list(range(60))


@pytest.mark.parametrize(
    "name",
    [
        *("id", "patient_id", "patientid", "mrn", "subject", "usubjid", "first_name", "surname", "record_no", "id_2"),
        *("unnamed:_0", "index", "rownames", "row_number", "dob", "admission_date", "nhs_number", "customer.id"),
        *("patient_nbr", "ptid", "patientunitstayid", "uniquepid", "acct_no"),
    ],
)
def test_names_that_are_held_back(name):
    assert reason_by_name(name)


@pytest.mark.parametrize(
    "name",
    [
        "lipid",
        "paid",
        "body_mass_index",
        "time",
        "site",
        "education_num",
        "visit",
        "pt",
        "update",
        "patient_age",
        "no",
        "balance_to_date",
        "uric_acid",
    ],
)
def test_names_that_are_not(name):
    assert not reason_by_name(name)


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d",
        "%d.%m.%Y",
        "%m/%d/%y %I:%M %p",
        "%d%b%Y",
        "%B %d, %Y",
        "%Y%m%d",
        "%H:%M",
        "%Y-%m-%d %H:%M:%S+01",
        "%d%b%Y:%H:%M:%S",
        "%d-%b-%y %I.%M.%S %p",
        "%d. März %Y",
    ],
)
def test_a_few_dates_in_any_form_are_held_back_and_make_no_group(form, tmp_path):
    days = pd.to_datetime(VISITS.admitted[::72]).dt.strftime(form).tolist()
    encoding = prepared(tmp_path, VISITS[::6].drop(columns=["patient", "admitted"]).assign(seen=days * 12)).encoding
    assert "dates" in encoding.tabular.left_out["seen"] and encoding.tabular.group_column is None


PERSON = VISITS.patient.factorize()[0]


@pytest.mark.parametrize(
    "more",
    [
        {"hospital_id": PERSON // 20},
        {"hospital_id": PERSON // 2},
        {"hospital_id": 7},
        {"visit_id": np.arange(360) // 2},
        {"Unnamed: 0": np.arange(360) % 100},
    ],
    ids=range(5),
)
def test_the_patient_wins_over_other_ids(more, tmp_path):
    encoding = prepared(tmp_path, VISITS.assign(**more)).encoding
    assert encoding.tabular.group_column == "patient" and encoding.tabular.names == ["weight", "height"]


@pytest.mark.parametrize(
    "rows",
    [
        VISITS.assign(doctor_id=np.arange(360) % 25),
        VISITS[:72],
        VISITS.assign(patient=PERSON // 30),
        VISITS.assign(patient=PERSON // 4, visit_id=PERSON),
    ],
    ids=["crossing", "few", "large", "few with visits"],
)
def test_an_unclear_group_is_refused_until_a_key_settles_it(rows, tmp_path):
    with pytest.raises(fs.InputError, match=r"data\.group_column.*data\.categories"):
        prepared(tmp_path, rows)
    assert prepared(tmp_path, rows, group_column="Patient").encoding.tabular.group_column == "patient"


def test_measurements_are_neither_dates_nor_people(tmp_path):
    rows = visits(300, each=1).assign(titre=["1:16", "1:32"] * 150, approved=np.arange(300) * 1e6 + 1e9)
    encoding = prepared(tmp_path, rows.assign(diagnosis=[f"I{at % 30}.x" for at in range(300)])).encoding
    assert encoding.tabular.group_column is None and encoding.tabular.names == ["weight", "height", "titre", "approved"]


def test_files_that_number_their_own_rows_have_no_group(tmp_path):
    rows = VISITS[::6].drop(columns=["patient", "admitted"])
    assert not prepared(
        tmp_path, {"a": rows[:30].assign(id=range(30)), "b": rows[30:].assign(id=range(30))}
    ).encoding.tabular.group_column


def test_a_test_file_may_share_neither_people_nor_most_rows(tmp_path):
    rows, test = VISITS[::6], tmp_path / "test.csv"
    VISITS[354:].to_csv(test, index=False)
    with pytest.raises(fs.InputError, match=r"test\.csv, line 2: patient must name nobody"):
        prepared(tmp_path / "run", VISITS[:357], test=str(test))
    rows = rows.drop(columns="patient")
    rows[:20].to_csv(test, index=False)
    with pytest.raises(fs.InputError, match=r"test\.csv: 100% of its rows are also in .*rows\.csv"):
        prepared(tmp_path / "run", rows, test=str(test))
    assert prepared(tmp_path / "run", rows[17:], test=str(test)).test_examples == 20
    with pytest.raises(fs.InputError, match=r"b\.csv: 100% of its rows are also in .*a\.csv"):
        prepared(tmp_path / "sites", {"a": rows, "b": rows[::-1]})


def test_rows_that_are_equal_by_chance_are_neither_copies_nor_people(tmp_path):
    flags = pd.DataFrame(np.random.default_rng(0).integers(2, size=(800, 6)), columns=[*"abcde", "label"])
    assert prepared(tmp_path, {"a": flags[:400], "b": flags[400:]}).encoding.tabular.group_column is None


def test_real_tables_keep_their_columns(field_data, tmp_path):
    def load(path, label):
        return fs.load_data(fs.Config(data={"source": str(path), "label_column": label}))

    census = load(field_data / "adult/adult.data.gz", "target")
    assert len(census.tabular.categories["native_country"]) == 41 and not (
        census.tabular.left_out or census.group_column
    )
    assert list(load(field_data / "heart/all.csv", "heart_disease_status").tabular.left_out) == ["id"]
    questions = pd.read_csv(field_data / "banking77/train.csv").assign(length=lambda rows: rows.text.str.len())
    assert len(set(load(write(tmp_path / "a.csv", questions.to_csv(index=False)), "category").train.y)) == 77
