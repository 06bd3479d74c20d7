"""The section of a page with the survival curves."""

from collections.abc import Mapping
from typing import Any

from fedjax_ssp.report import statistics_figures
from fedjax_ssp.report.page import PageSection

APPROXIMATE_CURVES = (
    "A site rounds its counts of events, and sends them for round times. So a curve and its numbers at risk are "
    "approximate, and end where few people are left at risk."
)


def survival_section(curves: Mapping[str, Any]) -> PageSection:
    """Return the section of a run's page with the Kaplan-Meier curves."""
    note = f"Kaplan\N{EN DASH}Meier estimates. {APPROXIMATE_CURVES}"
    return PageSection("Survival", note, figure=("kaplan_meier", statistics_figures.kaplan_meier(curves)))
