"""The records in which a kind of study declares what it discloses."""

from collections.abc import Callable
from typing import NamedTuple

from fedjax_ssp.config import Config
from fedjax_ssp.disclosure.study_names import StudyName


class Condition(NamedTuple):
    """A setting of the study's config, without which an output is not disclosed."""

    words: str  # for the manual
    holds: Callable[[Config], bool]


class Output(NamedTuple):
    """One kind of information that can leave a site.

    In the texts, {K} is the minimum cell size. `wording.py` fills in that blank and the others.
    """

    title: str
    fields: tuple[str, ...]  # of the answers that carry it, as `gate.fields_in` names them
    what: str
    rule: str = ""
    conditions: tuple[Condition, ...] = ()


class QuestionRule(NamedTuple):
    """What a site's answer to one kind of question discloses, and how often the question may be asked."""

    name: str
    discloses: tuple[Output, ...]
    limit: Callable[[Config], int] | None = None  # the number of different questions that one approval covers
    is_sum: bool = False  # whether only the sum over the sites is needed, so that secure aggregation can mask it
    is_optional: bool = False  # whether the study goes on without the answer, once the limit is reached


class StudyKind(NamedTuple):
    """One kind of study that a site can approve."""

    name: StudyName
    purpose: Callable[[Config], str]  # for the approval text
    on_joining: tuple[Output, ...]
    questions: tuple[QuestionRule, ...]

    @property
    def outputs(self) -> list[Output]:
        """All that a study of this kind can disclose, under any config."""
        answers = [output for question in self.questions for output in question.discloses]
        return list(dict.fromkeys([STATUS, *self.on_joining, *answers]))

    @property
    def sends_summary(self) -> bool:
        """Whether a site joins by sending a summary of its data, from which the sites agree on the model's inputs."""
        return bool(self.on_joining)

    @property
    def has_sums(self) -> bool:
        """Whether a site sends sums or model updates, which secure aggregation can mask."""
        return any(question.is_sum for question in self.questions)

    def limits(self, config: Config) -> dict[str, int]:
        """Return how often each limited question may be asked under one approval."""
        return {question.name: question.limit(config) for question in self.questions if question.limit}


def fields_of(record: str, names: str) -> tuple[str, ...]:
    return tuple(f"{record}.{name}" for name in names.split())


_UNDECIDED = "waits needs_officer refuses refusal_code"
STATUS = Output(
    "Status",
    (*fields_of("open", _UNDECIDED), *fields_of("offer", _UNDECIDED), "left"),
    "Whether this site is waiting for a decision, and why it refuses or leaves a study.",
    "A reason never quotes a value from your table. It may name a column, or say that this site is too small or has "
    "a rare value.",
)
