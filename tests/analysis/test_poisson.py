"""Poisson regression, against statsmodels and scikit-learn on the pooled rows."""

import re

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance, mean_squared_error, r2_score

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.report.statistics_text import coefficient_table
from tests.analysis.trials import as_table, assert_same_fit, estimates_of, newton, poisson_glm, trial, visits
from tests.helpers import code_blocks

ROWS = visits(600)
FORMULA = "visits ~ age + ward"


def poisson(rows, label="visits", device="site", out=None, **keys):
    return newton(rows, label, device, out, **{"model.family": "poisson"} | keys)


def test_lengths_of_stay_at_seventeen_hospitals():
    rows = trial("azpro")
    result = poisson(rows, "los", "hospital", data__group_column="none")
    expected = poisson_glm("los ~ procedure + sex + age75 + admit", rows)
    assert_same_fit(result, estimates_of(expected))
    np.testing.assert_allclose(result.model.predict(rows), expected.predict(rows), rtol=1e-5)

    summary = result.summary
    assert summary["dispersion"] == pytest.approx(expected.pearson_chi2 / expected.df_resid)
    assert summary["train_loss"] == pytest.approx(expected.deviance / len(rows))
    factors = expected.model.fit(cov_type="HC0").bse / expected.bse
    assert f"are {factors.min():.2f} to {factors.max():.2f} times as large" in summary["notes"][0]
    header, cells = coefficient_table(result.coefficients, summary["family"])
    ratios = [float(row[header.index("Rate ratio")]) for row in cells]
    assert ratios == pytest.approx(np.exp(expected.params).tolist(), rel=1e-3)


@pytest.mark.parametrize("standardise", [True, False])
@pytest.mark.parametrize("highest", [1, 3])
def test_counts_that_look_like_classes(highest, standardise):
    rows = ROWS.assign(visits=ROWS.visits.clip(upper=highest))
    result = poisson(rows, data__standardise=standardise)
    assert_same_fit(result, estimates_of(poisson_glm(FORMULA, rows)))
    assert result.model.classes is None and result.summary["events"] == (rows.visits > 0).sum()
    assert result.summary["notes"] == []


@pytest.mark.parametrize("people", [30, 200])
def test_people_with_several_rows_get_clustered_errors(people):
    rows = ROWS.assign(patient=np.arange(len(ROWS)) % people).drop(columns="site")
    options = {"groups": rows.patient, "use_correction": people < 50, "df_correction": False}
    expected = poisson_glm(FORMULA, rows, cov_type="cluster", cov_kwds=options)
    assert_same_fit(poisson(rows, device=None, data__group_column="patient"), estimates_of(expected))


def test_large_counts_and_a_step_that_overshoots():
    rng = np.random.default_rng(0)
    large = ROWS.assign(visits=rng.poisson(np.exp(12 + ROWS.age / 20)))
    assert_same_fit(poisson(large), estimates_of(poisson_glm(FORMULA, large)))

    # From the mean of all, the first step puts the small group's log rate near 2,000.
    rows = pd.DataFrame({"exposed": 1 * (np.arange(12_000) < 6), "site": np.arange(12_000) % 2})
    rows["visits"] = rng.poisson(np.where(rows.exposed, 100_000, 0.5))
    rates = rows.groupby("exposed").visits.mean()
    estimates = as_table(poisson(rows, data__group_column="none", data__missing=[])).estimate
    assert estimates.tolist() == pytest.approx(np.log([rates[0], rates[1] / rates[0]]))


def test_a_level_with_only_zeros_is_separation():
    rows = ROWS.assign(visits=ROWS.visits.mask(ROWS.ward == "skin", 0))
    with pytest.raises(fs.RunError, match=r"Separation: .* from ward=skin, so"):
        poisson(rows)
    result = poisson(rows, model__ridge=1)
    assert "Separation" in result.summary["notes"][0] and as_table(result).p_value.isna().all()
    with pytest.raises(fs.RunError, match="All 600 rows have the same outcome"):
        poisson(ROWS.assign(visits=0))


@pytest.mark.parametrize(("column", "level"), [("ward", "skin"), ("diet", "mixed")])
def test_a_separation_by_the_reference_level_names_that_level(column, level):
    rows = ROWS.assign(diet=np.where(ROWS.index % 3, "mixed", "vegan"))
    with pytest.raises(fs.RunError, match=rf"from {column}={level} \(the reference level\), so"):
        poisson(rows.assign(visits=rows.visits.mask(rows[column] == level, 0)), model__reference={column: level})


