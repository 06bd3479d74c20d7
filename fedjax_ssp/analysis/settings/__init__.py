"""The config of each kind of analysis: its defaults, and the keys that it refuses."""

from fedjax_ssp.analysis.settings.common import refuse_analysis, refuse_unread
from fedjax_ssp.analysis.settings.description import for_description
from fedjax_ssp.analysis.settings.regression import for_newton
from fedjax_ssp.analysis.settings.validation import for_planned_validation, for_validation, with_folds

__all__ = [
    "for_description",
    "for_newton",
    "for_planned_validation",
    "for_validation",
    "refuse_analysis",
    "refuse_unread",
    "with_folds",
]
