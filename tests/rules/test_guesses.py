"""A guess never changes an estimate.

Each random table has some traps. A command must give what statsmodels gives for the truth, or refuse and print the
config's line that states the truth.
"""

import io
import json
import re
import tomllib
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import statsmodels.formula.api as smf
from sklearn.metrics import roc_auc_score

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.data.tables.consent import Consent

ROWS = 900


@dataclass
class Study:
    file: pd.DataFrame  # as it is saved
    truth: pd.DataFrame  # as it is meant
    terms: list[str] = field(default_factory=lambda: ["x"])
    keys: dict = field(default_factory=dict)  # what the user has declared from the start
    labels: dict = field(default_factory=dict)  # the file's value labels
    cluster: str | None = None
    # For each key that a refusal may ask for, whether a value of it is true of this table.
    answers: dict = field(default_factory=dict)

    def add(self, name, written, meant=None, is_term=True):
        self.file[name] = written
        self.truth[name] = written if meant is None else meant
        if is_term:
            self.terms.append(name)


def words(codes):
    return [f"{chr(97 + code // 6)}{chr(97 + code % 6)}shire" for code in codes]


def confounder_with_many_levels(study, rng):
    region = np.clip(5 * study.truth.x + 15 + rng.normal(0, 9, ROWS), 0, 60).rank(method="first") * 30 // (ROWS + 1)
    study.add("region", words(region.astype(int)))
    study.answers["categories"] = lambda names: names[-1] == "region"


def ignored_job_title(study, rng):
    study.add("job", words(rng.integers(0, 36, ROWS)), is_term=False)
    study.keys["ignore_columns"] = ["job"]


def people_under_an_odd_name(study, rng):
    study.add("code", words(rng.permutation(ROWS) % 40), is_term=False)
    study.cluster = "code"
    study.answers["group_column"] = lambda name: name == "code"


def code_for_missing(study, rng):
    age, is_missing = rng.integers(60, 101, ROWS), rng.random(ROWS) < 0.1
    study.add("age", np.where(is_missing, rng.choice([-200, -1, 999]), age), np.where(is_missing, np.nan, age))
    study.answers["missing"] = lambda codes: all(codes.values())


def partly_labelled_count(study, rng):
    study.add("packs", rng.integers(0, 4, ROWS))
    study.labels["packs"] = {0: "None", 3: "Most"}


def labelled_category(study, rng):
    codes, labels = rng.integers(1, 4, ROWS), {1: "Never", 2: "N/A", 3: "Current"}
    study.add("smoking", codes, [f"level {code}" for code in codes])
    study.labels["smoking"] = labels


def labelled_outcome(study, rng):
    study.labels["label"] = {0: "Alive", 1: "Dead"}


def invalid_results(study, rng):
    is_invalid = rng.random(ROWS) < 0.1
    study.file["label"] = np.where(is_invalid, "invalid", np.where(study.truth.label, "ill", "well"))
    study.truth["label"] = study.truth.label.mask(is_invalid)
    study.labels.pop("label", None)
    study.keys["positive"] = ["ill"]
    study.answers["missing"] = lambda codes: all(codes.values())


TRAPS = [
    confounder_with_many_levels,
    ignored_job_title,
    people_under_an_odd_name,
    code_for_missing,
    partly_labelled_count,
    labelled_category,
    labelled_outcome,
    invalid_results,
]


