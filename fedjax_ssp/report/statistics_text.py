"""A regression's summary and coefficients as text, for the terminal and for its page."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedjax_ssp.data.flow import count_ineligible
from fedjax_ssp.models.families import FAMILIES
from fedjax_ssp.report.formatting import (
    CALIBRATION_SCORES,
    THRESHOLD_SCORES,
    interval_texts,
    percent,
    score_rows,
    site_rows,
)

Rows = Sequence[Mapping[str, Any]]
Table = tuple[list[str], list[list[str]]]  # a header, and the rows' cells

BALANCED = 0.1  # the usual limit on a standardised difference
MEAN_OF_SITES = "Random-effects mean"
_MAX_EXPONENT = 700
# The scores of a finished model, in the order in which they are shown.
SCORE_NAMES = tuple(
    dict.fromkeys(
        ["accuracy", "auc", "pr_auc", "brier", "c_index", "r2", "loss"]
        + [name for family in FAMILIES.values() for name in family.row_scores]
    )
)


def coefficient_table(rows: Iterable[Mapping[str, Any]], family: str) -> Table:
    """Return the header and the cells of a table of coefficients. Where the family has a ratio, the interval is its."""
    ratio = FAMILIES[family].ratio

    def cells(row: Mapping[str, Any]) -> list[str]:
        figures = [row[name] for name in ("estimate", "ci_low", "ci_high")]
        if ratio:
            figures = [math.exp(min(figure, _MAX_EXPONENT)) for figure in figures]
        middle, low, high = interval_texts(figures)
        interval = [middle, f"{low} to {high}"] if ratio else [f"{low} to {high}"]
        return [row["term"], f"{row['estimate']:.4g}", f"{row['std_error']:.4g}", *interval, _p_text(row["p_value"])]

    interval_header = [ratio, "95% interval"] if ratio else ["95% interval"]
    return ["Term", "Estimate", "Std. error", *interval_header, "p"], [cells(row) for row in rows]


def table_of_tests(rows: Rows) -> Table:
    def cells(row: Mapping[str, Any]) -> list[str]:
        name = row["test"]
        statistic = "-" if row["statistic"] is None else f"{row['statistic']:.2f}"
        return [name[0].upper() + name[1:], statistic, str(row["df"]), _p_text(row["p_value"])]

    return ["Test", "Chi-squared", "df", "p"], [cells(row) for row in rows]


def balance_table(rows: Rows) -> Table:
    cells = [[row["term"], f"{row['smd_before']:z.3f}", f"{row['smd_after']:z.3f}"] for row in rows]
    return ["Standardised difference", "Before weighting", "After weighting"], cells


def by_term(rows: Rows) -> dict[str, list[Mapping[str, Any]]]:
    terms: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        terms.setdefault(row["term"], []).append(row)
    return terms


def site_table(rows: Rows, family: str) -> Table:
    """Return one term's estimate at each site, and their mean."""
    named = [{**row, "term": row["site"] if row["q"] is None else MEAN_OF_SITES} for row in rows]
    header, cells = coefficient_table(named, family)
    weighted = [[*texts, percent(row["weight"])] for texts, row in zip(cells, rows, strict=True)]
    return [f"{rows[0]['term']}, by site", *header[1:], "Weight"], weighted


def heterogeneity(rows: Rows) -> str:
    """Return how far the sites differ, given one term's rows of `site_estimates.csv`, which end with their mean."""
    mean = rows[-1]
    return f"I² = {mean['i2']:.0%}, τ² = {mean['tau2']:.3g}, Q = {mean['q']:.2f} on {len(rows) - 2} df."


def baseline_table(rows: Rows) -> Table:
    times = sorted({row["time"] for row in rows})
    risks = {(row["site"], row["time"]): row["risk"] for row in rows}
    sites = dict.fromkeys(row["site"] for row in rows)
    cells = [[site, *(percent(risks.get((site, time))) for time in times)] for site in sites]
    return ["Baseline risk", *(f"By {time:.12g}" for time in times)], cells


