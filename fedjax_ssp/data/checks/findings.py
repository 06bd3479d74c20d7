"""What a check finds, and the one place where a finding becomes a refusal or a warning."""

import logging
from collections.abc import Iterable
from typing import Literal, NamedTuple

from fedjax_ssp.errors import InputError

Check = Literal[
    "totals",
    "units",
    "repeated header",
    "huge code",
    "outlying code",
    "unknown outcome",
    "mistyped label",
    "censoring flag",
    "unlabelled rows",
    "copied file",
    "person in both",
    "unread ids",
    "guess",
]
_WARNINGS: set[Check] = {"unlabelled rows", "unread ids"}
_log = logging.getLogger(__name__)


class Finding(NamedTuple):
    check: Check
    message: str  # says where the problem is, and how to settle it


class UnsettledGuess(InputError):
    """Only a guess could say which rows are one person's. The message names columns, and so stays at a site."""


def enforce(findings: Iterable[Finding]) -> None:
    """Log the findings that are warnings, and refuse the data at the first other one."""
    for check, message in findings:
        if check in _WARNINGS:
            _log.warning("%s", message)
        elif check == "guess":
            raise UnsettledGuess(message)
        else:
            raise InputError(message)
