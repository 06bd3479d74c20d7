"""A site's side of a regression."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from fedjax_ssp.analysis.absolute_risk import POOLED_BASELINE, BaselineRequest, own_baseline, risk_times
from fedjax_ssp.analysis.ask import SampleQuestion, SiteQuestion, SumQuestion
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.propensity import BALANCE, OVERLAP, rests_on_few
from fedjax_ssp.analysis.regression import REGRESSION
from fedjax_ssp.analysis.site_estimates import EstimatesRequest, compared_terms
from fedjax_ssp.analysis.stages import most_terms
from fedjax_ssp.analysis.sums import OF_OUTCOME, OF_TREATMENT, Weighting
from fedjax_ssp.analysis.validation import TestRows
from fedjax_ssp.config.values import MAX_TIMES
from fedjax_ssp.data.encoding import read_encoding
from fedjax_ssp.deploy.own_model import OwnModel
from fedjax_ssp.disclosure.interactions import RARE_CELL_REFUSAL
from fedjax_ssp.disclosure.regression import RARE_CODES_REFUSAL, size_refusal
from fedjax_ssp.disclosure.studies import outputs_of
from fedjax_ssp.disclosure.weights import CONCENTRATION_REFUSAL
from fedjax_ssp.errors import Declined
from fedjax_ssp.models.baseline import Baseline
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.sites.site.analysts.analyst import Analyst, Arguments, SentModel, SentSum
from fedjax_ssp.sites.site.study import ApprovedStudy

# The questions whose answers could not expose the people with a rare level.
_ONLY_COUNTS = (OF_OUTCOME.terms, OF_OUTCOME.leverage, OF_TREATMENT.terms, OF_TREATMENT.leverage)


class RegressionAnalyst(Analyst):
    """Gives the sums that fit a regression, scores the fit, and keeps a copy of it."""

    analysis = REGRESSION

    def __init__(self, study: ApprovedStudy) -> None:
        super().__init__(study)
        self._file = study.own_file()
        self.columns = self._file.own_rows().data.tabular.names
        self._agreed = ""  # the encoding that came with the first question
        self._baseline: Baseline | None = None  # for this site's copy of the model

    def opened(self) -> dict[str, Any]:
        return {"summary": json.dumps(self._file.summary())}

    def names_in(self, order: str) -> dict[str, list[str]]:
        question = self._questions.get(order)
        if not isinstance(question, SumQuestion | SampleQuestion):
            return super().names_in(order)
        design = self._design
        if design.propensity and question in (*OF_TREATMENT, BALANCE):
            design = design.propensity
        times = [f"by {time:.12g}" for time in risk_times(self._study.config)]
        times += [f"unused {place + 1}" for place in range(len(times), MAX_TIMES if times else 0)]
        return {"terms": [term.name for term in design.terms], "cells": design.reference_cells, "times": times}

    def _part_of_sum(self, question: SumQuestion, arguments: Arguments) -> np.ndarray:
        with np.errstate(all="ignore"):
            request = self._checked_request(question, arguments)
            if question is POOLED_BASELINE:
                self._baseline = own_baseline(self._sample, request)
            return question.answer(self._sample, request)

    def _about_sample(self, question: SampleQuestion, arguments: Arguments) -> Any:
        with np.errstate(all="ignore"):
            request = self._checked_request(question, arguments)
            if question.at_real_site:
                return question.at_real_site(self._sample, self._design, request, self._file.rounding > 1)
            return question.answer(self._sample, self._design, request)

    def _checked_request(self, question: SumQuestion | SampleQuestion, arguments: Arguments) -> Any:
        """Return a request about the fitted rows, if it is sound and within what was approved."""
        config = self._study.config
        if not set(question.rule.discloses) & set(outputs_of(REGRESSION.name, config)):
            raise Declined(f"the approved study does not ask for {question.rule.name}")
        sent = SentSum.model_validate(arguments)
        request = question.request.model_validate(sent.model_extra)
        self._require_agreed(sent.encoding)
        sample = self._sample
        if sample.propensity and question in OF_TREATMENT:
            sample = sample.propensity
        request.require_terms(sample.x.shape[1])
        if question not in _ONLY_COUNTS and not self._study.may_expose_rare_levels:
            raise Declined(RARE_CODES_REFUSAL)
        if question not in _ONLY_COUNTS and self._sample.has_rare_cell and not self._study.allows_small_cells:
            raise Declined(RARE_CELL_REFUSAL)
        if isinstance(request, EstimatesRequest) and request.terms != compared_terms(self._design, config):
            raise Declined("the coordinator has asked for other terms than those of model.site_estimates")
        if isinstance(request, BaselineRequest) and request.times != risk_times(config):
            raise Declined("the coordinator has asked for other times than those of model.risk_at")
        if question is not OVERLAP and isinstance(request, Weighting) and rests_on_few(sample, request):
            raise Declined(CONCENTRATION_REFUSAL)
        return request

    def _own_answer(self, question: SiteQuestion, arguments: Arguments) -> Any:
        model = self._fitted_model(arguments)
        file = self._file
        file.require_fit(model._encoding)  # after a break, this may be the first question
        rows = TestRows(file.held_out_rows(), {}, file.min_cell_size, has_small_cell=file.rounding > 1)
        return self._scored(question, rows, model, arguments.get("request"))

    def _finish(self, arguments: Arguments) -> None:
        model, study = self._fitted_model(arguments), self._study
        own = OwnModel(model._variables, study.config, model._encoding, None, False, study.scores)
        study.keep(own._replace(baseline=self._baseline))

    def _fitted_model(self, arguments: Arguments) -> TrainedModel:
        sent = SentModel.model_validate(arguments)
        # The model lacks the columns that only the weights or the propensity need.
        is_other = self._agreed not in ("", sent.encoding)
        if not (is_other and read_encoding(json.loads(sent.encoding)) == self._design.model_encoding):
            self._require_agreed(sent.encoding)
        return self._model(sent)

    def _require_agreed(self, encoding: str) -> None:
        if self._agreed not in ("", encoding):
            raise Declined("the coordinator has changed the terms of the regression")
        self._agreed = encoding

    @cached_property
    def _design(self) -> Design:
        """The agreed terms."""
        encoding, config = read_encoding(json.loads(self._agreed)), self._study.config
        self._file.require_fit(encoding)
        max_knots = config.data.bins + 1 if config.data.bins else 0
        if any(len(column.knots or ()) > max_knots for column in encoding.tabular.columns or ()):
            raise Declined("data.bins: the coordinator has sent more spline pieces than its config has")
        return Design.of(encoding, config)

    @cached_property
    def _sample(self) -> Sample:
        """The site's rows as the agreed terms, if the site is large enough for them."""
        design = self._design  # first, since the rows then have the agreed value labels
        rows = self._file.own_rows()
        sample = design.sample(rows, self._file.min_cell_size)
        if refusal := size_refusal(len(sample.y), most_terms(self._design), sample.people):
            raise Declined(refusal)
        self._study.require_reviewed(rows.rows[sample.is_used])
        return sample
