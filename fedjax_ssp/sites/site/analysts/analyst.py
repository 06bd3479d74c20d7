"""What the analysts of all kinds of study share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedjax_ssp.analysis.ask import Analysis, Request, SampleQuestion, SiteQuestion, SumQuestion
from fedjax_ssp.analysis.validation import TestRows
from fedjax_ssp.data.encoding import read_encoding
from fedjax_ssp.errors import Declined
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.net import wire
from fedjax_ssp.sites.site.study import ApprovedStudy

_FINISH = "finish"
Arguments = Mapping[str, Any]


class SentModel(BaseModel):
    """A finished model, as the coordinator sends it."""

    model_config = ConfigDict(extra="forbid", strict=True)

    encoding: str  # as JSON
    model: Any  # the weights, whose shapes are checked against the model's
    request: dict[str, Any] | None = None  # the fields of the question's `Request`, if it has one


class SentSum(BaseModel):
    """The arguments of a `SumQuestion` or a `SampleQuestion`. Its other fields are those of the `Request`."""

    model_config = ConfigDict(extra="allow", strict=True)

    encoding: str  # as JSON; it defines the terms


class Analyst(ABC):
    """Answers the questions of one approved analysis."""

    analysis: ClassVar[Analysis[Any, Any]]
    columns: list[str] | None  # that the analysis reads

    def __init__(self, study: ApprovedStudy) -> None:
        self._study = study
        self._questions = {question.rule.name: question for question in self.analysis.questions}
        self.orders = (*self._questions, _FINISH)

    def opened(self) -> dict[str, Any]:
        """Return what the site discloses on joining."""
        return {}

    def answer(self, name: str, arguments: Arguments) -> dict[str, Any]:
        """Return the answer to one of `orders`. Raise `ValueError` if the arguments are malformed."""
        if name == _FINISH:
            self._finish(arguments)
            return {}
        question = self._questions[name]
        if isinstance(question, SumQuestion):
            return {"answer": self._study.summand(self._part_of_sum(question, arguments))}
        if isinstance(question, SampleQuestion):
            if self._study.demands_masks:
                raise Declined(f"privacy.secure_sum: the answer to {name} is about one site, and cannot be masked")
            answer = self._about_sample(question, arguments)
        else:
            answer = self._own_answer(question, arguments)
        return {"answer": answer and answer._asdict()}

    def names_in(self, order: str) -> dict[str, list[str]]:
        """Return the names that an officer needs to read the answer that was just given to an order."""
        return {"criteria": list(self._study.config.data.where)}

    @abstractmethod
    def _own_answer(self, question: SiteQuestion, arguments: Arguments) -> Any:
        """Return the answer to a question that the site answers by itself."""

    def _part_of_sum(self, question: SumQuestion, arguments: Arguments) -> np.ndarray:
        raise NotImplementedError(f"{self.analysis.name} asks for no sum")

    def _about_sample(self, question: SampleQuestion, arguments: Arguments) -> Any:
        raise NotImplementedError(f"{self.analysis.name} fits no rows")

    def _finish(self, arguments: Arguments) -> None:
        Request.model_validate(arguments)

    def _model(self, sent: SentModel) -> TrainedModel:
        encoding = read_encoding(json.loads(sent.encoding))
        if not encoding.tabular.columns:
            raise ValueError("the model takes no table")
        config = self._study.config
        network = build_network(config, encoding)
        return TrainedModel(network, wire.tree_like(network.start, sent.model), encoding, config)

    def _scored(self, question: SiteQuestion, rows: TestRows, model: TrainedModel, request: Any = None) -> Any:
        """Answer a question about a model. `request` is that of `SentModel`."""
        if question.request:
            checked = question.request.model_validate(request)
            # Such sums are not masked. Without them, the coordinator makes do with the risk groups.
            return None if self._study.demands_masks else question.answer(rows, model, checked)
        if request is not None:
            raise ValueError("this question takes no request")
        scored = question.answer(rows, model)
        self._study.show_scores(dict(scored.scores) if scored else {})
        return scored
