"""`serve`: coordinates the invited sites, and holds no data."""

import contextlib
import functools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp import api
from fedjax_ssp.config import Config
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.data.tables.public_schema import declared_in
from fedjax_ssp.data.tables.summaries import Summary, agree
from fedjax_ssp.deploy.coordinator import coordinate, for_own_files, unmeasured_fleet, without_examples
from fedjax_ssp.deploy.device_state import Acknowledgement
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.executor import saved_standing
from fedjax_ssp.deploy.intake import Intake
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.features import Setting, refuse
from fedjax_ssp.models.kinds import with_values
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.net import wire
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.listener import Listener
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.report.formatting import FAILURES
from fedjax_ssp.run.state import Result, Run
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.federation import Federation
from fedjax_ssp.setup.fitting import fitted, older_encoding
from fedjax_ssp.setup.idle_keys import refuse_idle_keys
from fedjax_ssp.setup.manifest import describe
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.sites.coordinator import analyses
from fedjax_ssp.sites.coordinator.pool import RosterChanged, SitePool, invited, require_enough
from fedjax_ssp.sites.coordinator.progress import Progress
from fedjax_ssp.sites.coordinator.roster import Roster
from fedjax_ssp.sites.coordinator.session import for_real_sites, offer_config, send_away
from fedjax_ssp.sites.safeguard import NO_PARTIES, Parties, ServerPlugin
from fedjax_ssp.sites.safeguards import overseers_of
from fedjax_ssp.storage import identity
from fedjax_ssp.storage.checkpoints import Checkpointer
from fedjax_ssp.storage.event_log import read_metrics
from fedjax_ssp.storage.folder import RunFolder, locked, read_by_device, read_json
from fedjax_ssp.storage.saved_model import read_model

_log = logging.getLogger(__name__)


def serve(
    config: Config,
    keys: Path,
    address: str,
    out: Path,
    progress: api.Progress | None = None,
    parties: Parties = NO_PARTIES,
) -> Result:
    if config.method.name == "newton":
        third: Any = parties.get("helper") if "helper" in analyses.ServerAddress._fields else parties
        return analyses.fit(config, analyses.ServerAddress(keys, address, third), out)
    config, authority, folder = for_real_sites(config, RunFolder(out).earlier_run()), Authority(keys), RunFolder(out)
    listener, roster = Listener(authority, address), _roster(config, folder)
    transport = HttpsTransport(listener, config.runtime.timeout)
    offer_config(listener, config, "train")
    _resolved(config, roster, authority, folder)  # refuses what it can before any site waits
    overseers = overseers_of(config, keys, parties)
    with listener.running():
        while True:
            with contextlib.suppress(RosterChanged):
                resolved = _resolved(config, roster, authority, folder)
                pool = SitePool(transport, authority, roster, resolved)
                for overseer in overseers:
                    overseer.watch(pool)
                experiment = _set_up(resolved, pool, roster, transport, folder)
                if _has_finished(resolved, folder):
                    result, standing = _earlier_result(experiment, pool, folder)
                else:
                    run = _coordinate(experiment, pool, resolved, roster, overseers)
                    result, standing = _train(run, pool, roster, out, progress), run.clock.executor.standing
                _hand_out(result, standing, pool, folder)
                return result


def _coordinate(
    experiment: Experiment, pool: SitePool, as_given: Config, roster: Roster, overseers: list[ServerPlugin]
) -> Run[Dispatcher]:
    intakes = (one.intake(experiment, roster.run_id) for one in overseers)
    run = coordinate(experiment, pool, next(filter(None, intakes), Intake()), as_given)
    run.parts += [part for one in overseers for part in one.run_parts(run.clock)]
    return run


def _roster(config: Config, folder: RunFolder) -> Roster:
    folder.refuse_links()
    if (earlier := folder.earlier_run()) is None:
        folder.refuse_other_files()
    elif earlier["keys"].get("runtime.engine") != "sites":
        raise InputError(f"{folder.path} holds a run that was not served. Choose another --out.")
    with locked(folder.path):
        return Roster.read(folder)


