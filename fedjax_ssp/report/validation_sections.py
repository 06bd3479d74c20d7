"""The sections on calibration, decisions, subgroups and sites left out, for `evaluate` and a regression."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedjax_ssp.report import formatting, validation_figures
from fedjax_ssp.report.figures import Rows
from fedjax_ssp.report.formatting import CALIBRATION_SCORES, THRESHOLD_SCORES
from fedjax_ssp.report.page import PageSection, Table

_MAX_DRAWN = 65
_DISCRIMINATION = ("auc", "c_index", "r2")
_DRAWN = (*_DISCRIMINATION, "calibration_slope", "oe_ratio")
_IDEALS = {
    "calibration_slope": "A slope below 1 means that the predictions are too extreme.",
    "calibration_intercept": "Calibration-in-the-large is above 0 where they are too low on average.",
    "oe_ratio": "O/E, the observed over the expected total, is above 1 where they are too low.",
}


def score_table(title: str, labels: Iterable[str], rows: Rows, names: Iterable[str]) -> Table:
    """Return a table of those scores that some row has."""
    names = _present(rows, names)
    cells = [
        [label, formatting.number(row["examples"]), *(formatting.score_text(row, name) for name in names)]
        for label, row in zip(labels, rows, strict=True)
    ]
    return [title, "Examples", *map(formatting.score_title, names)], cells


def site_sections(scores: Mapping[str, Any], sites: Mapping[str, Mapping[str, Any]]) -> list[PageSection]:
    """Return the calibration, and any scores at a threshold, of all the sites and of each."""
    labels, rows = ["all", *sites], [scores, *sites.values()]
    sections = []
    if names := _present(rows, CALIBRATION_SCORES):
        note = " ".join(_IDEALS[name] for name in names)
        sections.append(PageSection("Calibration in figures", note, score_table("Site", labels, rows, names)))
    if _present(rows, THRESHOLD_SCORES):
        title = f"At a threshold of {100 * scores['threshold']:.6g}%"
        note = "A row counts as positive if its predicted risk is at least that."
        sections.append(PageSection(title, note, score_table("Site", labels, rows, THRESHOLD_SCORES)))
    return sections


def decision_section(rows: Rows, threshold: float | None) -> PageSection:
    note = (
        "The true positives for each row, less the false positives weighted by the odds of the threshold. The model "
        "is of use at the thresholds where its line is the highest."
    )
    return PageSection(
        "Decision curve", note, figure=("decision_curve", validation_figures.decision_curve(rows, threshold))
    )


def subgroup_sections(scores: Mapping[str, Any]) -> list[PageSection]:
    """Return the scores for each value of `data.by`, if it was given."""
    if "subgroups" not in scores:
        return []
    title, subgroups = f"By {scores['by']}", scores["subgroups"]
    note = "Each subgroup is pooled over the sites."
    if rows := scores["rows_in_no_subgroup"]:
        note += f" Sites have withheld about {rows:,} rows."
    if not subgroups:
        return [PageSection(title, note)]
    return _compared(title, note, "subgroups", "Subgroup", list(subgroups), list(subgroups.values()), None)


def leave_site_out_sections(rows: Rows) -> list[PageSection]:
    """Return the scores of the fits without each site. The last row is their summary."""
    note = "Each site's rows are scored by a model that was fitted to the other sites."
    summary = rows[-1]
    means = [name for name in (*_DISCRIMINATION, *CALIBRATION_SCORES) if summary.get(f"{name}_i2") is not None]
    if means:
        spreads = (
            f"{formatting.score_name(name)} ({summary[f'{name}_sites']} sites, I\N{SUPERSCRIPT TWO} "
            f"{summary[f'{name}_i2']:.0%})"
            for name in means
        )
        note += f" The last row has the random-effects mean of {', '.join(spreads)}."
    note += "".join(f" Its {formatting.score_name(name)} is pooled." for name in _present([summary], ("c_index", "r2")))
    labels = [row["site"] for row in rows]
    return _compared("Leaving each site out", note, "leave_site_out", "Site", labels, rows, len(rows) - 1)


def _compared(
    title: str, note: str, file: str, kind: str, labels: Sequence[str], rows: Rows, summary: int | None
) -> list[PageSection]:
    """Return a table of several rows' scores, their forest plot, and any table of the scores at a threshold."""
    if any(row.get("calibration_estimated") or row.get("threshold_estimated") for row in rows):
        note += " Some figures are estimates, since sites send their risks in groups or round their counts."
    names = _present(rows, (*_DISCRIMINATION, *CALIBRATION_SCORES)) or ["accuracy", "loss"]
    figure = None
    if (drawn := _present(rows, _DRAWN)) and len(rows) <= _MAX_DRAWN:
        figure = file, validation_figures.score_forest(labels, rows, drawn, summary)
    sections = [PageSection(title, note, score_table(kind, labels, rows, names), figure)]
    if _present(rows, THRESHOLD_SCORES):
        sections.append(PageSection(table=score_table(kind, labels[:summary], rows[:summary], THRESHOLD_SCORES)))
    return sections


def _present(rows: Rows, names: Iterable[str]) -> list[str]:
    return [name for name in names if any(row.get(name) is not None for row in rows)]
