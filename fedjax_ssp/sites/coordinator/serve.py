"""`serve`: coordinates the invited sites, and holds no data."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedjax_ssp import api
from fedjax_ssp.config import Config, flatten, with_keys
from fedjax_ssp.config.sections.model import OWN_TRAINER
from fedjax_ssp.core.trees import nbytes
from fedjax_ssp.data.device_flows import SummaryFlows
from fedjax_ssp.data.tables.schema.agreement import agree
from fedjax_ssp.data.tables.schema.file_summary import Summary
from fedjax_ssp.data.tables.schema.public import declared_in, refuse_chosen_rows
from fedjax_ssp.deploy.coordinator import coordinate, for_own_files, unmeasured_fleet, without_examples
from fedjax_ssp.deploy.dispatcher import Dispatcher
from fedjax_ssp.deploy.executor import saved_acknowledgement
from fedjax_ssp.deploy.intake import Intake
from fedjax_ssp.deploy.measuring import Measured, measure
from fedjax_ssp.deploy.messages import Acknowledgement
from fedjax_ssp.errors import InputError, RunError
from fedjax_ssp.methods import METHODS
from fedjax_ssp.models.kinds import with_values
from fedjax_ssp.models.trained import TrainedModel
from fedjax_ssp.net import wire
from fedjax_ssp.net.https_server import HttpsTransport
from fedjax_ssp.net.trust.authority import Authority
from fedjax_ssp.net.trust.listener import Listener
from fedjax_ssp.report.columns import log_columns
from fedjax_ssp.report.formatting import FAILURES
from fedjax_ssp.run.state import Result, Run
from fedjax_ssp.setup.default_model import with_default_model
from fedjax_ssp.setup.experiment import Experiment
from fedjax_ssp.setup.federation import Federation
from fedjax_ssp.setup.fitting import fitted, legacy_encoding
from fedjax_ssp.setup.idle_keys import refuse_idle_keys
from fedjax_ssp.setup.manifest import describe
from fedjax_ssp.setup.transforms import refuse_unworkable
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.sites.coordinator import analyses
from fedjax_ssp.sites.coordinator.pool import RosterChanged, invited, require_enough
from fedjax_ssp.sites.coordinator.progress import Progress
from fedjax_ssp.sites.coordinator.roster import Roster
from fedjax_ssp.sites.coordinator.session import ServerAddress, for_real_sites, offer_config
from fedjax_ssp.sites.coordinator.trainer_pool import TrainerPool
from fedjax_ssp.sites.coordinator.training_pool import SitesBringTrainers, SiteTrainingPool
from fedjax_ssp.sites.differential_privacy.spending import NoisySums, SitesAccounts
from fedjax_ssp.sites.secure_aggregation.helper_client import HelperClient
from fedjax_ssp.sites.secure_aggregation.sums import MaskedIntake, Unmasking
from fedjax_ssp.storage import identity
from fedjax_ssp.storage.checkpoints import Checkpointer
from fedjax_ssp.storage.folder import RunFolder, locked, read_by_device, read_json
from fedjax_ssp.storage.metrics import read_metrics
from fedjax_ssp.storage.saved_model import read_model
from fedjax_ssp.storage.weights import read_weights
from fedjax_ssp.transforms.privacy.accounting import require_library

_log = logging.getLogger(__name__)


def serve(
    config: Config,
    keys: Path,
    address: str,
    out: Path,
    progress: api.Progress | None = None,
    helper: Path | None = None,
) -> Result:
    """Train with the invited sites, or continue the run in `out`. `helper` is the helper's invitation."""
    if config.is_exact_fit:
        return analyses.fit(config, ServerAddress(keys, address, helper), out)
    folder = RunFolder(out)
    config = for_real_sites(config, folder.earlier_run())
    authority = Authority(keys)
    listener = Listener(authority, address)
    roster = _roster(config, folder)
    transport = HttpsTransport(listener, config.runtime.timeout)
    offer_config(listener, with_default_model(config, UserCode(), folder.earlier_run()), "train")
    _resolved(config, roster, authority, folder)  # refuses what it can before any site waits
    helper_client = HelperClient.of_coordinator(config, keys, helper)
    if config.privacy.level:
        require_library()
    for_links: dict[str, Any] = {}
    with listener.running():
        while True:
            try:
                earlier = folder.earlier_run()
                resolved = with_keys(_resolved(config, roster, authority, folder), for_links)
                approved = with_keys(resolved, roster.before_links)
                kind_of_pool = TrainerPool if config.model.trainer else SiteTrainingPool
                pool = kind_of_pool(transport, authority, roster, approved, legacy_encoding(earlier))
                experiment = _set_up(config, resolved, pool, roster, folder)
                upload = nbytes(experiment.shapes.stores.upload._replace(state=None))
                transport.accept_arrays_of(max(upload, experiment.workload.message_bytes.upload))
                if _has_finished(experiment.config, folder):
                    pool.admit_to(experiment)
                    result, acknowledgement = _earlier_result(experiment, folder)
                else:
                    measured = measure(experiment, pool, resolved)
                    if not (earlier or for_links) and (for_links := _keys_for_links(config, resolved, measured)):
                        roster.note_keys_before_links({key: flatten(resolved)[key] for key in for_links})
                        continue
                    run = _coordinate(measured, pool, roster.run_id, helper_client)
                    result = _train(run, pool, roster, out, progress)
                    acknowledgement = run.clock.executor.acknowledgement
                _hand_out(result, acknowledgement, pool, folder)
                return result
            except SitesBringTrainers:
                _log.info("The sites bring their own trainers.")
                with _sending_away_on_error(pool):
                    config = for_real_sites(with_keys(config, {"model.trainer": OWN_TRAINER}))
                    _resolved(config, roster, authority, folder)
            except RosterChanged:
                continue


