"""The calibration, thresholds and subgroups of `evaluate`, against statsmodels and lifelines on the pooled rows."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import logit
from statsmodels.stats.proportion import proportion_confint

import fedjax_ssp as fs
from fedjax_ssp.analysis import settings
from fedjax_ssp.analysis.local_ask import LocalAsk, all_rows_of
from fedjax_ssp.analysis.local_evaluation import by_test_site
from fedjax_ssp.analysis.new_rows import read_for
from fedjax_ssp.analysis.validation import validate
from fedjax_ssp.report.statistics_pages import read_validation_page
from tests.analysis.trials import by_lifelines, newton, trial
from tests.helpers import code_blocks

pytestmark = pytest.mark.usefixtures("one_accelerator")
STAYS = trial("azpro").assign(long=lambda rows: 1 * (rows.los > 9), hospital=lambda rows: rows.hospital.round(1))
OLD, NEW = STAYS[STAYS.hospital < 4], STAYS[STAYS.hospital >= 5]
FEATURES = ["procedure", "sex", "age75", "admit"]
LINE = ("calibration_slope", "calibration_intercept", "oe_ratio")


def interval(scores, name):
    return [scores[name], scores[f"{name}_low"], scores[f"{name}_high"]]


def of_last(fit):
    return [fit.params[-1], *fit.conf_int()[-1]]


def logistic_calibration(y, risks, **options):
    y, log_odds = np.asarray(y), logit(np.asarray(risks, float))
    slope = sm.GLM(y, sm.add_constant(log_odds), sm.families.Binomial()).fit(tol=1e-12, **options)
    large = sm.GLM(y, np.ones(len(y)), sm.families.Binomial(), offset=log_odds).fit(tol=1e-12, **options)
    return [*of_last(slope), *of_last(large), y.sum() / np.asarray(risks, float).sum()]


def calibration_in(scores):
    return [*interval(scores, LINE[0]), *interval(scores, LINE[1]), scores["oe_ratio"]]


def as_at_sites(model, rows, label, site, **overrides):
    """Return the validation from what real sites would disclose of these rows."""
    config = settings.for_validation(model, {key.replace("__", "."): value for key, value in overrides.items()})
    data, _ = read_for(model, fs.from_frame(rows, label, site), config)
    sites = {name: test._replace(min_cell_size=5) for name, test in by_test_site(all_rows_of(data)).items()}
    return validate(LocalAsk(model, None, sites, []), model, config)


@pytest.fixture(scope="module")
def model():
    return newton(OLD, "long", "hospital", data__features=FEATURES).model


def test_the_calibration_is_that_of_statsmodels_locally_and_from_sites(model):
    scores = fs.evaluate(model, fs.from_frame(NEW, "long", "hospital"))
    at_sites = as_at_sites(model, NEW, "long", "hospital")
    assert "calibration_estimated" not in at_sites.scores
    one = NEW[NEW.hospital == 6.5]
    for rows, found in [
        (NEW, scores),
        (NEW, at_sites.scores),
        (one, scores["sites"]["6.5"]),
        (one, at_sites.sites["6.5"]),
    ]:
        expected = logistic_calibration(rows.long, model.probabilities(rows)[:, 1])
        assert calibration_in(found) == pytest.approx(expected, abs=1e-5)


def test_people_with_several_rows_get_robust_intervals():
    rows = trial("pbcseq").dropna()
    model = newton(rows[rows.id % 2 == 0], "hepato", data__group_column="id", data__features=["bili", "albumin"]).model
    rows = rows[rows.id % 2 == 1]
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": rows.id.to_numpy(), "use_correction": False}}
    expected = logistic_calibration(rows.hepato, model.probabilities(rows)[:, 1], **robust)
    assert calibration_in(fs.evaluate(model, fs.from_frame(rows, "hepato"))) == pytest.approx(expected, abs=1e-5)


def test_the_slope_of_coxs_model_is_stratified_by_site():
    rows = trial("rotterdam").assign(site=lambda rows: rows.year % 3)
    keys = {"data__time_column": "dtime", "data__features": ["age", "nodes", "grade"]}
    model, new = newton(rows[rows.year < 1988], "death", "site", **keys).model, rows[rows.year >= 1988]
    table = new[["dtime", "death", "site"]].assign(risk=np.ravel(model.predict(new)).astype(float))
    expected = by_lifelines(table, "dtime", "death", strata=["site"]).loc["risk", ["estimate", "ci_low", "ci_high"]]
    for scores in (
        fs.evaluate(model, fs.from_frame(new, "death", "site")),
        as_at_sites(model, new, "death", "site").scores,
    ):
        assert interval(scores, "calibration_slope") == pytest.approx(list(expected), abs=1e-5)
        assert "oe_ratio" not in scores and "calibration_estimated" not in scores


def test_quantities_have_a_slope_and_a_mean_error_and_counts_observed_over_expected():
    y = NEW.los.to_numpy()
    linear, counts = (
        newton(OLD, "los", "hospital", data__features=FEATURES, model__family=name).model
        for name in ("linear", "poisson")
    )
    scores, predictions = fs.evaluate(linear, fs.from_frame(NEW, "los", "hospital")), np.ravel(linear.predict(NEW))
    assert interval(scores, LINE[0]) == pytest.approx(of_last(sm.OLS(y, sm.add_constant(predictions)).fit()), abs=1e-5)
    assert interval(scores, LINE[1]) == pytest.approx(of_last(sm.OLS(y - predictions, y * 0 + 1).fit()), abs=1e-5)
    at_sites = as_at_sites(linear, NEW, "los", "hospital").scores
    assert [at_sites[name] for name in LINE[:2]] == pytest.approx([scores[name] for name in LINE[:2]], abs=0.05)

    scores = fs.evaluate(counts, fs.from_frame(NEW, "los", "hospital"))
    fit = sm.GLM(y, y * 0 + 1, sm.families.Poisson(), offset=np.log(np.ravel(counts.predict(NEW)))).fit(cov_type="HC0")
    assert interval(scores, "oe_ratio") == pytest.approx(np.exp(of_last(fit)), abs=1e-5)
    with pytest.raises(fs.InputError, match=r"eval\.threshold: would have no effect, since only a model of two"):
        fs.evaluate(counts, fs.from_frame(NEW, "los"), overrides={"eval.threshold": 0.3})


def test_a_threshold_a_decision_curve_and_subgroups_are_exact_locally_and_close_from_sites(model, tmp_path):
    rows = NEW.assign(kind=np.where(NEW.sex == 1, "=Male", "<i>Female"))
    keys = {"eval.threshold": 0.3, "data.by": "kind", "data.derive": {"short": "los < 30"}, "data.where": ["short"]}
    scores = fs.evaluate(model, fs.from_frame(rows, "long", "hospital"), overrides=keys, out=tmp_path)
    rows = rows[rows.los < 30].assign(risk=lambda rows: model.probabilities(rows)[:, 1])
    assert scores["rows_left_out"] == {"not met: short": len(NEW) - len(rows)} and len(rows) < len(NEW)
    for found, part in [(scores, rows), *((scores["subgroups"][kind], part) for kind, part in rows.groupby("kind"))]:
        is_ill, is_called = part.long == 1, part.risk >= 0.3
        wholes = {"sensitivity": is_ill, "specificity": ~is_ill, "ppv": is_called, "npv": ~is_called}
        for name, whole in wholes.items():
            right = (is_ill == is_called)[whole]
            expected = [right.mean(), *proportion_confint(right.sum(), len(right), method="wilson")]
            assert interval(found, name) == pytest.approx(expected)
        assert calibration_in(found) == pytest.approx(logistic_calibration(part.long, part.risk), abs=1e-5)

    curve = pd.read_csv(tmp_path / "decision_curve.csv").set_index("threshold")
    worth = np.where(rows.long, 1, -0.3 / 0.7)
    assert list(curve.loc[0.3]) == pytest.approx([np.mean(worth * (rows.risk >= 0.3)), worth.mean(), 0], abs=1e-5)
    assert list(pd.read_csv(tmp_path / "subgroups.csv").group) == ["<i>Female", "'=Male"]
    assert pd.read_csv(tmp_path / "flow.csv").remaining.iloc[-1] == len(rows)
    assert json.loads((tmp_path / "validation.json").read_text())["subgroups"] == scores["subgroups"]
    page = (tmp_path / "report.html").read_text()
    assert "<i>" not in page and {"decision_curve", "subgroups"} <= read_validation_page(tmp_path).figures.keys()

    at_sites = as_at_sites(model, rows, "long", "hospital", eval__threshold=0.3).scores
    assert at_sites["threshold_estimated"]
    assert [at_sites[name] for name in wholes] == pytest.approx([scores[name] for name in wholes], abs=0.02)


def test_a_formulas_model_keeps_its_variables_and_needs_no_weights():
    keys = {"model.formula": "los ~ procedure * old", "model.family": "poisson", "model.offset": "log(1 + admit)"}
    keys |= {"model.weights": "w", "data.derive": {"old": "age75 == 1"}}
    data = fs.from_frame(OLD.assign(w=1 + OLD.sex), "los", "hospital")
    model, new = fs.train(data=data, config=fs.load_config(None, keys)).model, fs.from_frame(NEW, "los", "hospital")
    scores = fs.evaluate(model, new, overrides={"data.by": "male", "data.derive": {"male": "sex == 1"}})
    assert scores["oe_ratio"] == pytest.approx(NEW.los.sum() / model.predict(NEW).sum(), 1e-5)
    assert [row["examples"] for row in scores["subgroups"].values()] == list(NEW.sex.value_counts().sort_index())
    with pytest.raises(fs.InputError, match=r"data\.derive\.old: the model defines it otherwise"):
        fs.evaluate(model, new, overrides={"data.derive": {"old": "age75 == 0"}})


@pytest.mark.slow
def test_a_network_is_calibrated_from_sites_too():
    keys = {"stop.updates": 30, "method.name": "fedavg", "model.hidden": [8], "data.features": FEATURES}
    model = fs.train(data=fs.from_frame(OLD, "long", "hospital"), config=fs.load_config(None, keys)).model
    expected = logistic_calibration(NEW.long, model.probabilities(NEW)[:, 1])
    assert calibration_in(as_at_sites(model, NEW, "long", "hospital").scores) == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for _, program in code_blocks("docs/how-to/validation.md"):
        exec(program, names)
    rows = names["rows"][names["is_new"]].query("age >= 40")
    expected = logistic_calibration(1 * rows.died, names["fit"].model.probabilities(rows)[:, 1])
    assert calibration_in(names["scores"]) == pytest.approx(expected, abs=1e-5)
    assert all((tmp_path / file).exists() for file in ("scores/subgroups.csv", "fit/leave_site_out.csv"))
