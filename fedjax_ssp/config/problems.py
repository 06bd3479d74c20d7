"""The messages for a config that is wrong."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from fedjax_ssp.errors import suggest


def unknown_key(key: str, known: Collection[str]) -> str:
    return f"{key}: unknown key.{nearest_key(key, known)}"


def nearest_key(key: str, known: Collection[str]) -> str:
    """Return a sentence that suggests the key that was probably meant, or an empty text."""
    section, _, name = key.rpartition(".")
    names = {full_name: full_name.rpartition(".")[2] for full_name in known}
    # A key in the wrong section is likelier than a misspelt one.
    same_name = [full_name for full_name in known if names[full_name] == name]
    # Compare the names without their sections, since any two keys of one section look alike.
    near = [full_name for full_name, other in names.items() if suggest(name, [other, other.split("_")[0]])]
    in_section = [full_name for full_name in near if full_name.startswith(f"{section}.")]
    return suggest(key, same_name or in_section, cutoff=0) or suggest(key, known, 0.9) or suggest(key, near, 0.6)


def describe(problem: Mapping[str, Any], known: Collection[str]) -> str:
    """Return the message for one of pydantic's validation errors."""
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return unknown_key(key, known)
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    given = problem["input"]
    is_too_long = isinstance(given, dict) or (isinstance(given, int) and abs(given) > 10**30)
    return f"{key}: {message}" + ("" if is_too_long else f", but is {reprlib.repr(given)}")
