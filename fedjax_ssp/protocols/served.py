"""Runs a plan's analyses at the sites, under one approval."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedjax_ssp.analysis import settings
from fedjax_ssp.config import Config, flatten, with_keys
from fedjax_ssp.config.protocol import SETTLED_BY_MODEL, Offer, OfferedAnalysis
from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.disclosure.studies import DESCRIBE, REGRESSION
from fedjax_ssp.errors import InputError
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.protocols.plan import Plan, PlannedAnalysis, naming
from fedjax_ssp.protocols.record import Record
from fedjax_ssp.sites.coordinator import analyses
from fedjax_ssp.sites.coordinator.offer import for_sites
from fedjax_ssp.sites.coordinator.pool import invited, require_enough
from fedjax_ssp.sites.coordinator.protocol_session import ProtocolSession
from fedjax_ssp.sites.coordinator.served_ask import as_sent
from fedjax_ssp.sites.coordinator.session import ServerAddress
from fedjax_ssp.sites.model_digest import model_digest
from fedjax_ssp.sites.secure_aggregation import wide
from fedjax_ssp.sites.secure_aggregation.helper_client import HelperClient
from fedjax_ssp.storage.folder import RunFolder


@contextmanager
def at_sites(
    plan: Plan, record: Record, out: Path, server: ServerAddress
) -> Iterator[Callable[[PlannedAnalysis], None]]:
    """Wait for the sites' approval, and yield the function that runs one analysis with them."""
    authority = Authority(server.keys)
    authority.require()
    configs = {}
    for analysis in plan.analyses:
        with naming(f"analysis {analysis.name}"):
            configs[analysis.name] = _with_sites(analysis, record, authority, server)
    if server.helper and not any(config.privacy.secure_sum for config in configs.values()):
        raise InputError("--helper: nothing is masked unless privacy.secure_sum is set")
    offered = [
        OfferedAnalysis(
            name=analysis.name,
            kind=analysis.kind,
            config=for_sites(configs[analysis.name]).model_dump_json(),
            of=analysis.of,
            model=model_digest(**as_sent(analysis.model)) if analysis.model else None,
        )
        for analysis in plan.analyses
    ]
    session = ProtocolSession(Offer(heading=plan.heading, analyses=offered), configs, server)
    with session.running(list(record.sites)):
        if not all(analysis.is_finished for analysis in record.analyses):
            _note_sites(record, session.await_approval())
            record.invited = record.invited or natural_order(session.invited)
            record.write(out)
        yield functools.partial(_ask_sites, session, configs, out, server)
        session.close()
    record.is_closed = True
    record.write(out)


def _with_sites(analysis: PlannedAnalysis, record: Record, authority: Authority, server: ServerAddress) -> Config:
    """Return an analysis's config with its sites named. One that is invited after the start takes no part."""
    config = analysis.config
    names = invited(authority, config)
    if record.invited:
        names = [name for name in record.invited if name in (names if config.runtime.sites else record.invited)]
    require_enough(names, config)
    if analysis.kind == REGRESSION.name:
        config = settings.with_folds(config, len(names))
        if HelperClient.of_coordinator(config, server.keys, server.helper if config.privacy.secure_sum else None):
            wide.require_sites(config, len(names))
    return with_keys(config, {"runtime.sites": names})


def _note_sites(record: Record, fingerprints: dict[str, str]) -> None:
    """Note the sites that have approved. One report must not rest on two versions of a site's table."""
    if changed := [site for site, was in record.sites.items() if fingerprints.get(site) != was]:
        raise InputError(
            f"Site {changed[0]!r}: its table has changed since the protocol began. To begin anew, choose another --out."
        )
    record.sites = fingerprints


def _ask_sites(
    session: ProtocolSession, configs: dict[str, Config], out: Path, server: ServerAddress, analysis: PlannedAnalysis
) -> None:
    config, folder = configs[analysis.name], out / analysis.name
    convene = functools.partial(session.convene, analysis.name)
    if analysis.kind == DESCRIBE.name:
        analyses.describe(config, server, folder, convene)
    elif analysis.kind == REGRESSION.name:
        analyses.fit(config, server, folder, convene)
    else:
        assert analysis.model
        of_model = flatten(settings.for_validation(analysis.model, analysis.keys))
        config = with_keys(config, {key: of_model[key] for key in SETTLED_BY_MODEL})
        trained_at = analyses.trained_at(RunFolder(analysis.run or out / str(analysis.of)))
        analyses.evaluate(analysis.model, config, trained_at, server, folder, convene)
