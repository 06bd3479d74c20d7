"""Refuses a run whose logs would fill any disk."""

from fedjax_ssp.config import Config
from fedjax_ssp.errors import InputError
from fedjax_ssp.schedule.events import NANOSECONDS
from fedjax_ssp.schedule.workload import Workload

_MAX_STEPS_IN_A_JOB, _MAX_EVALUATIONS, _MAX_JOBS = 10**7, 10**7, 10**9


def refuse_endless_logs(config: Config, work: Workload) -> None:
    if max(work.steps) > _MAX_STEPS_IN_A_JOB:
        key = "method.fill_round" if work.pace.fill_round else "local.epochs"
        raise InputError(f"{key}: a job would have {max(work.steps):,} steps, but the limit is {_MAX_STEPS_IN_A_JOB:,}")
    if (most := max(work.steps) * (work.pace.step_range or 1)) > _MAX_STEPS_IN_A_JOB:
        raise InputError(
            f"method.step_range: a job could have {most:,.0f} steps, but the limit is {_MAX_STEPS_IN_A_JOB:,}"
        )
    jobs, stop, pace = [time / NANOSECONDS for time in work.job_times()], config.stop, work.pace
    slowest = work.slowest_job() / NANOSECONDS
    is_gated = pace.rounds or ((pace.threshold or 10**9) < 1000 and not work.hold.extra_job_steps)
    rate = work.slots / slowest if is_gated or work.slots < len(jobs) else sum(1 / job for job in jobs)
    nobody_before = min(work.switches.get(device, [0])[:1] or [0] for device in range(len(jobs)))[0] / NANOSECONDS
    # A far stop may only mean "until Ctrl-C", so no more than the opening of a run is counted.
    by_updates = max(stop.updates, pace.buffer or 1, work.slots * pace.rounds) / rate if stop.updates else float("inf")
    seconds = min(stop.time or float("inf"), nobody_before + min(by_updates, max(3600, 1000 * slowest)))
    if (count := (seconds - nobody_before) * rate) > _MAX_JOBS and not stop.updates:
        raise InputError(
            f"stop.time: {count:.1g} jobs fit in {seconds:g} s, but the limit is {_MAX_JOBS:.0e}. Check the fleet."
        )
    if (count := seconds / (config.eval.every or slowest)) > _MAX_EVALUATIONS:
        raise InputError(
            f"eval.every: {count:.1g} evaluations fit in {seconds:g} s, but the limit is {_MAX_EVALUATIONS:.0e}"
        )