@contextlib.contextmanager
def _sending_away_on_error(pool: SiteTrainingPool) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        pool.send_away(f"the run cannot start. {error}")
        raise


def _keys_for_links(as_given: Config, resolved: Config, measured: Measured) -> dict[str, Any]:
    """Return the keys that slow links change. An approval cannot tell what the user's own method would change."""
    if resolved.method.name not in METHODS or not (refitted := measured.config_for_links(as_given, resolved)):
        return {}
    before = flatten(resolved)
    return {key: value for key, value in flatten(refitted).items() if value != before[key]}


def _coordinate(
    measured: Measured, pool: SiteTrainingPool, run_id: str, helper: HelperClient | None
) -> Run[Dispatcher]:
    """Return the run, with secure aggregation and differential privacy if the config asks for them."""
    config = measured.experiment.config
    level = config.privacy.level
    masked = MaskedIntake(measured.experiment, run_id) if helper else None
    must_save_sums = bool(helper) or level == "device"
    run = coordinate(measured, pool, masked or Intake(), pauses_after_commits=must_save_sums)
    # Secure aggregation comes first: a sum gets its noise when it is unmasked, and must be saved after that.
    if helper and masked:
        run.parts.append(Unmasking(masked, run.clock.executor, helper, config.runtime.timeout))
    if level == "device":
        run.parts.append(NoisySums(run.clock))
    elif level == "example":
        run.use_site_accounts(SitesAccounts(run.clock, pool))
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
        roster.expect(invited(authority, config))
        require_enough(roster.names, config)
    config = for_own_files(config, len(roster.names), UserCode(), folder.earlier_run())
    refuse_chosen_rows(config)
    refuse_unworkable(config, UserCode().pace(config))
    return config


def _set_up(as_given: Config, config: Config, pool: SiteTrainingPool, roster: Roster, folder: RunFolder) -> Experiment:
    """Build the experiment from the first sites' summaries. A new run waits for those here."""
    earlier = folder.earlier_run()
    saved = legacy_encoding(earlier)
    names = list(roster.names)

    def set_up(founders: dict[str, Summary]) -> Experiment:
        if isinstance(pool, TrainerPool):
            experiment = pool.experiment(as_given, config, founders, is_new=not earlier)
            refuse_idle_keys(experiment, earlier)
            return experiment
        tables = {f"Site {name!r}": summary for name, summary in founders.items()}
        agreeing = functools.partial(agree, tables, config.data, declared_in(config))
        stand_in, data = fitted(agreeing, config, UserCode(), saved.fields() if saved else {})
        data = replace(data, sizes=np.array(replace(roster, summaries=roster.summaries | founders).sizes()))
        data = replace(data, flows=SummaryFlows(lambda: roster.summaries, config.data, data.encoding.lack_of_label))
        federation = Federation(config, names, unmeasured_fleet(len(names)), data)
        experiment = without_examples(federation, stand_in, UserCode())
        refuse_idle_keys(experiment, earlier)
        return experiment

    if roster.founders:
        experiment = set_up({name: roster.summaries[name] for name in roster.founders})
    else:
        with _sending_away_on_error(pool):
            experiment = pool.found(set_up)
    log_columns(experiment.task.objective.encoding)
    identity.refuse_changes(folder, describe(experiment))
    return experiment


def _train(
    run: Run[Dispatcher], pool: SiteTrainingPool, roster: Roster, out: Path, progress: api.Progress | None
) -> Result:
    run.parts.append(watching := Progress(run, pool, roster))
    try:
        result = api.drive(run, out, api.Watchers(progress))
    except RunError as error:
        if RunFolder(out).summary.exists():  # else the same command can go on, and the sites wait for that
            pool.send_away(f"the run has failed. {error}")
        raise
    finally:
        watching.finish()
    return result


def _has_finished(config: Config, folder: RunFolder) -> bool:
    """Return whether only the model is left to hand out. The run's scores must then stay as they are."""
    if not folder.summary.exists() or read_json(folder.summary).get("stopped_by") in (*FAILURES, "callback"):
        return False
    return folder.read_config(False, keys=[]).stop == config.stop


def _earlier_result(experiment: Experiment, folder: RunFolder) -> tuple[Result, Callable[[int], Acknowledgement]]:
    """Return a finished run's result, and each site's acknowledgement, by which it finds its personal weights."""
    task = experiment.task
    if own := experiment.network.of_trainer:
        variables = own.variables(read_weights(folder.weights, own.weights))
    else:
        variables = with_values(task.start, read_model(folder.path), str(folder.model))
    model = TrainedModel(experiment.network, variables, task.objective.encoding, experiment.config)
    if task.start.has_personal_weights:
        model = model._with_personal_weights([str(name) for name in experiment.federation.names], None)
    result = Result(
        model, read_metrics(folder.metrics), read_json(folder.summary), experiment.config, read_by_device(folder)
    )
    if not task.start.has_personal_weights:
        return result, lambda device: Acknowledgement("0" * 32, None)
    with contextlib.closing(Checkpointer(folder.checkpoints)) as checkpointer:
        if not (found := checkpointer.newest(lambda document: None)):
            raise InputError(f"{folder.checkpoints}: without it, the sites cannot find their own weights")
    return result, functools.partial(saved_acknowledgement, found[1]["executor"])


def _hand_out(
    result: Result, acknowledgement: Callable[[int], Acknowledgement], pool: SiteTrainingPool, folder: RunFolder
) -> None:
    if missing := pool.hand_out(wire.arrays(result.model._variables.shared_part()), acknowledgement, folder):
        _log.warning("These sites have not got the model: %s. The same command offers it again.", ", ".join(missing))
