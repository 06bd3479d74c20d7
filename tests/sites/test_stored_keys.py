"""The text behind a site's stored hashes is the one that released sites have hashed."""

from fedjax_ssp.data.tables.consent import Consent
from fedjax_ssp.data.tables.translation import Translation
from fedjax_ssp.sites.site.policy import Policy
from fedjax_ssp.sites.stored_keys import consent_text


def test_an_empty_policy_is_hashed_as_released():
    assert consent_text(Policy().consent()) == (
        "Consent(columns=[], group_column=None, classes=[], ignored=[], names_columns=False, forbidden=[], only=[], "
        "translation=Translation(names={}, codes={}, units={}))"
    )


def test_a_policy_with_every_rule_is_hashed_as_released():
    policy = Policy(
        allowed_columns=["Ward"],
        group_column="Patient",
        classes=[1, "yes"],
        forbidden_columns=["hiv"],
        only_columns=["years", "ill"],
        data={"columns": ["a"], "ignore_columns": ["note"]},
        names={"years": "age"},
        codes={"sex": {"m": 1}},
        units={"dose": 1000},
    )
    assert consent_text(policy.consent()) == (
        "Consent(columns=['ward'], group_column='patient', classes=['1', 'yes'], ignored=['note', 'hiv'], "
        "names_columns=True, forbidden=['hiv'], only=['age', 'ill'], "
        "translation=Translation(names={'years': 'age'}, codes={'sex': {'m': '1'}}, units={'dose': [1000.0]}))"
    )


def test_no_rule_is_left_out_of_the_hash():
    """A field that `consent_text` does not spell out could change without a new approval."""
    rules = set(Consent._fields) - {"site"}  # its name is no rule, and its certificate fixes it
    fields = len(rules) + len(vars(Translation()))
    assert consent_text(Consent()).count("=") == fields
