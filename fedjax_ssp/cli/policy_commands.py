"""The commands with which a site stays in control. The docstrings are their help."""

import sys
from argparse import Namespace
from typing import Any

from pydantic import ValidationError

from fedjax_ssp.config.problems import describe
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import for_terminal, number_or_nan
from fedjax_ssp.report.audit_summary import audit_summary


def policy(options: Namespace) -> None:
    """Change a site's policy, and show it. A running study that the new policy does not allow is stopped."""
    from fedjax_ssp.sites.site.policy import Policy
    from fedjax_ssp.sites.site.policy_changes import change_policy
    from fedjax_ssp.sites.site.policy_file import FILE

    if (options.keys / "authority.key").exists():
        raise InputError(f"--keys: {options.keys} holds an authority. A site needs a folder of its own.")
    entries: dict[str, Any] = {"forbidden_columns": options.forbid_column, "only_columns": options.only_columns}
    entries |= {
        "smallest_cell": options.smallest_cell,
        "studies": options.studies,
        "auto_approved": options.auto_approve,
        "allow_small_cells": options.allow_small_cells,
    }
    entries["names"] = dict(_pair(one, "--rename", "OWN=THEIRS") for one in options.rename)
    entries["units"], entries["codes"] = {}, {}
    for column, words in (_pair(one, "--convert", "COLUMN=FACTOR") for one in options.convert):
        entries["units"][column] = [*map(number_or_nan, words.split("+", 1) if "e+" not in words else [words])]
    for column, *pairs in options.recode:
        entries["codes"][column] = entries["codes"].get(column, {}) | dict(
            _pair(one, "--recode", "OWN=THEIRS") for one in pairs
        )
    try:
        given = Policy(**{name: value for name, value in entries.items() if value})
    except ValidationError as error:
        raise InputError(describe(error.errors()[0], Policy.model_fields)) from None
    if given.model_fields_set:
        change_policy(options.keys, given)
    else:
        Policy.read(options.keys)  # so that a faulty file is not shown as if it held
    path = options.keys / FILE
    print(
        for_terminal(path.read_text(encoding="utf-8"))
        if path.exists()
        else f"{path}: there is none, so the defaults hold."
    )


def approve(options: Namespace) -> None:
    """Approve or refuse a study. Without its hash, show the study that waits and, at a terminal, ask."""
    from fedjax_ssp.sites.site.approvals import Studies
    from fedjax_ssp.sites.site.audit import AuditLog, site_secret

    studies = Studies(options.keys, AuditLog(options.keys, site_secret(options.keys)))
    if options.list:
        print("\n\n".join(study.shown() for study in studies.every()) or "This site has met no study.")
        return
    study = studies.choose(options.study)
    print(study.shown())
    if not (options.refuse or options.study or _is_confirmed()):
        print(for_terminal(f"It is still waiting. To approve it: {studies.command_for(study)}"))
        return
    decided = studies.decide(study, "refused" if options.refuse else "approved", "the command approve")
    print(f"Study {study.hash[:8]} is {decided.state}.")
    if study.state == "approved" and decided.state == "refused":
        print("If it is running, the site stops it before its next answer.")


def _is_confirmed() -> bool:
    """Ask at the terminal. Piped input never approves."""
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    print("Approve it? [y/N] ", end="", flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def audit(options: Namespace) -> None:
    """Check the chain of a site's audit log, and sum up its studies, decisions and messages."""
    from fedjax_ssp.sites.site.audit import AuditLog, site_secret

    print(for_terminal(audit_summary(*AuditLog(options.keys, site_secret(options.keys)).checked())))


def _pair(text: str, flag: str, form: str) -> tuple[str, str]:
    first, sign, second = text.partition("=")
    if not (first.strip() and sign):
        raise InputError(f"{flag}: expected {form}, but got {text[:200]!r}")
    return first.strip(), second.strip()
