"""Treatment effects and absolute risk at served sites: they equal the local ones, and a site keeps to its approval."""

import io

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli import main
from fedjax_ssp.deploy.pool import as_json
from fedjax_ssp.disclosure import limits
from tests.analysis.effects import OF_HORMONES, SITES, breast_cancer, fit
from tests.sites.federation import SOON, TABLES, Federation
from tests.sites.test_analyses import fit_under_secure_sums
from tests.sites.test_control import StandingSite

ROWS = breast_cancer().assign(site=lambda rows: rows.site.map(dict(zip(SITES, TABLES, strict=True))))
FORMULA = "Surv(dtime, death) ~ hormon + age"
KEYS = {"model.propensity": OF_HORMONES, "model.weights": "w", "model.risk_at": [1826, 3652]}
SERVED = KEYS | {"method.name": "newton", "model.formula": FORMULA, "data.label_column": "death"}
OWN = {"expressions": fs.load_config(None, SERVED).expressions.shown}


def assert_same_tables(served, local, names):
    for name in names:
        pd.testing.assert_frame_equal(pd.DataFrame(served[name]), pd.DataFrame(local[name]), rtol=1e-6, atol=1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("one_accelerator")
def test_a_weighted_cox_model_is_the_same_served_and_predicts_risks(tmp_path, capsys):
    local = fit(ROWS, FORMULA, tmp_path, **KEYS)
    federation = Federation(tmp_path, *TABLES)
    sites = [federation.join(name, rows.drop(columns="site"), **OWN) for name, rows in ROWS.groupby("site")]
    served = federation.serve(SERVED).result(SOON)
    assert [site.result(SOON) for site in sites] == [{}] * 3
    assert set(served.tables) == {"covariance", "tests", "propensity", "balance", "site_estimates", "baseline_hazard"}
    assert_same_tables(served.tables, local.tables, served.tables)
    for name, rows in served.tables.items():
        assert len(pd.read_csv(federation.out / f"{name}.csv")) == len(rows)
    page = (federation.out / "report.html").read_text()
    assert all(title in page for title in ("Balance", "hormon, by site", "Proportional hazards: age", "Absolute risk"))

    at_north = local.model.for_device("north").risks(ROWS)
    np.testing.assert_allclose(fs.load_model(tmp_path / "north").risks(ROWS), at_north, rtol=1e-5)
    capsys.readouterr()
    assert main(["predict", str(federation.out), str(tmp_path / "rows.csv")]) == 0
    risks = pd.read_csv(io.StringIO(capsys.readouterr().out))[["risk_at_1826", "risk_at_3652"]]
    np.testing.assert_allclose(risks, local.model.risks(ROWS), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("one_accelerator")
def test_under_secure_sums_nothing_is_of_one_site(tmp_path, answers):
    local = fit(ROWS, FORMULA, tmp_path, **KEYS)
    served, sites = fit_under_secure_sums(tmp_path, ROWS, SERVED, **OWN)
    assert [site.result(SOON) for site in sites] == [{}] * 3
    assert_same_tables(served.tables, local.tables, ["covariance", "propensity", "balance"])
    np.testing.assert_allclose(served.model.risks(ROWS), local.model.risks(ROWS), rtol=1e-5)
    assert not {"site_estimates", "site_baseline"} & {kind for kind, _ in answers}


def test_a_site_answers_only_what_was_approved(tmp_path, capsys):
    rows = ROWS.drop(columns="site")[::2]
    keys = {"data.label_column": "death", "data.time_column": "dtime", "data.features": ["hormon", "age"]}
    keys |= {"model.propensity": "hormon ~ age", "model.risk_at": [1826], "data.group_column": "none"}
    config = fs.load_config(None, keys | {"method.name": "newton", "data.source": str(tmp_path / "rows.csv")})
    site = StandingSite(tmp_path, capsys)
    site.start_afresh(rows)
    agreed = as_json(fs.train(config=config).model._encoding)
    assert site.open("newton", keys)["waits"]
    site.command("approve", site.state.study)
    site.open("newton", keys)

    def ask(question, slope=0.5, **arguments):
        weighting = {"propensity": np.array([-2, slope]), "treated_share": 0.1}
        return site.order(question, encoding=agreed, **weighting, **arguments)["answer"]

    at_zero = {"coefficients": np.zeros(2)}
    assert ask("derivatives", **at_zero)["totals"][0] == len(rows) and ask("site_estimates", terms=[1])["estimates"]
    assert ask("overlap", slope=9.0)["totals"][0] == 1
    refused = [
        ("derivatives", {"slope": 9.0, **at_zero}, "nearly all the weight"),
        ("balance", {"slope": 9.0}, "nearly all the weight"),
        ("site_estimates", {"slope": 9.0, "terms": [1]}, "nearly all the weight"),
        ("site_estimates", {"terms": [0]}, "other terms"),
        ("site_baseline", {"times": [1827.0], **at_zero}, "other times"),
    ]
    for question, arguments, cause in refused:
        with pytest.raises(fs.InputError, match=cause):
            ask(question, **arguments)
        site.open("newton", keys)
    for number in range(limits.ITERATIONS):
        site.order("propensity_derivatives", encoding=agreed, coefficients=np.full(2, number / 100))
    with pytest.raises(fs.InputError, match="answered the 60 questions for propensity_derivatives"):
        site.order("propensity_derivatives", encoding=agreed, coefficients=np.ones(2))
