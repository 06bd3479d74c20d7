"""Fits a regression on data that this machine holds."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from fedjax_ssp.analysis import settings, site_estimates
from fedjax_ssp.analysis.design import Design, Sample
from fedjax_ssp.analysis.local_ask import LocalAsk, all_rows_of
from fedjax_ssp.analysis.local_evaluation import by_test_site
from fedjax_ssp.analysis.regression import REGRESSION, agreed_table
from fedjax_ssp.analysis.stages import most_terms
from fedjax_ssp.analysis.validation import TestRows
from fedjax_ssp.config import Config
from fedjax_ssp.data.checks.differences import difference_notes
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.encoding import with_columns
from fedjax_ssp.data.federated import FederatedData, federate
from fedjax_ssp.data.sources.frames import Frames
from fedjax_ssp.data.sources.load import find_data
from fedjax_ssp.data.tables.schema.question import COLUMNS, KnownColumns, OwnRows
from fedjax_ssp.data.tables.schema.table_summary import TableSummary
from fedjax_ssp.disclosure import lone_files, rehearsal
from fedjax_ssp.disclosure.regression import size_refusal
from fedjax_ssp.disclosure.tables import SiteTable
from fedjax_ssp.errors import InputError
from fedjax_ssp.privacy.secure_aggregation import require_enough_devices
from fedjax_ssp.question import Holder
from fedjax_ssp.run.state import Result
from fedjax_ssp.setup.fitting import legacy_encoding
from fedjax_ssp.storage.folder import RunFolder


def fit(config: Config, given: Dataset | Frames | None, out: Path | None) -> Result:
    """Fit a regression. If the data names its sites, the summary says where real sites would refuse."""
    config = settings.for_newton(config)
    earlier = legacy_encoding(RunFolder(out).earlier_run()) if out else None
    data = find_data(given, config, earlier)
    names = _site_names(data, config)
    spread = federate(data, config.data, np.ones(len(names)), config.seed, False, {})
    parts = dict(zip(names, np.split(spread.rows, spread.offsets[1:]), strict=True))
    sites = rehearsal.sites_in(data)
    min_cell_size = rehearsal.min_cell_size_at_sites(config)
    tables = {name: SiteTable(data, parts[name], config, min_cell_size) for name in sites}
    exact = {name: COLUMNS.ask(Holder(OwnRows(data, parts[name])), None) for name in sites}
    if tables:
        spread = _scaled_as_at_sites(spread, tables, exact, config)
    table = agreed_table(spread, names, data.digest(), config)
    table = table._replace(
        differences=difference_notes(exact, config.data, config.expressions.written) if exact else ()
    )
    samples = {name: table.design.sample(OwnRows(data, rows), min_cell_size) for name, rows in parts.items()}

    at_real_sites = None
    if tables:
        at_real_sites = rehearsal.refusals_to_start(sites, config, spread.encoding)
        at_real_sites += lone_files.refusals_to_fit(data, config)
        at_real_sites += _too_small(samples, table.design)
        at_real_sites += [
            f"Site {site!r} would need its officer's approval, or --allow-small-cells, since few of its people are in "
            "a cell of an interaction or a spline."
            for site, sample in samples.items()
            if sample.has_rare_cell
        ]
        at_real_sites += rehearsal.findings_on_levels(tables, config)
    if data.test:
        test = all_rows_of(replace(data, train=data.test))
    else:
        test = OwnRows(data, np.setdiff1d(np.arange(len(data.train.y)), spread.rows))
    return REGRESSION.run(LocalAsk(table, out, by_test_site(test), at_real_sites, TestRows(test), samples), config)


def require_terms(config: Config) -> None:
    """Refuse what `fit` would refuse before its first question: a misspelt column, level or term."""
    data = find_data(None, config, None)
    names = _site_names(data, config)
    spread = federate(data, config.data, np.ones(len(names)), config.seed, False, {})
    site_estimates.compared_terms(agreed_table(spread, names, "", config).design, config)
    site_estimates.require_sites(names, config)


def _site_names(data: Dataset, config: Config) -> list[str]:
    if not data.is_table:
        raise InputError("method.name: newton names its terms by a table's columns. Give a table, or from_frame.")
    settings.refuse_unread(config, data)
    names = data.device_names() or [str(number) for number in range(config.data.devices or 1)]
    if config.data.devices not in (None, len(names)):
        raise InputError(f"data.devices: is {config.data.devices}, but {data.origin} names {len(names)} devices")
    require_enough_devices(config, len(names))
    return names


def _scaled_as_at_sites(
    spread: FederatedData, tables: dict[str, SiteTable], exact: dict[str, TableSummary], config: Config
) -> FederatedData:
    """Return the data encoded with the rounded means, standard deviations and histograms that real sites disclose.

    An exact fit does not depend on them. A ridge, a scorecard's knots and the value that stands for a missing one do.
    """
    summaries = {}
    for name, table in tables.items():
        released = table.summary(1, config.data.bins)
        summaries[name] = exact[name]._replace(moments=released.moments, histograms=released.histograms)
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
        if refusal := size_refusal(len(sample.y), most_terms(design), sample.people):
            findings.append(f"Site {site!r} would refuse: {refusal}")
    return findings
