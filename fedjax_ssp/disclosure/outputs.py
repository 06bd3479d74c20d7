"""Everything that can leave a site, each with its rule.

`gate.py` stops a field that is not declared here for the running study. The approval text, `--dry-run` and the
manual's table are made from these words, so they are written for a data protection officer.
"""

from collections.abc import Callable
from typing import NamedTuple

from fedjax_ssp.config import Config
from fedjax_ssp.disclosure import allowance
from fedjax_ssp.disclosure.regression import MAX_LEVERAGE, ROWS_A_TERM


class Condition(NamedTuple):
    """Which studies an output belongs to."""

    words: str  # for the manual
    holds: Callable[[str, Config], bool]  # given the kind of study, and its config


class Output(NamedTuple):
    """In the texts, {K} is the smallest cell. `wording.py` has the other blanks."""

    title: str
    when: Condition
    fields: tuple[str, ...]  # as `gate.fields_in` names them
    what: str
    rule: str = ""


def _studies(words: str, *kinds: str, only_if: Callable[[Config], object] = lambda config: True) -> Condition:
    """Under DP-SGD, the rows are reached only through the outputs that say so."""
    return Condition(words, lambda kind, config: kind in kinds and not _is_private(config) and bool(only_if(config)))


def _is_private(config: Config) -> bool:
    return config.privacy.level == "example"


def _named(record: str, names: str) -> tuple[str, ...]:
    return tuple(f"{record}.{name}" for name in names.split())


_ALL_THREE = ("describe", "newton", "train")
_EVERY_STUDY = Condition("every study", lambda kind, config: True)
_WITH_A_TABLE = _studies("`describe`, `newton`, `train`", *_ALL_THREE)
_WITH_A_SUMMARY = Condition("`newton`, `train`", lambda kind, config: kind in ("newton", "train"))
_TRAINING = Condition("`train`", lambda kind, config: kind == "train")
_UNDER_DP_SGD = Condition("`train` with DP-SGD", lambda kind, config: kind == "train" and _is_private(config))
_SCORE_RULE = (
    "If 1 to {K_less_1} of those people have an outcome, or lack it, only the total loss is sent. With more than two "
    "classes, the number correct is sent too. Fewer than {K} people give no score. Someone who already knows every "
    "other value of these people could work out outcomes from the loss."
)
_ROUNDING_RULE = (
    "If any count is from 1 to {K_less_1} people, all the counts of this study are rounded to a multiple of {K}, "
    "and marked as rounded."
)

