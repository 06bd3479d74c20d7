"""What several kinds of study disclose."""

from fedjax_ssp.config import Config
from fedjax_ssp.disclosure.studies.declarations import Condition, Output, fields_of

WITHOUT_DP_SGD = Condition("without DP-SGD", lambda config: config.privacy.level != "example")
_WITH_BINS = Condition("with `data.bins`", lambda config: bool(config.data.bins))
_WITH_TIMES = Condition("with `data.time_column`", lambda config: bool(config.data.time_column))

SCORE_RULE = (
    "If 1 to {K_less_1} of those people have an outcome, or lack it, only the total loss is sent. With more than two "
    "classes, the number correct is sent too. Fewer than {K} people give no score. Someone who already knows every "
    "other value of these people could work out outcomes from the loss."
)
ROUNDING_RULE = (
    "If any count is from 1 to {K_less_1} people, all of these counts are rounded to a multiple of {K}, "
    "and marked as rounded."
)


COLUMN_NAMES = Output(
    "Names of columns",
    (*fields_of("table", "columns left_out"), *fields_of("summary", "columns text_column group_column")),
    "The names of the columns that are used, of the column that identifies people, and of the columns that are "
    "left out because they look like identifiers or dates.",
    "No value of an identifier column is sent. A forbidden column is not even named.",
)
DATA_FORM = Output(
    "Form of the data",
    fields_of("summary", "input_shape label_shape pixels tokens vocabulary form test_is_held_out"),
    "The kind and the size of one example, such as the number of columns or pixels.",
)
FINGERPRINT = Output(
    "Fingerprint",
    ("summary.digest",),
    "A hash of the table, which shows later that the table has not changed.",
    "The hash is made with a key that stays here, so nobody else can test a guess against it.",
    (WITHOUT_DP_SGD,),
)
SUMMARY_COUNTS = Output(
    "Counts",
    (
        *fields_of("summary", "examples training_examples evaluated_examples unlabelled lines_left_out"),
        *fields_of("summary", "validation_examples incomplete label_counts rounding"),
        *fields_of("table", "rows given non_zero with_missing"),
    ),
    "The numbers of rows: in all, for training, for validation, for testing, and left out. For each column, the "
    "number of values, the number that are not zero, and whether any is missing. Where it is needed, the number in "
    "each class of the outcome.",
    ROUNDING_RULE,
    (WITHOUT_DP_SGD,),
)
EXCLUSIONS = Output(
    "Excluded rows",
    ("summary.ineligible",),
    "For each eligibility criterion, the number of rows that do not meet it, and the number that lack a value which "
    "it needs. Nothing else about those rows is sent.",
    "If one of them is from 1 to {K_less_1} people, all the study's counts are rounded to a multiple of {K}.",
    (Condition("with `data.where`", lambda config: bool(config.data.where)), WITHOUT_DP_SGD),
)
CATEGORY_NAMES = Output(
    "Names of categories",
    (
        *fields_of("table", "categories orders units"),
        *fields_of("summary", "labels label_numbers value_labels alphabet"),
    ),
    "The names, codes and order of each column's categories and of the outcome's classes. The unit, such as %, of a "
    "column that is used or that an expression reads. For text, the characters that occur.",
    "A name is sent only if {K} people or more have it, if the study or your policy lists it, or if it is a 0 or a 1.",
    (WITHOUT_DP_SGD,),
)
MEANS = Output(
    "Means and standard deviations",
    ("table.moments", "describe.capped", *fields_of("summary", "mean_and_variance target_mean_and_variance")),
    "The mean and the standard deviation of each numeric column.",
    "Both are rounded, so that one person's value cannot be worked out. If one person's value is far from all the "
    "others, it is first replaced by the next most extreme. No mean is sent if only 1 to {K_less_1} people have a "
    "value, or differ from the rest. The value that the rest share may be sent in its place.",
    (WITHOUT_DP_SGD,),
)
HISTOGRAMS = Output(
    "Histograms",
    ("table.histograms",),
    "A histogram of each numeric column.",
    "Each bar has {K} people or more, and its count is rounded to a multiple of {K}. The edges are round numbers "
    "or common values. No minimum or maximum is sent.",
)
HISTOGRAMS_FOR_BINS = HISTOGRAMS._replace(conditions=(_WITH_BINS,))
SURVIVAL_COUNTS = Output(
    "Survival counts",
    (*fields_of("summary", "life_table event_codes"), *fields_of("describe", "life_table event_codes")),
    "How many people had had the event, such as death, and how many had left follow-up, at each of up to 250 round "
    "times, and just before each. Which of the study's codes for the event occur here.",
    "Each count is rounded to a multiple of {K}. The times end while {K} people are still followed.",
    (_WITH_TIMES, WITHOUT_DP_SGD),
)

# What a site sends on joining a regression or a training run.
SUMMARY = (
    COLUMN_NAMES,
    DATA_FORM,
    FINGERPRINT,
    SUMMARY_COUNTS,
    EXCLUSIONS,
    CATEGORY_NAMES,
    MEANS,
    HISTOGRAMS_FOR_BINS,
    SURVIVAL_COUNTS,
)


def outcome_of(config: Config) -> str:
    keys = config.data
    return f"{keys.label_column}, at the time in {keys.time_column}" if keys.time_column else keys.label_column


def model_of(config: Config) -> str | None:
    return config.model.pretrained or config.model.name
