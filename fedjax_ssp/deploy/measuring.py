"""Starts the real devices, and fits the run's timing to their speeds and links."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.sources.text.corpus import with_task
from fedjax_ssp.deploy.pool import TrainingPool
from fedjax_ssp.deploy.probing import Link, measure_links
from fedjax_ssp.fleet.measured import Speeds
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.schedule.fleet import Fleet
from fedjax_ssp.setup.defaults import spans_in_seconds
from fedjax_ssp.setup.experiment import Experiment, fitted_to_links
from fedjax_ssp.setup.workload import make_workload

_LINK_SHARE_OF_EVALUATIONS = 0.05
_TRAINERS_SHARE_OF_EVALUATIONS = 0.1  # of its time, since a trainer cannot train meanwhile


class Measured(NamedTuple):
    """Devices that are ready for jobs."""

    experiment: Experiment  # with their times in its workload
    speeds: Speeds
    links: Fleet | None  # None if they are all fast

    def config_for_links(self, as_given: Config, resolved: Config) -> Config | None:
        """Return `resolved` with the defaults that these links call for, or None if they change nothing."""
        if self.links is None:
            return None
        on_links = replace(self.experiment, federation=replace(self.experiment.federation, fleet=self.links))
        return fitted_to_links(with_task(as_given, has_source=False), resolved, on_links)


def measure(experiment: Experiment, pool: TrainingPool, resolved: Config | None = None) -> Measured:
    """Have the devices prepare, and time them. The keys that `resolved` leaves open are set from those times."""
    work = experiment.workload
    step_time = pool.prepare(experiment)
    model_bytes = 0 if pool.imitates else work.message_bytes.download
    found = measure_links(pool.calls, pool.ready(), model_bytes, experiment.config.runtime.timeout)
    links = [found.get(device, Link()) for device in range(len(step_time))]
    latency, down, up = np.array(links).T
    if pool.imitates:
        imitated = experiment.federation.fleet
        latency += imitated.latency_seconds
        speeds = Speeds(np.maximum(step_time, work.step_time).tolist(), (latency * NANOSECONDS).tolist())
        return Measured(experiment, speeds, imitated)

    fleet = None
    if any(link.is_slow_for(model_bytes) for link in links):
        fleet = Fleet(np.array(step_time) / NANOSECONDS, down, up, latency, work.switches)
        timed = make_workload(experiment.config, work.pace, work.hold, fleet, work.sizes, work.message_bytes, work.caps)
        work = replace(timed, steps=work.steps)
    experiment = replace(experiment, workload=replace(work, step_time=step_time).with_paced_steps())
    if resolved:
        experiment = _with_open_keys(experiment, resolved, has_slow_links=fleet is not None)
    return Measured(experiment, Speeds(step_time, (latency * NANOSECONDS).tolist()), fleet)


def _with_open_keys(experiment: Experiment, resolved: Config, has_slow_links: bool) -> Experiment:
    work = experiment.workload
    keys: dict[str, Any] = spans_in_seconds(resolved, work.slowest_job())
    if resolved.eval.every is None:  # each evaluation sends the whole model
        for_links = max(work.download_time) / NANOSECONDS / _LINK_SHARE_OF_EVALUATIONS
        described = experiment.trainers.described.values() if experiment.trainers else ()
        for_trainers = [trainer.evaluation_seconds / _TRAINERS_SHARE_OF_EVALUATIONS for trainer in described]
        keys["eval.every"] = max(1, keys["eval.every"], for_links, *for_trainers)
    if has_slow_links and resolved.method.offer_every == "auto":
        work = work.with_fitted_extra_jobs()
        keys["method.offer_every"] = work.hold.extra_job_steps
    return replace(experiment, workload=work).with_config(with_keys(experiment.config, keys))
