"""An approval covers the outputs that it lists, the rows that were reviewed, and a counted number of questions."""

import numpy as np
import pandas as pd
import pytest

import fedjax_ssp as fs
from fedjax_ssp.analysis import settings
from fedjax_ssp.analysis.ask import SumQuestion
from fedjax_ssp.analysis.regression import REGRESSION
from fedjax_ssp.config import given_keys
from fedjax_ssp.data.tables.schema.file_summary import read_summary
from fedjax_ssp.deploy.pool import as_json
from fedjax_ssp.disclosure import limits, studies
from fedjax_ssp.disclosure.gate import NeedsOfficer, fields_in
from fedjax_ssp.disclosure.studies.declarations import Output
from fedjax_ssp.errors import Declined
from fedjax_ssp.sites.coordinator.served_ask import as_sent
from fedjax_ssp.sites.model_digest import model_digest
from tests.analysis.trials import newton
from tests.protocols.plans import ROWS, write_plan
from tests.sites.test_control import StandingSite
from tests.sites.test_expressions import WAITS, join_with_own_config
from tests.sites.test_protocols import ProtocolSite, config_text, offer_of

# One patient is 99, and one other has changed wards. Nobody else is in a small cell.
TABLE = ROWS.drop(columns="hospital").assign(age=ROWS.age.clip(lower=21).mask(ROWS.index == 0, 99))
TABLE["last_ward"] = TABLE.ward.mask(TABLE.index == 1, TABLE.ward.map({"heart": "lung", "lung": "heart"}))
TABLE["days"] = TABLE.index * 37 % 90 + 1.0
FEATURES = {"data.features": ["age", "weight"]}
SURVIVAL = {"data.by": "ward", "data.time_column": "days", "data.features": ["age"]}


@pytest.fixture
def site(tmp_path, capsys):
    site = ProtocolSite(tmp_path, capsys, "--auto-approve", "describe", "newton", "evaluate")
    site.start_afresh(TABLE)
    return site


@pytest.fixture(scope="module")
def model():
    return newton(TABLE[["age", "weight", "ill"]], "ill", data__label_column="ill").model


def agreed_for(site, keys):
    keys = {"method.name": "newton", "data.label_column": "ill", "data.source": str(site.table)} | keys
    return as_json(fs.train(config=fs.load_config(None, keys)).model._encoding)


def evaluation(site, model, keys):
    """Open an evaluation at a site whose own config has its expressions."""
    keys = given_keys(settings.for_validation(model, keys))
    join_with_own_config(site, {key: keys[key] for key in ("data.where", "data.derive") if key in keys})
    return site.open("evaluate", keys, model=model_digest(**as_sent(model)))


@pytest.mark.parametrize(
    "upgrade",
    [
        lambda outputs: [*outputs, Output("Oldest patient", ("describe.oldest",), "The highest age.")],
        lambda outputs: [outputs[0]._replace(fields=(*outputs[0].fields, "describe.oldest")), *outputs[1:]],
        lambda outputs: [outputs[0]._replace(rule="It is no longer rounded."), *outputs[1:]],
    ],
)
def test_an_approval_lapses_once_if_an_upgrade_would_let_more_leave(upgrade, tmp_path, capsys, monkeypatch):
    site = ProtocolSite(tmp_path, capsys)
    site.start_afresh(TABLE)
    requests = [lambda: site.open("describe"), lambda: site.offer(offer_of({"baseline": ("describe", {})}))]
    for _ in ("before", "after"):
        for request in requests:
            assert request() == {"waits": True}
            site.command("approve", site.state.study)
            assert "waits" not in request()
        assert site.begin("baseline") == {}
        monkeypatch.setitem(studies._OUTPUTS_BY_KIND, "describe", upgrade(studies.DESCRIBE.outputs))
        site.state._cached_review = (), None  # an upgrade ends the process
        assert ("refuses" in site.begin("baseline")) == (_ == "before")
    assert site.command("audit").count("does not list all that would now leave") == 2


def test_a_waiting_study_is_shown_in_todays_words_and_an_automatic_one_follows_todays_policy(site, monkeypatch):
    assert site.open("describe") == {} and site.open("train") == {"waits": True}
    for kind in (studies.DESCRIBE, studies.TRAIN):
        monkeypatch.setitem(studies._OUTPUTS_BY_KIND, kind.name, [*kind.outputs, Output("Oldest", (), "An age.")])
    assert site.open("train") == {"waits": True} and "Oldest. An age." in site.command("approve")
    (site.keys / "policy.toml").write_text("")
    assert site.open("describe") == {"waits": True}


