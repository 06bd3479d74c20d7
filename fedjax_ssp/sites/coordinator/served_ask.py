"""Puts an analysis's questions to real sites."""

from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.analysis.ask import Ask, Request, SampleQuestion, SiteQuestion, Subject, SumQuestion
from fedjax_ssp.deploy.pool import as_json
from fedjax_ssp.errors import RunError
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.net import wire
from fedjax_ssp.sites.coordinator.analysis_pool import AnalysisPool


class ServedAsk(Ask[Subject]):
    """Puts an analysis's questions to real sites. `encoding` goes with each sum, and defines a regression's terms."""

    checks_disclosure = True

    def __init__(
        self,
        subject: Subject,
        out: Path | None,
        pool: AnalysisPool,
        about_sites: dict[str, Any],
        encoding: str | None = None,
    ) -> None:
        super().__init__(subject, out)
        self._pool = pool
        self._about_sites = about_sites
        self._encoding = encoding

    def total(self, question: SumQuestion, request: Request) -> np.ndarray:
        answers = self._pool.gather(question.rule.name, self._only, encoding=self._encoding, **dict(request))
        return self._pool.add_up(answers, question.length(self.subject))

    def each(self, question: SiteQuestion, model: Any = None, request: Request | None = None) -> dict[str, Any]:
        arguments = {} if model is None else as_sent(model)
        if request is not None:
            arguments["request"] = dict(request)
        return self._each(question, arguments, model)

    def each_sample(self, question: SampleQuestion, request: Request) -> dict[str, Any]:
        return self._each(question, {"encoding": self._encoding, **dict(request)}, self.subject)

    def _each(self, question: SiteQuestion | SampleQuestion, arguments: dict[str, Any], about: Any) -> dict[str, Any]:
        answers = {}
        for site, sent in self._pool.gather(question.rule.name, self._only, **arguments).items():
            try:
                answers[site] = None if sent is None else question.read(sent, about)
            except (ValueError, TypeError, LookupError):
                raise RunError(f"Site {site!r} has sent an answer that is malformed or not finite.") from None
        return answers

    def refuse(self, refusal: Exception) -> None:
        raise refusal

    def about_sites(self) -> dict[str, Any]:
        return self._about_sites


def as_sent(model: TrainedModel) -> dict[str, Any]:
    """Return the fields of `analyst.SentModel`."""
    return {"encoding": as_json(model._encoding), "model": wire.arrays(model._variables)}
