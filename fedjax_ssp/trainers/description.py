"""What a run must know of a trainer before it starts, and the scores that trainers give."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter

from fedjax_ssp.trainers.weights import Weight, problem_with

Part = Literal["loss", "evaluate", "scale_learning_rate", "get_state"]
MAX_EXAMPLES = 10**9
JOB_STEPS = range(1, 10**6 + 1)
_MAX_METRICS = 100
_METRIC_NAME = re.compile(r"[^\W\d_][\w./@ -]{0,63}")
# These mean something else in the tables of a run, in its summary, or as the reason for its stop.
_TAKEN = re.compile(
    r"time|updates|steps|bytes_(up|down)|train_loss|learning_rate|devices?|method|seed|scores|epsilon|delta|patience|"
    r"stopped_by|callback|diverged|deserted|too_few|running|privacy(_level)?|secure_(sum|range)|kept_(time|updates)|"
    r"validation_loss|(step|wall)_seconds|(test_)?examples|utilisation|comparisons|replacements|trainable_parameters|"
    r"rows_(read|left_out)|absent_sites|sites_without_scores|counts_rounded|documents|format_version|accelerators|"
    r"own_trainers"
)


class Description(NamedTuple):
    """All that a site discloses about its trainer on joining. The fields' names are sent and stored."""

    examples: int
    weights: list[Weight]
    parts: list[Part]  # the optional ones that it has
    metrics: list[str]
    test_examples: int
    evaluation_seconds: float = 0.0
    steps_per_job: int | None = None  # its own default for `local.steps`


class Scores(NamedTuple):
    """What `evaluate` has returned. A value that was not finite is None."""

    examples: int
    metrics: dict[str, float | None]


def read_description(sent: Any) -> Description:
    """Check a description. A site is not trusted, so raise ValueError unless some trainer could have this one."""
    found = TypeAdapter(Description).validate_python(sent)
    are_counts = 1 <= found.examples <= MAX_EXAMPLES and 0 <= found.test_examples <= MAX_EXAMPLES
    if not (
        are_counts
        and 0 <= found.evaluation_seconds < 1e6
        and (found.steps_per_job is None or found.steps_per_job in JOB_STEPS)
    ):
        raise ValueError("no trainer has such a description")
    if problem := problem_with(found.weights) or problem_with_metrics(found.metrics):
        raise ValueError(problem)
    return found


def problem_with_metrics(names: Sequence[Any]) -> str | None:
    """Return why these cannot be the names of columns of the metrics, or None."""
    for name in names:
        if not (isinstance(name, str) and _METRIC_NAME.fullmatch(name)):
            return f"the name of a metric is a letter and up to 63 letters, digits or ._/@-, but one is {name!r:.80}"
        if _TAKEN.fullmatch(name):
            return f"the name {name!r} is taken, so give that metric another"
    return f"there are over {_MAX_METRICS} metrics" if len(names) > _MAX_METRICS else None


def read_scores(sent: Any) -> Scores | None:
    """Return the scores that a site has sent, or None if they are malformed."""
    try:
        scores = TypeAdapter(Scores).validate_python(sent)
    except ValueError:
        return None
    are_finite = all(value is None or math.isfinite(value) for value in scores.metrics.values())
    return scores if are_finite and 1 <= scores.examples <= MAX_EXAMPLES else None


def pooled(scores: Sequence[Scores], columns: Iterable[str]) -> dict[str, float | None]:
    """Return each metric's mean over the devices that have a finite value, weighted by their examples."""

    def mean(name: str) -> float | None:
        given = [(each.examples, each.metrics[name]) for each in scores if name in each.metrics]
        finite = [(examples, value) for examples, value in given if value is not None]
        if not finite:  # a loss that is finite nowhere shows divergence
            return math.nan if given and name == "loss" else None
        total = sum(examples for examples, _ in finite)
        return sum(examples / total * value for examples, value in finite)

    return {name: mean(name) for name in columns}