@pytest.mark.parametrize(
    ("rows", "why"),
    [
        (TABLE.assign(ill=TABLE.ill * ((TABLE.ward == "lung") | (TABLE.ill.cumsum() < 5))), "fewer than 5 of your"),
        (TABLE.groupby(["ward", "ill"]).head(10), "the order of their events"),
    ],
)
def test_log_rank_sums_that_imply_a_small_count_are_not_automatic(site, rows, why):
    assert site.open("describe", SURVIVAL) == {} and site.order("describe")["answer"]["log_rank"][0]
    site.start_afresh(rows)
    assert site.open("describe", SURVIVAL) == WAITS and why in site.command("approve")
    site.command("policy", "--allow-small-cells")
    assert site.open("describe", SURVIVAL) == {}


ONE_APART = [
    ({"data.by": "ward"}, {"data.by": "last_ward"}),
    ({"data.where": ["age >= 30"]}, {"data.where": ["age >= 30", "age < 99"]}),
    ({"data.by": "ward"}, {"data.where": ["last_ward == 'heart'"]}),
    ({"data.by": "g", "data.derive": {"g": "age > 60"}}, {"data.by": "g", "data.derive": {"g": "60 < age < 99"}}),
]


@pytest.mark.parametrize(("first", "second"), ONE_APART)
def test_two_descriptions_that_set_one_patient_apart_wait(site, first, second):
    for keys, answer in ((first, {}), (second, WAITS)):
        join_with_own_config(site, keys)
        assert site.open("describe", FEATURES | keys) == answer
    assert "1 to 4 people" in site.command("approve")


@pytest.mark.parametrize(("first", "second"), ONE_APART)
def test_two_evaluations_that_set_one_patient_apart_wait(site, model, first, second):
    assert evaluation(site, model, first) == {} and site.order("score", **as_sent(model))["answer"]
    assert evaluation(site, model, second) == WAITS and "1 to 4 people" in site.command("approve", site.state.study)
    assert evaluation(site, model, second) == {} and site.order("score", **as_sent(model))["answer"]


def test_groups_that_set_nobody_apart_do_not_wait(site, model):
    for keys in ({"data.by": "ward"}, {"data.by": "old", "data.derive": {"old": "age > 60"}}):
        assert evaluation(site, model, keys) == {} and site.order("score", **as_sent(model))["answer"]["subgroups"]


def test_a_filter_is_obeyed_and_its_small_exclusion_is_rounded_away(site, model):
    keys = {"data.where": ["age < 99", "age >= 30"]}
    young, kept = (5 * round(rows.sum() / 5) for rows in (TABLE.age < 30, TABLE.age.between(30, 98)))
    assert evaluation(site, model, keys) == {}
    scored = site.order("score", **as_sent(model))["answer"]
    assert (scored["examples"], scored["left_out"]) == (kept, {"not met: age >= 30": young})
    assert site.order("calibration", request={"intercept": 0.0, "slope": 1.0}, **as_sent(model))["answer"] is None
    assert site.open("describe", keys) == {}
    described = fields_in("describe", site.order("describe"))
    assert (described["table.rows"], described["describe.ineligible"]) == (kept, [0, 0, young, 0])


@pytest.mark.parametrize("keys", [{"model.weights": "coalesce(days, 1)"}, {"model.offset": "coalesce(days, 1) / 90"}])
def test_the_rows_of_a_fit_are_those_that_its_summary_and_its_review_count(site, keys):
    rows = TABLE[["age", "ill"]].assign(days=TABLE.days.mask(TABLE.index % 4 == 0))
    site.start_afresh(rows)
    join_with_own_config(site, keys)
    summary = read_summary(site.open("newton", keys)["summary"])
    assert (summary.columns.count("days"), summary.incomplete) == (0, 0)
    (footprint,) = site.state.history.footprints()
    assert footprint.groups[1].all()


def test_terms_that_fit_other_rows_than_were_reviewed_wait_for_the_officer(site):
    """Without the column that one patient lacks, the fit is over one more person."""
    site.start_afresh(TABLE.assign(weight=TABLE.weight.mask(TABLE.index == 7)))
    asked = {"encoding": agreed_for(site, {"data.features": ["age"]}), "coefficients": np.zeros(2)}
    with pytest.raises(NeedsOfficer, match="1 to 4 people"):
        site.open("newton", FEATURES), site.order("derivatives", **asked)
    site.command("approve", site.state.study)
    site.open("newton", FEATURES)
    assert site.order("derivatives", **asked)["answer"]["totals"][0] == len(TABLE)


def test_a_fit_with_a_column_that_one_patient_lacks_and_then_one_without_it_wait(site):
    site.start_afresh(TABLE.assign(weight=TABLE.weight.mask(TABLE.index == 7)))
    assert "summary" in site.open("newton", FEATURES)
    assert site.open("newton", {"data.features": ["age"]}) == WAITS and "values of age" in site.command("approve")


def test_a_level_that_is_rare_only_among_the_fitted_rows_needs_consent(site):
    rows = TABLE.assign(ward=TABLE.ward.mask(TABLE.index < 10, "burns"), weight=TABLE.weight.mask(TABLE.index < 9))
    site.start_afresh(rows)
    assert site.open("newton", {"data.features": ["ward", "weight"]}) == WAITS
    assert "ward = burns" in site.command("approve")


