"""Divides a SLURM job's GPUs among its tasks. Left to itself, JAX gives each task one, however many there are."""

import logging
from collections.abc import Mapping

from fedjax_ssp.errors import InputError

_ADVICE = "Start one task on each host, with --ntasks-per-node=1."
_log = logging.getLogger(__name__)


def gpus_of_this_task(environment: Mapping[str, str]) -> list[int] | None:
    """Return the positions, among the visible GPUs, of those that this task should use. None leaves that to JAX."""
    on_host = int(environment.get("SLURM_GPUS_ON_NODE", 0))
    listed = environment.get("CUDA_VISIBLE_DEVICES") or environment.get("ROCR_VISIBLE_DEVICES")
    if not (on_host and listed and "SLURM_STEP_NUM_TASKS" in environment) or environment.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    visible = len(listed.split(","))
    tasks_by_host = environment["SLURM_STEP_TASKS_PER_NODE"]  # such as "2(x3),1"
    is_even = "," not in tasks_by_host
    tasks = int(environment["SLURM_STEP_NUM_TASKS"]) // int(environment["SLURM_STEP_NUM_NODES"])
    position = int(environment["SLURM_LOCALID"])
    if visible < on_host:  # SLURM has divided them already, as under --gpus-per-task
        if is_even and position == 0 and visible * tasks < on_host:
            _log.warning("SLURM shows the tasks only %d of this host's %d GPUs. %s", visible * tasks, on_host, _ADVICE)
        return list(range(visible))
    if not is_even:
        raise InputError(f"SLURM: the hosts run unequal numbers of tasks ({tasks_by_host}). {_ADVICE}")
    each, left_over = divmod(visible, tasks)
    if left_over:
        raise InputError(f"SLURM: this host's {visible} GPUs cannot be divided evenly among {tasks} tasks. {_ADVICE}")
    return list(range(position * each, (position + 1) * each))


def warn_of_idle_hosts(environment: Mapping[str, str]) -> None:
    """Warn if a job has several hosts, but the command was started on the first alone."""
    hosts = int(environment.get("SLURM_JOB_NUM_NODES", 1))
    if hosts > 1 and "SLURM_STEP_NUM_TASKS" not in environment:
        _log.warning("This uses one of the SLURM job's %d hosts. Start it with srun to use them all.", hosts)
