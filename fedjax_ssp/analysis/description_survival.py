"""The survival curves of `describe`, and the log-rank test."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.analysis.description import Descriptions
from fedjax_ssp.analysis.description_groups import Cohort
from fedjax_ssp.analysis.table_one import ALL
from fedjax_ssp.data.survival import exact_kaplan_meier, kaplan_meier

LOG_RANK = "log-rank"
_MAX_NAMED = 10


class LogRank(NamedTuple):
    """The log-rank test, stratified by site."""

    test: dict[str, Any] | None  # the row of `tests.csv`; None if no site could compare two groups
    incomplete_sites: list[str]  # whose rows may be left out, all or some


def curves_of(cohort: Cohort) -> dict[str, dict[str, Any]]:
    """Return the Kaplan-Meier curve of each site that is large enough to have one, and that of all the sites."""
    if cohort.exact:
        times = {site: table.followed()[0] for site, table in cohort.exact.items() if table.time}
        times = {site: y for site, y in times.items() if len(y)}
        if times:
            times[ALL] = np.concatenate(list(times.values()))
        return {site: exact_kaplan_meier(y) for site, y in times.items()}
    tables = {site: [answer.life_table] for site, answer in cohort.sites.items() if answer and answer.life_table}
    if tables:
        tables[ALL] = [table for (table,) in tables.values()]
    curves = {site: kaplan_meier(parts) for site, parts in tables.items()}
    return {site: curve for site, curve in curves.items() if len(curve["time"]) > 1}


def curve_rows(curves: Mapping[str | None, Mapping[str, Mapping[str, Any]]]) -> list[dict[str, Any]]:
    """Return the rows of `kaplan_meier.csv`, given the curves by group and site."""
    return [
        {"site": site, **dict(zip(curve, point, strict=True)), "group": group}
        for group, by_site in curves.items()
        for site, curve in by_site.items()
        for point in zip(*curve.values(), strict=True)
    ]


def log_rank(sites: Descriptions, labels: Mapping[str, str]) -> LogRank:
    """Add up the sites' sums, and test them. `labels` has the group of each site's spelling."""
    from scipy.special import chdtrc  # slow to import, and nothing else in `describe` needs it

    groups = list(dict.fromkeys(labels.values()))
    excess, covariance = np.zeros(len(groups)), np.zeros((len(groups), len(groups)))
    incomplete = []
    for site, description in sites.items():
        sums = description.log_rank if description else None
        if not (sums and sums.is_complete):
            incomplete.append(site)
        if sums and sums.groups:
            places = [groups.index(labels[name]) for name in sums.groups]
            excess[places] += sums.excess
            covariance[np.ix_(places, places)] += sums.covariance
    variances, directions = np.linalg.eigh(covariance)
    is_compared = variances > 1e-10 * max(variances.max(initial=0), 1)  # one for each group but the first
    if not is_compared.any():
        return LogRank(None, incomplete)
    statistic = float(np.sum((excess @ directions)[is_compared] ** 2 / variances[is_compared]))
    df = int(is_compared.sum())
    test = {"test": LOG_RANK, "statistic": statistic, "df": df, "p_value": float(chdtrc(df, statistic))}
    return LogRank(test, incomplete)


def log_rank_in_words(result: LogRank, is_stratified: bool, min_cell_size: int) -> list[str]:
    """Return the test's result and its limits, for the page and the terminal."""
    needs = (
        f"needs two groups of {min_cell_size} people or more at a site, {min_cell_size} events among them, "
        "and one row a person"
    )
    if min_cell_size == 1:
        needs = "needs two groups at a site, an event among them, and one row a person"
    if not (test := result.test):
        return [f"There is no log-rank test. It {needs}."]
    name = "Log-rank test, stratified by site" if is_stratified else "Log-rank test"
    p_value = f"p = {test['p_value']:.3g}" if test["p_value"] >= 0.001 else "p < 0.001"
    notes = [f"{name}: chi-squared {test['statistic']:.2f} on {test['df']} df, {p_value}."]
    if sites := result.incomplete_sites:
        more = f" and {len(sites) - _MAX_NAMED} more" if len(sites) > _MAX_NAMED else ""
        where = f" of {', '.join(sites[:_MAX_NAMED])}{more}" if is_stratified else ""
        notes.append(f"The test may leave out some or all rows{where}, since it {needs}.")
    return notes
