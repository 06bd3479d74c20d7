"""Disclosure control at a site that is handed its orders, and in all the files of served studies."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis import settings
from fedjax_ssp.disclosure.gate import NeedsOfficer
from fedjax_ssp.net import wire
from fedjax_ssp.sites.coordinator import analyses
from fedjax_ssp.sites.site.endpoint import SiteEndpoint
from fedjax_ssp.sites.site.policy import Policy
from tests.analysis.trials import assert_same_fit, by_statsmodels
from tests.disclosure.cohorts import OUTLIER, cohort, small_site
from tests.sites.federation import SOON, Federation
from tests.sites.test_control import StandingSite

pytestmark = pytest.mark.usefixtures("one_accelerator")
DIED = {"data.label_column": "died"}
NEWTON = DIED | {"method.name": "newton"}
LEVELS = {"data.levels": {"therapy": ["none", "oral", "insulin"]}}
WAITS = {"waits": True, "needs_officer": True}
ROWS = cohort(120)


@pytest.fixture
def site(tmp_path, capsys):
    site = StandingSite(tmp_path, capsys, "--auto-approve", "describe", "newton", "train")
    ROWS.to_csv(site.table, index=False)
    return site


def is_answered(site, study, keys=(), rows=None):
    if rows is not None:
        rows.to_csv(site.table, index=False)
    answer = site.open(study, DIED | dict(keys))
    assert "refuses" not in answer
    return answer != WAITS


@pytest.mark.parametrize(
    "changed",
    [
        pd.concat([ROWS, cohort(1, seed=9)]),
        ROWS[4:],
        ROWS.assign(age=ROWS.age.mask(ROWS.index < 4, 33.3)),
        pd.concat([ROWS, cohort(1, seed=9)]).assign(a_new_column=range(121)),
    ],
    ids=["added", "removed", "edited", "added beside a new column"],
)
def test_a_table_that_differs_by_a_few_waits_for_the_officer_who_is_told_why(site, changed):
    assert is_answered(site, "describe") and not is_answered(site, "describe", rows=changed)
    assert re.search("Why it cannot.*\n.*1 to 4.*age", site.command("approve"))
    site.command("approve", site.state.study)
    assert is_answered(site, "describe") and not is_answered(site, "newton")  # which would reveal more of them
    assert not is_answered(site, "describe", rows=changed[1:])


def test_studies_that_single_nobody_out_are_approved_automatically(site):
    assert is_answered(site, "describe") and is_answered(site, "newton")
    assert all(is_answered(site, "train", {"seed": seed}) for seed in range(6))
    assert is_answered(site, "describe", rows=ROWS[::-1]) and is_answered(site, "describe", rows=cohort(30, seed=5))


def test_missing_values_and_a_missing_code_can_single_people_out(site):
    rows = ROWS.assign(income=ROWS.income.mask(ROWS.index < 2))
    assert is_answered(site, "describe", rows=rows) and is_answered(site, "newton", {"data.features": ["age"]})
    assert not is_answered(site, "newton", {"data.features": ["age", "income"]})
    assert not is_answered(site, "describe", {"data.missing": {"days": [ROWS.days[7]]}})


def test_three_studies_of_which_no_two_are_alike_can_single_a_person_out(site):
    place = ROWS.index
    rows = ROWS.assign(left=ROWS.days.where(place < 60), right=ROWS.days.where(place > 60))
    assert is_answered(site, "newton", {"data.features": ["age"]}, rows)
    assert is_answered(site, "newton", {"data.features": ["age", "left"]})
    assert not is_answered(site, "newton", {"data.features": ["age", "right"]})


def test_a_new_person_counts_once_however_many_rows_they_have(site):
    rows = ROWS.assign(patient_id=ROWS.index // 4)
    assert is_answered(site, "describe", rows=rows)
    assert not is_answered(site, "describe", rows=pd.concat([rows, cohort(9, seed=3).assign(patient_id=77)]))


def test_an_approval_that_was_given_before_another_study_ran_is_asked_for_again(site):
    site.command("policy", "--auto-approve", "describe")
    rows = ROWS.assign(income=ROWS.income.mask(ROWS.index < 2))
    rows.to_csv(site.table, index=False)
    assert site.open("newton", DIED) == {"waits": True}
    site.command("approve", fit := site.state.study)
    assert is_answered(site, "describe") and site.open("newton", DIED) == {"waits": True}
    assert "1 to 4" in site.command("approve", fit) and "summary" in site.open("newton", DIED)


def test_a_rare_level_is_named_to_the_officer_and_needs_consent(site):
    keys = LEVELS | {"data.positive": [1]}
    assert not is_answered(site, "newton", keys, small_site())
    shown = " ".join(site.command("approve").split())
    assert "therapy = insulin" in shown and "could expose those people" in shown and "--allow-small-cells" in shown
    assert not is_answered(site, "newton", keys | {"privacy.secure_sum": 2})  # two fits could be subtracted
    site.command("policy", "--allow-small-cells")
    assert is_answered(site, "newton", keys)


def test_a_plain_join_exits_with_what_settles_it(site):
    site.state.stays = False
    site.state.policy = Policy.read(site.keys)
    small_site().to_csv(site.table, index=False)
    with pytest.raises(NeedsOfficer, match=r"add --allow-small-cells, or run fedjax-ssp approve \w+"):
        site.open("newton", DIED | LEVELS | {"data.positive": [1]})
    site.command("approve", site.state.study)
    assert "summary" in site.open("newton", DIED | LEVELS | {"data.positive": [1]})
    small_site()[1:].to_csv(site.table, index=False)
    with pytest.raises(NeedsOfficer, match=r"1 to 4 people.* all the same, run fedjax-ssp approve"):
        site.open("newton", DIED | LEVELS | {"data.positive": [1]})


def serve_once(folder, tables, keys, **policy):
    federation = Federation(folder, *tables)
    for name, rows in tables.items():
        federation.join(name, rows, **policy)
    return federation.serve(keys).result(SOON)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "values", "cause"),
    [
        ("transplant", np.arange(60) == 9, "fewer than 5 people stand behind transplant"),
        ("dose", np.where(np.arange(60) < 3, np.arange(60) + 1.5, 0), "fewer than 5 people stand behind dose"),
        ("ward", np.where(np.arange(60) < 2, "burns", "lung"), r"data\.levels: the column ward has a level that"),
    ],
)
def test_no_term_is_about_a_few_people(column, values, cause, tmp_path, answers):
    common = values[-1]
    tables = {"north": cohort(60).assign(**{column: values}), "south": cohort(200, 2).assign(**{column: common})}
    keys = {"method.name": "newton", "data.label_column": "age"}
    with pytest.raises((fs.InputError, fs.RunError), match=cause):
        serve_once(tmp_path, tables, keys, allow_small_cells=column == "ward")
    assert "derivatives" not in dict(answers) and not (tmp_path / "run").exists()
    local = fs.train(config=fs.load_config(None, keys | {"data.source": str(tmp_path / "tables")}))
    assert re.search(cause, " ".join(local.summary["at_real_sites"]))


@pytest.mark.slow
@pytest.mark.parametrize("levels", [(0, 1), (1, 2), ("absent", "present")])
def test_a_crude_odds_ratio_does_not_spell_out_a_small_cell(levels, tmp_path):
    def tables(deaths):
        exposed = [1] * deaths + [0] * (12 - deaths)
        rows = pd.DataFrame({"diabetes": np.repeat(levels, [88, 12]), "died": [0, 1] * 44 + exposed})
        return {"north": rows}

    assert serve_once(tmp_path / "large", tables(5), NEWTON).coefficients[1]["estimate"] == pytest.approx(np.log(5 / 7))
    with pytest.raises(fs.InputError, match="regression on diabetes alone would spell out"):
        serve_once(tmp_path / "small", tables(1), NEWTON)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "outcome"),
    [({}, 1), ({}, 0), ({"model.family": "poisson"}, 1), ({"data.time_column": "days"}, 1)],
    ids=["few cases", "few controls", "poisson", "cox"],
)
def test_a_fit_on_a_few_events_is_refused_before_any_derivative(keys, outcome, tmp_path, answers):
    def tables(*events):
        rng = np.random.default_rng(0)
        found = {}
        for site, count in zip(("north", "south"), events, strict=True):
            rows = pd.DataFrame(rng.uniform(20, 80, (100, 3)).round(1), columns=["age", "weight", "days"])
            found[site] = rows.assign(died=np.where(np.arange(100) < count, outcome, 1 - outcome))
        return found

    keys = NEWTON | {"data.features": ["age", "weight"]} | keys
    if "model.family" not in keys:
        keys["privacy.public"] = {"died": [0, 1]}  # no site may name so rare a label
    with pytest.raises(fs.InputError, match="fewer than 5 people have the rarer outcome"):
        serve_once(tmp_path / "four", tables(2, 2), keys, allow_small_cells=True)
    assert "derivatives" not in dict(answers)
    assert serve_once(tmp_path / "twelve", tables(8, 4), keys, allow_small_cells=True).coefficients


@pytest.mark.slow
def test_a_fit_that_rests_on_one_person_is_not_published(tmp_path):
    tables = {"north": small_site(rare=0), "south": cohort(200, 2)}
    keys = {"method.name": "newton", "data.label_column": "age", "data.features": ["income"]}
    with pytest.raises(fs.RunError, match=r"leverage is over 0\.5"):
        serve_once(tmp_path, tables, keys)
    assert not (tmp_path / "run").exists() and not (tmp_path / "south/model").exists()
    local = fs.train(config=fs.load_config(None, keys | {"data.source": str(tmp_path / "tables")}))
    assert "leverage" in local.summary["at_real_sites"][0]


@pytest.mark.slow
def test_a_level_that_is_rare_at_every_site_keeps_its_rows_once_it_is_listed(tmp_path):
    therapy = ["none"] * 50 + ["oral"] * 26 + ["insulin"] * 4
    tables = {name: cohort(80, at).assign(therapy=therapy) for at, name in enumerate(("east", "north", "west"))}
    keys = NEWTON | LEVELS | {"data.features": ["therapy", "age"]}
    result = serve_once(tmp_path, tables, keys, allow_small_cells=True)
    rows = pd.concat(tables.values()).astype({"therapy": pd.CategoricalDtype(LEVELS["data.levels"]["therapy"])})
    assert_same_fit(result, by_statsmodels("logit", "died ~ therapy + age", rows))
    assert (result.summary["examples"], result.summary["rows_left_out"]) == (240, {})


def numbers_in(value):
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [number for item in value for number in numbers_in(item)]
    return [value] if isinstance(value, int | float) else []


@pytest.mark.slow
def test_no_subtraction_across_the_coordinators_files_gives_a_small_cell_or_the_outlier(tmp_path, answers):
    """With two sites, the large one's figures are exact, so any exact total would give the small one's."""
    large, small, federation = cohort(403), small_site(), Federation(tmp_path, "large", "small")
    tables = {"large": large, "small": small.assign(age=small.age.fillna(60))}
    server, out = analyses.ServerAddress(federation.authority.folder, federation.address), tmp_path / "out"
    keys = DIED | LEVELS | {"data.positive": [1]}

    with federation.standing(tables, allow_small_cells=True):
        analyses.describe(fs.load_config(None, keys), server, out / "table")
        federation.out = out / "fit"
        fit = federation.serve(keys | NEWTON | {"data.features": ["age", "therapy"]}).result(SOON)
        scores = analyses.evaluate(fit.model, settings.for_validation(fit.model, {}), [], server, out / "scores")
        federation.out = out / "network"
        run = federation.serve(keys | {"stop.updates": 12, "method.name": "fedavg"}).result(SOON)

    # Each count that has the small site in it is a multiple of five, alone or beside the large site's own.
    table = pd.read_csv(out / "table/table1.csv")
    counts = {site: rows["count"].to_numpy() for site, rows in table.groupby("site")}
    assert not (counts["small"] % 5).any() and (counts["all"] - counts["large"] == counts["small"]).all()
    assert fit.summary["counts_rounded"] and not any(fit.summary[key] % 5 for key in ("examples", "events", "people"))
    assert scores["examples"] - scores["sites"]["large"]["examples"] == scores["sites"]["small"]["examples"] == 60
    assert run.by_device[1]["examples"] % 5 == 0

    # The small site has three deaths, so it is in the loss alone, and is named.
    assert scores["sites_without_scores"] == ["small"] and scores["scored_examples"] == 403
    assert scores["sites"]["small"].keys() == {"examples", "rows_read", "rows_left_out", "counts_rounded", "loss"}
    assert run.summary["sites_without_scores"] == ["small"]
    assert run.by_device[1]["accuracy"] is run.by_device[1]["auc"] is None
    tallies = [wire.decode(body)["answer"]["answer"] for kind, body in answers if kind == "evaluate"]
    of_small = [tally for tally in tallies if tally["sums"][0, 0] < 20]
    assert len(of_small) > 1 and not any(tally["confusion"].size or tally["groups"].size for tally in of_small)

    # No stored mean or variance of income is near the exact one, which the outlier would dominate.
    stored = [number for path in out.rglob("*.json") for number in numbers_in(json.loads(path.read_text()))]
    stored += table[["mean", "sd"]].to_numpy().ravel().tolist()
    for incomes in (small.income, pd.concat([small.income, large.income])):
        for exact in (incomes.std(), incomes.var(), OUTLIER):
            assert not np.isclose(stored, exact, rtol=0.2).any()


def test_the_gate_stands_before_every_answer(site, monkeypatch):
    monkeypatch.setattr(SiteEndpoint, "_follow", lambda *_: {"oldest": 97})
    assert "no disclosure rule" in site.open("describe", DIED)["refuses"]
