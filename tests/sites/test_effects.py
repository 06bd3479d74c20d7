"""Treatment effects and absolute risk at served sites: they equal the local ones, and a site keeps to its approval."""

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
    assert main(["predict", str(federation.out), str(tmp_path / "rows.csv"), "--out", str(tmp_path / "risks.csv")]) == 0
    risks = pd.read_csv(tmp_path / "risks.csv")[["risk_at_1826", "risk_at_3652"]]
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
    rows = ROWS.drop(columns="site")
    agreed = as_json(fit(rows, "death ~ hormon + age + meno + nodes", tmp_path).model._encoding)
    site = StandingSite(tmp_path, capsys, "--auto-approve", "newton")
    site.start_afresh(rows)
    site.open("newton", {"data.label_column": "death", "model.propensity": OF_HORMONES})
