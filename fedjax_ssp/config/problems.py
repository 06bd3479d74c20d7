"""Words what is wrong with a configuration."""

import reprlib
from collections.abc import Collection, Mapping
from typing import Any

from fedjax_ssp.errors import suggest


def unknown_key(key: str, known: Collection[str]) -> str:
    return f"{key}: unknown key.{nearest_key(key, known)}"


def nearest_key(key: str, known: Collection[str]) -> str:
    """A key in the wrong section is likelier than a misspelt one."""
    same_name = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    section, _, name = key.rpartition(".")
    # By the name alone, since any two keys of one section look alike.
    near = [one for one in known if suggest(name, [one.rpartition(".")[2], *one.rpartition(".")[2].split("_")[:1]])]
    in_section = [one for one in near if one.startswith(f"{section}.")]
    return suggest(key, same_name or in_section, cutoff=0) or suggest(key, known, 0.9) or suggest(key, near, 0.6)


def describe(problem: Mapping[str, Any], known: Collection[str]) -> str:
    """`problem` is one of pydantic's errors."""
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return unknown_key(key, known)
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    given = problem["input"]
    is_too_long = isinstance(given, dict) or (isinstance(given, int) and abs(given) > 10**30)
    return f"{key}: {message}" + ("" if is_too_long else f", but is {reprlib.repr(given)}")
