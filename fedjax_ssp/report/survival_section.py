"""The section of a page with the survival curves."""

from collections.abc import Mapping
from typing import Any

from fedjax_ssp.report import statistics_figures
from fedjax_ssp.report.page import PageSection


def survival_section(curves: Mapping[str, Any]) -> PageSection:
    """Return the section with the Kaplan-Meier curves."""
    note = "Kaplan\N{EN DASH}Meier estimates at round times. A site rounds its counts of events, so a curve is "
    note += "approximate, and ends where few people are left at risk. A small site has no curve of its own."
    return PageSection("Survival", note, figure=("kaplan_meier", statistics_figures.kaplan_meier(curves)))
