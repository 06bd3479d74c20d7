"""JAX's settings for a command. They must be made before JAX starts, so the library leaves them alone."""

import os

import jax
import platformdirs

from fedjax_ssp.cli import slurm
from fedjax_ssp.patching import jax_has_started


def set_up_jax(
    distributed: bool = False, cpu_devices: int | None = None, shares_host: bool = False, fewest: int = 1
) -> None:
    """Configure JAX's CPU devices, compilation cache and other hosts, unless JAX has started.

    By default each CPU core is one accelerator, and there are at least `fewest`. `shares_host` says that other
    processes may use this machine's GPUs too.
    """
    if jax_has_started():
        return
    if shares_host:  # or the first process would take most of a GPU's memory
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if "JAX_NUM_CPU_DEVICES" not in os.environ and "device_count" not in os.environ.get("XLA_FLAGS", ""):
        jax.config.update("jax_num_cpu_devices", max(fewest, cpu_devices or _cores()))
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("fedjax-ssp") / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _join_other_hosts(distributed)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _join_other_hosts(detect: bool) -> None:
    """Connect to the run's other hosts. JAX's own detection asks a cloud's metadata server, so it needs `detect`."""
    environment = os.environ
    if "JAX_COORDINATOR_ADDRESS" in environment and "JAX_NUM_PROCESSES" in environment:
        address = environment["JAX_COORDINATOR_ADDRESS"]
        jax.distributed.initialize(
            address,
            int(environment["JAX_NUM_PROCESSES"]),
            int(environment.get("JAX_PROCESS_ID", 0)),
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    elif int(environment.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
        jax.distributed.initialize(
            cluster_detection_method="slurm", local_device_ids=slurm.gpus_of_this_task(environment)
        )
    elif detect:
        jax.distributed.initialize(local_device_ids=slurm.gpus_of_this_task(environment))
    else:
        slurm.warn_of_idle_hosts(environment)
