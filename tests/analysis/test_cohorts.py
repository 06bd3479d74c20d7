"""A cohort from the raw files to the fit, its flow and the saved model, locally and served."""

import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import statsmodels.api as sm

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.report.statistics_text import regression_rows
from fedjax_ssp.storage.flow import read_flow
from tests.sites.federation import SOON, Federation

KEYS = {
    "data.label_column": "ill",
    "data.derive": {
        "bmi": "weight / height ** 2",
        "band": "if_else(age < 45, 'young', if_else(age < 65, 'middle', if_else(age < 150, 'old', 'ancient')))",
        "woman": "sex == 'f'",
        "unused": "year - 2000",
    },
    "data.features": ["bmi", "band", "woman"],
    "data.where": ["age >= 18", "ward in ['a', 'b']"],
    "data.test_where": "year == 2024",
    "data.missing": {"weight": [999]},
}
NEWTON = KEYS | {"method.name": "newton"}
STEPS = ["rows read", "not met: age >= 18", "unknown: age >= 18", "not met: ward in ['a', 'b']", "no label"]


def table(seed, rows=400):
    random = np.random.default_rng(seed)

    def sometimes(values, instead):
        return np.where(random.random(rows) < 0.06, instead, values)

    return pd.DataFrame(
        {
            "age": sometimes(random.integers(8, 90, rows), np.nan),
            "weight": sometimes(random.normal(75, 12, rows).round(1), 999),
            "height": random.normal(1.7, 0.08, rows).round(2),
            "sex": random.choice(["F", "M"], rows),
            "ward": random.choice(["a", "b", "c"], rows, p=[0.5, 0.4, 0.1]),
            "year": random.choice([2023, 2024], rows, p=[0.7, 0.3]),
            "ill": sometimes(random.integers(0, 2, rows), np.nan),
        }
    )


