"""A site's side of a regression."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from fedjax_ssp.analysis.ask import SiteQuestion, SumQuestion
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.regression import REGRESSION
from fedjax_ssp.analysis.sums import DERIVATIVES
from fedjax_ssp.analysis.validation import TestRows
from fedjax_ssp.data.encoding import read_encoding
from fedjax_ssp.deploy.own_model import OwnModel
from fedjax_ssp.disclosure.regression import RARE_CODES_REFUSAL, size_refusal
from fedjax_ssp.errors import Declined
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.sites.site.analysts.analyst import Analyst, Arguments, SentModel, SentSum
from fedjax_ssp.sites.site.study import ApprovedStudy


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
