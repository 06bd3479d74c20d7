"""How a key declares its properties."""

from typing import Annotated

from fedjax_ssp.config import KEYS, keys_where
from fedjax_ssp.config.key import Key, Section


class Toy(Section):
    every_key = Key(per_method=True)

    silent: int = 0
    declared: Annotated[int, Key(in_approval=False), Key(compiled="never")] = 0


def test_a_key_that_declares_nothing_is_treated_cautiously():
    key = Toy.properties_of("silent")
    assert key.in_approval and key.fixed_on_resume and key.binds_device_state and key.compiled == "constant"
    assert not key.accepted_by


def test_a_keys_declarations_add_to_those_of_its_section():
    assert Toy.properties_of("declared") == Key(per_method=True, in_approval=False, compiled="never")


def test_no_path_is_sent_to_sites():
    assert keys_where(lambda key: key.holds == "path" and key.sent) == []


def test_only_keys_of_the_method_are_traced():
    """The programs have no argument for any other, so they would keep its first value."""
    assert {name.partition(".")[0] for name in keys_where(lambda key: key.compiled == "traced")} == {"method"}


def test_a_key_is_replaced_by_a_key_that_exists():
    assert {key.replaced_by for key in KEYS.values()} - {None} <= set(KEYS)
