"""The coordinator's side of `describe`, `newton` and `evaluate`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fedjax_ssp.analysis import folders, settings
from fedjax_ssp.analysis.description import DESCRIPTION, Described
from fedjax_ssp.analysis.design import MAX_TERMS
from fedjax_ssp.analysis.regression import Regression
from fedjax_ssp.analysis.sums import Summed, length_of
from fedjax_ssp.analysis.validation import VALIDATION
from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.tables.summaries import Summary, agree
from fedjax_ssp.deploy.pool import as_json
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.net import wire
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.listener import Listener
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.run.state import Result
from fedjax_ssp.sites.coordinator.analysis_pool import AnalysisPool, plain_sum
from fedjax_ssp.sites.coordinator.pool import RosterChanged, invited, require_enough
from fedjax_ssp.sites.coordinator.roster import Roster
from fedjax_ssp.sites.coordinator.session import for_real_sites, offer_config, send_away
from fedjax_ssp.sites.model_digest import model_digest
from fedjax_ssp.sites.safeguard import MOST_BYTES_A_NUMBER, NO_PARTIES, Parties
from fedjax_ssp.sites.safeguards import overseers_of
from fedjax_ssp.sites.site.policy_file import Kind
from fedjax_ssp.storage.folder import RunFolder

T = TypeVar("T")
_log = logging.getLogger(__name__)


class ServerAddress(NamedTuple):
    keys: Path
    address: str
    parties: Parties = NO_PARTIES


def describe(config: Config, venue: ServerAddress, out: Path) -> tuple[Described, list[dict[str, Any]]]:
    config = for_real_sites(settings.for_description(config))
    folders.require_free(out, folders.DESCRIPTION)
    with _convened(config, venue, "describe", list) as (panel, _):
        described = panel.put(DESCRIPTION, None)
        rows = folders.finish_description(described, config, out, {"absent_sites": panel.absent()})
        panel.finish()
    return described, rows


def trained_at(folder: RunFolder) -> list[str]:
    return list(Roster.read(folder).summaries) or [*map(str, folder.read_manifest()["devices"])]


def evaluate(
    model: TrainedModel, config: Config, trained_at: list[str], venue: ServerAddress, out: Path | None
) -> dict[str, Any]:
    if not model._encoding.table:
        raise InputError("evaluate: at sites, is for models of tables. A site can evaluate any other on its own file.")
    config, sent = for_real_sites(config), _as_sent(model)
    folders.require_free(out, folders.VALIDATION)
    (authority := Authority(venue.keys)).require()
    if not config.runtime.sites:
        config = with_keys(
            config, {"runtime.sites": [name for name in invited(authority, config) if name not in trained_at]}
        )
    with _convened(config, venue, "evaluate", list, model_digest(**sent)) as (panel, names):
        if seen := [name for name in names if name in trained_at]:
            _log.warning("The model was trained at %s, so the scores there flatter it.", ", ".join(seen))
        scores = folders.finish_validation(panel.put(VALIDATION, model._encoding, **sent), out, seen)
        panel.finish()
    return scores


def fit(config: Config, venue: ServerAddress, out: Path) -> Result:
    config = settings.for_newton(for_real_sites(config))
    if RunFolder(out).earlier_run() is None:
        RunFolder(out).refuse_other_files()
    overseers = overseers_of(config, venue.keys, venue.parties)

    def set_up(founders: dict[str, Summary]) -> tuple[Any, list[str], str]:
        named = {f"Site {name!r}": summary for name, summary in founders.items()}
        stand_in, data = agree(named, config.data, needs_means=False)
        return data, list(founders), stand_in.digest()

    with _convened(config, venue, "newton", set_up) as (panel, (data, names, digest)):
        adder = next(filter(None, (one.adder(len(names)) for one in overseers)), plain_sum)
        log_columns(data.encoding)
        regression = Regression(config, data, names, digest, out)

        def add(question: Summed, **given: Any) -> np.ndarray:
            answers = panel.gather(question.name, encoding=as_json(data.encoding), **given)
            return adder(answers, question.length(regression.design))

        more = {"absent_sites": panel.absent()} | {key: value for one in overseers for key, value in one.noted.items()}
        result = regression.run(add, lambda model: panel.put(VALIDATION, data.encoding, **_as_sent(model)), more)
        panel.finish(**_as_sent(result.model))
    return result


def _as_sent(model: TrainedModel) -> dict[str, Any]:
    return {"encoding": as_json(model._encoding), "model": wire.arrays(model._variables)}


@contextmanager
def _convened(
    config: Config,
    venue: ServerAddress,
    kind: Kind,
    set_up: Callable[[dict[str, Summary]], T],
    model: str | None = None,
) -> Iterator[tuple[AnalysisPool, T]]:
    """Wait for the sites, and yield them with what `set_up` makes of their summaries."""
    listener = Listener(authority := Authority(venue.keys), venue.address)
    transport = HttpsTransport(listener, config.runtime.timeout)
    transport.longest_answer += MOST_BYTES_A_NUMBER * length_of(MAX_TERMS) * (kind == "newton")
    offer_config(listener, config, kind)
    require_enough(invited(authority, config), config)
    with listener.running():
        panel, found = None, list[T]()
        try:
            while not (panel and found):
                panel = AnalysisPool(transport, authority, Roster(invited(authority, config)), config, kind, model)
                with suppress(RosterChanged):
                    found.append(panel.found(set_up))
            yield panel, found[0]
        except (InputError, RunError) as error:
            if panel:
                send_away(panel, f"the study has ended without a result. {error}")
            raise
