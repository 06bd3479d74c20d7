"""Answers an analysis's questions on this machine. Each site's rows answer for themselves, as a real site would."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedjax_ssp.analysis.ask import Ask, Request, SampleQuestion, SiteQuestion, Subject, SumQuestion
from fedjax_ssp.analysis.table_one import ALL
from fedjax_ssp.data.dataset import Dataset, natural_order
from fedjax_ssp.data.tables.schema.question import OwnRows
from fedjax_ssp.disclosure import rehearsal
from fedjax_ssp.disclosure.tables import SiteTable

if TYPE_CHECKING:  # `describe` needs neither, and one imports JAX
    from fedjax_ssp.analysis.design import Sample
    from fedjax_ssp.analysis.validation import TestRows

MAX_SITES = 1000


class LocalAsk(Ask[Subject]):
    """Answers an analysis's questions from rows on this machine.

    `sites` has the rows with which each site answers a `SiteQuestion`, and `all_rows` has them together. `samples` has
    the rows that a regression fits. `at_real_sites` says where real sites would act differently; it is None if the data
    names no sites.
    """

    def __init__(
        self,
        subject: Subject,
        out: Path | None,
        sites: Mapping[str, SiteTable] | Mapping[str, "TestRows"],
        at_real_sites: list[str] | None,
        all_rows: "TestRows | None" = None,
        samples: Mapping[str, "Sample"] | None = None,
    ) -> None:
        super().__init__(subject, out)
        self.checks_disclosure = at_real_sites is not None
        self._sites = sites
        self._at_real_sites = at_real_sites or []
        self._all_rows = all_rows
        self._samples = samples or {}

    def total(self, question: SumQuestion, request: Request) -> np.ndarray:
        return np.sum([question.answer(sample, request) for sample in self._asked(self._samples).values()], axis=0)

    def each(self, question: SiteQuestion, model: Any = None, request: Request | None = None) -> dict[str, Any]:
        arguments = (model,) if request is None else (model, request)
        return {site: question.answer(rows, *arguments) for site, rows in self._asked(self._sites).items()}

    def each_sample(self, question: SampleQuestion, request: Request) -> dict[str, Any]:
        subject: Any = self.subject
        samples = self._asked(self._samples)
        if question.findings and self.checks_disclosure:
            for site, sample in samples.items():
                self._at_real_sites += question.findings(site, sample, subject.design)
        return {site: question.answer(sample, subject.design, request) for site, sample in samples.items()}

    def _asked(self, by_site: Mapping[str, Any]) -> Mapping[str, Any]:
        return by_site if self._only is None else {site: by_site[site] for site in self._only if site in by_site}

    def pooled(self, question: SiteQuestion, model: Any = None) -> dict[str, Any] | None:
        if self._all_rows is None or self._only is not None:
            return None
        return {ALL: question.answer(self._all_rows, model)}

    def refuse(self, refusal: Exception) -> None:
        if self.checks_disclosure:
            left_out = ", ".join(site for site in self._samples if site not in self._asked(self._samples))
            which = f" the fit without {left_out}" if left_out else ""
            self._at_real_sites.append(f"The coordinator would refuse{which}. {refusal}")

    def about_sites(self) -> dict[str, Any]:
        rehearsal.log_findings(self._at_real_sites)
        return {"at_real_sites": self._at_real_sites} if self._at_real_sites else {}


def all_rows_of(data: Dataset) -> OwnRows:
    return OwnRows(data, np.arange(len(data.train.y)))


def site_names(table: OwnRows) -> list[str]:
    devices = table.data.train.device
    return [] if devices is None else natural_order(np.unique(devices[table.rows]).tolist())


def by_site(table: OwnRows, names: list[str]) -> dict[str, OwnRows]:
    if table.data.train.device is None:
        return {}
    devices = table.data.train.device[table.rows]
    return {name: table._replace(rows=table.rows[devices == name]) for name in names}
