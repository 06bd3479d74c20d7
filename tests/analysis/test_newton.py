"""Exact fits, against statsmodels, lifelines and scikit-learn on the pooled rows."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn.linear_model import LogisticRegression

import fedjax_ssp as fs
from fedjax_ssp.analysis import newton as solver
from fedjax_ssp.analysis import terms
from fedjax_ssp.analysis.design import Sample
from fedjax_ssp.analysis.sums import DERIVATIVES, DerivativesRequest
from fedjax_ssp.cli import main
from fedjax_ssp.models.families import COX, family
from fedjax_ssp.report.statistics_text import coefficient_table
from tests.analysis.trials import as_table, assert_same_fit, by_lifelines, by_statsmodels, newton, trial
from tests.helpers import patients

PLAIN_SANDWICH = {"use_correction": False, "df_correction": False}
ROWS = patients(300).dropna()


def test_a_logistic_regression_over_four_centres():
    rows = trial("indo_rct")
    result = newton(rows, "outcome", "site", data__positive="1_yes")
    rows = rows.assign(outcome=1 * (rows.outcome == "1_yes"))
    assert_same_fit(result, by_statsmodels("logit", "outcome ~ age + risk + gender + rx", rows))
    assert result.summary["exchanges"] <= 10 and result.summary["test_examples"] == 0 and "auc" not in result.summary
    by_hand = as_table(result).estimate @ [
        1,
        rows.age[0],
        rows.risk[0],
        rows.gender[0] == "2_male",
        rows.rx[0] != "0_placebo",
    ]
    assert result.model.probabilities(rows[:1])[0, 1] == pytest.approx(1 / (1 + np.exp(-by_hand)), abs=1e-6)


@pytest.mark.parametrize("standardise", [True, False])
def test_a_linear_regression_in_the_columns_own_units(standardise):
    rows = trial("rotterdam")[["year", "age", "meno", "size", "nodes", "pgr"]].assign(
        size=lambda rows: rows["size"].str[:1]
    )
    rows = rows.assign(size=rows["size"].map({"<": "small", "2": "middle", ">": "large"}))
    keys = {"data__task": "regression", "data__devices": 5, "data__standardise": standardise, "data__missing": []}
    result = newton(rows, "pgr", **keys)
    assert_same_fit(result, by_statsmodels("ols", "pgr ~ year + age + meno + size + nodes", rows))
    assert result.model.predict(rows).mean() == pytest.approx(rows.pgr.mean(), rel=1e-4)


def test_a_cox_model_with_ties_is_stratified_by_site():
    rows = trial("cancer").dropna(subset="inst")
    result = newton(
        rows, "status", "inst", data__time_column="time", data__positive=2, data__accept_differences=["ecog"]
    )
    complete = rows.dropna().assign(status=rows.status - 1)
    assert_same_fit(result, by_lifelines(complete, "time", "status", strata="inst"))
    assert (result.summary["incomplete_rows"], result.summary["events"]) == (1, complete.status.sum())
    coarse = complete.assign(time=complete.time // 100).drop(columns="inst")
    assert_same_fit(newton(coarse, "status", data__time_column="time"), by_lifelines(coarse, "time", "status"))


def test_people_with_several_rows_get_robust_errors():
    rows = trial("pbcseq").dropna().astype({"hepato": int})
    result = newton(rows, "hepato", data__devices=3)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": rows.id} | PLAIN_SANDWICH}
    assert_same_fit(result, by_statsmodels("logit", "hepato ~ trt + age + sex + bili + albumin", rows, **options))
    assert result.summary["people"] == rows.id.nunique()

    rows = trial("cgd")  # without ties, which lifelines' sandwich does not allow for
    rows = rows.assign(
        gap=rows.tstop - rows.tstart + np.linspace(0, 0.5, len(rows)), treat=1 * (rows.treat != "placebo")
    )
    rows = rows.drop(columns=["tstart", "tstop", "center"])
    assert_same_fit(
        newton(rows, "status", data__time_column="gap"), by_lifelines(rows, "gap", "status", cluster_col="id")
    )


@pytest.mark.parametrize(("kind", "label"), [("ols", "albumin"), ("logit", "hepato")])
def test_few_clusters_get_the_small_sample_factor(kind, label):
    rows = trial("pbcseq").dropna().astype({"hepato": int}).query("id <= 40")[["id", "age", "bili", label]]
    expected = by_statsmodels(kind, f"{label} ~ age + bili", rows, cov_type="cluster", cov_kwds={"groups": rows.id})
    assert_same_fit(newton(rows, label), expected)


def test_many_levels_in_a_sparse_matrix_and_in_blocks_give_the_same_fit(monkeypatch):
    monkeypatch.setattr(family, "_BLOCK_CELLS", 500)
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"area": rng.integers(10, 40, 1500), "x": rng.normal(size=1500), "site": np.arange(1500) % 2})
    rows = rows.assign(ill=1 * (rng.logistic(size=1500) < rows.x), days=rng.integers(1, 200, 1500))
    keys = {"data__categories": ["area"], "data__features": ["area", "x"]}
    expected = by_statsmodels("logit", "ill ~ area + x", rows.astype({"area": str}))
    assert_same_fit(newton(rows, "ill", "site", **keys), expected)
    levels = pd.get_dummies(rows, columns=["area"], prefix_sep="=", drop_first=True)
    expected = by_lifelines(levels, "days", "ill", strata="site")
    assert_same_fit(newton(rows, "ill", "site", data__time_column="days", **keys), expected)


def test_a_reference_level_with_no_complete_row_gives_way_to_the_next():
    rows = ROWS.assign(age=ROWS.age.mask(ROWS.ward == "heart"), ill=1 * (ROWS.ill == "yes"), smokes=1 * ROWS.smokes)
    result = newton(rows, "ill", "hospital")
    assert_same_fit(result, by_statsmodels("logit", "ill ~ age + smokes + ward", rows.dropna()))
    assert result.summary["references"] == {"ward": "lung"} and "so the reference is" in result.summary["notes"][0]
    with pytest.raises(fs.InputError, match=r"model\.reference: no row that is used has ward=heart"):
        newton(rows, "ill", "hospital", model__reference={"ward": "heart"})


def test_a_declared_order_gives_the_reference_and_the_order_of_the_terms():
    order = ["skin", "lung", "heart"]
    for rows, keys in [
        (ROWS, {"data__levels": {"ward": order}}),
        (ROWS.astype({"ward": pd.CategoricalDtype(order)}), {}),
    ]:
        result = newton(rows, "ill", "hospital", **keys)
        assert [term for term in as_table(result).index if "ward" in term] == ["ward=lung", "ward=heart"]


def test_an_odds_ratio_near_one_is_printed_with_the_digits_that_tell_it_from_its_interval():
    row = {
        "term": "income",
        "estimate": -3.3e-5,
        "std_error": 5e-6,
        "ci_low": -4.3e-5,
        "ci_high": -2.3e-5,
        "p_value": 0,
    }
    assert coefficient_table([row], "logistic")[1][0][3:5] == ["0.9999670", "0.9999570 to 0.9999770"]


def test_with_ties_each_persons_score_is_the_derivative_of_efrons_weighted_likelihood():
    rng = np.random.default_rng(0)
    x, times, events, beta = rng.normal(size=(30, 1)), rng.integers(0, 6, 30), rng.random(30) < 0.7, np.array([0.4])

    def gradient(weights):
        total, hazards = 0, weights * np.exp(x @ beta)
        for time in np.unique(times[events]):
            tied = events & (times == time)
            total -= weights[tied] @ x[tied, 0]
            for share in np.arange(tied.sum()) / tied.sum():
                at_risk = hazards * ((times >= time) - share * tied)
                total += weights[tied].mean() * at_risk @ x[:, 0] / at_risk.sum()
        return total

    people = np.arange(30) // 3
    scores = [(gradient(1 + 1e-6 * (people == one)) - gradient(1 - 1e-6 * (people == one))) / 2e-6 for one in range(10)]
    sample = Sample(COX, x, np.copysign(times, events - 0.5), people)
    *_, ours, middle = DERIVATIVES.answer(sample, DerivativesRequest(coefficients=beta, by_person=True))
    assert (ours, middle) == pytest.approx((gradient(np.ones(30)), np.square(scores).sum()))


def test_a_reference_level_and_missing_values():
    first, other = (as_table(newton(ROWS, "ill", "hospital", model__reference=one)) for one in ({}, {"Ward": "Lung"}))
    assert (
        other.estimate["ward=heart"] == pytest.approx(-first.estimate["ward=lung"]) and "ward=lung" not in other.index
    )
    dropped, marked = (newton(patients(300), "ill", "hospital", model__missing_values=how) for how in (None, "mark"))
    pd.testing.assert_frame_equal(as_table(dropped), first)
    assert (dropped.summary["incomplete_rows"], marked.summary["examples"]) == (300 - len(ROWS), 300)
    assert {"age is missing", "ward is missing"} <= {*as_table(marked).index}


def test_a_ridge_is_that_of_scikit_learn():
    rows = ROWS[["age", "smokes", "ill"]]
    ours = as_table(newton(rows, "ill", model__ridge=20, data__standardise=False))
    theirs = LogisticRegression(C=1 / 20, solver="newton-cholesky", tol=1e-12).fit(rows[["age", "smokes"]], rows.ill)
    assert [*ours.estimate] == pytest.approx([*theirs.intercept_, *theirs.coef_[0]]) and ours.p_value.isna().all()


@pytest.mark.parametrize(
    ("rows", "named"),
    [
        (ROWS.assign(months=12 * ROWS.age), "collinear.*: age, months"),
        (ROWS.assign(ill=ROWS.ill.mask(ROWS.ward == "skin", "no")), "Separation: .* from ward=skin, so"),
        (ROWS.assign(ill=1 * (ROWS.age > 50)), "Separation: .* from age"),
    ],
)
def test_a_fit_that_does_not_exist_is_named(rows, named, tmp_path):
    with pytest.raises(fs.RunError, match=named):
        newton(rows, "ill", "hospital", tmp_path, data__group_column="none")
    assert not (tmp_path / "coefficients.csv").exists()
    result = newton(rows, "ill", "hospital", model__ridge=1, data__group_column="none")
    assert pd.Series(result.summary["notes"]).str.contains(named).any() and as_table(result).p_value.isna().all()


def test_other_fits_that_fail(monkeypatch):
    times = ROWS.assign(days=np.arange(len(ROWS)) + 1.0)
    with pytest.raises(fs.RunError, match=r"Separation: .* from smokes"):
        newton(times.assign(ill=times.ill.mask(times.smokes, "no")), "ill", "hospital", data__time_column="days")
    result = newton(times.assign(beds=times.hospital.str.len()), "ill", "hospital", data__time_column="days")
    assert "No estimate for beds" in result.summary["notes"][0] and "beds" not in as_table(result).index
    monkeypatch.setattr(solver, "MAX_ITERATIONS", 2)
    with pytest.raises(fs.RunError, match="did not converge"):
        newton(ROWS, "ill", "hospital")


def test_an_outlier_is_no_separation():
    rows = ROWS[["age", "smokes", "ill"]].assign(ill=1 * (ROWS.ill == "yes"), smokes=1 * ROWS.smokes)
    expected = by_statsmodels("logit", "ill ~ age + smokes", rows)
    assert_same_fit(newton(pd.concat([rows, rows[:1].assign(age=1e5, ill=1)]), "ill", data__missing=[]), expected)


@pytest.mark.parametrize(
    "keys",
    [
        {"model.name": "mlp"},
        {"privacy.level": "example", "privacy.epsilon": 1},
        {"data.class_weights": "balanced"},
        {"model.reference": {"ward": "eye"}},
        {"data.features": ["wardd"]},
        {"model.ridge": 1, "method.name": "fedavg"},
        {"data.test_share": 0, "method.name": "fedavg"},
    ],
)
def test_what_does_not_fit_is_refused_by_name(keys):
    with pytest.raises(fs.InputError, match=f"^{next(iter(keys))}"):
        newton(ROWS, "ill", "hospital", **keys)


def test_a_named_feature_is_never_left_out_and_the_summary_has_the_loss():
    with pytest.raises(fs.InputError, match=r"data\.features: empty would have no term"):
        newton(ROWS.assign(empty=np.nan), "ill", "hospital", **{"data.features": ["age", "empty"]})
    rows = ROWS.dropna()
    result = newton(rows, "ill", "hospital")
    risks = result.model.probabilities(rows)[:, 1]
    assert result.summary["train_loss"] == pytest.approx(
        -np.log(np.where(rows.ill == "yes", risks, 1 - risks)).mean(), 1e-5
    )


def test_the_folder_of_a_fit(tmp_path, capsys):
    ROWS.assign(ward=ROWS.ward.replace("skin", "<b>skin")).to_csv(path := tmp_path / "rows.csv", index=False)
    keys = [
        "--data.label_column",
        "ill",
        "--data.device_column",
        "hospital",
        "--data.test_share",
        "0.3",
        "--data.bins",
        "3",
    ]
    command = [
        "train",
        "--data.source",
        str(path),
        "--method.name",
        "newton",
        "--out",
        str(out := tmp_path / "fit"),
        *keys,
    ]
    assert main(command) == 0 and "Odds ratio" in capsys.readouterr().out
    assert [*pd.read_csv(out / "coefficients.csv")] == ["term", "estimate", "std_error", "ci_low", "ci_high", "p_value"]
    assert (
        json.loads((out / "summary.json").read_text())["auc"] > 0.8 and "<b>" not in (out / "report.html").read_text()
    )
    assert {"forest", "roc", "calibration", "decision_curve", "shapes"} == {*fs.figures(out)}
    assert main([*command, "--model.ridge", "2"]) == 2 and "model.ridge was 1.0" in capsys.readouterr().err


def test_an_unknown_outcome_is_not_passed_off_as_negative():
    rows = ROWS.dropna().reset_index(drop=True)
    rows.loc[:6, "ill"] = "Unknown"

    def fitted(**keys):
        return newton(rows, "ill", "hospital", **{"data.positive": ["yes"]} | keys).summary["examples"]

    with pytest.raises(fs.InputError, match="ill must be a known outcome, but is 'Unknown'"):
        fitted()
    assert [fitted(**{"data.missing": codes}) for codes in (["unknown"], [])] == [len(rows) - 7, len(rows)]


def test_categories_whose_features_do_not_fit_in_memory_are_refused(monkeypatch):
    rows = pd.DataFrame({"zip": np.arange(2000) % 100, "site": "north", "ill": np.arange(2000) % 3 == 0})
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=10**6))
    monkeypatch.setattr(terms, "SPARSE_FROM", 1000)
    with pytest.raises(fs.InputError, match="zip alone makes 100"):
        newton(rows, "ill", "site", data__categories=["zip"], data__group_column="none")