def further_tables(tables: Mapping[str, Rows], family: str) -> list[Table]:
    """Return what the terminal shows of a regression after its coefficients."""
    writers = {"tests": table_of_tests, "balance": balance_table, "baseline_hazard": baseline_table}
    shown = [write(tables[name]) for name, write in writers.items() if name in tables]
    spreads = []
    for term, rows in by_term(tables.get("site_estimates", ())).items():
        shown.append(site_table(rows, family))
        if rows[-1]["q"] is not None:
            spreads.append([term, f"{rows[-1]['i2']:.0%}", f"{rows[-1]['tau2']:.3g}"])
    return [*shown, (["Differences between sites", "I²", "τ²"], spreads)] if spreads else shown


def formula_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the expressions that define the model, as pairs of a title and a text."""
    titles = {"formula": "Formula", "offset": "Offset", "weights": "Sampling weights", "propensity": "Propensity"}
    return [(title, summary[key]) for key, title in titles.items() if key in summary]


def regression_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a regression's summary as pairs of a title and a text."""
    family = FAMILIES[summary["family"]]
    is_robust = summary["standard_errors"] == "robust"
    counts = {
        "Sites": summary["devices"],
        "Iterations": summary["exchanges"],
        "Rows read": summary.get("rows_read"),
        "Rows that are not eligible": count_ineligible(summary.get("rows_left_out", {})),
        "Rows that were fitted": summary["examples"],
        family.events_title: summary.get("events"),
        "Rows left out for a missing value": summary.get("incomplete_rows"),
        "Rows with no label": summary.get("unlabelled_rows"),
        "People": summary["people"] if is_robust else None,
        "Effective sample size": summary.get("effective_sample_size"),
    }
    rows = [("Regression", family.title)]
    rows += [(title, f"{count:,}") for title, count in counts.items() if count]

    if "mean_weight" in summary:
        kind = "stabilised inverse probability of treatment" if "propensity" in summary else "sampling"
        both = ", times sampling weights" if "propensity" in summary and "weights" in summary else ""
        rows += [("Weights", kind + both), ("Mean weight", f"{summary['mean_weight']:.4g}")]
    errors = "robust, over people" if is_robust else "from the model"
    if summary["ridge"]:
        errors += f", under a ridge of {summary['ridge']:g}"
    rows.append(("Standard errors", errors))
    if "dispersion" in summary:
        rows.append(("Pearson dispersion", f"{summary['dispersion']:.3g}"))
    if summary["positive_class"] is not None:
        rows.append(("Positive class", str(summary["positive_class"])))
    rows += site_rows(summary)
    if "secure_sum" in summary:
        rows.append(("Secure aggregation", "one sum over all sites"))
    test_examples = summary["test_examples"]
    rows.append(("Test examples", f"{test_examples:,}" if test_examples else "none, so no scores"))
    if "scored_examples" in summary:
        rows.append(("Test examples at sites that sent scores", f"{summary['scored_examples']:,}"))
    rows += score_rows(summary, [name for name in (*SCORE_NAMES, *CALIBRATION_SCORES) if name in summary])
    if "threshold" in summary:
        rows += [("Threshold", f"{summary['threshold']:g}"), *score_rows(summary, THRESHOLD_SCORES)]
    if summary.get("auc_estimated"):
        rows.append(("AUC and PR-AUC", "estimated from the sites' risk groups"))
    if summary.get("calibration_estimated"):
        rows.append(("Calibration", "estimated, since not every site has sent exact sums"))
    if summary.get("threshold_estimated"):
        rows.append(("Scores at the threshold", "estimated from the sites' risk groups"))
    return rows


def _p_text(p_value: float | None) -> str:
    if p_value is None:
        return "-"
    return "< 0.0001" if p_value < 1e-4 else f"{p_value:.2g}"
