"""The rules that keep a regression from being about a few people.

A site checks by itself that it is large enough, and whether it has rare levels. The rules on terms, outcomes
and leverage concern all the sites together: each site sends a count, and the coordinator refuses the fit.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy  # it loads `sparse` on first use, so `describe` does not wait for it

from fedjax_ssp.config import Config
from fedjax_ssp.data.tables.config_lines import config_line
from fedjax_ssp.disclosure.cells import People, rounded, rounding_step
from fedjax_ssp.disclosure.tables import SiteTable
from fedjax_ssp.inputs.text import printable

if TYPE_CHECKING:
    from fedjax_ssp.models.families import Family

MIN_ROWS_PER_TERM = 3
MAX_LEVERAGE = 0.5
_MAX_NAMED = 8
RARE_CODES_REFUSAL = (
    "a column has a value that only a few people at this site have, so its sums could expose them. That needs "
    "the site's consent: --allow-small-cells, or its officer's own approval of the study."
)


def size_refusal(rows: int, terms: int, people: People) -> str | None:
    """Return why a site is too small for a model. Its derivatives would come close to spelling out its rows."""
    if rows >= MIN_ROWS_PER_TERM * terms and people.total(rows) >= people.min_cell_size:
        return None
    return (
        f"this site has under {MIN_ROWS_PER_TERM} usable rows for each of the {terms} terms, or too few people. "
        "See data.features, model.missing_values and runtime.sites."
    )


def unnamed_level_refusal(column: str) -> str:
    """Return why a fit stops at a level that no site may name."""
    line = config_line("data.levels", {column: ["first", "second", "..."]})
    return (
        f"data.levels: the column {column} has a level that is too rare at every site to be named, and no row may be "
        f"dropped for that. List all its levels, as in {line}, or leave the column out with data.features."
    )


def rare_levels(table: SiteTable, only_text: bool = False) -> list[str]:
    """Return the levels that 1 to K - 1 people have, in a site's table or in the rows that a fit keeps."""
    parts = [table]
    if table.config.model.missing_values == "drop" and not (is_complete := table.is_complete()).all():
        parts.append(table.part(np.flatnonzero(is_complete)))
    columns = table.data.tabular.categories if only_text else table.columns
    rare = (f"{column} = {level}" for column in columns for part in parts for level in part.rare_levels(column))
    return [*map(printable, dict.fromkeys(rare))]


def rare_levels_concern(levels: Sequence[str], config: Config) -> str | None:
    """Return why a regression with these rare levels needs a person's approval, or `--allow-small-cells`."""
    if not levels:
        return None
    return (
        f"Fewer than {config.privacy.smallest_cell} of your people have {first_few(levels)}. "
        "The sums that fit the model could show the coordinator those people's other values and their outcomes."
    )


def term_counts(x: Any, in_reference: np.ndarray, people: People) -> np.ndarray:
    """Return a site's part of the sums that `rare_terms_refusal` needs. No count is above K, which is all that matters.

    For each term, these are the people who differ from its commonest value here and, if they are few, that value and
    its square. For each column of categories, the people who have the reference level follow.
    """
    min_cell_size = people.min_cell_size
    x = x.tocsc() if scipy.sparse.issparse(x) else x
    differing, commonest = np.zeros((2, x.shape[1]))
    for term in range(x.shape[1] if x.shape[0] else 0):
        value, others = _commonest_and_others(x, term)
        differing[term] = min(people.take(others).total(len(others)), min_cell_size)
        commonest[term] = value if differing[term] < min_cell_size else 0
    references = [min(people.count(rows), min_cell_size) for rows in in_reference]
    return np.concatenate([differing, commonest, commonest**2, references])