def random_study(seed, folder):
    """Return a study and the path of its file. Seeds take the traps in turn, and add others by chance."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"x": rng.normal(size=ROWS).round(6)})
    frame["label"] = 1 * (rng.logistic(size=ROWS) < 0.5 + 0.5 * frame.x)
    study = Study(frame, frame.copy())
    for place, trap in enumerate(TRAPS):
        if place == seed % len(TRAPS) or rng.random() < 0.3:
            trap(study, rng)
    if not study.labels:
        study.file.to_csv(path := folder / "rows.csv", index=False)
    elif rng.random() < 0.5:
        pyreadstat.write_sav(study.file, path := folder / "rows.sav", variable_value_labels=study.labels)
    else:
        pyreadstat.write_dta(study.file, path := folder / "rows.dta", variable_value_labels=study.labels)
    return study, path


def printed_lines(error):
    return [tomllib.loads(line)["data"] for line in re.findall(r"data\.\w+ = .*", str(error))]


def settled(command, study, path):
    """Run a command, and add the true line of each refusal to its config until it gives a result."""
    keys = {"source": str(path)} | study.keys
    for _ in range(len(TRAPS)):
        try:
            return command(keys)
        except fs.InputError as error:
            lines = [(key, value) for line in printed_lines(error) for key, value in line.items()]
            true = {key: value for key, value in lines if key in study.answers and study.answers[key](value)}
            assert len(true) == 1, f"no line, or no single true one, in: {error}"
            keys |= true
    pytest.fail("the printed lines did not settle the refusals")


def newton(keys):
    return fs.train(config=fs.Config(data=keys, method={"name": "newton"}))


def reference(study):
    rows = study.truth.dropna()
    errors = (
        {"cov_type": "cluster", "cov_kwds": {"groups": rows[study.cluster].factorize()[0]}} if study.cluster else {}
    )
    return smf.logit(f"label ~ {' + '.join(study.terms)}", rows).fit(disp=0, **errors)


@pytest.mark.parametrize("seed", range(8))
def test_a_regression_gives_the_declared_estimate_or_the_line_that_does(seed, tmp_path):
    study, path = random_study(seed, tmp_path)
    fit, expected = settled(newton, study, path), reference(study)
    (found,) = (row for row in fit.coefficients if row["term"] == "x")
    assert len(fit.coefficients) == len(expected.params)
    assert found["estimate"] == pytest.approx(expected.params.x, rel=1e-5)
    assert found["std_error"] == pytest.approx(expected.bse.x, rel=1e-4)


@pytest.mark.parametrize("seed", range(8, 16))
def test_a_description_gives_the_declared_means_or_the_line_that_does(seed, tmp_path):
    study, path = random_study(seed, tmp_path)
    rows = settled(lambda keys: fs.describe(config=fs.Config(data=keys)), study, path)
    means = {row["column"]: row["mean"] for row in rows if row["level"] is None}
    for name in {"x", "age", "packs"} & {*study.terms}:
        # Table 1 rounds a mean to a small part of its standard deviation.
        assert means[name] == pytest.approx(study.truth[name].mean(), abs=0.05 * study.truth[name].std())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 24))
def test_a_saved_model_predicts_and_scores_the_file_as_it_was_declared(seed, tmp_path, capsys):
    study, path = random_study(seed, tmp_path)
    out = tmp_path / "run"
    settled(lambda keys: fs.train(config=fs.Config(data=keys, method={"name": "newton"}), out=out), study, path)
    expected = reference(study).predict(study.truth.dropna())
    capsys.readouterr()
    assert main(["predict", str(out), str(path), "--probabilities"]) == 0
    risks = pd.read_csv(io.StringIO(capsys.readouterr().out)).iloc[:, -1]
    np.testing.assert_allclose(risks[expected.index], expected, atol=1e-4)
    assert main(["evaluate", str(out), str(path), "--out", str(tmp_path / "scores")]) == 0
    scores = json.loads((tmp_path / "scores" / "validation.json").read_text())
    is_scored = study.truth.label.notna()
    assert scores["auc"] == pytest.approx(roc_auc_score(study.truth.label[is_scored], risks[is_scored]), abs=2e-3)


def test_copies_of_rows_are_refused_until_the_config_calls_them_independent(tmp_path):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 3)), columns=["x", "z", "label"])
    twice = pd.concat([rows, rows])
    twice.to_csv(tmp_path / "rows.csv", index=False)
    keys = {"source": str(tmp_path / "rows.csv")}
    with pytest.raises(fs.InputError, match="100 rows repeat other rows") as refusal:
        newton(keys)
    (line,) = printed_lines(refusal.value)
    found = newton(keys | line).coefficients[1]["std_error"]
    assert found == pytest.approx(smf.ols("label ~ x + z", twice).fit().bse.x)
    twice.assign(patient_id=range(200)).to_csv(tmp_path / "rows.csv", index=False)
    assert newton(keys).coefficients[1]["std_error"] == pytest.approx(found)


def regions(folder):
    rows = np.arange(300)
    frame = pd.DataFrame({"region": words(rows % 30), "x": rows, "label": rows // 30 % 2})
    frame.to_csv(folder / "rows.csv", index=False)
    return fs.Config(data={"source": str(folder / "rows.csv")}, method={"name": "newton"})


@pytest.mark.parametrize("keys", [{}, {"features": ["x"]}, {"group_column": "none"}])
def test_a_site_refuses_the_same_guess_and_names_its_own_flag(keys, tmp_path):
    config = regions(tmp_path).replace(data=keys)
    with pytest.raises(fs.InputError, match="--group-column region"):
        find_data(None, config, consent=Consent())
    assert find_data(None, config, consent=Consent(group_column="region")).group_column == "region"


def test_a_column_with_many_levels_is_a_term_if_data_features_names_it(tmp_path):
    data = fs.load_data(regions(tmp_path).replace(data={"features": ["x", "region"]}))
    assert len(data.tabular.categories["region"]) == 30 and data.group_column is None


def test_data_that_was_loaded_on_a_guess_is_not_fitted(tmp_path):
    config = regions(tmp_path)
    data = fs.load_data(config.replace(method={"name": "fedavg"}))
    with pytest.raises(fs.InputError, match="made a guess about region"):
        fs.train(data=data, config=config)
