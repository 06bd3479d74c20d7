"""Runs the analyses on data that this machine holds. Each site's rows answer for themselves, as a real site would."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.analysis import folders, new_rows, settings
from fedjax_ssp.analysis.ask import Ask, Request, SiteQuestion, Subject, SumQuestion
from fedjax_ssp.analysis.describe import DESCRIBE, Described
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.evaluate import EVALUATE, Evaluation
from fedjax_ssp.analysis.regression import REGRESSION, agreed_table
from fedjax_ssp.analysis.table_one import ALL
from fedjax_ssp.analysis.validation import TestRows
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.dataset import Dataset, Reading, natural_order
from fedjax_ssp.data.encoding import with_columns
from fedjax_ssp.data.federated import FederatedData, federate
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.load import device_tables, find_data, read_data
from fedjax_ssp.data.tables.schema.question import COLUMNS, KnownColumns, OwnRows
from fedjax_ssp.disclosure import rehearsal
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.regression import size_refusal
from fedjax_ssp.disclosure.scores import findings_on_scores
from fedjax_ssp.disclosure.tables import SiteTable
from fedjax_ssp.errors import InputError
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.privacy.secure_aggregation import require_enough_devices
from fedjax_ssp.question import Holder
from fedjax_ssp.run.state import Result
from fedjax_ssp.setup.fitting import legacy_encoding
from fedjax_ssp.storage.folder import RunFolder

_SMALL_SITES = "small sites together"
_MAX_SITES = 1000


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
        sites: Mapping[str, SiteTable] | Mapping[str, TestRows],
        at_real_sites: list[str] | None,
        all_rows: TestRows | None = None,
        samples: Mapping[str, Sample] | None = None,
    ) -> None:
        super().__init__(subject, out)
        self.checks_disclosure = at_real_sites is not None
        self._sites = sites
        self._at_real_sites = at_real_sites or []
        self._all_rows = all_rows
        self._samples = samples or {}

    def total(self, question: SumQuestion, request: Request) -> np.ndarray:
        return np.sum([question.answer(sample, request) for sample in self._samples.values()], axis=0)

    def each(self, question: SiteQuestion, model: Any = None) -> dict[str, Any]:
        return {site: question.answer(rows, model) for site, rows in self._sites.items()}

    def pooled(self, question: SiteQuestion, model: Any = None) -> dict[str, Any] | None:
        return None if self._all_rows is None else {ALL: question.answer(self._all_rows, model)}

    def refuse(self, refusal: Exception) -> None:
        if self.checks_disclosure:
            self._at_real_sites.append(f"The coordinator would refuse. {refusal}")

    def about_sites(self) -> dict[str, Any]:
        rehearsal.log_findings(self._at_real_sites)
        return {"at_real_sites": self._at_real_sites} if self._at_real_sites else {}


def all_rows_of(data: Dataset) -> OwnRows:
    return OwnRows(data, np.arange(len(data.train.y)))


def describe(config: Config, given: Dataset | Frames | None, out: Path | None) -> Described:
    """Make Table 1. Each file of a folder is read by itself, so that a file that differs is described, not refused."""
    config = settings.for_description(config)
    folders.require_free(out, folders.DESCRIPTION)

    def read(keys: dict[str, Any]) -> OwnRows:
        data = read_data(given, with_keys(config, keys), Reading(describes=True))
        if not data.is_table or isinstance(given, Dataset):
            raise InputError("describe: is for tables, and for what from_frame returns")
        settings.refuse_unread(config, data)
        return all_rows_of(data)

    min_cell_size = config.privacy.smallest_cell
    if given is None and not config.data.device_column and (files := device_tables(config)):
        sites = {name: read({"data.source": str(path), "runtime.sites": []}) for name, path in files.items()}
    else:
        sites = _sites_to_describe(read({}), min_cell_size)
    tables = {name: SiteTable(rows.data, rows.rows, config, min_cell_size) for name, rows in sites.items()}
    at_real_sites = rehearsal.refusals_to_start({} if ALL in sites else sites, config, None)
    return DESCRIBE.run(LocalAsk(None, out, tables, at_real_sites), config)


def fit(config: Config, given: Dataset | Frames | None, out: Path | None) -> Result:
    """Fit a regression. If the data names its sites, the summary says where real sites would refuse."""
    config = settings.for_newton(config)
    earlier = legacy_encoding(RunFolder(out).earlier_run()) if out else None
    data = find_data(given, config, earlier)
    if not data.is_table:
        raise InputError("method.name: newton names its terms by a table's columns. Give a table, or from_frame.")
    settings.refuse_unread(config, data)
    names = data.device_names() or [str(number) for number in range(config.data.devices or 1)]
    if config.data.devices not in (None, len(names)):
        raise InputError(f"data.devices: is {config.data.devices}, but {data.origin} names {len(names)} devices")
    require_enough_devices(config, len(names))

    spread = federate(data, config.data, np.ones(len(names)), config.seed, False, {})
    parts = dict(zip(names, np.split(spread.rows, spread.offsets[1:]), strict=True))
    sites = rehearsal.sites_in(data)
    min_cell_size = rehearsal.min_cell_size_at_sites(config)
    tables = {name: SiteTable(data, parts[name], config, min_cell_size) for name in sites}
    if tables:
        spread = _scaled_as_at_sites(spread, tables, config)
    table = agreed_table(spread, names, data.digest(), config)
    samples = {name: table.design.sample(OwnRows(data, rows), min_cell_size) for name, rows in parts.items()}

    at_real_sites = None
    if tables:
        at_real_sites = rehearsal.refusals_to_start(sites, config, spread.encoding)
        at_real_sites += _too_small(samples, table.design)
        at_real_sites += rehearsal.findings_on_levels(tables, config)
    if data.test:
        test = all_rows_of(replace(data, train=data.test))
    else:
        test = OwnRows(data, np.setdiff1d(np.arange(len(data.train.y)), spread.rows))
    return REGRESSION.run(
        LocalAsk(table, out, _test_rows_by_site(test), at_real_sites, TestRows(test), samples), config
    )


def evaluate(model: TrainedModel, config: Config, given: Dataset | Frames | None, out: Path | None) -> Evaluation:
    """Score a finished model on labelled rows."""
    folders.require_free(out, folders.VALIDATION)
    data, left_out = new_rows.read_for(model, given, config)
    min_cell_size = rehearsal.min_cell_size_at_sites(config)
    at_real_sites = findings_on_scores(
        {site: TestRows(rows, {}, min_cell_size).labelled(model) for site, rows in rehearsal.sites_in(data).items()}
    )
    test = all_rows_of(data)
    return EVALUATE.run(LocalAsk(model, out, _test_rows_by_site(test), at_real_sites, TestRows(test, left_out)), config)


def _scaled_as_at_sites(spread: FederatedData, tables: dict[str, SiteTable], config: Config) -> FederatedData:
    """Return the data encoded with the rounded means, standard deviations and histograms that real sites disclose.

    An exact fit does not depend on them. A ridge, a scorecard's knots and the value that stands for a missing one do.
    """
    summaries = {}
    for name, table in tables.items():
        exact = COLUMNS.ask(Holder(OwnRows(table.data, table.rows)), None)
        released = table.summary(1, config.data.bins)
        summaries[name] = exact._replace(moments=released.moments, histograms=released.histograms)
    data = next(iter(tables.values())).data
    agreed = COLUMNS.combine(summaries, KnownColumns(data.tabular.spellings, config.data.bins, needs_means=False))
    if [
        column.name for column in agreed.table
    ] != spread.encoding.tabular.names:  # the sites are too small for any mean
        return spread
    agreed = agreed._replace(left_out=spread.encoding.tabular.left_out, constants=spread.encoding.arrays.constants)
    agreed = agreed if config.data.standardise else agreed._replace(mean_and_variance=None)
    return replace(spread, encoding=with_columns(spread.encoding, agreed))


def _too_small(samples: dict[str, Sample], design: Design) -> list[str]:
    """Return which sites would refuse the model for having too few rows."""
    findings = []
    for site, sample in samples.items():
        if refusal := size_refusal(len(sample.y), len(design.terms), sample.people):
            findings.append(f"Site {site!r} would refuse: {refusal}")
    return findings


def _sites_to_describe(table: OwnRows, min_cell_size: int) -> dict[str, OwnRows]:
    """Return the rows of each site of one table. Sites with too few people are described together."""
    names = _site_names(table)
    if len(names) > _MAX_SITES:
        raise InputError(f"describe: takes up to {_MAX_SITES:,} sites, but {table.data.origin} names {len(names):,}")
    sites = _by_site(table, names) or {ALL: table}
    small = [name for name, rows in sites.items() if People(rows.ids, 1).total(len(rows.rows)) < min_cell_size]
    if len(small) > 1:
        sites[_SMALL_SITES] = table._replace(rows=np.concatenate([sites.pop(name).rows for name in small]))
    return sites


def _test_rows_by_site(test: OwnRows) -> dict[str, TestRows]:
    """Return the test rows of each site, or nothing if there are too many sites to list."""
    names = _site_names(test)
    if len(names) > _MAX_SITES:
        return {}
    return {name: TestRows(rows) for name, rows in _by_site(test, names).items()}


def _site_names(table: OwnRows) -> list[str]:
    devices = table.data.train.device
    return [] if devices is None else natural_order(np.unique(devices[table.rows]).tolist())


def _by_site(table: OwnRows, names: list[str]) -> dict[str, OwnRows]:
    if table.data.train.device is None:
        return {}
    devices = table.data.train.device[table.rows]
    return {name: table._replace(rows=table.rows[devices == name]) for name in names}
