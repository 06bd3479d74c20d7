"""What the scores of a finished model disclose, in `evaluate` and after a regression."""

from fedjax_ssp.disclosure import limits
from fedjax_ssp.disclosure.studies.common import ROUNDING_RULE, SCORE_RULE, model_of, outcome_of
from fedjax_ssp.disclosure.studies.declarations import Condition, Output, QuestionRule, StudyKind, fields_of

CALIBRATION_ROUNDS = 16  # about six are needed

_WITH_TEST_ROWS = Condition(
    "in `newton` only with test rows",
    lambda config: not config.is_exact_fit or config.data.holds_out,
)
_WITH_BY = Condition("in `evaluate` with `data.by`", lambda config: bool(config.data.by) and not config.is_exact_fit)
_UNMASKED = Condition("without secure aggregation", lambda config: not config.privacy.secure_sum)
_WITH_FOLDS = Condition("with `eval.leave_site_out`", lambda config: config.eval.leave_site_out)
_SCORED = "examples scores groups weights predictions design_effects is_rounded is_capped is_withheld"

FINAL_SCORES = Output(
    "Scores of the finished model",
    fields_of("score", f"{_SCORED} left_out filled_in"),
    f"How well the model predicts, at most {limits.SCORINGS} times: its total error (the loss), scores such as "
    "the share that it gets right, and the mean and spread of the predicted risk in groups of {K} people or more "
    "who have the same outcome. For a numeric outcome, the means, variances and covariance of it and of the "
    "predictions. The numbers of rows that were scored, that each criterion of the study excludes, that were "
    "left out for another reason, and that lack each value.",
    f"{SCORE_RULE} In a model of counts, the people with a count above 0 are protected in this way. {ROUNDING_RULE}",
    (_WITH_TEST_ROWS,),
)
SUBGROUP_SCORES = Output(
    "Scores of subgroups",
    fields_of("score", "subgroups value_labels"),
    "The same scores for each value of the column that the study groups by, with the name and code of that value.",
    "A value is left out if it has fewer than {K} people, if 1 to {K_less_1} of them have an outcome or lack it, or if "
    "one person's numeric outcome is far from the others'. Further values are then left out, until the same rule "
    "protects all those people together, and all counts are rounded.",
    (_WITH_BY,),
)
CALIBRATION_SUMS = Output(
    "Sums for the calibration",
    fields_of("calibration", "loss gradient hessian"),
    f"For two classes or a time to an event, at most {CALIBRATION_ROUNDS} times: the total error of the model when its "
    "predictions are shifted and stretched, and five sums that say how that error changes. They show whether the "
    "predicted risks of all the sites are too extreme. A dishonest coordinator could use them to estimate the highest "
    "or lowest predicted risk here or, at a very small site, everyone's.",
    "They are not sent if this site rounds its counts or sends only its loss, if its policy demands secure "
    "aggregation, or if the predictions are stretched so far that they would split your people at a threshold.",
    (_WITH_TEST_ROWS, _UNMASKED),
)
HELD_OUT_SCORES = Output(
    "Scores of a model that was fitted without this site",
    fields_of("held_out", _SCORED),
    "The model is fitted again without each site in turn, and the limits on sums allow for those fits. On the rows "
    f"that it gives to the fit, this site scores the model of the others, at most {limits.SCORINGS} times: the total "
    "error (the loss), scores such as the AUC, and the mean and spread of the predicted risk in groups of {K} people "
    "or more who have the same outcome. For a numeric outcome, the means, variances and covariance of it and of the "
    "predictions.",
    f"{SCORE_RULE} {ROUNDING_RULE}",
    (_WITH_FOLDS,),
)

SCORE = QuestionRule("score", (FINAL_SCORES, SUBGROUP_SCORES), lambda config: limits.SCORINGS)
CALIBRATION = QuestionRule("calibration", (CALIBRATION_SUMS,), lambda config: CALIBRATION_ROUNDS, is_optional=True)
HELD_OUT = QuestionRule("held_out", (HELD_OUT_SCORES,), lambda config: limits.SCORINGS)

_OF_ANY_MODEL = (SCORE, CALIBRATION)
OF_SCORING = (*_OF_ANY_MODEL, HELD_OUT)  # what a regression asks about its fit
EVALUATE = StudyKind(
    "evaluate",
    lambda config: f"to score a finished model ({model_of(config)}) that predicts {outcome_of(config)}",
    (),
    _OF_ANY_MODEL,
)
