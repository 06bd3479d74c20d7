"""The orders and answers that sites have beyond those of `deploy/messages.py`, and the codes of their refusals."""

import enum
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from fedjax_ssp.deploy.messages import Acknowledgement, Answer, Answered, Count, Order, Pacing, Share, Timed
from fedjax_ssp.disclosure.study_names import StudyName
from fedjax_ssp.errors import Declined

Digest = Annotated[str, Field(max_length=64)]
MAX_REASON_LENGTH = 1000


class RefusalCode(enum.StrEnum):
    """The refusals that are final, so that a study starts without the site. Any other has only words, for people."""

    STUDY_KIND = "study_kind"  # the site takes part in no study of this kind
    OUT_OF_BUDGET = "out_of_budget"  # its privacy budget is spent


# Two codes that are not final. The site is asked again soon.
BRINGS_TRAINER = "brings_trainer"  # but the study is of a built-in model
TRAINER_IS_BUSY = "trainer_is_busy"


class FinalRefusal(Declined):
    """A refusal with a code."""

    def __init__(self, message: str, code: RefusalCode) -> None:
        super().__init__(message)
        self.code = code


def is_final(code: str) -> bool:
    """Return whether a code that a site has sent means that nobody should wait for the site."""
    return code in list(RefusalCode)


class StudyOpened(Answer):
    """A site takes part, unless it `waits` or `refuses`. Only a standing site answers either."""

    summary: str = ""  # a `Summary` of its table as JSON, for a regression or a training run
    trainer: str = ""  # in its place, the `Description` of the site's own trainer as JSON
    waits: bool = False  # for its approval
    needs_officer: bool = False  # though its policy approves studies of this kind
    refuses: Annotated[str, Field(max_length=MAX_REASON_LENGTH)] = ""  # why, in words
    refusal_code: Annotated[str, Field(max_length=32)] = ""
    fingerprint: Digest = ""  # a keyed hash of its table, once it has approved a protocol


@dataclass(frozen=True)
class OpenStudy(Order[StudyOpened]):
    """Decide on a study and, if it is approved, read your table for it."""

    kind = "open"
    answer_type = StudyOpened
    config: str
    place: Count  # among the sites
    run: Digest
    earlier: str | None  # the encoding of an older run, which is continued by the rules with which it began
    study: StudyName = "train"
    model: Digest | None = None  # of the model to evaluate
    protocol: str | None = None  # the `Offer`, as JSON, under whose approval the study runs
    analysis: str | None = None  # its name in that protocol


@dataclass(frozen=True)
class OfferProtocol(Order[StudyOpened]):
    """Decide on a protocol. Its analyses are then opened one by one, each in a session of its own."""

    kind = "offer"
    answer_type = StudyOpened
    protocol: str  # an `Offer`, as JSON
    places: dict[str, Count]  # among the sites of each analysis in which this site takes part


@dataclass(frozen=True)
class CloseProtocol(Order[StudyOpened]):
    """The last analysis of the protocol is over."""

    kind = "close"
    answer_type = StudyOpened


class FirstWeights(Answer):
    weights: Any = None


@dataclass(frozen=True)
class SendWeights(Order[FirstWeights]):
    """Send the weights that your trainer had at its start, from which the run will begin."""

    kind = "weights"
    answer_type = FirstWeights


class Masked(Timed):
    masked: Any = None
    seal: str = ""  # a `Seal`, as JSON
    report: Any = None


@dataclass(frozen=True)
class Mask(Order[Masked]):
    """Weigh, round, mask and send the update that you hold back under secure aggregation."""

    kind = "mask"
    answer_type = Masked
    ticket: int
    receipt: tuple[Share, Share, Count, Count, Count, Count]  # the fields of a `Receipt`
    pacing: Pacing


@dataclass(frozen=True)
class KeepModel(Order[Answer]):
    """Keep the final model of a training run, which is over."""

    kind = "finish"
    answer_type = Answer
    model: Any
    acknowledgement: Acknowledgement


@dataclass(frozen=True)
class AnalysisQuestion(Order[Answered]):
    """It travels under its own name. The site's analyst validates the arguments."""

    answer_type = Answered
    name: str
    arguments: dict[str, Any]

    def as_sent(self) -> tuple[str, dict[str, Any]]:
        return self.name, self.arguments


@dataclass(frozen=True)
class EndAnalysis(Order[Answer]):
    """The analysis is over. The arguments hold the model, if it has made one."""

    kind = "finish"
    answer_type = Answer
    arguments: dict[str, Any]

    def as_sent(self) -> tuple[str, dict[str, Any]]:
        return self.kind, self.arguments