def read_term_counts(
    totals: np.ndarray, terms: int, sites: int, min_cell_size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return for each term the people who differ from its commonest value, and whether it is ever other than 0.

    The third array has the people with each reference level. A count of K stands for K or more.
    """
    differing, commonest, squares, references = np.split(totals, [terms, 2 * terms, 3 * terms])
    varies_between_sites = squares / sites - (commonest / sites) ** 2 > 1e-12 * (1 + squares / sites)
    differing = np.where(varies_between_sites, min_cell_size, differing.round())
    return differing, (differing > 0) | (squares > 0), references.round()


def outcome_counts(family: "Family", y: np.ndarray, people: People) -> np.ndarray:
    """Return the people with an event and, for two classes, those without one. No count is above K."""
    if not family.outcome_cells:
        return np.zeros(2)
    cells = family.outcome_cells(y)
    without_event = people.count(cells == 0) if family.task == "classification" else 0
    return np.minimum([people.count(cells == 1), without_event], people.min_cell_size)


def rare_outcome_refusal(totals: np.ndarray, min_cell_size: int) -> str | None:
    """Return why a fit is refused, given the sum of the sites' `outcome_counts`.

    Each coefficient measures how the people with the outcome differ from the rest, so it describes those few.
    """
    people = totals.round()
    if not ((people > 0) & (people < min_cell_size)).any():
        return None
    return (
        f"privacy.smallest_cell: over all the sites, fewer than {min_cell_size} people have the rarer outcome. "
        "The estimates would reveal their values. Use a commoner outcome, or more sites."
    )


def crosstab_counts(x: Any, outcomes: np.ndarray, people: People) -> np.ndarray:
    """Return a site's part of the table of outcome by level, for a regression on one column.

    The estimates and standard errors of such a model give that table away. `outcomes` are the family's
    `outcome_cells`. No count is above K. The last number is 1 if the column is a quantity, which makes no such table.
    """
    terms = x[:, 1:].toarray() if scipy.sparse.issparse(x) else x[:, 1:]
    counts = np.zeros(2 * x.shape[1] + 1)
    if terms.shape[1] == 1 and len(np.unique(terms)) > 2:
        counts[-1] = 1
    elif len(outcomes):
        levels = (terms > 0) @ np.arange(1, x.shape[1])  # a number is centred, so its two values have two signs
        found = people.count_each(np.where(outcomes < 0, -1, 2 * levels + outcomes.astype(int)))
        counts[: len(found)] = found.clip(max=people.min_cell_size)
    return counts


def crosstab_refusal(column: str, totals: np.ndarray, min_cell_size: int) -> str | None:
    """Return why a fit on one column is refused, given the sum of the sites' `crosstab_counts`."""
    cells = totals[:-1].round()
    if totals[-1] > 0.5 or not ((cells > 0) & (cells < min_cell_size)).any():
        return None
    return (
        f"privacy.smallest_cell: a regression on {column} alone would spell out its table with the outcome, in which "
        f"fewer than {min_cell_size} people over all the sites share a cell."
    )


def rare_terms_refusal(names: Sequence[str], people: np.ndarray, min_cell_size: int) -> str | None:
    """Return why a fit is refused, given the people behind each term and reference level over all the sites."""
    rare = [name for name, count in zip(names, people, strict=True) if 0 < count < min_cell_size]
    if not rare:
        return None
    return (
        f"privacy.smallest_cell: over all the sites, fewer than {min_cell_size} people stand behind {first_few(rare)}. "
        "The estimates would reveal their values. Leave the term out, or merge the level with another in "
        "data.derive."
    )


def terms_refusal(
    names: Sequence[str],
    people: np.ndarray,
    outcomes: np.ndarray,
    crosstab: tuple[str, np.ndarray] | None,
    min_cell_size: int,
) -> str | None:
    """Return the first reason to refuse a fit: its terms, its outcome, or any one column's table with the outcome."""
    refusal = rare_terms_refusal(names, people, min_cell_size) or rare_outcome_refusal(outcomes, min_cell_size)
    return refusal or (crosstab_refusal(*crosstab, min_cell_size) if crosstab else None)


def may_publish_own_fit(
    family: "Family", x: Any, y: np.ndarray, in_cells: np.ndarray, people: People, is_one_column: bool
) -> bool:
    """Return whether one site's rows pass by themselves the rules on size, terms and outcomes. Leverage comes after.

    `x` has only the terms that vary at the site, and `in_cells` has the rows of each group that has no term.
    """
    terms, min_cell_size = x.shape[1], people.min_cell_size
    if size_refusal(len(y), terms, people):
        return False
    differing, _, in_each_cell = read_term_counts(term_counts(x, in_cells, people), terms, 1, min_cell_size)
    counts = np.append(differing, in_each_cell)
    crosstab = None
    if is_one_column and family.reveals_crosstab and family.outcome_cells:
        crosstab = ("", crosstab_counts(x, family.outcome_cells(y), people))
    return not terms_refusal([""] * len(counts), counts, outcome_counts(family, y, people), crosstab, min_cell_size)


def has_small_outcome_cell(family: "Family", values: np.ndarray, y: np.ndarray, people: People) -> bool:
    """Return whether a term with two values has a small cell in its table with the outcome.

    The term's estimate and standard error would come close to giving that table away.
    """
    different = np.unique(values)
    if not family.outcome_cells or len(different) != 2:
        return False
    cells = family.outcome_cells(y)
    protected = (0, 1) if family.task == "classification" else (1,)
    return any(people.are_few((values == value) & (cells == cell)) for value in different for cell in protected)


def stored_counts(exact: dict[str, int], sites_rounding: int, min_cell_size: int) -> tuple[dict[str, int], bool]:
    """Return the pooled counts of a fit as the coordinator may store them, and whether they are rounded.

    The derivatives imply exact counts. Beside the other sites' exact ones, these would undo a site's rounding.
    """
    cells = [*exact.values(), exact["rows"] - exact["events"]]
    has_small_cell = sites_rounding > 1 or any(0 < count < min_cell_size for count in cells)
    step = rounding_step(has_small_cell, min_cell_size)
    return {name: rounded(count, step) for name, count in exact.items()}, step > 1


def has_high_leverage(leverages: np.ndarray, rows_of: Any, inverse: np.ndarray, people: People) -> bool:
    """Return whether one person's leverage is over the limit.

    `leverages` has each row's, and `rows_of(places)` gives the weighted rows whose products with `inverse` they are.
    """
    if people.ids is None:
        return bool(leverages.max(initial=0) > MAX_LEVERAGE)
    persons = np.unique(people.ids, return_inverse=True)[1]
    # A person's leverage is the largest eigenvalue of their block of the hat matrix. The block's trace bounds it.
    for person in np.flatnonzero(np.bincount(persons, leverages) > MAX_LEVERAGE):
        rows = rows_of(np.flatnonzero(persons == person))
        if np.linalg.eigvals(inverse @ (rows.T @ rows)).real.max() > MAX_LEVERAGE:
            return True
    return False


LEVERAGE_REFUSAL = (
    f"The fit is not published, since one person's leverage is over {MAX_LEVERAGE}: the estimates would mostly repeat "
    "that person's outcome. Look for an extreme value with describe, or use fewer terms."
)


def _commonest_and_others(x: Any, term: int) -> tuple[float, np.ndarray]:
    """Return the value that most rows have, if there is one, and the places of the other rows."""
    if scipy.sparse.issparse(x):
        stored = slice(x.indptr[term], x.indptr[term + 1])
        non_zero = x.indices[stored][x.data[stored] != 0]
        if 2 * len(non_zero) < x.shape[0]:
            return 0.0, non_zero
    values = x[:, [term]].toarray().ravel() if scipy.sparse.issparse(x) else x[:, term]
    middle = float(np.partition(values, len(values) // 2)[len(values) // 2])
    return middle, np.flatnonzero(values != middle)


def first_few(names: Sequence[str]) -> str:
    """Return a list of names for a message, cut short if it is long."""
    shown = ", ".join(names[:_MAX_NAMED])
    return f"{shown} and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else shown
