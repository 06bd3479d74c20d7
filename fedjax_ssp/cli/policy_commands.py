"""The commands with which a site stays in control."""

from argparse import Namespace
from typing import Any

from pydantic import ValidationError

from fedjax_ssp.config.problems import describe
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.text import for_terminal, number_or_nan
from fedjax_ssp.report.audit_summary import audit_summary
from fedjax_ssp.sites.site.approvals import Studies, is_approved_at_the_terminal
from fedjax_ssp.sites.site.audit import AuditLog, site_secret
from fedjax_ssp.sites.site.policy_changes import change_policy
from fedjax_ssp.sites.site.policy_file import FILE, PolicyFile
from fedjax_ssp.sites.site.sent import sent_in_words


def policy(options: Namespace) -> None:
    if (options.keys / "authority.key").exists():
        raise InputError(f"--keys: {options.keys} holds an authority. A site needs a folder of its own.")
    entries: dict[str, Any] = {
        "forbidden_columns": options.forbid_column,
        "only_columns": options.only_columns,
        "smallest_cell": options.smallest_cell,
        "studies": options.studies,
        "auto_approved": options.auto_approve,
        "allow_small_cells": options.allow_small_cells,
        "names": dict(_pair(text, "--rename", "OWN=THEIRS") for text in options.rename),
        "units": _units(options.convert),
        "codes": _codes(options.recode),
    }
    try:
        given = PolicyFile(**{name: value for name, value in entries.items() if value})
    except ValidationError as error:
        raise InputError(describe(error.errors()[0], PolicyFile.model_fields)) from None
    if given.model_fields_set:
        change_policy(options.keys, given)
    else:
        PolicyFile.read(options.keys)  # so that a faulty file is not shown as if it held
    path = options.keys / FILE
    if path.exists():
        print(for_terminal(path.read_text(encoding="utf-8")))
    else:
        print(f"{path}: there is none, so the defaults hold.")


def approve(options: Namespace) -> None:
    studies = Studies(options.keys, AuditLog(options.keys, site_secret(options.keys)))
    if options.list:
        print("\n\n".join(study.shown() for study in studies.every()) or "This site has met no study.")
        return
    study = studies.choose(options.study)
    print(study.shown())
    if not (options.refuse or options.study or is_approved_at_the_terminal()):
        print(for_terminal(f"It is still waiting. To approve it: {studies.command_for(study)}"))
        return
    decided = studies.decide(study, "refused" if options.refuse else "approved", "the command approve")
    print(f"Study {study.hash[:8]} is {decided.state}.")
    if study.state == "approved" and decided.state == "refused":
        print("If it is running, the site stops it before its next answer.")


def audit(options: Namespace) -> None:
    log = AuditLog(options.keys, site_secret(options.keys))
    studies = Studies(options.keys, log)
    if options.sent and not options.study:
        raise InputError("--sent: name the study by its hash. audit without it lists them.")
    lines, last_hash = log.checked()
    name = studies.choose(options.study).hash if options.study else None
    if name and options.sent:
        print(for_terminal(sent_in_words(studies.folder / name, lines)))
    else:
        print(for_terminal(audit_summary(lines, last_hash, name)))


def _units(conversions: list[str]) -> dict[str, list[float]]:
    """Read each `COLUMN=FACTOR` or `COLUMN=FACTOR+OFFSET`."""
    units = {}
    for text in conversions:
        column, formula = _pair(text, "--convert", "COLUMN=FACTOR")
        numbers = [formula] if "e+" in formula else formula.split("+", 1)
        units[column] = [number_or_nan(number) for number in numbers]
    return units


def _codes(recodings: list[list[str]]) -> dict[str, dict[str, str]]:
    """Read each `COLUMN OWN=THEIRS ...`."""
    codes: dict[str, dict[str, str]] = {}
    for column, *pairs in recodings:
        codes.setdefault(column, {}).update(_pair(text, "--recode", "OWN=THEIRS") for text in pairs)
    return codes


def _pair(text: str, flag: str, form: str) -> tuple[str, str]:
    first, sign, second = text.partition("=")
    if not (first.strip() and sign):
        raise InputError(f"{flag}: expected {form}, but got {text[:200]!r}")
    return first.strip(), second.strip()