@pytest.mark.parametrize(
    ("other", "is_rounded"),
    [
        ({"data.where": ["age >= 50"]}, False),
        ({"data.where": ["age < 99", "age >= 50"]}, True),  # one is excluded
        ({"data.where": ["age >= 30 and age < 99", "age < 60"]}, True),  # two exact counts would differ by one
    ],
)
def test_the_analyses_of_a_protocol_round_together(site, other, is_rounded):
    fit = {"method.name": "newton", "data.where": ["age >= 30"]} | FEATURES
    analyses = {"baseline": ("describe", FEATURES | other), "adjusted": ("newton", fit)}
    site.offer(offer_of(analyses))
    shown = " ".join(site.command("approve", site.state.study).split())
    assert ("every analysis rounds its counts" in shown) == is_rounded
    site.begin("baseline", config=config_text(analyses["baseline"][1]))
    assert site.order("describe")["answer"]["is_rounded"] == is_rounded
    summary = read_summary(site.begin("adjusted", config=config_text(fit))["summary"])
    assert summary.rounding == (5 if is_rounded else 1)


def test_a_rehearsed_protocols_descriptions_round_together(tmp_path):
    analyses = {"all": "age > 0", "most": "age != 50 or site == 'south'"}
    assert 0 < len(ROWS.query("age == 50 and hospital == 'north'")) < 5
    plan = '[data]\nsource = "hospitals"\nlabel_column = "ill"\n'
    for name, text in analyses.items():
        plan += f'[[analysis]]\nname = "{name}"\nkind = "describe"\ndata.where = ["{text}"]\n'
    flow = pd.read_csv(fs.protocol(write_plan(tmp_path, plan), out=tmp_path / "out")["all"] / "flow.csv")
    assert dict(zip(flow.site, flow.rounded, strict=True)) == {"north": True, "south": False, "all": True}


def test_every_question_about_a_model_has_a_limit():
    assert all(rule.limit for kind in (studies.REGRESSION, studies.EVALUATE) for rule in kind.questions)
    assert all(question.rule.is_sum == isinstance(question, SumQuestion) for question in REGRESSION.questions)


def test_arguments_are_checked_and_questions_are_counted_across_sessions(site):
    keys = FEATURES | {"data.time_column": "days", "model.risk_at": [30]}
    asked = {"encoding": agreed_for(site, keys), "coefficients": np.zeros(2)}
    keys |= {"eval.leave_site_out": True, "eval.max_folds": 3}
    questions = {"proportional_hazards": {"time_unit": 1.0}, "site_baseline": {"times": [30.0]}, "held_out": {}}
    questions["pooled_baseline"] = questions["site_baseline"]
    for question, more in questions.items():
        site.open("newton", keys)
        with pytest.raises(fs.RunError, match="wrong shape"):
            site.order(question, **asked | more | {"coefficients": np.zeros(3)})
        with pytest.raises(fs.RunError, match="cannot be followed"):
            site.order(question, **asked | more | {"rows": [0]})
        for step in range(limits.CHECKS - 2):
            assert site.order(question, **asked | more | {"coefficients": np.full(2, step / 10)})["answer"]
        site.open("newton", keys)
        assert site.order(question, **asked | more)["answer"]
        with pytest.raises(Declined, match="answered the 5 questions"):
            site.order(question, **asked | more | {"coefficients": np.ones(2)})
    for question in ("site_estimates", "overlap", "balance", "propensity_derivatives"):
        site.open("newton", keys)
        with pytest.raises(Declined, match="does not ask for"):
            site.order(question, **asked)


def test_the_coordinator_cannot_raise_the_limits_unseen(site):
    keys = FEATURES | {"eval.leave_site_out": True, "eval.max_folds": 1000}
    assert site.open("newton", keys) == WAITS and "1,000 times" in site.command("approve")


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("newton", {"eval.leave_site_out": True, "eval.max_folds": 3}),
        ("newton", {"model.site_estimates": ["age"]}),
        ("describe", SURVIVAL),
    ],
)
def test_a_site_that_demands_masks_refuses_what_cannot_be_masked(tmp_path, capsys, kind, keys):
    site = StandingSite(tmp_path, capsys)
    (site.keys / "policy.toml").write_text("secure_sum = 3\n")
    assert "secure" in site.open(kind, keys | {"privacy.secure_sum": 3})["refuses"]


def test_a_new_demand_for_masks_stops_an_evaluation(site, model):
    assert evaluation(site, model, {}) == {}
    (site.keys / "policy.toml").write_text("secure_sum = 3\n")
    with pytest.raises(Declined, match="demands secure aggregation"):
        site.order("calibration", request={"intercept": 0.0, "slope": 1.0}, **as_sent(model))
