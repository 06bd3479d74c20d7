"""No expression reaches a column that a site holds back, and no refusal of one tells of a person."""

import numpy as np
import pytest

from fedjax_ssp.analysis import settings
from fedjax_ssp.config import given_keys
from fedjax_ssp.sites.coordinator.served_ask import as_sent
from fedjax_ssp.sites.model_digest import model_digest
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.policy_changes import change_policy
from tests.analysis.trials import newton
from tests.sites.test_control import StandingSite
from tests.sites.test_expressions import TABLE as CLEAN
from tests.sites.test_expressions import join_with_own_config

TABLE = CLEAN.assign(
    hiv=CLEAN.index % 2,
    patient=[f"P{at // 2}" for at in CLEAN.index],
    seen=np.datetime64("2020-01-01") + np.arange(len(CLEAN)),
    family=CLEAN.index // 8,
)
AGE = {"data.features": ["age"]}
NO_REASON = {"refuses": "it cannot go on, and its own screen says why"}
PRIVATE = {"privacy.level": "example", "privacy.epsilon": 5.0, "stop.updates": 10}


@pytest.fixture
def site(tmp_path, capsys):
    site = StandingSite(tmp_path, capsys)
    site.start_afresh(TABLE)
    return site


def once_approved(site, kind, keys, **more):
    """Return the site's answer after its officer has approved. Until then, it has said only that it waits."""
    answer = site.open(kind, keys, **more)
    if "refuses" not in answer:
        assert answer == {"waits": True}
        site.command("approve", site.state.study)
        answer = site.open(kind, keys, **more)
    return answer


def routes_to(column):
    alias = {"data.derive": {"a": column, "b": "a"}}
    return [
        ("describe", alias | {"data.features": ["b"]}),
        ("describe", AGE | alias | {"data.by": "b"}),
        ("describe", AGE | {"data.by": column}),
        ("describe", AGE | {"data.where": [f"not missing({column})"]}),
        ("newton", {"model.formula": f"ill ~ C({column})"}),
        ("newton", AGE | {"model.propensity": f"({column} == '1') ~ age"}),
        ("train", AGE | alias | {"data.label_column": "b"}),
    ]


@pytest.mark.parametrize(
    ("column", "policy"),
    [
        ("hiv", ["--forbid-column", "hiv"]),
        ("hiv", ["--only-columns", "age", "ill"]),
        ("status", ["--forbid-column", "hiv", "--rename", "hiv=status"]),
        ("hiv", ["--forbid-column", "status", "--rename", "hiv=status"]),
        ("patient", []),
        ("code", ["--rename", "patient=code"]),
        ("seen", []),
        ("family", []),
    ],
)
def test_no_route_leads_to_a_column_that_is_held_back(site, column, policy):
    change_policy(site.keys, Policy(group_column="family" if column == "family" else None))
    site.command("policy", *policy)
    for kind, keys in routes_to(column):
        answer = once_approved(site, kind, keys)
        assert column in answer.get("refuses", "") or (column, answer) == ("family", NO_REASON), keys


@pytest.mark.parametrize("own", [{"data.features": ["age"]}, {"data.ignore_columns": ["hiv"]}])
def test_groups_do_not_widen_the_sites_own_config(site, own):
    join_with_own_config(site, own)
    assert "which this site's --config leaves out" in site.open("describe", own | {"data.by": "hiv"})["refuses"]
    assert once_approved(site, "describe", own | {"data.by": "ill"}) == {}


def test_a_saved_models_expressions_obey_the_policy(site):
    keys = {"data.derive": {"risk": "age + 20 * hiv"}, "model.formula": "ill ~ log(risk)"}
    model = newton(TABLE[["age", "hiv", "ill"]], "ill", **keys).model
    asked = given_keys(settings.for_validation(model, {}))
    assert site.open("evaluate", asked, model=model_digest(**as_sent(model)))["needs_officer"]
    site.command("policy", "--forbid-column", "hiv")
    assert "the column hiv" in site.open("evaluate", asked, model=model_digest(**as_sent(model)))["refuses"]


def test_the_sites_name_is_a_term_without_being_listed(site):
    site.command("policy", "--only-columns", "age", "ill")
    assert "north" in once_approved(site, "newton", {"model.formula": "ill ~ age + site"})["summary"]
    site.command("policy", "--auto-approve", "describe")
    site.site.require_allowed()
    site.start_afresh(TABLE.assign(site=TABLE.ward))
    assert "refuses" in once_approved(site, "newton", {"model.formula": "ill ~ age + site"})


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("describe", {"data.derive": {"x": "log(99 - age)"}}),
        ("describe", {"data.where": ["1 / (age - 99) < 0"]}),
        ("train", {"data.test_where": "if_else(age == 99, blank(), family > 40)"}),
        ("train", {"data.test_where": "age == 99"}),
    ],
)
def test_what_is_wrong_in_one_row_stays_at_the_site(site, kind, keys, caplog):
    assert once_approved(site, kind, keys) == NO_REASON and "line 2" in caplog.text


@pytest.mark.parametrize(("kind", "key"), [("describe", "data.where"), ("train", "data.test_where")])
def test_a_filter_that_leaves_one_person_is_refused_like_one_that_leaves_nobody(site, kind, key):
    site.start_afresh(
        TABLE.assign(patient=TABLE.patient.mask(TABLE.index < 6, "P0"), age=TABLE.age.mask(TABLE.index < 6, 99))
    )
    conditions = [f"age == {age}" if kind == "describe" else f"age != {age}" for age in (98, 99)]
    nobody, one = (once_approved(site, kind, {key: [text] if kind == "describe" else text}) for text in conditions)
    assert nobody == one and "too few people" in one["refuses"]


@pytest.mark.parametrize(
    ("expression", "keys"),
    [
        ("log(99 - age)", {}),
        ("if_else(age == 99, 1, blank())", {}),
        ("if_else(age == 99, 'yes', blank())", {}),
        ("if_else(age == 99, 'old', 'young')", {"privacy.public": {"x": ["young"]}}),
        ("if_else(age == 99, ward + 1, 1)", {}),
        ("(age == 99) * 1e30", {}),
        ("age == 99", {"data.categories": ["x"], "privacy.public": {"x": [0]}}),
        ("age == 99", {"data.levels": {"x": ["0"]}}),
    ],
)
def test_under_dp_sgd_the_answer_is_the_same_with_and_without_one_row(site, expression, keys):
    pytest.importorskip("dp_accounting", reason="needs the privacy extra")
    site.state.account.noised_count = lambda *_: 400
    keys = {"privacy.public": {"x": [0, 1]}} | keys | {"data.derive": {"x": expression}, "data.features": ["x"]}
    keys["privacy.public"] = {"ill": [0, 1]} | keys["privacy.public"]
    answers = []
    for rows in (CLEAN, CLEAN[1:]):
        site.start_afresh(rows)
        answers.append(once_approved(site, "train", PRIVATE | keys))
    assert answers[0] == answers[1]
    assert "summary" in answers[0] or "is not noised" in answers[0]["refuses"]
