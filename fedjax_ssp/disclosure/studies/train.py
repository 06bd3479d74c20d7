"""What training discloses."""

from fedjax_ssp.config import Config
from fedjax_ssp.disclosure import limits
from fedjax_ssp.disclosure.studies.common import SCORE_RULE, SUMMARY, WITHOUT_DP_SGD, model_of, outcome_of
from fedjax_ssp.disclosure.studies.declarations import Condition, Output, QuestionRule, StudyKind, fields_of
from fedjax_ssp.schedule.workload import MOST_OVERLAP_STEPS

_WITH_DP_SGD = Condition("with DP-SGD", lambda config: config.privacy.level == "example")
_WITH_OVERLAP = Condition("with `method.overlap`", lambda config: config.method.overlap > 0)
_FOLLOWS_LINKS = Condition("with `nowait_plus`", lambda config: config.method.name == "nowait_plus")

_WITH_TRAINER = Condition("with a site's own trainer", lambda config: bool(config.model.trainer))

UPDATES = Output(
    "Model updates",
    # An `upload` is the update with its `report`, which has the losses and the comparison's verdict.
    ("work.upload", *fields_of("mask", "masked seal report")),
    "After each job, the change in the model's weights and running statistics, or a part of it. {updates_risk} "
    "This site also "
    "sends the model's error (the loss) on your training rows, with and without any extra work, whether that work "
    "was kept, and whether the job made the error much worse. The losses are never masked. The number of jobs is "
    "not limited.",
    conditions=(WITHOUT_DP_SGD,),
)
TRAINING_SCORES = Output(
    "Scores during training",
    (
        *fields_of("evaluate", "sums confusion moments groups pairs withheld"),
        *fields_of("validate", "validated summed_loss"),
    ),
    f"How well the model predicts your test rows, at most {limits.EVALUATIONS:,} times: its total error (the "
    "loss), the numbers right and wrong, and the mean and spread of the predicted risk in groups of {K} people "
    "or more who have the same outcome. For a numeric outcome, its mean and variance. As often, the total loss "
    "on your validation rows.",
    SCORE_RULE,
    (WITHOUT_DP_SGD,),
)
NOISY_COUNT = Output(
    "Number of people, with noise",
    (
        *fields_of("summary", "examples training_examples evaluated_examples labels label_numbers"),
        *fields_of("summary", "target_mean_and_variance rounding"),
        *fields_of("table", "rows given categories"),
    ),
    "Your number of people, with random noise added. The categories, classes and ranges that the study lists are "
    "sent back as they are.",
    "The noise is charged to your privacy account.",
    (_WITH_DP_SGD,),
)
NOISY_UPDATES = Output(
    "Model updates, with noise",
    ("work.upload", *fields_of("mask", "masked seal report"), "epsilon", "prepare.steps_left"),
    "After each job, the change in the model's weights, with random noise added. A noisy comparison of two "
    "models. How much of your privacy budget is spent. No score is sent.",
    "Each person is protected by differential privacy, at epsilon {epsilon} and delta {delta}.",
    (_WITH_DP_SGD,),
)
TIMINGS = Output(
    "Timings",
    ("prepare.step_time", "probe.filler", "work.computing", "hold.computing", "hold.steps", "in_all"),
    "How long the work takes on your machine, and how many extra steps it took while waiting. Messages of "
    "zeros, by which the network is timed.",
)
OVERLAP = Output(
    "Work during transfers",
    fields_of("work", "overlap_steps upload_steps overlapping"),
    "Your machine goes on training while its messages travel, and that work is part of its next update. It sends the "
    "number of those steps, and their time.",
    f"If no next job comes, it stops after {MOST_OVERLAP_STEPS:,} steps.",
    (_WITH_OVERLAP,),
)
ON_SLOW_LINKS = Output(
    "On slow links",
    OVERLAP.fields,
    "If the network turns out to be slow, the coordinator may have the messages compressed, with the method's "
    "settings for that. Except under DP-SGD, your machine may then also train while they travel, for up to "
    f"{MOST_OVERLAP_STEPS:,} steps at a time, and send the number of those steps and their time.",
    "This site accepts no other change of the study, and logs this one.",
    (_FOLLOWS_LINKS,),
)
ABOUT_TRAINER = Output(
    "About your trainer",
    ("open.trainer",),
    "Its numbers of training and test examples. The names, shapes and types of its weights, the names of its metrics, "
    "which optional parts it has, the steps in its job, and how long it takes to evaluate.",
    "With fewer than {K} training examples, this site takes no part. The examples are counted as your trainer counts "
    "them, so they may be of fewer people.",
    (_WITH_TRAINER,),
)
FIRST_WEIGHTS = Output(
    "First weights",
    ("weights.weights",),
    "If the run starts from this site's model, all the weights that your trainer had when it was started. They are "
    "never masked, and every other site gets them.",
    "We cannot vouch for what your trainer has put into them.",
    (_WITH_TRAINER,),
)
TRAINER_UPDATES = UPDATES._replace(
    title="Updates of your trainer",
    rule="We cannot vouch for what your trainer puts into its weights or its losses.",
    conditions=(_WITH_TRAINER,),
)
TRAINER_METRICS = Output(
    "Metrics of your trainer",
    fields_of("evaluate", "examples metrics"),
    f"Whatever numbers your trainer's evaluate returns for a model, at most {limits.EVALUATIONS:,} times, with the "
    "number of examples behind them. They are neither masked nor rounded.",
    "We cannot vouch for what your trainer puts into its metrics. Fewer than {K} examples give none.",
    (_WITH_TRAINER,),
)
# A site with its own trainer reads no table, and sends none of these.
NOT_WITH_TRAINER = (*SUMMARY, UPDATES, TRAINING_SCORES)

WORK = QuestionRule(
    "work",
    (UPDATES, NOISY_UPDATES, TRAINER_UPDATES, TIMINGS, OVERLAP, ON_SLOW_LINKS),
    is_sum=True,
)
TEST_SCORES = QuestionRule(
    "evaluate", (TRAINING_SCORES, TRAINER_METRICS), lambda config: limits.EVALUATIONS, is_optional=True
)
VALIDATION_LOSS = TEST_SCORES._replace(name="validate", discloses=(TRAINING_SCORES,))


def _purpose_of_training(config: Config) -> str:
    if config.model.trainer:
        return f"to train the model of this site's own trainer with {config.method.name}"
    training = f"to train the model {model_of(config)} with {config.method.name}"
    return training if config.data.task == "next_token" else f"{training}, to predict {outcome_of(config)}"


TRAIN = StudyKind(
    "train",
    _purpose_of_training,
    (*SUMMARY, NOISY_COUNT, ABOUT_TRAINER),
    (QuestionRule("weights", (FIRST_WEIGHTS,)), WORK, TEST_SCORES, VALIDATION_LOSS),
)
