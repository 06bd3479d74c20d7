"""What `describe` discloses."""

from fedjax_ssp.disclosure.studies.common import (
    CATEGORY_NAMES,
    COLUMN_NAMES,
    HISTOGRAMS,
    MEANS,
    ROUNDING_RULE,
    SURVIVAL_COUNTS,
    WITHOUT_DP_SGD,
)
from fedjax_ssp.disclosure.studies.declarations import Output, QuestionRule, StudyKind, fields_of

TABLE_ONE_COUNTS = Output(
    "Counts",
    (
        *fields_of("table", "rows given non_zero with_missing"),
        *fields_of("describe", "missing levels unnamed is_rounded"),
    ),
    "The number of rows. For each column, the numbers of values, of missing values, of values that are not zero, "
    "and of rows in each category.",
    ROUNDING_RULE,
    (WITHOUT_DP_SGD,),
)

DESCRIPTION = QuestionRule(  # It has no arguments, so asking again discloses nothing new.
    "describe",
    (
        COLUMN_NAMES,
        TABLE_ONE_COUNTS,
        CATEGORY_NAMES,
        MEANS,
        HISTOGRAMS,
        SURVIVAL_COUNTS,
    ),
)
DESCRIBE = StudyKind("describe", lambda config: "to describe the table, as Table 1 of a paper does", (), (DESCRIPTION,))
