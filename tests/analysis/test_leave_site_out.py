"""Leaving each site out in turn, against statsmodels and lifelines."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from lifelines.utils import concordance_index
from sklearn.metrics import r2_score, roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects

import fedjax_ssp as fs
from fedjax_ssp.analysis.settings.validation import with_folds
from fedjax_ssp.disclosure.studies import REGRESSION
from tests.analysis.test_calibration import FEATURES, STAYS, calibration_in, logistic_calibration
from tests.analysis.trials import by_lifelines, newton, trial

pytestmark = pytest.mark.usefixtures("one_accelerator")
ROWS = STAYS[STAYS.hospital.isin([2.5, 3.1, 4.3, 5.2, 6.5])]
FOLDS = {"eval__leave_site_out": True, "data__features": FEATURES}


def folds(result):
    return pd.DataFrame(result.tables["leave_site_out"]).set_index("site")


def test_each_site_is_scored_by_the_fit_of_the_others(tmp_path):
    table = folds(newton(ROWS, "long", "hospital", tmp_path, **FOLDS))
    for site, own in ROWS.groupby("hospital"):
        fit = smf.logit(f"long ~ {' + '.join(FEATURES)}", ROWS[ROWS.hospital != site]).fit(disp=0)
        row, risks = table.loc[str(site)], fit.predict(own).round(12)
        expected = [roc_auc_score(own.long, risks), *logistic_calibration(own.long, risks)]
        assert [row.auc, *calibration_in(row)] == pytest.approx(expected, abs=1e-6)
    sites, whole = table.drop("all"), table.loc["all"]
    errors = np.log(sites.oe_ratio_high / sites.oe_ratio) / 1.959964
    mean = combine_effects(np.log(sites.oe_ratio).to_numpy(), errors.to_numpy() ** 2, method_re="dl")
    assert [whole.oe_ratio, whole.oe_ratio_i2] == pytest.approx([np.exp(mean.mean_effect_re), mean.i2], abs=1e-6)
    assert list(pd.read_csv(tmp_path / "leave_site_out.csv").site) == list(table.index)
    assert (tmp_path / "figures" / "leave_site_out.svg").exists()


def test_survival_and_quantities_are_scored_in_their_own_terms():
    rows = trial("rotterdam").assign(site=lambda rows: rows.year % 3)[["site", "dtime", "death", "age", "nodes"]]
    row = folds(newton(rows, "death", "site", data__time_column="dtime", eval__leave_site_out=True)).loc["0"]
    own, others = rows[rows.site == 0], rows[rows.site != 0]
    effects = by_lifelines(others, "dtime", "death", strata=["site"]).estimate
    scored = own[["dtime", "death"]].assign(risk=own[effects.index] @ effects)
    expected = [
        concordance_index(own.dtime, -scored.risk, own.death),
        by_lifelines(scored, "dtime", "death").estimate.risk,
    ]
    assert [row.c_index, row.calibration_slope] == pytest.approx(expected, abs=1e-5)

    row = folds(newton(ROWS, "los", "hospital", model__family="linear", **FOLDS)).loc["2.5"]
    own = ROWS[ROWS.hospital == 2.5]
    predictions = smf.ols(f"los ~ {' + '.join(FEATURES)}", ROWS[ROWS.hospital != 2.5]).fit().predict(own)
    expected = [r2_score(own.los, predictions), np.mean(own.los - predictions)]
    assert [row.r2, row.calibration_intercept] == pytest.approx(expected)


def test_each_fold_passes_the_checks_of_a_served_fit():
    place = ROWS.groupby("hospital").cumcount()
    rows = ROWS.assign(
        rare=1 * np.where(ROWS.hospital == 2.5, place % 4 == 0, (ROWS.hospital == 3.1) & (place % 200 == 0))
    )
    result = newton(rows, "los", "hospital", model__family="linear", **FOLDS | {"data__features": ["sex", "rare"]})
    (refusal,) = [finding for finding in result.summary["at_real_sites"] if "coordinator would refuse" in finding]
    assert "the fit without 2.5" in refusal and "stand behind rare" in refusal


@pytest.mark.parametrize(
    ("rows", "site", "keys", "cause"),
    [
        (ROWS[ROWS.hospital < 4], "hospital", FOLDS, "leave_site_out: needs 3 sites or more, not 2"),
        (ROWS, None, FOLDS, "leave_site_out: needs a table that names"),
        (ROWS, "hospital", FOLDS | {"privacy__secure_sum": 3}, "leave_site_out: cannot go with privacy.secure_sum"),
        (ROWS, "hospital", FOLDS | {"data__features": [], "model__formula": "long ~ sex + site"}, "the column site"),
        (ROWS, "hospital", FOLDS | {"data__features": ["sex", "hospital"]}, "the column hospital"),
        (ROWS, "hospital", FOLDS | {"method__name": "fedavg"}, "eval.leave_site_out"),
        (ROWS, "hospital", FOLDS | {"eval__max_folds": 4}, "eval.max_folds: is 4, but there are 5"),
        (ROWS, "hospital", {"data__features": FEATURES, "eval__max_folds": 5}, "eval.max_folds: would have no"),
        (ROWS, "hospital", {"data__features": FEATURES, "eval__threshold": 0.2}, "eval.threshold: would have no"),
    ],
)
def test_what_has_no_meaning_is_refused_by_name(rows, site, keys, cause):
    with pytest.raises(fs.InputError, match=cause):
        newton(rows, "long", site, **keys)


def test_the_limits_of_an_approval_grow_with_the_folds():
    plain, folded = (fs.load_config(None, {"method.name": "newton", "eval.leave_site_out": on}) for on in (False, True))
    assert REGRESSION.limits(with_folds(folded, 4))["derivatives"] == 4 * REGRESSION.limits(plain)["derivatives"]
