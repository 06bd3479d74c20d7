"""What `describe` discloses."""

from fedjax_ssp.config import Config
from fedjax_ssp.disclosure.studies.common import (
    CATEGORY_NAMES,
    COLUMN_NAMES,
    EXCLUSIONS,
    HISTOGRAMS,
    MEANS,
    ROUNDING_RULE,
    SURVIVAL_COUNTS,
    WITHOUT_DP_SGD,
)
from fedjax_ssp.disclosure.studies.declarations import Condition, Output, QuestionRule, StudyKind, fields_of

_WITH_GROUPS = Condition("with `data.by`", lambda config: bool(config.data.by))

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

SPELLING = Output(
    "Spelling",
    fields_of("describe", "headers answers"),
    "How your file spells the names of those columns, and the words that it uses for no and yes.",
    "The name that a renamed column has in your file is not sent.",
)
QUARTILES = Output(
    "Counts for quartiles",
    ("describe.bars",),
    "A finer histogram of each numeric column, from which its median and quartiles are estimated. To how many "
    "decimals the column is recorded.",
    "Each bar has {K} people or more, and its count is rounded to a multiple of {K}. The edges are round numbers. "
    "A value itself is sent only if {K} people or more share it.",
)
GROUPS = Output(
    "Figures for each group",
    ("describe.groups",),
    "The counts, means, standard deviations, counts for quartiles and any survival counts once more, for each group "
    "that the study compares.",
    "Each group follows the same rules. A group of fewer than {K} people has no figures of its own. A count of 1 to "
    "{K_less_1} people in any group, or among the rows that are in none, rounds all of this site's counts. A value "
    "that is replaced or withheld in a group is replaced or left out in the site's own mean too, so that it cannot be "
    "found by subtraction.",
    (_WITH_GROUPS,),
)
LOG_RANK = Output(
    "Log-rank sums",
    ("describe.log_rank",),
    "For each group, its number of events less the number expected if all groups fared alike, and the variances of "
    "these differences. Whether any rows were left out of them.",
    "They cover the groups of {K} people or more, and are sent only if {K} people or more in those groups have had "
    "the event. They are not rounded, so the coordinator could work out counts of events that are rounded elsewhere, "
    "and at a very small site the order of the events. It stores only the test over all sites. Where a count of events "
    "is small, or the site is, automatic approval needs --allow-small-cells.",
    (_WITH_GROUPS, Condition("with `data.time_column`", lambda config: bool(config.data.time_column))),
)

DESCRIPTION = QuestionRule(  # It has no arguments, so asking again discloses nothing new.
    "describe",
    (
        COLUMN_NAMES,
        SPELLING,
        TABLE_ONE_COUNTS,
        EXCLUSIONS._replace(fields=("describe.ineligible",)),
        CATEGORY_NAMES._replace(fields=(*CATEGORY_NAMES.fields, "describe.value_labels")),
        MEANS,
        HISTOGRAMS,
        QUARTILES,
        SURVIVAL_COUNTS,
        GROUPS,
        LOG_RANK,
    ),
)


def _purpose(config: Config) -> str:
    groups = f", for each value of {config.data.by}" if config.data.by else ""
    return f"to describe the table, as Table 1 of a paper does{groups}"


DESCRIBE = StudyKind("describe", _purpose, (), (DESCRIPTION,))
