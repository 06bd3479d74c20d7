"""What the scores of a finished model disclose, in `evaluate` and after a regression."""

from fedjax_ssp.disclosure import limits
from fedjax_ssp.disclosure.studies.common import ROUNDING_RULE, SCORE_RULE, model_of, outcome_of
from fedjax_ssp.disclosure.studies.declarations import Condition, Output, QuestionRule, StudyKind, fields_of

_WITH_TEST_ROWS = Condition(
    "in `newton` only with `data.test_share`",
    lambda config: not config.is_exact_fit or bool(config.data.test_share),
)

FINAL_SCORES = Output(
    "Scores of the finished model",
    fields_of("score", "examples scores groups weights left_out filled_in is_rounded is_capped is_withheld"),
    f"How well the model predicts, at most {limits.SCORINGS} times: its total error (the loss), scores such as "
    "the share that it gets right, and the mean and spread of the predicted risk in groups of {K} people or more "
    "who have the same outcome. For a numeric outcome, its mean and variance. The numbers of rows that were "
    "scored, that were left out, and that lack each value.",
    f"{SCORE_RULE} In a model of counts, the people with a count above 0 are protected in this way. {ROUNDING_RULE}",
    (_WITH_TEST_ROWS,),
)

SCORE = QuestionRule("score", (FINAL_SCORES,), lambda config: limits.SCORINGS)

# A regression asks these too.
OF_SCORING = (SCORE,)
EVALUATE = StudyKind(
    "evaluate",
    lambda config: f"to score a finished model ({model_of(config)}) that predicts {outcome_of(config)}",
    (),
    OF_SCORING,
)
