"""A site's side of `describe`."""

from typing import Any

from fedjax_ssp.analysis.ask import Request, SiteQuestion
from fedjax_ssp.analysis.describe import DESCRIBE
from fedjax_ssp.sites.site.analysts.analyst import Analyst, Arguments
from fedjax_ssp.sites.site.study import ApprovedStudy


class DescribeAnalyst(Analyst):
    """Describes the site's table."""

    analysis = DESCRIBE

    def __init__(self, study: ApprovedStudy) -> None:
        super().__init__(study)
        self._table = study.table_to_describe()
        self._table.must_round = study.must_round
        self.columns = self._table.columns

    def _own_answer(self, question: SiteQuestion, arguments: Arguments) -> Any:
        Request.model_validate(arguments)
        return question.answer(self._table, None)
