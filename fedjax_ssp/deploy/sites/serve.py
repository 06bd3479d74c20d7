"""`serve`: coordinates the invited sites, and holds no data."""

import contextlib
import functools
import logging
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from aiohttp import web

from fedjax_ssp import api, plugins
from fedjax_ssp.config import Config, code_references, flatten, given_keys, load_config
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.data.dataset import natural_order
from fedjax_ssp.data.declared import declared_in
from fedjax_ssp.data.summaries import Summary, agree
from fedjax_ssp.deploy.coordinator import for_own_files, unmeasured_fleet, without_examples
from fedjax_ssp.deploy.masking.helper_client import HelperClient
from fedjax_ssp.deploy.sites.pool import RosterChanged, SitePool
from fedjax_ssp.deploy.sites.roster import Roster
from fedjax_ssp.deploy.sites.run import ServedRun
from fedjax_ssp.deploy.sites.terms import for_sites
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.methods import find_method
from fedjax_ssp.models.factory import require_known_model
from fedjax_ssp.models.network import with_values
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.net import wire
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.listener import Listener, read_applicant
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.report.formatting import FAILURES
from fedjax_ssp.run import Result
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.federation import Federation
from fedjax_ssp.setup.fitting import fitted, format_2_encoding
from fedjax_ssp.setup.manifest import describe
from fedjax_ssp.setup.privacy_conflicts import refuse_for_fleet_and_model
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.storage import identity
from fedjax_ssp.storage.folder import RunFolder, locked, read_by_device, read_json
from fedjax_ssp.storage.journal import read_metrics
from fedjax_ssp.storage.saved_model import read_model
from fedjax_ssp.transforms.privacy.accounting import require_library

# So that a config from `compare` can be served as it is.
_SIMULATED = ("data.source", "data.test", "data.devices", "data.partition", "data.alpha", "fleet.", "runtime.address")
_REAL = ("fleet.concurrency", "fleet.turn")
_SECONDS_TO_HEAR = 0.5
_log = logging.getLogger(__name__)


def serve(
    config: Config,
    keys: Path,
    address: str,
    out: Path,
    progress: api.Progress | None = None,
    helper: Path | None = None,
) -> Result:
    config, authority, folder = _for_real_sites(config), Authority(keys), RunFolder(out)
    listener, roster = Listener(authority, address), _roster(config, folder)
    transport = HttpsTransport(listener, config.runtime.timeout)
    _offer_config(listener, config)
    _resolved(config, roster, authority, folder)  # refuses what it can before any site waits
    helper_client = _helper_client(config, keys, helper)
    with listener.running():
        while True:
            with contextlib.suppress(RosterChanged):
                resolved = _resolved(config, roster, authority, folder)
                pool = SitePool(transport, authority, roster, resolved)
                experiment = _set_up(resolved, pool, roster, transport, folder)
                if _has_finished(resolved, folder):
                    result = _earlier_result(experiment, pool, folder)
                else:
                    result = _train(ServedRun(experiment, pool, resolved, roster, helper_client), pool, out, progress)
                _hand_out(result, pool, folder)
                return result


def _helper_client(config: Config, keys: Path, invitation: Path | None) -> HelperClient | None:
    if not config.privacy.secure_sum:
        if invitation:
            raise InputError("--helper: nothing is masked unless privacy.secure_sum is set")
        return None
    if (client := HelperClient.find(keys, invitation)) is None:
        raise InputError("privacy.secure_sum: needs an invitation from a helper, as --helper FILE")
    client.introduce()
    return client


def _for_real_sites(config: Config) -> Config:
    given, defaults = given_keys(config), flatten(Config())
    unused = [key for key in given if key.startswith(_SIMULATED) and key not in _REAL]
    if shown := [key for key in unused if given[key] != defaults[key] and key != "data.devices"]:
        _log.info("The sites bring their own data and speeds, so these keys are not used: %s.", ", ".join(shown))
    require_known_model(config.model)
    for key, reference in code_references(config):
        plugins.load(reference, key)
    return load_config(
        None, {key: value for key, value in given.items() if key not in unused} | {"runtime.engine": "sites"}
    )


def _roster(config: Config, folder: RunFolder) -> Roster:
    folder.refuse_links()
    if (earlier := folder.earlier_run()) is None:
        folder.refuse_strangers()
    elif earlier["keys"].get("runtime.engine") != "sites":
        raise InputError(f"{folder.path} holds a run that was not served. Choose another --out.")
    with locked(folder.path):
        return Roster.read(folder)


