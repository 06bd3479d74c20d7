"""The saved model of a formula or an offset: its predictions, its explanations, its export, and real sites."""

import io
import json

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import logit

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from tests.analysis.test_formulas import ROWS, assert_agrees, fit, harrell, pooled, with_few
from tests.analysis.trials import as_table, newton
from tests.sites.federation import SOON, Federation

FORMULA = "visits ~ treated * sex + ward:log(crp) + spline(age, 40, 55, 65, 75) + site"
KEYS = {"model.family": "poisson", "model.offset": "log(days)"}
RAW = ["site", "age", "crp", "ward", "sex", "treated", "days"]
# Far beyond the knots, too.
NEW = ROWS[RAW][:40].assign(age=np.linspace(5, 120, 40), days=np.arange(1, 41))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formula")
    NEW.to_csv(folder / "new.csv", index=False)
    fit(FORMULA, device="site", out=folder / "fit", **KEYS)
    return folder


@pytest.fixture(scope="module")
def expected():
    return pooled(FORMULA.replace("log(", "np.log("), family=sm.families.Poisson, offset=np.log(ROWS.days))


def predicted(capsys, *arguments):
    capsys.readouterr()
    assert main(["predict", *map(str, arguments)]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


def total_of(reasons):
    return reasons.filter(like="contribution").sum(axis=1)


def test_the_saved_model_takes_raw_columns_and_so_does_its_graph(run, expected, capsys):
    means = expected.predict(NEW, offset=np.log(NEW.days))
    np.testing.assert_allclose(predicted(capsys, run / "fit", run / "new.csv").prediction, means, rtol=1e-5)
    fs.load_model(run / "fit").export(run / "fit.onnx")
    session = onnxruntime.InferenceSession(run / "fit.onnx")
    kinds = {given.name: object if "string" in given.type else float for given in session.get_inputs()}
    assert sorted(kinds) == sorted(RAW)
    (exported,) = session.run(None, {name: NEW[name].to_numpy(kind) for name, kind in kinds.items()})
    np.testing.assert_allclose(exported, means, rtol=1e-5)


def test_evaluate_takes_the_site_from_the_files_names(run, expected, capsys):
    (run / "sites").mkdir()
    for site, rows in ROWS.groupby("site"):
        rows[[*RAW[1:], "visits"]].to_csv(run / "sites" / f"{site}.csv", index=False)
    capsys.readouterr()
    assert main(["evaluate", str(run / "fit"), str(run / "sites")]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected.deviance / len(ROWS), rel=1e-5)


def test_the_report_draws_the_splines_curve(run, expected):
    ages, effects, _ = json.loads((run / "fit" / "curves.json").read_text())["shapes"]["columns"]["age"]
    curve = harrell(ages, 40, 55, 65, 75) @ expected.params.filter(like="harrell")
    assert (ages[0], ages[-1]) == (40, 75) and np.ptp(curve - effects) < 1e-5


def test_a_formulas_contributions_add_up_and_are_ranked(run, capsys):
    reasons = predicted(capsys, run / "fit", run / "new.csv", "--explain")
    assert np.ptp(np.log(reasons.prediction) - total_of(reasons)) < 1e-5
    assert (np.diff(reasons.filter(like="contribution_").abs()) <= 0).all()
    assert reasons.reason_1.iloc[-1] == "spline(age, 40, 55, 65, 75)"
    assert {"treated:sex", "ward:log(crp)", "log(days)"} <= {*reasons.filter(like="reason").to_numpy().ravel()}


@pytest.mark.parametrize("bins", [0, 6])
def test_a_scorecard_is_explained_against_the_average_row(bins, tmp_path, capsys):
    rows = ROWS[["age", "ward", "died"]]
    model = newton(rows, "died", out=tmp_path / "fit", data__bins=bins, model__reference={"ward": "lung"}).model
    rows.to_csv(tmp_path / "new.csv", index=False)
    reasons = predicted(capsys, tmp_path / "fit", tmp_path / "new.csv", "--explain", "--probabilities")
    average = model.probabilities(pd.DataFrame({"age": [rows.age.mean()], "ward": ["lung"]}))[0, 1]
    np.testing.assert_allclose(total_of(reasons), logit(reasons.p_1) - logit(average), atol=1e-5)
    assert reasons.reason_2.isna().equals(rows.ward == "lung")


def test_another_model_is_not_explained(tmp_path, capsys):
    config = fs.Config(model={"name": "mlp", "hidden": [2]}, data={"devices": 1}, method={"name": "fedavg"})
    data = fs.from_frame(ROWS[["age", "died"]], "died")
    fs.train(data=data, config=config.replace(stop={"updates": 1}), out=tmp_path / "run")
    assert main(["predict", str(tmp_path / "run"), str(tmp_path / "new.csv"), "--explain"]) == 2
    assert "this model is mlp" in capsys.readouterr().err


@pytest.mark.parametrize("features", [[], ["age", "ward"]])
def test_an_offset_and_weights_without_a_formula_are_no_terms(features):
    rows = ROWS[["age", "ward", "days", "w", "score"]]
    result = newton(rows, "score", data__features=features, model__offset="sqrt(days)", model__weights="w")
    expected = pooled("score ~ age + ward", offset=np.sqrt(rows.days), var_weights=rows.w)
    np.testing.assert_allclose(as_table(result).estimate, expected.params.iloc[[0, 3, 1, 2]], rtol=1e-6)
    np.testing.assert_allclose(result.model.predict(rows.drop(columns="w")), expected.fittedvalues, rtol=1e-5)


def test_an_offset_that_never_varied_still_counts_in_a_prediction():
    model = fit("visits ~ 1", ROWS.assign(days=30), **KEYS).model
    rates = model.predict(pd.DataFrame({"days": [30, 60]}))
    np.testing.assert_allclose(rates, ROWS.visits.mean() * np.array([1, 2]), rtol=1e-5)


def test_an_offset_may_be_a_term_too():
    expected = pooled("score ~ age * sex", offset=ROWS.age)
    assert_agrees(fit("score ~ age * sex", model__offset="age"), expected)


def test_a_missing_weight_is_not_marked():
    rows = ROWS[["age", "w", "score"]].mask(np.arange(3) == ROWS.index.to_numpy()[:, None] % 20)
    with pytest.raises(fs.InputError, match=r"model\.weights: a row lacks its value.*not missing\(w\)"):
        newton(rows, "score", model__weights="w", model__missing_values="mark")


def serve(federation, keys, tables):
    """Start a fit at sites whose own config has the same formulas, so that they approve it by themselves."""
    served = federation.serve(keys | {"data.label_column": "visits", "stop.updates": None})
    for site, rows in tables.items():
        federation.join(site, rows, expressions=fs.load_config(None, keys).expressions.shown, group_column="none")
    return served


@pytest.mark.slow
def test_real_sites_give_the_local_fit_and_keep_a_model_that_needs_no_weights(tmp_path):
    keys = KEYS | {"model.formula": FORMULA, "model.weights": "w", "model.propensity": "treated ~ year + C(stage)"}
    tables = {site: rows.drop(columns="site") for site, rows in ROWS.groupby("site")}
    federation = Federation(tmp_path, *tables)
    served = serve(federation, keys, tables)
    local = fs.train(config=fs.load_config(None, keys | {"data.source": str(tmp_path / "tables")}))
    np.testing.assert_allclose(as_table(served.result(SOON)), as_table(local), rtol=1e-8)
    assert "site=west" in as_table(local).index
    for folder in (federation.out, tmp_path / "north" / "model"):
        np.testing.assert_allclose(fs.load_model(folder).predict(NEW), local.model.predict(NEW), rtol=1e-5)


@pytest.mark.slow
def test_a_site_sends_no_derivative_over_a_rare_cell_without_its_consent(tmp_path):
    keys = {"model.formula": "visits ~ sex * ward + age", "model.family": "poisson"}
    rows = with_few(ROWS, (ROWS.site == "north") & (ROWS.sex == "f") & (ROWS.ward == "heart"))
    (finding,) = fit(keys["model.formula"], rows, "site", model__family="poisson").summary["at_real_sites"]
    assert finding.startswith("Site 'north' would need its officer's approval")
    tables = {site: own.drop(columns="site") for site, own in rows.groupby("site")}
    federation = Federation(tmp_path, *tables)
    with pytest.raises((fs.InputError, fs.RunError), match=r"north.*a cell of an interaction"):
        serve(federation, keys, tables).result(SOON)