OUTPUTS = (
    Output(
        "Status",
        _EVERY_STUDY,
        ("open.waits", "open.needs_officer", "open.refuses", "left"),
        "Whether this site is waiting for a decision, and why it refuses or leaves a study.",
        "A reason never quotes a value from your table.",
    ),
    Output(
        "Names of columns",
        Condition("`describe`, `newton`, `train`", lambda kind, config: kind in _ALL_THREE),
        (
            *_named("table", "columns left_out"),
            *_named("summary", "columns text_column group_column"),
        ),
        "The names of the columns that are used, of the column that identifies people, and of the columns that are "
        "held back because they look like identifiers or dates.",
        "No value of an identifier column is sent. A forbidden column is not even named.",
    ),
    Output(
        "Form of the data",
        _WITH_A_SUMMARY,
        _named("summary", "input_shape label_shape pixels tokens vocabulary form test_is_held_out"),
        "The kind and the size of one example, such as the number of columns or pixels.",
    ),
    Output(
        "Fingerprint",
        _studies("`newton`, `train`", "newton", "train"),
        ("summary.digest",),
        "A hash of the table, which shows later that the table has not changed.",
        "The hash is made with a key that stays here, so nobody else can test a guess against it.",
    ),
    Output(
        "Counts",
        _studies("`newton`, `train`", "newton", "train"),
        (
            *_named("summary", "examples training_examples evaluated_examples unlabelled lines_left_out"),
            *_named("summary", "label_counts rounding"),
            *_named("table", "rows given non_zero with_missing"),
        ),
        "The numbers of rows: in all, for training, for testing, and left out. For each column, the number of "
        "values, the number that are not zero, and whether any is missing. Where it is needed, the number in each "
        "class of the outcome.",
        _ROUNDING_RULE,
    ),
    Output(
        "Counts",
        _studies("`describe`", "describe"),
        (
            *_named("table", "rows given non_zero with_missing"),
            *_named("describe", "missing levels unnamed is_rounded"),
        ),
        "The number of rows. For each column, the numbers of values, of missing values, of values that are not zero, "
        "and of rows in each category.",
        _ROUNDING_RULE,
    ),
    Output(
        "Names of categories",
        _WITH_A_TABLE,
        (*_named("table", "categories orders units"), *_named("summary", "labels label_numbers value_labels alphabet")),
        "The names, codes and order of each column's categories and of the outcome's classes. A unit, such as %. "
        "For text, the characters that occur.",
        "A name is sent only if {K} people or more have it, if the study or your policy lists it, or if it is a 0 or "
        "a 1.",
    ),
    Output(
        "Means and standard deviations",
        _WITH_A_TABLE,
        ("table.moments", "describe.capped", *_named("summary", "mean_and_variance target_mean_and_variance")),
        "The mean and the standard deviation of each numeric column.",
        "Both are rounded, so that one person's value cannot be worked out. One extreme value is first replaced by "
        "the next most extreme. Nothing is sent if only 1 to {K_less_1} people have a value, or differ from the rest.",
    ),
    Output(
        "Histograms",
        Condition(
            "`describe`, or with `data.bins`",
            lambda kind, config: kind == "describe" or (kind in _ALL_THREE and bool(config.data.bins)),
        ),
        ("table.histograms",),
        "A histogram of each numeric column.",
        "Each bar has {K} people or more, and its count is rounded to a multiple of {K}. The edges are round numbers "
        "or common values. No minimum or maximum is sent.",
    ),
    Output(
        "Survival counts",
        _studies("with `data.time_column`", *_ALL_THREE, only_if=lambda config: config.data.time_column),
        (*_named("summary", "life_table event_codes"), *_named("describe", "life_table event_codes")),
        "How many people had had the event, and how many had left follow-up, at each of up to 250 round times. "
        "Which of the study's codes for the event occur here.",
        "Each count is rounded to a multiple of {K}. The times end while {K} people are still followed.",
    ),
    Output(
        "Sums that fit the model",
        _studies("`newton`", "newton"),
        _named("derivatives", "totals masked seal"),
        "Sums over your people that are needed to fit the model, at most {iterations} times. No row is sent. The sums "
        "include the exact numbers of rows, people and events. The coordinator's files keep only rounded numbers if "
        "yours are rounded, but the exact ones could be worked out from the sums or from the fitted model. "
        "{sums_risk}",
        f"This site refuses a model for which it has fewer than {ROWS_A_TERM} rows a term. A term is a number "
        "that the model estimates, such as the effect of age.",
    ),
    Output(
        "Checks on the model",
        _studies("`newton`", "newton"),
        (*_named("terms", "totals masked seal"), *_named("leverage", "totals masked seal")),
        "The number of rows that are left out for a missing value. For each term, how many people differ from its "
        "usual value, counted up to {K}, and that value if fewer differ. For a model of one column, how many people "
        "have each level and outcome, counted up to {K}. Whether one person has too much influence on the fit.",
        "The coordinator's program stops the fit if a term rests on fewer than {K} people over all the sites, or if "
        f"the fit for one person would mostly repeat that person's own outcome (a leverage over {MAX_LEVERAGE}).",
    ),
    Output(
        "Scores of the finished model",
        Condition(
            "`evaluate`, or `newton` with `data.test_share`",
            lambda kind, config: kind == "evaluate" or (kind == "newton" and bool(config.data.test_share)),
        ),
        _named("score", "examples scores groups weights left_out filled_in is_rounded is_capped is_withheld"),
        f"How well the model predicts, at most {allowance.SCORINGS} times: its total error (the loss), scores such as "
        "the share that it gets right, and the mean and spread of the predicted risk in groups of {K} people or more "
        "who have the same outcome. For a numeric outcome, its mean and variance. The numbers of rows that were "
        "scored, that were left out, and that lack each value.",
        f"{_SCORE_RULE} {_ROUNDING_RULE}",
    ),
    Output(
        "Model updates",
        _studies("`train`", "train"),
        ("work.upload", *_named("mask", "masked seal report")),
        "After each job, the change in the model's weights and running statistics, and the model's loss on your "
        "training rows. {updates_risk}",
    ),
    Output(
        "Scores during training",
        _studies("`train`", "train"),
        (
            *_named("evaluate", "sums confusion moments groups pairs withheld"),
            *_named("validate", "validated summed_loss"),
        ),
        f"How well the model predicts your test rows, at most {allowance.EVALUATIONS:,} times: its total error (the "
        "loss), the numbers right and wrong, and the mean and spread of the predicted risk in groups of {K} people "
        "or more who have the same outcome. For a numeric outcome, its mean and variance. As often, the total loss "
        "on your validation rows.",
        _SCORE_RULE,
    ),
    Output(
        "Number of people, with noise",
        _UNDER_DP_SGD,
        (
            *_named("summary", "examples training_examples evaluated_examples labels label_numbers"),
            *_named("summary", "target_mean_and_variance rounding"),
            *_named("table", "rows given categories"),
        ),
        "Your number of people, with random noise added. The categories, classes and ranges that the study lists are "
        "sent back as they are.",
        "The noise is charged to your privacy account.",
    ),
    Output(
        "Model updates, with noise",
        _UNDER_DP_SGD,
        ("work.upload", *_named("mask", "masked seal report"), "epsilon", "prepare.steps_left"),
        "After each job, the change in the model's weights, with random noise added. A noisy comparison of two "
        "models. How much of your privacy budget is spent. No score is sent.",
        "Each person is protected by differential privacy, at epsilon {epsilon} and delta {delta}.",
    ),
    Output(
        "Timings",
        _TRAINING,
        ("prepare.step_time", "work.computing", "hold.computing", "hold.steps", "in_all"),
        "How long the work takes on your machine, and how many extra steps it took while waiting.",
    ),
)


def outputs_of(kind: str, config: Config) -> list[Output]:
    """Return all that may leave a site in a study."""
    return [output for output in OUTPUTS if output.when.holds(kind, config)]
