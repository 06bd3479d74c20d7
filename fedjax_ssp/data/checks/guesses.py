"""Finds the guesses on which a regression's estimates would rest, and the ways to settle each.

The reader guesses from a column's values whether it names people. That is harmless for a predictive model. In a
regression it could drop a confounder or change the standard errors, so there the user must decide.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedjax_ssp.data.checks import identifiers
from fedjax_ssp.data.checks.copies import has_copies
from fedjax_ssp.data.checks.findings import Finding
from fedjax_ssp.data.hashing import scrambled, value_hashes
from fedjax_ssp.data.tables import people
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.data.tables.plan import ReadingPlan, TableSet

_INDEPENDENT = config_line("data.group_column", "none")


def many_levels(plan: ReadingPlan, tables: TableSet, left_out: Mapping[str, str]) -> Iterator[Finding]:
    """Find the columns that are left out only because their values look like ids, though they repeat."""
    if plan.may_guess:
        return
    for name, reason in left_out.items():
        is_guessed = reason in identifiers.BY_VALUES and name not in (plan.device, plan.group, *plan.ignored)
        if is_guessed and people.has_repeats(people.person_ids(tables.all, name)):
            problem = f"the column {name} has many values that repeat, so it may be a predictor or may name people"
            choices = [
                ("If it is a predictor", _as_predictor(plan, name)),
                ("If its equal values are one person", _as_group(plan, name)),
                ("If it is neither", config_line("data.ignore_columns", [*plan.keys.ignore_columns, name])),
            ]
            yield _finding(plan, problem, choices)


def guessed_group(plan: ReadingPlan, group: str | None) -> Iterator[Finding]:
    """Find a group column that neither a setting nor its own name says is one."""
    if plan.may_guess or not group or group == plan.group or identifiers.names_a_person(group):
        return
    choices = [
        ("If its equal values are one person or cluster", _as_group(plan, group)),
        ("If the rows are independent", "--group-column none" if plan.consent else _INDEPENDENT),
    ]
    if group not in plan.ignored:
        choices.insert(0, ("If it is a predictor", _as_predictor(plan, group)))
    yield _finding(plan, f"the column {group} has repeats, but its name does not say that it names people", choices)


def copied_rows(
    plan: ReadingPlan, tables: TableSet, inputs: Sequence[np.ndarray], hashes: np.ndarray, y: np.ndarray
) -> Iterator[Finding]:
    """Find training rows that repeat others in their label and in their `inputs`, of which `hashes` are the hashes."""
    if plan.may_guess or plan.keys.group_column == "none" or people.each_row_is_a_person(tables.all, plan.names):
        return
    whole_rows = scrambled(hashes, value_hashes(y))[: tables.training_rows]
    if has_copies(inputs, whole_rows):
        problem = (
            f"{len(whole_rows) - len(np.unique(whole_rows)):,} rows repeat other rows, in more detail than chance "
            "explains. Copies would make the standard errors too small, so delete them, or name the column of "
            "people's ids in data.group_column"
        )
        yield _finding(plan, problem, [("If every row is a different person", _INDEPENDENT)])


def first_guess(plan: ReadingPlan, left_out: Mapping[str, str], group: str | None) -> str | None:
    """Return a column that was grouped by or left out on its values alone, so that a regression can refuse it later."""
    if not plan.may_guess:  # the checks above have refused any guess that matters
        return None
    if group and not plan.group and not identifiers.names_a_person(group):
        return group
    return next((name for name, reason in left_out.items() if reason in identifiers.BY_VALUES and name != group), None)


def unread_ids(names: Sequence[str]) -> Iterator[Finding]:
    """Warn of ignored columns that would otherwise have been taken for people's ids."""
    for name in names:
        line = config_line("data.group_column", name)
        yield Finding("unread ids", f"The column {name} has repeats, and is not read. If it names people, add {line}.")


def _as_predictor(plan: ReadingPlan, name: str) -> str:
    if plan.consent:
        return f"--allow-column {name}"
    return config_line("data.categories", [*plan.keys.categories, name])


def _as_group(plan: ReadingPlan, name: str) -> str:
    return f"--group-column {name}" if plan.consent else config_line("data.group_column", name)


def _finding(plan: ReadingPlan, problem: str, choices: Sequence[tuple[str, str]]) -> Finding:
    """Word a guess with the config's lines that settle it, or at a site with the site's flags."""
    where = "a flag to join, or have the coordinator add a key" if plan.consent else "a line to the config"
    lines = "".join(f"\n  {condition}: {remedy}" for condition, remedy in choices)
    return Finding("guess", f"{plan.origin}: {problem}. newton does not guess, so add {where}.{lines}")
