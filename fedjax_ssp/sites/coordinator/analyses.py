"""The coordinator's side of the analyses: it convenes the sites, and runs an analysis with their answers."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fedjax_ssp.analysis import folders, settings
from fedjax_ssp.analysis.describe import DESCRIBE, Described
from fedjax_ssp.analysis.design import MAX_TERMS
from fedjax_ssp.analysis.evaluate import EVALUATE, Evaluation
from fedjax_ssp.analysis.regression import REGRESSION, agreed_table
from fedjax_ssp.analysis.sums import derivatives_length
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.checks.differences import difference_notes
from fedjax_ssp.data.federated import FederatedData
from fedjax_ssp.data.tables.schema.agreement import agree
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.deploy.pool import as_json
from fedjax_ssp.errors import InputError
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.run.state import Result
from fedjax_ssp.sites.coordinator import analysis_pool
from fedjax_ssp.sites.coordinator.pool import invited
from fedjax_ssp.sites.coordinator.roster import Roster
from fedjax_ssp.sites.coordinator.served_ask import ServedAsk, as_sent
from fedjax_ssp.sites.coordinator.session import ServerAddress, for_real_sites
from fedjax_ssp.sites.model_digest import model_digest
from fedjax_ssp.storage.folder import RunFolder

# What waits for the sites of one analysis. In a protocol, it is `ProtocolSession.convene`.
Convene = Callable[..., AbstractContextManager[tuple[analysis_pool.AnalysisPool, Any]]]
_log = logging.getLogger(__name__)


def describe(config: Config, server: ServerAddress, out: Path, convene: Convene = analysis_pool.convene) -> Described:
    """Make Table 1 of the invited sites."""
    config = for_real_sites(settings.for_description(config))
    folders.require_free(out, folders.DESCRIPTION)
    with convene(config, server, DESCRIBE.name, list) as (pool, _):
        described = DESCRIBE.run(ServedAsk(None, out, pool, {"absent_sites": pool.absent()}), config)
        pool.finish()
    return described


def fit(config: Config, server: ServerAddress, out: Path, convene: Convene = analysis_pool.convene) -> Result:
    """Fit a regression over the invited sites. Each site keeps a copy of the model."""
    config = settings.for_newton(for_real_sites(config))
    if config.eval.leave_site_out:
        config = settings.with_folds(config, len(invited(Authority(server.keys), config)))
    if RunFolder(out).earlier_run() is None:
        RunFolder(out).refuse_other_files()

    def agree_on_columns(summaries: dict[str, Summary]) -> tuple[FederatedData, list[str], str, list[str]]:
        named = {f"Site {site!r}": summary for site, summary in summaries.items()}
        stand_in, data = agree(named, config.data, needs_means=False)
        tables = {site: summary.table for site, summary in summaries.items() if summary.table}
        return (
            data,
            list(summaries),
            stand_in.digest(),
            difference_notes(tables, config.data, config.expressions.written),
        )

    longest_sum = derivatives_length(MAX_TERMS)
    with convene(config, server, REGRESSION.name, agree_on_columns, longest_sum=longest_sum) as (pool, agreed):
        data, sites, digest, differences = agreed
        table = agreed_table(data, sites, digest, config)._replace(differences=differences)
        about_sites: dict[str, Any] = {"absent_sites": pool.absent()}
        if config.privacy.secure_sum:
            about_sites["secure_sum"] = config.privacy.secure_sum
        result = REGRESSION.run(ServedAsk(table, out, pool, about_sites, as_json(table.design.encoding)), config)
        pool.finish(**as_sent(result.model))
    return result


def evaluate(
    model: TrainedModel,
    config: Config,
    trained_at: list[str],
    server: ServerAddress,
    out: Path | None,
    convene: Convene = analysis_pool.convene,
) -> Evaluation:
    """Score a model at the sites in `runtime.sites`, or else at the invited sites that did not train it."""
    if not model._encoding.tabular.columns:
        raise InputError("evaluate: at sites, is for models of tables. A site can evaluate any other on its own file.")
    config = for_real_sites(config)
    folders.require_free(out, folders.VALIDATION)
    authority = Authority(server.keys)
    authority.require()
    if not config.runtime.sites:
        others = [site for site in invited(authority, config) if site not in trained_at]
        config = with_keys(config, {"runtime.sites": others})
    with convene(config, server, EVALUATE.name, list, model_digest(**as_sent(model))) as (pool, sites):
        about_sites = {}
        if seen := [site for site in sites if site in trained_at]:
            _log.warning(
                "The model was trained at %s. Scores on its training rows are too optimistic.", ", ".join(seen)
            )
            about_sites["sites_that_trained"] = seen
        scores = EVALUATE.run(ServedAsk(model, out, pool, about_sites), config)
        pool.finish()
    return scores


def trained_at(folder: RunFolder) -> list[str]:
    """Return the sites that trained the model in a run folder."""
    return list(Roster.read(folder).summaries) or [str(device) for device in folder.read_manifest()["devices"]]
