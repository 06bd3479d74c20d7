"""Expressions from the coordinator: a site shows them, holds them to its policy, and never approves them unseen."""

import pytest

import fedjax_ssp as fs
from fedjax_ssp.cli.arguments import parse
from fedjax_ssp.disclosure.gate import NeedsOfficer
from fedjax_ssp.errors import Declined
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.site.policy_changes import change_policy
from fedjax_ssp.sites.site.policy_file import entries_in
from tests.protocols.plans import ROWS
from tests.sites.test_control import StandingSite

WAITS = {"waits": True, "needs_officer": True}
TABLE = ROWS.drop(columns="hospital").assign(age=ROWS.age.mask(ROWS.index == 0, 99))
READING_WEIGHT = [
    ("describe", {"data.where": ["weight > 50"], "data.features": ["age"]}),
    ("describe", {"data.derive": {"a": "weight * 2", "b": "a + 1"}, "data.features": ["b"]}),
    ("newton", {"model.formula": "ill ~ age + log(weight)"}),
    ("newton", {"model.weights": "weight / 70", "data.features": ["age"]}),
    ("train", {"data.test_where": "weight > 80", "data.features": ["age"]}),
]


@pytest.fixture
def site(tmp_path, capsys):
    site = StandingSite(tmp_path, capsys, "--auto-approve", "describe", "newton", "train")
    TABLE.to_csv(site.table, index=False)
    return site


def join_with_own_config(site, keys):
    change_policy(site.keys, Policy(**entries_in(fs.load_config(None, keys))))


@pytest.mark.parametrize(("kind", "keys"), READING_WEIGHT)
def test_an_expression_waits_unless_the_sites_config_has_it_and_reads_no_forbidden_column(site, kind, keys):
    assert site.open(kind, keys) == WAITS
    shown = site.command("approve")
    assert all(text in shown for text in fs.load_config(None, keys).expressions.shown)
    assert "weight" in shown.partition("Columns: ")[2].partition("\n")[0]
    join_with_own_config(site, keys)
    assert not {"waits", "refuses"} & set(site.open(kind, keys))
    site.command("policy", "--forbid-column", "weight")
    with pytest.raises(Declined, match="no longer allows"):
        site.site.require_allowed()
    assert "the column weight, which this site forbids" in site.open(kind, keys)["refuses"]


def test_a_plain_join_does_not_approve_an_expression(site):
    site.state.stays = False
    with pytest.raises(NeedsOfficer, match=r"--config does not have.* all the same, run fedjax-ssp approve"):
        site.open("describe", {"data.where": ["age > 30"]})


def test_a_derived_name_is_judged_by_its_sources(site):
    site.command("policy", "--only-columns", "age", "ill")
    keys = {"data.derive": {"old": "age >= 65"}, "data.features": ["old"]}
    join_with_own_config(site, keys)
    assert site.open("describe", keys) == {}


@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        ({"data.where": ["age >= 30"]}, {"data.where": ["age >= 30 and age != 99"]}, "a filter leaves them out"),
        (
            {"data.features": ["weight"]},
            {"data.where": ["age != 99"], "data.features": ["age"], "data.label_column": "ward"},
            "could reveal that they meet the filter",
        ),
        (
            {"data.by": "old", "data.derive": {"old": "age >= 65"}},
            {"data.where": ["age >= 65 and age != 99"], "data.derive": {"young": "age < 80"}},
            "could reveal their values of age",
        ),
        (
            {"data.features": ["weight"]},
            {"data.derive": {"w": "weight * (age != 99)"}, "data.features": ["w"]},
            "The variables w and weight are the same but for 1 to 4",
        ),
        (
            {"data.derive": {"a": "age >= 65"}, "data.features": ["a"]},
            {"data.derive": {"b": "age >= 65 and age != 99"}, "data.features": ["b"]},
            "The variables b and a are the same but for 1 to 4",
        ),
    ],
)
def test_a_difference_of_one_patient_waits_even_if_the_sites_config_has_it(site, first, second, why):
    join_with_own_config(site, first)
    assert site.open("describe", first) == {}
    join_with_own_config(site, second)
    assert site.open("describe", second) == WAITS and why in site.command("approve")


def test_flags_pass_commas_quotes_and_brackets_through():
    formula = "ill ~ spline(age, 40, 60, 80) + (ward == 'a,b')"
    where = ["age in [1, 2]", 'ward != "x, y"']
    derive = ["top = max(age, weight) ", "one=1", "same=age == 3"]
    config = parse(["train", "--model.formula", formula, "--data.where", *where, "--data.derive", *derive]).config
    assert (config.model.formula, config.data.where) == (formula, where)
    assert config.data.derive == {"top": "max(age, weight)", "one": "1", "same": "age == 3"}
    assert parse(["train", "--data.where", '["age > 1", "age < 9"]']).config.data.where == ["age > 1", "age < 9"]
    with pytest.raises(fs.InputError, match="NAME=EXPRESSION"):
        parse(["train", "--data.derive", "age>=65"])
