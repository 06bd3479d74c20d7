"""A regression's summary and coefficients as text, for the terminal and for its page."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from fedjax_ssp.models.families import FAMILIES
from fedjax_ssp.report.formatting import interval_texts, score_rows, site_rows

_MAX_EXPONENT = 700
# The scores of a finished model, in the order in which they are shown.
SCORE_NAMES = tuple(
    dict.fromkeys(
        ["accuracy", "auc", "pr_auc", "brier", "c_index", "r2", "loss"]
        + [name for family in FAMILIES.values() for name in family.row_scores]
    )
)


def coefficient_table(rows: Iterable[Mapping[str, Any]], family: str) -> tuple[list[str], list[list[str]]]:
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


def regression_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return a regression's summary as pairs of a title and a text."""
    family = FAMILIES[summary["family"]]
    is_robust = summary["standard_errors"] == "robust"
    counts = {
        "Sites": summary["devices"],
        "Iterations": summary["exchanges"],
        "Rows read": summary.get("rows_read"),
        "Rows that were fitted": summary["examples"],
        family.events_title: summary.get("events"),
        "Rows left out for a missing value": summary.get("incomplete_rows"),
        "Rows with no label": summary.get("unlabelled_rows"),
        "People": summary["people"] if is_robust else None,
    }
    rows = [("Regression", family.title)]
    rows += [(title, f"{count:,}") for title, count in counts.items() if count]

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
    rows += score_rows(summary, [name for name in SCORE_NAMES if name in summary])
    if summary.get("auc_estimated"):
        rows.append(("AUC and PR-AUC", "estimated from the sites' risk groups"))
    return rows


def _p_text(p_value: float | None) -> str:
    if p_value is None:
        return "-"
    return "< 0.0001" if p_value < 1e-4 else f"{p_value:.2g}"
