"""What an analysis is: a name, its questions, and one `run` that works the same on local files and at real sites."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedjax_ssp.config import Config
from fedjax_ssp.disclosure.studies.declarations import QuestionRule
from fedjax_ssp.disclosure.study_names import StudyName

Subject = TypeVar("Subject")
Outcome = TypeVar("Outcome")


class Request(BaseModel):
    """The arguments of a question. A site checks what it receives against a subclass."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, arbitrary_types_allowed=True)

    def require_terms(self, terms: int) -> None:
        """Raise `ValueError` unless the arrays suit a regression with so many terms."""


class SumQuestion(NamedTuple):
    """A question whose answer is one array, of which only the sum over the sites is used."""

    rule: QuestionRule  # its name, what it discloses, and how often it may be asked
    request: type[Request]
    answer: Callable[[Any, Any], np.ndarray]  # (a site's rows, the request) -> that site's part of the sum
    length: Callable[[Any], int]  # the analysis's subject -> the length of the array


class SiteQuestion(NamedTuple):
    """A question that each site answers by itself, about its rows or about a model's scores on them."""

    rule: QuestionRule
    answer: Callable[..., Any]  # (a site's rows, any model) -> a named tuple, or None from too few people
    read: Callable[[Any, Any], Any]  # (the fields that a real site sent, any model) -> the same; ValueError if unsound
    request: type[Request] | None = None  # if there is one, `answer` takes it as a third argument


class SampleQuestion(NamedTuple):
    """A question that each site answers by itself, about the rows that a regression fits."""

    rule: QuestionRule
    request: type[Request]
    answer: Callable[[Any, Any, Any], Any]  # (a site's `Sample`, the `Design`, the request) -> as in `SiteQuestion`
    read: Callable[[Any, Any], Any]  # (the fields that a real site sent, the analysis's subject) -> the same
    # Where a real site answers otherwise: `answer`, with a fourth argument: whether the site rounds its counts.
    at_real_site: Callable[[Any, Any, Any, bool], Any] | None = None
    # (a site, its `Sample`, the `Design`) -> what a local run says of that difference
    findings: Callable[[str, Any, Any], list[str]] | None = None


Question = SumQuestion | SiteQuestion | SampleQuestion


class Ask(ABC, Generic[Subject]):
    """The sites of one analysis, as its `run` sees them. The two subclasses are `LocalAsk` and `ServedAsk`."""

    # Whether the disclosure rules over all sites are checked. They are not for a table that names no sites.
    checks_disclosure: bool

    def __init__(self, subject: Subject, out: Path | None) -> None:
        self.subject = subject  # what was settled before the first question: a regression's terms, or a model to score
        self.out = out  # the folder for the results
        self._only: Sequence[str] | None = None  # the sites that are asked, if not all are

    def among(self, sites: Sequence[str], subject: Subject) -> Self:
        """Return an `Ask` that puts its questions to these sites alone, about this subject, and has no folder."""
        narrowed = copy.copy(self)
        narrowed.subject, narrowed.out, narrowed._only = subject, None, sites
        return narrowed

    @abstractmethod
    def total(self, question: SumQuestion, request: Request) -> np.ndarray:
        """Return the sum of the sites' answers."""

    @abstractmethod
    def each(self, question: SiteQuestion, model: Any = None, request: Request | None = None) -> dict[str, Any]:
        """Return each site's answer."""

    @abstractmethod
    def each_sample(self, question: SampleQuestion, request: Request) -> dict[str, Any]:
        """Return each site's answer about the rows that it fits."""

    def pooled(self, question: SiteQuestion, model: Any = None) -> dict[str, Any] | None:
        """Return the exact answer on all the rows together, in the form of `each`, or None if nobody holds them all."""
        return None

    @abstractmethod
    def refuse(self, refusal: Exception) -> None:
        """Act on a broken disclosure rule. A served study stops, and a local one notes what real sites would do."""

    @abstractmethod
    def about_sites(self) -> dict[str, Any]:
        """Return the entries on the sites for the result's summary, such as which were absent."""


class Analysis(NamedTuple, Generic[Subject, Outcome]):
    """One of `describe`, the regression and `evaluate`."""

    name: StudyName
    questions: tuple[Question, ...]
    run: Callable[[Ask[Subject], Config], Outcome]  # asks the questions, and writes the result into `ask.out`
