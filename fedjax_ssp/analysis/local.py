"""The analyses on data that this machine holds. Each device answers for itself, as a site would."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp.analysis import folders, new_rows, settings
from fedjax_ssp.analysis.description import DESCRIPTION, Described
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.regression import Regression
from fedjax_ssp.analysis.sums import Summed
from fedjax_ssp.analysis.table_one import ALL
from fedjax_ssp.analysis.validation import VALIDATION, TestRows, Validation
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.dataset import Dataset, Reading, natural_order
from fedjax_ssp.data.encoding import with_columns
from fedjax_ssp.data.federated import FederatedData, federate
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.load import device_tables, find_data, read_data
from fedjax_ssp.data.tables.question import COLUMNS, Known, OwnRows
from fedjax_ssp.disclosure import rehearsal
from fedjax_ssp.disclosure.cells import People
from fedjax_ssp.disclosure.regression import size_refusal
from fedjax_ssp.disclosure.scores import findings_on_scores
from fedjax_ssp.disclosure.tables import SiteTable
from fedjax_ssp.errors import InputError
from fedjax_ssp.features import refuse_use
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.question import Holder
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.run.state import Result
from fedjax_ssp.setup.fitting import older_encoding
from fedjax_ssp.storage.folder import RunFolder

_SMALL_SITES, _MAX_SITES = "small sites together", 1000


def whole(data: Dataset) -> OwnRows:
    return OwnRows(data, np.arange(len(data.train.y)))


def describe(
    config: Config, given: Dataset | Frames | None, out: Path | None
) -> tuple[Described, list[dict[str, Any]]]:
    """Each file of a folder is read by itself, so that one which differs is described and not refused."""
    config = settings.for_description(config)
    folders.require_free(out, folders.DESCRIPTION)

    def read(keys: dict[str, Any]) -> OwnRows:
        data = read_data(given, with_keys(config, keys), Reading(describes=True))
        if not data.is_table or isinstance(given, Dataset):
            raise InputError("describe: is for tables, and for what from_frame returns")
        settings.refuse_unread(config, data)
        return whole(data)

    smallest_cell = config.privacy.smallest_cell
    if given is None and not config.data.device_column and (files := device_tables(config)):
        sites = {name: read({"data.source": str(path), "runtime.sites": []}) for name, path in files.items()}
    else:
        every = read({})
        sites = _by_device(every) or {ALL: every}
        small = [name for name, own in sites.items() if People(own.ids, 1).total(len(own.rows)) < smallest_cell]
        if len(small) > 1:
            sites[_SMALL_SITES] = every._replace(rows=np.concatenate([sites.pop(name).rows for name in small]))
    tables = {name: SiteTable(own.data, own.rows, config, smallest_cell) for name, own in sites.items()}
    described = DESCRIPTION.put({name: Holder(table) for name, table in tables.items()}, None, None)
    findings = rehearsal.refusals_to_start({} if ALL in sites else sites, config, None)
    return described, folders.finish_description(described, config, out, rehearsal.noted(findings))


def fit(config: Config, given: Dataset | Frames | None, out: Path | None) -> Result:
    config = settings.for_newton(config)
    earlier = older_encoding(RunFolder(out).earlier_run()) if out else None
    if not (data := find_data(given, config, earlier)).is_table:
        raise InputError("method.name: newton names its terms by a table's columns. Give a table, or from_frame.")
    settings.refuse_unread(config, data)
    names = data.device_names() or [*map(str, range(config.data.devices or 1))]
    if config.data.devices not in (None, len(names)):
        raise InputError(f"data.devices: is {config.data.devices}, but {data.origin} names {len(names)} devices")
    refuse_use(with_keys(config, {"data.devices": len(names)}), "newton")
    spread = federate(data, config.data, np.ones(len(names)), config.seed, False, {})
    parts = dict(zip(names, np.split(spread.rows, spread.offsets[1:]), strict=True))
    sites, smallest_cell = rehearsal.sites_in(data), rehearsal.smallest_cell_at_sites(config)
    tables = {name: SiteTable(data, parts[name], config, smallest_cell) for name in sites}
    if tables:
        spread = _scaled_as_at_sites(spread, tables, config)
    log_columns(spread.encoding)
    regression = Regression(config, spread, names, data.digest(), out)
    samples = {name: regression.design.sample(OwnRows(data, rows), smallest_cell) for name, rows in parts.items()}
    if tables:
        findings = rehearsal.refusals_to_start(sites, config, spread.encoding)
        findings += _too_small(samples, regression.design)
        regression.rehearse(findings + rehearsal.findings_on_levels(tables, config))

    def add(question: Summed, **given: Any) -> np.ndarray:
        return np.sum([question.ask(sample, **given) for sample in samples.values()], axis=0)

    def validate(model: TrainedModel) -> Validation:
        if data.test:
            return _validated(model, TestRows(whole(replace(data, train=data.test))))
        return _validated(model, TestRows(OwnRows(data, np.setdiff1d(np.arange(len(data.train.y)), spread.rows))))

    return regression.run(add, validate, {})


def _scaled_as_at_sites(spread: FederatedData, tables: dict[str, SiteTable], config: Config) -> FederatedData:
    """Use the rounded means, deviations and histograms that real sites disclose.

    An exact fit does not depend on them. A ridge, a scorecard's knots and the value that stands for a missing one do.
    """
    summaries = {}
    for name, table in tables.items():
        exact = COLUMNS.ask(Holder(OwnRows(table.data, table.rows)), None)
        released = table.summary(1, config.data.bins)
        summaries[name] = exact._replace(moments=released.moments, histograms=released.histograms)
    data = next(iter(tables.values())).data
    agreed = COLUMNS.combine(summaries, Known(data.spellings, config.data.bins, needs_means=False))
    if [column.name for column in agreed.table] != spread.encoding.columns:  # the sites are too small for any mean
        return spread
    agreed = agreed._replace(left_out=spread.encoding.left_out, constants=spread.encoding.constants)
    agreed = agreed if config.data.standardise else agreed._replace(mean_and_variance=None)
    return replace(spread, encoding=with_columns(spread.encoding, agreed))


def _too_small(samples: dict[str, Sample], design: Design) -> list[str]:
    refusals = {site: size_refusal(len(one.y), len(design.terms), one.protected) for site, one in samples.items()}
    return [f"Site {site!r} would refuse: {refusal}" for site, refusal in refusals.items() if refusal]


def evaluate(model: TrainedModel, config: Config, given: Dataset | Frames | None, out: Path | None) -> dict[str, Any]:
    folders.require_free(out, folders.VALIDATION)
    data, left_out = new_rows.read_for(model, given, config)
    validation = _validated(model, TestRows(whole(data), left_out))
    smallest_cell, sites = rehearsal.smallest_cell_at_sites(config), rehearsal.sites_in(data)
    labelled = {name: TestRows(own, {}, smallest_cell).labelled(model._encoding) for name, own in sites.items()}
    scores = validation.scores | rehearsal.noted(findings_on_scores(labelled))
    return folders.finish_validation(validation._replace(scores=scores), out)


def _validated(model: TrainedModel, test: TestRows) -> Validation:
    """One holder has all the rows, so that the whole's scores are exact."""
    encoding = model._encoding
    sites = {name: Holder(held_out=TestRows(own)) for name, own in _by_device(test.rows, or_none=True).items()}
    by_site = VALIDATION.put(sites, model, encoding)
    pooled = VALIDATION.put({ALL: Holder(held_out=test)}, model, encoding)
    if sites and encoding.time_column:  # each site has its own baseline hazard, so only its own people are compared
        pooled.scores.pop("c_index", None)
        pooled.scores.update({name: by_site.scores[name] for name in ("c_index", "loss") if name in by_site.scores})
    # The rows with no label are known only for all the sites together.
    accounting = ("rows_read", "rows_left_out")
    of_sites = {
        site: {name: own[name] for name in own if name not in accounting} for site, own in by_site.sites.items()
    }
    return pooled._replace(sites=of_sites)


def _by_device(own: OwnRows, or_none: bool = False) -> dict[str, OwnRows]:
    if own.data.train.device is None:
        return {}
    devices = own.data.train.device[own.rows]
    if len(names := natural_order(np.unique(devices).tolist())) <= _MAX_SITES:
        return {name: own._replace(rows=own.rows[devices == name]) for name in names}
    if not or_none:
        raise InputError(f"describe: takes up to {_MAX_SITES:,} sites, but {own.data.origin} names {len(names):,}")
    return {}
