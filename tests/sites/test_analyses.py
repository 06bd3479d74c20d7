"""The analyses at served sites: they equal the local ones, and nothing planted leaves."""

import json
import threading

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_poisson_deviance, r2_score

import fedjax_ssp as fs
from fedjax_ssp.analysis import settings
from fedjax_ssp.net import wire
from fedjax_ssp.net.trust.client import Client
from fedjax_ssp.net.trust.listener import Listener
from fedjax_ssp.sites.coordinator import analyses
from fedjax_ssp.sites.secure_aggregation.helper import run_helper
from fedjax_ssp.sites.site import join
from fedjax_ssp.sites.site.policy import Policy
from tests.analysis.trials import (
    assert_same_fit,
    by_lifelines,
    by_statsmodels,
    estimates_of,
    poisson_glm,
    trial,
    visits,
)
from tests.sites.federation import SOON, TABLES, Federation, in_background, wait_until
from tests.sites.test_leaks import found_in, planted

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_accelerator")]
NEWTON = {"method.name": "newton"}


def fit_under_secure_sums(folder, rows, keys, **policy):
    """Serve a fit to the three sites that `rows.site` names. Return its result, and the sites' futures."""
    federation = Federation(folder, *TABLES)
    helper = Federation(folder / "helper", "server", *TABLES)
    stop = threading.Event()
    helping = in_background(run_helper, helper.authority.folder, helper.address, stop)
    sites = [
        federation.join(name, table.drop(columns="site"), helper.folder / f"{name}.invitation", secure_sum=3, **policy)
        for name, table in rows.groupby("site")
    ]
    try:
        serving = federation.serve(
            NEWTON | {"privacy.secure_sum": 3} | keys, helper=helper.folder / "server.invitation"
        )
        return serving.result(SOON), sites
    finally:
        stop.set()
        helping.result(SOON)


def test_a_cox_model_under_secure_sums_is_the_pooled_one(tmp_path, answers):
    rows = trial("rotterdam").drop(columns="size")
    rows = rows.assign(site=(rows.pop("year") % 3).map(dict(enumerate(TABLES))))
    result, sites = fit_under_secure_sums(tmp_path, rows, {"data.label_column": "death", "data.time_column": "dtime"})
    assert_same_fit(result, by_lifelines(rows, "dtime", "death", strata="site"))
    sent = [wire.decode(body)["answer"]["answer"] for kind, body in answers if kind == "derivatives"]
    assert len(sent) == 3 * result.summary["exchanges"] <= 36 and all(one.keys() == {"masked", "seal"} for one in sent)
    assert np.concatenate([one["masked"] for one in sent]).mean() == pytest.approx(2**31, rel=0.03)
    assert [site.result(SOON) for site in sites] == [{}] * 3
    assert (fs.load_model(tmp_path / "north").predict(rows) == result.model.predict(rows)).all()


def test_a_poisson_regression_under_secure_sums_is_the_pooled_one(tmp_path):
    rows = trial("azpro")
    rows = rows.assign(site=(rows.pop("hospital").rank(method="dense") % 3).map(dict(enumerate(TABLES))))
    result, sites = fit_under_secure_sums(tmp_path, rows, {"model.family": "poisson", "data.label_column": "los"})
    expected = poisson_glm("los ~ procedure + sex + age75 + admit", rows)
    assert_same_fit(result, estimates_of(expected))
    assert result.summary["dispersion"] == pytest.approx(expected.pearson_chi2 / expected.df_resid)
    assert [site.result(SOON) for site in sites] == [{}] * 3
    np.testing.assert_allclose(fs.load_model(tmp_path / "north").predict(rows), expected.predict(), rtol=1e-5)


def test_standing_sites_fit_counts_score_the_fit_and_refuse_what_is_no_count(tmp_path):
    rows = visits(600)
    tables = {name: table.drop(columns="site") for name, table in rows.groupby("site")}
    keys = NEWTON | {"model.family": "poisson", "data.label_column": "visits"}
    with Federation(tmp_path, *tables).standing(tables, allow_small_cells=True) as federation:
        result = federation.serve(keys).result(SOON)
        expected = poisson_glm("visits ~ age + ward", rows)
        assert_same_fit(result, estimates_of(expected))

        server = analyses.ServerAddress(federation.authority.folder, federation.address)
        scores = analyses.evaluate(result.model, settings.for_validation(result.model, {}), [], server, None)
        assert scores["loss"] == pytest.approx(mean_poisson_deviance(rows.visits, expected.predict()), rel=1e-5)
        assert scores["r2"] == pytest.approx(r2_score(rows.visits, expected.predict()), abs=1e-3)

        federation.out = tmp_path / "ages"
        with pytest.raises(fs.RunError, match=r"model\.family: poisson needs a count"):
            federation.serve(keys | {"data.label_column": "age"}).result(SOON)


def test_robust_errors_over_sites_are_the_pooled_ones(tmp_path):
    rows, federation = trial("pbcseq").drop(columns="hepato"), Federation(tmp_path, "north", "south")
    sites = [federation.join(name, rows[rows.id % 2 == at]) for at, name in enumerate(("north", "south"))]
    result = federation.serve(NEWTON | {"data.label_column": "albumin"}).result(SOON)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": rows.id, "use_correction": False, "df_correction": False}}
    assert_same_fit(result, by_statsmodels("ols", "albumin ~ trt + age + sex + bili", rows, **options))
    assert all(site.result(SOON) == {} for site in sites)


