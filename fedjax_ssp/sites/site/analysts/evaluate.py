"""A site's side of `evaluate`."""

from typing import Any

from fedjax_ssp.analysis.ask import SiteQuestion
from fedjax_ssp.analysis.evaluate import EVALUATE
from fedjax_ssp.analysis.local_ask import all_rows_of
from fedjax_ssp.analysis.validation import TestRows
from fedjax_ssp.disclosure.exclusions import excludes_few
from fedjax_ssp.errors import Declined
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.sites.model_digest import model_digest
from fedjax_ssp.sites.site.analysts.analyst import Analyst, Arguments, SentModel
from fedjax_ssp.sites.site.study import ApprovedStudy


class EvaluateAnalyst(Analyst):
    """Scores the model that was approved, and no other."""

    analysis = EVALUATE

    def __init__(self, study: ApprovedStudy) -> None:
        super().__init__(study)
        self.columns = study.config.data.features
        self._scoring: tuple[TestRows, TrainedModel] | None = None

    def _own_answer(self, question: SiteQuestion, arguments: Arguments) -> Any:
        sent = SentModel.model_validate(arguments)
        is_named = model_digest(sent.encoding, sent.model) == self._study.model_digest
        if question.request and is_named and self._scoring:  # the rounds of the calibration need no new reading
            return self._scored(question, *self._scoring, sent.request)
        model = self._model(sent)
        if not is_named or model._encoding.tabular.names != self.columns:
            raise Declined("the coordinator has sent another model than the one that it named")
        data, left_out = self._study.rows_to_score(model)
        min_cell_size = self._study.config.privacy.smallest_cell
        must_round = self._study.must_round or excludes_few(data, min_cell_size)
        self._scoring = TestRows(all_rows_of(data), left_out, min_cell_size, must_round), model
        return self._scored(question, *self._scoring, sent.request)