def _resolved(config: Config, roster: Roster, authority: Authority, folder: RunFolder) -> Config:
    if not roster.founders:
        roster.names = invited(authority, config)
        require_enough(roster.names, config)
    config = for_own_files(config, len(roster.names), UserCode(), folder.earlier_run())
    refuse(config, UserCode().pace(config), Setting(config.method))
    return config


def _set_up(config: Config, pool: SitePool, roster: Roster, transport: HttpsTransport, folder: RunFolder) -> Experiment:
    earlier, names = folder.earlier_run(), list(roster.names)
    pool.earlier = saved = older_encoding(earlier)

    def set_up(founders: dict[str, Summary]) -> Experiment:
        tables = {f"Site {name!r}": summary for name, summary in founders.items()}
        agreeing = functools.partial(agree, tables, config.data, declared_in(config))
        stand_in, data = fitted(agreeing, config, UserCode(), vars(saved) if saved else {})
        data = replace(data, sizes=np.array(replace(roster, summaries=roster.summaries | founders).sizes()))
        federation = Federation(config, names, unmeasured_fleet(len(names)), data)
        experiment = without_examples(federation, stand_in, UserCode())
        refuse_idle_keys(experiment, earlier)
        return experiment

    if roster.founders:
        experiment = set_up({name: roster.summaries[name] for name in roster.founders})
    else:
        try:
            experiment = pool.found(set_up)
        except InputError as error:
            send_away(pool, f"the run cannot start. {error}")
            raise
    log_columns(experiment.task.objective.encoding)
    identity.refuse_changes(folder, describe(experiment))
    upload = nbytes(experiment.shapes.stores.upload._replace(state=None))
    transport.longest_answer = wire.MAX_JSON_BYTES + max(upload, experiment.workload.message_bytes.upload)
    return experiment


def _train(run: Run[Dispatcher], pool: SitePool, roster: Roster, out: Path, progress: api.Progress | None) -> Result:
    run.parts.append(watching := Progress(run, pool, roster))
    try:
        result = api.drive(run, out, api.Watchers(progress))
    except RunError as error:
        if RunFolder(out).summary.exists():  # else the same command can go on, and the sites wait for that
            send_away(pool, f"the run has failed. {error}")
        raise
    finally:
        watching.finish()
    return result


def _has_finished(config: Config, folder: RunFolder) -> bool:
    """Its scores must not be replaced by those of whichever sites come back for the model."""
    if not folder.summary.exists() or read_json(folder.summary).get("stopped_by") in (*FAILURES, "callback"):
        return False
    return folder.read_config(False, keys=[]).stop == config.stop


def _earlier_result(
    experiment: Experiment, pool: SitePool, folder: RunFolder
) -> tuple[Result, Callable[[int], Acknowledgement]]:
    pool.set_experiment(experiment)
    task, names = experiment.task, [*map(str, experiment.federation.names)]
    variables = with_values(task.start, read_model(folder.path), str(folder.model))
    model = TrainedModel(experiment.network, variables, task.objective.encoding, experiment.config)
    model = model._of_devices(names, lambda part: None)
    result = Result(
        model, read_metrics(folder.metrics), read_json(folder.summary), experiment.config, read_by_device(folder)
    )
    if not task.start.differs_by_device:
        return result, lambda device: Acknowledgement("0" * 32, None)
    with contextlib.closing(Checkpointer(folder.checkpoints)) as checkpointer:
        if not (found := checkpointer.newest(lambda document: None)):
            raise InputError(f"{folder.checkpoints}: without it, the sites cannot find their own weights")
    return result, functools.partial(saved_standing, found[1]["executor"])


def _hand_out(result: Result, standing: Callable[[int], Acknowledgement], pool: SitePool, folder: RunFolder) -> None:
    if missing := pool.hand_out(wire.arrays(result.model._variables.changing()), standing, folder):
        _log.warning("These sites have not got the model: %s. The same command offers it again.", ", ".join(missing))
