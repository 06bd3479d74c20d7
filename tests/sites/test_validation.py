"""A validation at served sites equals the local one."""

import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis import settings
from fedjax_ssp.config import given_keys
from fedjax_ssp.disclosure.studies.evaluate import CALIBRATION_ROUNDS
from fedjax_ssp.sites.coordinator import analyses
from fedjax_ssp.sites.coordinator.served_ask import as_sent
from fedjax_ssp.sites.model_digest import model_digest
from tests.analysis.test_calibration import FEATURES, STAYS, calibration_in
from tests.analysis.trials import newton
from tests.sites.federation import SOON, TABLES, Federation
from tests.sites.test_control import StandingSite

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


@pytest.mark.parametrize(("secure_sum", "answers"), [(0, CALIBRATION_ROUNDS), (3, 0)])
def test_a_site_counts_its_sums_for_the_calibration_and_sends_none_if_it_demands_masks(
    secure_sum, answers, tmp_path, capsys
):
    rows = STAYS[["long", *FEATURES]].assign(patient=range(len(STAYS)))
    model = newton(rows, "long", data__label_column="long", data__features=FEATURES).model
    site, sent = StandingSite(tmp_path, capsys), as_sent(model)
    (site.keys / "policy.toml").write_text(f'auto_approved = ["evaluate"]\nsecure_sum = {secure_sum}\n')
    site.start_afresh(rows)
    site.open("evaluate", given_keys(settings.for_validation(model, {})), model=model_digest(**sent))
    lines = [{"intercept": step / 100, "slope": 1.0} for step in range(CALIBRATION_ROUNDS + 2)]
    assert sum(site.order("calibration", request=line, **sent)["answer"] is not None for line in lines) == answers