def test_a_ridge_is_that_of_scikit_learn():
    rows = ROWS[["site", "age", "visits"]]
    ours = as_table(poisson(rows, model__ridge=5000, data__standardise=False)).estimate
    theirs = PoissonRegressor(alpha=5000 / len(rows), solver="newton-cholesky", tol=1e-12)
    theirs.fit(rows[["age"]], rows.visits)
    assert ours.tolist() == pytest.approx([theirs.intercept_, *theirs.coef_])


def test_bins_give_a_linear_spline_of_the_log_rate():
    result = poisson(ROWS[["site", "age", "visits"]], data__bins=3, model__ridge=0)
    pieces = [[float(end) for end in term.split()[2::2]] for term in as_table(result).index[1:]]
    spline = {f"piece{at}": ((ROWS.age - low) / (high - low)).clip(0, 1) for at, (low, high) in enumerate(pieces)}
    expected = poisson_glm(f"visits ~ {' + '.join(spline)}", ROWS.assign(**spline))
    assert len(pieces) > 1
    np.testing.assert_allclose(result.model.predict(ROWS), expected.predict(), rtol=1e-5)


@pytest.mark.parametrize("label", [-1, 2.5])
def test_a_label_that_is_no_count_is_refused(label, caplog):
    rows = ROWS.assign(visits=ROWS.visits.astype(float).mask(ROWS.index == 7, label))
    with pytest.raises(fs.InputError, match=r"model\.family: poisson needs a count"):
        poisson(rows, data__missing=[])
    with pytest.raises(fs.InputError, match=r"model\.family: poisson needs a count"):
        fs.evaluate(poisson(ROWS, data__missing=[]).model, fs.from_frame(rows, "visits"))
    assert len(re.findall(rf"row \d+: visits must fit model.family, but is '{label}", caplog.text)) == 2


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"model.family": "poison"}, "must be one of .* Did you mean"),
        ({"data.task": "classification"}, "data.task is classification"),
        ({"data.positive": ["1"]}, "data.positive"),
        ({"data.time_column": "age"}, "data.time_column is set"),
        ({"model.family": "cox"}, "data.time_column is not set"),
        ({"model.family": "logistic", "label": "age"}, "logistic needs classes"),
        ({"model.family": "logistic"}, "logistic takes two classes.* linear or poisson"),
    ],
)
def test_a_family_that_does_not_fit_is_refused_by_name(keys, reason):
    with pytest.raises(fs.InputError, match=rf"^model\.family: .*{reason}"):
        poisson(ROWS, **keys)


def test_a_saved_model_predicts_is_scored_and_is_exported(tmp_path, capsys):
    training, new = ROWS[:400], ROWS[400:]
    poisson(training, out=tmp_path / "fit")
    expected = poisson_glm(FORMULA, training).predict(new).to_numpy()
    model = fs.load_model(tmp_path / "fit")
    np.testing.assert_allclose(model.predict(new), expected, rtol=1e-5)
    assert "Rate ratio" in (tmp_path / "fit/report.html").read_text()

    scores = fs.evaluate(model, fs.from_frame(new, "visits", "site"))
    metrics = {"loss": mean_poisson_deviance, "squared_error": mean_squared_error, "r2": r2_score}
    for name, metric in metrics.items():
        assert scores[name] == pytest.approx(metric(new.visits, expected), rel=1e-4)

    new.to_csv(tmp_path / "new.csv", index=False)
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "fit"), str(tmp_path / "new.csv")]) == 0
    np.testing.assert_allclose(np.array(capsys.readouterr().out.split()[1:], float), expected, rtol=1e-5)

    model.export(tmp_path / "model.onnx")
    inputs = {"age": new.age.to_numpy(float), "ward": new.ward.to_numpy(object)}
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)
    np.testing.assert_allclose(exported, expected, rtol=1e-5)


def test_training_does_not_take_log_rates_for_counts(tmp_path):
    poisson(ROWS, out=tmp_path / "fit")
    config = fs.Config(model={"name": "linear", "start_from": str(tmp_path / "fit")}, data={"task": "regression"})
    with pytest.raises(fs.InputError, match=r"model\.start_from: it is a poisson regression"):
        fs.train(data=fs.from_frame(ROWS, "visits", "site"), config=config)


def test_the_manuals_example():
    ((_, program),) = code_blocks("docs/how-to/statistics-counts.md")
    names = {}
    exec(program, names)
    assert round(names["rate_ratios"]["procedure"], 2) == 2.61
    assert round(names["result"].summary["dispersion"], 2) == 3.21
