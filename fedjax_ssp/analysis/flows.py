"""The rows of `flow.csv` for a regression and for a validation. They agree with the summaries' counts."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedjax_ssp.config import Config
from fedjax_ssp.data.dataset import Dataset
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.flow import MISSING_VALUE, TEST, Excluded, Flow, Rows, by_criterion, flow_of, flow_rows


def regression_flow(data: FederatedData, sites: Sequence[str], summary: Mapping[str, Any], config: Config) -> Rows:
    """Return the flow of a fit, given its summary's counts of rows."""
    flows = dict(zip(sites, data.flows.values(), strict=True)) if config.is_served else dict(data.flows)
    if config.model.missing_values == "drop":
        flows = {site: flow.complete_cases() for site, flow in flows.items()}
    steps = by_criterion(config.data.where) | {data.encoding.lack_of_label: 0, TEST: data.test_examples}
    steps |= {MISSING_VALUE: 0} | summary["rows_left_out"]
    return flow_rows(flows, Flow(steps, summary["examples"], summary["counts_rounded"]))


def validation_flow(scores: Mapping[str, Any], config: Config) -> Rows:
    """Return the flow of `evaluate`, given its scores."""

    def flow(row: Mapping[str, Any]) -> Flow:
        return flow_of(row, config.data.where, bool(row.get("counts_rounded")))

    sites = {site: flow(row) for site, row in scores.get("sites", {}).items() if "rows_read" in row}
    return flow_rows(sites, flow(scores)) if "rows_read" in scores else []


def left_out_at(site: str, data: Dataset, encoding: Encoding, config: Config) -> dict[str, int]:
    """Return the rows of one site of a local table that the reader has left out, by reason."""
    excluded = data.excluded.get(site, Excluded())
    left_out = by_criterion(config.data.where, excluded.ineligible) | {encoding.lack_of_label: excluded.unlabelled}
    return {reason: rows for reason, rows in left_out.items() if rows}