def test_an_exposure_that_is_rare_at_every_site_keeps_its_term(tmp_path):
    federation = Federation(tmp_path, *TABLES)
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.normal(60, 9, 300), "hiv": 1 * (np.arange(300) < 9)})
    rows["pulse"] = rows.age + 20 * rows.hiv + rng.normal(0, 5, 300)
    sites = [federation.join(name, rows[at::3], allow_small_cells=True) for at, name in enumerate(TABLES)]
    result = federation.serve(NEWTON | {"data.label_column": "pulse"}).result(SOON)
    assert_same_fit(result, by_statsmodels("ols", "pulse ~ age + hiv", rows))
    assert all(site.result(SOON) == {} for site in sites)


def test_standing_sites_serve_every_kind_of_study_and_no_planted_value_leaves(tmp_path, monkeypatch, answers):
    bodies, exchange = [], Client._exchange
    monkeypatch.setattr(Client, "_exchange", lambda *call: bodies.append(call[3]) or exchange(*call))
    rng, federation = np.random.default_rng(0), Federation(tmp_path, "north", "south")
    tables = {"north": planted(100, 90), "south": planted(500, 90)}
    for rows in tables.values():
        rows["days"] = np.repeat(rng.exponential(400, 90).round(7), 6)
        rows.loc[:5, "cost"] = 418_397.5  # one person's, and the maximum
    policy = Policy(auto_approved=["describe", "newton", "train", "evaluate"], allow_small_cells=True)
    sites = [
        in_background(join.join, federation.joining(name, rows, policy=policy, stays=True))
        for name, rows in tables.items()
    ]
    venue = analyses.ServerAddress(federation.authority.folder, federation.address)
    keys = {"data.label_column": "label", "data.missing": [], "data.accept_differences": ["cost"]}
    survival = keys | {"data.time_column": "days"}

    def served(keys, name):
        federation.out = tmp_path / "out" / name
        return federation.serve(keys).result(SOON)

    config = fs.load_config(None, survival | {"data.source": str(tmp_path / "tables")})
    assert analyses.describe(config, venue, tmp_path / "out/table").rows == fs.describe(config=config)
    assert "c_index" in served(survival | {"data.bins": 4, "stop.updates": 6}, "network").summary
    cox = {"data.bins": 3, "data.test_share": 0.3, "data.features": ["weight", "height"]}
    assert "c_index" in served(survival | NEWTON | cox, "cox").summary
    with pytest.raises(fs.InputError, match=r"'north' refuses: privacy\.smallest_cell"):
        served(keys | NEWTON | {"privacy.smallest_cell": 2, "runtime.sites": ["north"]}, "refused")
    fit = served(keys | NEWTON | {"data.features": ["weight", "height"], "runtime.sites": ["south"]}, "logistic")
    assert fit.summary["devices"] == 1

    config = settings.for_validation(fit.model, {})
    assert [*analyses.evaluate(fit.model, config, ["south"], venue, None)["sites"]] == ["north"]
    runs = next(wire.decode(body)["answer"]["answer"]["groups"] for kind, body in answers[::-1] if kind == "score")
    ranked = tables["north"].assign(risk=np.diff(fit.model.outputs(tables["north"]))).sort_values(["label", "risk"])
    assert ranked.groupby(np.repeat(range(len(runs)), runs[:, 2].astype(int))).patient.nunique().min() >= 5
    both = analyses.evaluate(fit.model, config, [], venue, tmp_path / "out/scores")
    exact = fs.evaluate(fit.model, fs.from_frame(pd.concat(tables.values())))
    assert both["rows_left_out"] == exact.pop("rows_left_out") == {}
    assert {name: both[name] for name in exact} == pytest.approx(exact, abs=0.02)
    assert [len([*(tmp_path / name).glob("studies/*/model/run.json")]) for name in tables] == [2, 3]
    assert fs.load_model(tmp_path / "south").columns == ["weight", "height"]

    assert {"describe", "derivatives", "score", "work"} <= {kind for kind, _ in answers}
    for name, rows in tables.items():
        others = [tmp_path / folder for folder in {"out", "keys", *tables} - {name}]
        stored = [
            path.read_bytes()
            for folder in others
            for path in folder.rglob("*")
            if path.is_file() and path.suffix not in (".svg", ".html")
        ]
        log = [
            json.loads(line) | {"previous": "", "seal": ""}
            for line in (tmp_path / name / "audit.jsonl").read_text().splitlines()
        ]
        everything = b"".join([*bodies, *stored, json.dumps(log).encode()])
        exact_times = [form for time in {*rows.days} for form in (repr(time).encode(), np.float64(time).tobytes())]
        assert not found_in(everything, rows) and not any(form in everything for form in exact_times)

    with Listener(federation.authority, federation.address).running():
        for name in tables:
            federation.authority.revoke(name)
        assert all("revoked" in str(site.exception(SOON)) for site in sites)


def test_a_site_with_too_few_rows_stops_the_fit_by_name(tmp_path):
    federation = Federation(tmp_path, "north", "south")
    sites = [
        federation.join("north"),
        federation.join("south", TABLES["south"].dropna()[:14], classes=["no", "yes"], allow_small_cells=True),
    ]
    with pytest.raises(fs.RunError, match=r"'south' is gone: .* under 3 usable rows"):
        federation.serve(NEWTON).result(SOON)
    wait_until(lambda: all(site.done() for site in sites))
    assert not federation.out.exists()
