"""A validation at served sites equals the local one."""

import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis import settings
from fedjax_ssp.sites.coordinator import analyses
from tests.analysis.test_calibration import FEATURES, STAYS, calibration_in
from tests.analysis.trials import newton
from tests.sites.federation import SOON, TABLES, Federation

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_accelerator")]


def test_folds_calibration_and_subgroups_at_sites_are_the_local_ones(tmp_path):
    rows = STAYS.assign(site=(STAYS.hospital.rank(method="dense") % 3).map(dict(enumerate(TABLES))))
    rows = rows[["site", "long", *FEATURES]].assign(ward=["East", "West"] * (len(rows) // 2) + ["East"])
    rows["patient"] = range(len(rows))
    tables = {name: table.drop(columns="site") for name, table in rows.groupby("site")}
    keys = {"method.name": "newton", "data.label_column": "long", "data.features": FEATURES}
    keys |= {"eval.leave_site_out": True, "eval.threshold": 0.3, "data.test_share": 0.0}
    asked = {"data.by": "ward", "eval.threshold": 0.3}
    with Federation(tmp_path, *tables).standing(tables) as federation:
        result = federation.serve(keys).result(SOON)
        server = analyses.ServerAddress(federation.authority.folder, federation.address)
        config = settings.for_validation(result.model, asked)
        served = analyses.evaluate(result.model, config, [], server, tmp_path / "scores")

    exact = [
        "site",
        "examples",
        "auc",
        "calibration_slope",
        "calibration_slope_low",
        "calibration_intercept",
        "oe_ratio",
    ]
    local = pd.DataFrame(newton(rows, "long", "site", **keys).tables["leave_site_out"])
    folds = pd.read_csv(federation.out / "leave_site_out.csv")
    pd.testing.assert_frame_equal(folds[exact], local[exact], atol=1e-8)
    assert list(folds.sensitivity[:3]) == pytest.approx(list(local.sensitivity[:3]), abs=0.01)

    local = fs.evaluate(result.model, fs.from_frame(rows, "long", "site"), overrides=asked)
    assert calibration_in(served) == pytest.approx(calibration_in(local), abs=1e-6)
    assert "calibration_estimated" not in served and list(served["subgroups"]) == ["East", "West"]
    for ward, scores in served["subgroups"].items():
        for name in ("examples", "auc", "calibration_slope", "oe_ratio", "sensitivity"):
            assert scores[name] == pytest.approx(local["subgroups"][ward][name], abs=0.02)
