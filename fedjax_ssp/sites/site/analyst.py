"""A site's side of the analyses: it checks each question's arguments, and answers from the approved rows."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from pydantic import BaseModel, ConfigDict

from fedjax_ssp.analysis.ask import Analysis, Request, SiteQuestion, SumQuestion
from fedjax_ssp.analysis.describe import DESCRIBE
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.evaluate import EVALUATE
from fedjax_ssp.analysis.local_ask import all_rows_of
from fedjax_ssp.analysis.regression import REGRESSION
from fedjax_ssp.analysis.sums import DERIVATIVES
from fedjax_ssp.analysis.validation import TestRows
from fedjax_ssp.data.encoding import read_encoding
from fedjax_ssp.deploy.own_model import OwnModel
from fedjax_ssp.disclosure.regression import RARE_CODES_REFUSAL, size_refusal
from fedjax_ssp.errors import Declined
from fedjax_ssp.models.factory import build_network
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.net import wire
from fedjax_ssp.sites.model_digest import model_digest
from fedjax_ssp.sites.site.study import ApprovedStudy

_FINISH = "finish"
Arguments = Mapping[str, Any]


class SentModel(BaseModel):
    """A finished model, as the coordinator sends it."""

    model_config = ConfigDict(extra="forbid", strict=True)

    encoding: str  # as JSON
    model: Any  # the weights, whose shapes are checked against the model's


class SentSum(BaseModel):
    """The arguments of a regression's `SumQuestion`. Its other fields are those of the question's `Request`."""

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
        answer = self._own_answer(question, arguments)
        return {"answer": answer and answer._asdict()}

    @abstractmethod
    def _own_answer(self, question: SiteQuestion, arguments: Arguments) -> Any:
        """Return the answer to a question that the site answers by itself."""

    def _part_of_sum(self, question: SumQuestion, arguments: Arguments) -> np.ndarray:
        raise NotImplementedError(f"{self.analysis.name} asks for no sum")

    def _finish(self, arguments: Arguments) -> None:
        Request.model_validate(arguments)

    def _model(self, sent: SentModel) -> TrainedModel:
        encoding = read_encoding(json.loads(sent.encoding))
        if not encoding.tabular.columns:
            raise ValueError("the model takes no table")
        config = self._study.config
        network = build_network(config, encoding)
        return TrainedModel(network, wire.tree_like(network.start, sent.model), encoding, config)

    def _scored(self, question: SiteQuestion, rows: TestRows, model: TrainedModel) -> Any:
        scored = question.answer(rows, model)
        self._study.show_scores(dict(scored.scores) if scored else {})
        return scored


class DescribeAnalyst(Analyst):
    """Describes the site's table."""

    analysis = DESCRIBE

    def __init__(self, study: ApprovedStudy) -> None:
        super().__init__(study)
        self._table = study.table_to_describe()
        self.columns = self._table.columns

    def _own_answer(self, question: SiteQuestion, arguments: Arguments) -> Any:
        Request.model_validate(arguments)
        return question.answer(self._table, None)


class EvaluateAnalyst(Analyst):
    """Scores the model that was approved, and no other."""

    analysis = EVALUATE

    def __init__(self, study: ApprovedStudy) -> None:
        super().__init__(study)
        self.columns = study.config.data.features

    def _own_answer(self, question: SiteQuestion, arguments: Arguments) -> Any:
        sent = SentModel.model_validate(arguments)
        model = self._model(sent)
        if model_digest(sent.encoding, sent.model) != self._study.model_digest or model.columns != self.columns:
            raise Declined("the coordinator has sent another model than the one that it named")
        data, left_out = self._study.rows_to_score(model)
        rows = TestRows(all_rows_of(data), left_out, self._study.config.privacy.smallest_cell)
        return self._scored(question, rows, model)


class RegressionAnalyst(Analyst):
    """Gives the sums that fit a regression, scores the fit, and keeps a copy of it."""

    analysis = REGRESSION

    def __init__(self, study: ApprovedStudy) -> None:
        super().__init__(study)
        self._file = study.own_file()
        self.columns = self._file.own_rows().data.tabular.names
        self._agreed = ""  # the encoding that came with the first question

    def opened(self) -> dict[str, Any]:
        return {"summary": json.dumps(self._file.summary())}

    def _part_of_sum(self, question: SumQuestion, arguments: Arguments) -> np.ndarray:
        sent = SentSum.model_validate(arguments)
        request = question.request.model_validate(sent.model_extra)
        self._require_agreed(sent.encoding)
        request.require_terms(self._sample.x.shape[1])
        if question is DERIVATIVES and not self._study.may_expose_rare_levels:
            raise Declined(RARE_CODES_REFUSAL)
        with np.errstate(all="ignore"):
            return question.answer(self._sample, request)

    def _own_answer(self, question: SiteQuestion, arguments: Arguments) -> Any:
        model = self._fitted_model(arguments)
        file = self._file
        rows = TestRows(file.held_out_rows(), {}, file.min_cell_size, has_small_cell=file.rounding > 1)
        return self._scored(question, rows, model)

    def _finish(self, arguments: Arguments) -> None:
        model, study = self._fitted_model(arguments), self._study
        study.keep(OwnModel(model._variables, study.config, model._encoding, None, False, study.scores))

    def _fitted_model(self, arguments: Arguments) -> TrainedModel:
        sent = SentModel.model_validate(arguments)
        self._require_agreed(sent.encoding)
        return self._model(sent)

    def _require_agreed(self, encoding: str) -> None:
        if self._agreed not in ("", encoding):
            raise Declined("the coordinator has changed the terms of the regression")
        self._agreed = encoding

    @cached_property
    def _sample(self) -> Sample:
        """The site's rows as the agreed terms, if the site is large enough for them."""
        encoding, config = read_encoding(json.loads(self._agreed)), self._study.config
        self._file.require_fit(encoding)
        max_knots = config.data.bins + 1 if config.data.bins else 0
        if any(len(column.knots or ()) > max_knots for column in encoding.tabular.columns or ()):
            raise Declined("data.bins: the coordinator has sent more spline pieces than its config has")
        design = Design.of(encoding, config)
        sample = design.sample(self._file.own_rows(), self._file.min_cell_size)
        if refusal := size_refusal(len(sample.y), len(design.terms), sample.people):
            raise Declined(refusal)
        return sample


_ANALYSTS: dict[str, type[Analyst]] = {
    analyst.analysis.name: analyst for analyst in (DescribeAnalyst, RegressionAnalyst, EvaluateAnalyst)
}


def open_analyst(study: ApprovedStudy) -> Analyst:
    """Return what answers an approved study of any kind but training."""
    return _ANALYSTS[study.kind](study)