TABLES = {"north": table(1), "south": table(2)}
POOLED = pd.concat(TABLES.values(), ignore_index=True)
LABELLED = POOLED[(POOLED.age >= 18) & (POOLED.ward != "c") & POOLED.ill.notna()]
USED = LABELLED[(LABELLED.year == 2023) & (LABELLED.weight != 999)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cohorts")
    (folder / "sites").mkdir()
    for name, rows in TABLES.items():
        rows.to_csv(folder / "sites" / f"{name}.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def fit(folder):
    return fs.train(config=fs.load_config(None, NEWTON | {"data.source": str(folder / "sites")}), out=folder / "fit")


def assert_accounts_for_every_row(out, summary):
    flow = pd.DataFrame(read_flow(out))
    whole = flow[flow.site == "all"].set_index("step")
    assert whole.remaining["rows read"] == summary["rows_read"] == len(POOLED)
    assert {step: whole.excluded[step] for step in summary["rows_left_out"]} == summary["rows_left_out"]
    by_site = flow[flow.site != "all"].groupby("step")[["excluded", "remaining"]].sum()
    assert set(flow.site) == {"all", *TABLES} and by_site.loc[whole.index].equals(whole[by_site.columns])
    assert "Not met: age" in (out / "report.html").read_text()
    return whole


def test_the_fit_is_that_of_the_cohort_made_with_pandas(fit, folder):
    terms = {"bmi": USED.weight / USED.height**2, "band=middle": USED.age.between(45, 64), "band=old": USED.age >= 65}
    x = sm.add_constant(pd.DataFrame(terms | {"woman": USED.sex == "F"}).astype(float))
    expected = sm.Logit(USED.ill, x).fit(disp=False).params
    found = {row["term"]: row["estimate"] for row in fit.coefficients}
    np.testing.assert_allclose([found[term] for term in x.columns[1:]], expected[1:], atol=1e-7)
    whole = assert_accounts_for_every_row(folder / "fit", fit.summary)
    eligible = ((POOLED.age >= 18) & (POOLED.ward != "c")).sum()
    assert ("Rows that are not eligible", str(len(POOLED) - eligible)) in regression_rows(fit.summary)
    assert list(whole.index) == [*STEPS, "test split", "missing value", "rows used"]
    assert whole.remaining["rows used"] == len(USED) and whole.excluded["unknown: age >= 18"] == POOLED.age.isna().sum()
    assert fit.summary["test_examples"] == (LABELLED.year == 2024).sum()


def test_the_saved_model_takes_only_the_raw_columns_that_it_needs(fit, folder, capsys):
    model = fs.load_model(folder / "fit")
    assert sorted(model.columns) == ["age", "height", "sex", "weight"]
    rows = POOLED[model.columns][:60].copy()
    expected = model.probabilities(rows)
    np.testing.assert_array_equal(model.probabilities(rows.assign(bmi=0)), expected)
    np.testing.assert_allclose(model.probabilities(rows.to_numpy()[7:8]), expected[7:8], atol=1e-6)

    rows.to_csv(folder / "new.csv", index=False)
    assert main(["predict", str(folder / "fit"), str(folder / "new.csv")]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 61

    model.export(folder / "model.onnx")
    rows.loc[0, ["weight", "height"]] = 70, 0
    inputs = {name: cells.to_numpy(object if name == "sex" else float) for name, cells in rows.items()}
    (found,) = onnxruntime.InferenceSession(folder / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(found[1:], expected[1:], atol=1e-6)
    assert np.isnan(found[0]).all()
    with pytest.raises(fs.InputError, match="is undefined, where weight is 70"):
        model.predict(rows)
    with pytest.raises(fs.InputError, match="sex holds nothing like this"):
        model.predict(rows[1:].assign(sex=2))


def test_describe_and_evaluate_account_for_every_row(fit, folder):
    keys = NEWTON | {"data.source": str(folder / "sites")}
    fs.describe(config=fs.load_config(None, keys), out=folder / "table1")
    described = json.loads((folder / "table1" / "description.json").read_text())
    assert_accounts_for_every_row(folder / "table1", described)
    assert main(["evaluate", str(folder / "fit"), str(folder / "sites"), "--out", str(folder / "scores")]) == 0
    scores = json.loads((folder / "scores" / "validation.json").read_text())
    assert assert_accounts_for_every_row(folder / "scores", scores).remaining["rows used"] == len(LABELLED)


@pytest.mark.slow
@pytest.mark.parametrize("has_own_files", [False, True])
def test_a_network_is_tested_on_the_chosen_rows(folder, tmp_path, has_own_files):
    keys = {"data.source": str(folder / "sites")}
    if has_own_files:
        lines = [f"{name},{folder / 'sites' / name}.csv" for name in TABLES]
        (tmp_path / "fleet.csv").write_text("\n".join(["device,data", *lines]))
        keys = {"fleet.table": str(tmp_path / "fleet.csv"), "runtime.engine": "threads"}
    config = fs.load_config(None, KEYS | keys | {"model.name": "linear", "stop.updates": 4})
    result = fs.train(config=config, out=tmp_path / "run")
    whole = assert_accounts_for_every_row(tmp_path / "run", result.summary)
    assert whole.excluded["test split"] == result.summary["test_examples"] == (LABELLED.year == 2024).sum()
    assert whole.excluded["validation split"] > 0 and len(result.model.predict(POOLED[:3])) == 3


@pytest.mark.slow
def test_a_served_fit_equals_its_rehearsal(fit, tmp_path):
    federation = Federation(tmp_path, *TABLES)
    for name, rows in TABLES.items():
        federation.join(name, rows, expressions=fs.load_config(None, NEWTON).expressions.shown)
    served = federation.serve(NEWTON | {"stop.updates": None}).result(SOON)
    for ours, theirs in zip(served.coefficients, fit.coefficients, strict=True):
        assert ours["estimate"] == pytest.approx(theirs["estimate"], abs=1e-6)
    assert read_flow(federation.out) == read_flow(fit._folder)


@pytest.mark.slow
def test_a_derived_text_needs_no_declaration_under_example_level_privacy(folder, tmp_path):
    keys = {key: value for key, value in KEYS.items() if not key.endswith("where")}
    keys |= {"data.source": str(folder / "sites"), "model.name": "linear", "stop.updates": 2, "privacy.epsilon": 3}
    keys |= {"privacy.level": "example", "privacy.public": {"ill": [0, 1], "bmi": [10, 50], "woman": [0, 1]}}
    result = fs.train(config=fs.load_config(None, keys), out=tmp_path / "run")
    assert result.model._encoding.tabular.columns[1].categories == ["ancient", "middle", "old", "young"]
    assert not read_flow(tmp_path / "run")


@pytest.mark.slow
def test_a_site_that_excludes_two_people_rounds_its_whole_flow(tmp_path):
    keys = KEYS | {"data.where": ["age >= 18", "height < 2.4"], "stop.updates": 4}
    north = TABLES["north"].copy()
    north.loc[north.index[north.age > 20][:2], "height"] = 2.5
    federation = Federation(tmp_path, *TABLES)
    for name, rows in (TABLES | {"north": north}).items():
        federation.join(name, rows, expressions=fs.load_config(None, keys).expressions.shown)
    summary = federation.serve(keys).result(SOON).summary
    flow = pd.DataFrame(read_flow(federation.out)).set_index("site")
    assert flow.rounded["north"].all() and not (flow.loc["north", ["excluded", "remaining"]] % 5).any(axis=None)
    assert not flow.rounded["south"].any() and flow.remaining["south"].iloc[0] == 400
    assert flow.remaining["all"].iloc[0] == summary["rows_read"] and summary["counts_rounded"]
    own_copy = fs.load_model(tmp_path / "north")
    assert len(own_copy.predict(north[own_copy.columns])) == 400
