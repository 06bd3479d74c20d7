"""Rule 1: in every summary, the rows read are the rows used and the rows left out, each with its true reason."""

import json

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis import settings
from tests.disclosure.cohorts import cohort
from tests.sites.federation import SOON, Federation

pytestmark = pytest.mark.usefixtures("one_accelerator")
DIED = {"data.label_column": "died"}


def with_holes(seed, people=300):
    """Return a table of three sites in which a random share of each column is missing."""
    rng, rows = np.random.default_rng(seed), cohort(people, seed).astype({"died": "Int64"})
    for column in ("age", "therapy", "died"):
        rows[column] = rows[column].mask(rng.random(people) < rng.choice([0, 0.01, 0.15]))
    return rows.assign(site=np.resize(["east", "north", "west"], people))


def reasons(rows, drops_incomplete):
    left_out = {"no label": rows.died.isna().sum()}
    if drops_incomplete:
        left_out["missing value"] = (rows.died.notna() & rows.isna().any(axis=1)).sum()
    return {reason: count for reason, count in left_out.items() if count}


def assert_accounted(summary, used, rows, expected, tolerance=0):
    assert summary["rows_read"] == used + sum(summary["rows_left_out"].values())
    assert summary["rows_read"] == pytest.approx(len(rows), abs=3 * tolerance)
    for reason in {*expected, *summary["rows_left_out"]}:
        assert summary["rows_left_out"].get(reason, 0) == pytest.approx(expected.get(reason, 0), abs=tolerance)


@pytest.mark.parametrize("seed", range(6))
def test_in_the_local_analyses(seed, tmp_path):
    rows = with_holes(seed)
    data = fs.from_frame(rows, "died", "site")
    fit = fs.train(data=data, config=fs.Config(method={"name": "newton"}))
    assert_accounted(fit.summary, fit.summary["examples"], rows, reasons(rows, drops_incomplete=True))
    tested = fs.train(data=data, config=fs.Config(method={"name": "newton"}, data={"test_share": 0.3})).summary
    assert tested["rows_read"] == len(rows)
    assert len(rows) == tested["examples"] + tested["test_examples"] + sum(tested["rows_left_out"].values())

    scores = fs.evaluate(fit.model, data)
    assert_accounted(scores, scores["examples"], rows, reasons(rows, drops_incomplete=False))
    lacking = rows[rows.died.notna()].isna().sum()
    assert scores.get("values_filled_in", {}) == lacking[lacking > 0].to_dict()
    assert len(fit.model.predict(rows)) == len(rows)

    table = pd.DataFrame(fs.describe(data, fs.Config(privacy={"smallest_cell": 1})))
    whole = table[(table.site == "all") & table.level.isna()]
    assert (whole["count"] + whole.missing == len(rows)).all()


@pytest.mark.slow
def test_in_training_and_at_sites(tmp_path):
    from fedjax_ssp.sites.coordinator import analyses  # needs the sites extra

    rows, federation = with_holes(3), Federation(tmp_path, "east", "north", "west")
    venue = analyses.ServerAddress(federation.authority.folder, federation.address)

    def at_sites(study):
        """Each study meets sites that have answered no other."""
        for name in rows.site.unique():
            for answered in (tmp_path / name).glob("answered/*"):
                answered.unlink()
        sites = [federation.join(name, own.drop(columns="site")) for name, own in rows.groupby("site")]
        result = study()
        assert not any(site.exception(SOON) for site in sites)
        return result

    # Each of three sites may round a count by two.
    fit = at_sites(lambda: federation.serve(DIED | {"method.name": "newton"}).result(SOON))
    assert_accounted(fit.summary, fit.summary["examples"], rows, reasons(rows, True), 6 * fit.summary["counts_rounded"])
    scores = at_sites(lambda: analyses.evaluate(fit.model, settings.for_validation(fit.model, {}), [], venue, None))
    assert_accounted(scores, scores["examples"], rows, reasons(rows, False), 6 * scores.get("counts_rounded", 0))
    at_sites(lambda: analyses.describe(fs.load_config(None, DIED), venue, tmp_path / "table"))
    described = json.loads((tmp_path / "table/description.json").read_text())
    assert_accounted(described, described["rows_read"], rows, {}, 2 * described["counts_rounded"])

    keys, federation.out = DIED | {"model.name": "linear", "stop.updates": 6, "method.name": "fedavg"}, tmp_path / "net"
    served = at_sites(lambda: federation.serve(keys).result(SOON)).summary
    assert_accounted(served, served["examples"], rows, reasons(rows, False), 6 * served["counts_rounded"])
    simulated = fs.train(config=fs.load_config(None, keys | {"data.source": str(tmp_path / "tables")})).summary
    assert_accounted(simulated, simulated["examples"], rows, reasons(rows, False))
