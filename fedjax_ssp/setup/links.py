"""The defaults that follow the links: where transfers take a real share of a job, a method compresses and overlaps."""

import logging
import statistics
from typing import Any

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.schedule.fleet import Fleet
from fedjax_ssp.schedule.workload import Workload
from fedjax_ssp.setup.defaults import is_ruled_out, keys_with_values, recipe_of
from fedjax_ssp.setup.user_code import UserCode

_SLOW = 0.25  # transfers, as a multiple of a job's computing
_SHORT_ENOUGH = 0.25  # the same, once compressed at four bits
_OVERLAP = 0.5
_FEWEST_BYTES = 4000  # a smaller message fits into a few packets anyway
_FEW_DEVICES, LONG_JOB = 4, 25  # at work, and in steps
_log = logging.getLogger(__name__)


def keys_for_links(
    as_given: Config, config: Config, user_code: UserCode, work: Workload, fleet: Fleet
) -> dict[str, Any]:
    """Return the keys that these links call for, among those that the user has left open.

    `config` has the method's usual defaults, and `work` is its workload on `fleet`. Other defaults follow from these
    keys, so add them to `as_given`, and choose the method again. A resumed run keeps the keys with which it began.
    """
    recipe = recipe_of(as_given, user_code)
    if not (recipe and recipe.follows_links):
        return {}
    given = keys_with_values(as_given)
    in_all, for_bytes = _transfers(work, fleet)
    wanted: dict[str, Any] = {}
    chooses_messages = any(key.startswith("compression.") or key == "method.fragments" for key in given)
    if for_bytes >= _SLOW and work.message_bytes.upload >= _FEWEST_BYTES and not chooses_messages:
        wanted["compression.upload"] = "eden"
        if work.slots == len(work.sizes):  # or the server would keep a copy of the model for every waiting device
            wanted["compression.download"] = "eden"
        wanted["compression.bits"] = 4 if for_bytes / 8 <= _SHORT_ENOUGH else 2
        if work.slots <= _FEW_DEVICES and max(work.steps) >= LONG_JOB and config.method.whiten > 1:
            wanted |= recipe.for_few_long_jobs
    if in_all >= _SLOW:
        wanted["method.overlap"] = _OVERLAP
    taken: dict[str, Any] = {}
    for key, value in wanted.items():
        if key not in given and not is_ruled_out(with_keys(config, taken), key, value, user_code=user_code):
            taken[key] = value
    if not {"compression.upload", "compression.download"} & taken.keys():
        taken.pop("compression.bits", None)
    if taken:
        keys = ", ".join(f"{key} = {value}" for key, value in taken.items())
        _log.info("Transfers would take %.2f times as long as a job's computing, so this run has %s.", in_all, keys)
    return taken


def _transfers(work: Workload, fleet: Fleet) -> tuple[float, float]:
    """Return the median ratio of a job's transfers to its computing: in all, and without their latency."""
    queueing = work.time_on_server_link()
    in_all, for_bytes = [], []
    for device, steps in enumerate(work.steps):
        if steps:  # a site that has not joined has none
            computing = steps * work.step_time[device]
            transfers = work.usual_download_time[device] + work.upload_time[device]
            in_all.append(max(transfers, queueing) / computing)
            for_bytes.append(max(transfers - 2e9 * fleet.latency_seconds[device], queueing) / computing)
    return statistics.median(in_all), statistics.median(for_bytes)