def _resolved(config: Config, roster: Roster, authority: Authority, folder: RunFolder) -> Config:
    if not roster.founders:
        roster.names = natural_order(authority.expected())
        if len(roster.names) < (config.runtime.min_sites or 1):
            wanted = f"runtime.min_sites: is {config.runtime.min_sites}, but" if config.runtime.min_sites else "--keys:"
            raise InputError(f"{wanted} {len(roster.names)} sites are invited and neither revoked nor expired")
    config = for_own_files(config, len(roster.names), UserCode(), folder.earlier_run())
    refuse_for_fleet_and_model(config, find_method(config.method.name)(config.method), has_statistics=False)
    if config.privacy.level:
        require_library()
    return config


def _offer_config(listener: Listener, config: Config) -> None:
    """For `join --dry-run`."""
    text = for_sites(config).model_dump_json()

    async def give(request: web.BaseRequest, name: str) -> web.Response:
        if not name:
            applicant = await read_applicant(request)
            listener.authority.check_invitation(applicant.name, applicant.secret)
        return web.Response(status=203, text=text)

    listener.route("GET /config", give)
    listener.route("POST /config", give, for_strangers=True)


def _set_up(config: Config, pool: SitePool, roster: Roster, transport: HttpsTransport, folder: RunFolder) -> Experiment:
    earlier, names = folder.earlier_run(), list(roster.names)
    pool.earlier = saved = format_2_encoding(earlier)

    def set_up(founders: dict[str, Summary]) -> Experiment:
        tables = {f"Site {name!r}": summary for name, summary in founders.items()}
        agreeing = functools.partial(agree, tables, config.data, declared_in(config))
        stand_in, data = fitted(agreeing, config, UserCode(), vars(saved) if saved else {})
        data = replace(data, sizes=np.array(replace(roster, summaries=roster.summaries | founders).sizes()))
        return without_examples(
            Federation(config, names, unmeasured_fleet(len(names)), data), stand_in, UserCode(), earlier
        )

    if roster.founders:
        experiment = set_up({name: roster.summaries[name] for name in roster.founders})
    else:
        try:
            experiment = pool.found(set_up)
        except InputError as error:
            _send_away(pool, f"the run cannot start. {error}")
            raise
    log_columns(experiment.task.objective.encoding)
    identity.refuse_changes(folder, describe(experiment))
    upload = nbytes(experiment.shapes.stores.upload._replace(channels=None))
    transport.longest_answer = wire.MAX_JSON_BYTES + max(upload, experiment.workload.message_bytes.upload)
    return experiment


def _train(run: ServedRun, pool: SitePool, out: Path, progress: api.Progress | None) -> Result:
    try:
        result = api.drive(run, out, api.Watchers(progress))
    except RunError as error:
        if RunFolder(out).summary.exists():  # else the same command can go on, and the sites wait for that
            _send_away(pool, f"the run has failed. {error}")
        raise
    finally:
        run.end_report()
    return result


def _send_away(pool: SitePool, reason: str) -> None:
    pool.send_away(reason)
    time.sleep(_SECONDS_TO_HEAR)


def _has_finished(config: Config, folder: RunFolder) -> bool:
    """Its scores must not be replaced by those of whichever sites come back for the model."""
    if not folder.summary.exists() or read_json(folder.summary).get("stopped_by") in (*FAILURES, "callback"):
        return False
    return folder.read_config(False, keys=[]).stop == config.stop


def _earlier_result(experiment: Experiment, pool: SitePool, folder: RunFolder) -> Result:
    network, task = experiment.network, experiment.task
    pool.set_task(task, experiment.federation.data, network.pretrained and network.pretrained.digest)
    model = TrainedModel(
        network, with_values(task.start, read_model(folder.path), str(folder.model)), task.objective.encoding
    )
    return Result(model, read_metrics(folder.metrics), read_json(folder.summary), task.config, read_by_device(folder))


def _hand_out(result: Result, pool: SitePool, folder: RunFolder) -> None:
    if missing := pool.hand_out(wire.arrays(result.model._variables._replace(frozen={})), folder):
        _log.warning("These sites have not got the model: %s. The same command offers it again.", ", ".join(missing))
