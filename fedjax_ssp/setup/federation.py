"""Joins the data, the fleet and the method's pace, and fills in the keys that depend on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedjax_ssp.cache import Cache
from fedjax_ssp.config import Config, flatten, with_keys
from fedjax_ssp.data.dataset import FROM_ARRAYS, FROM_FRAME, Dataset, natural_order
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.federated import FederatedData, federate
from fedjax_ssp.data.site_selection import select_named
from fedjax_ssp.data.tables.schema.public import declared_in
from fedjax_ssp.errors import InputError
from fedjax_ssp.fleet.synthetic import synthetic_fleet
from fedjax_ssp.schedule.fleet import Fleet
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.setup.idle_data_keys import Reasons, idle_data_keys
from fedjax_ssp.setup.stop import with_default_stop
from fedjax_ssp.setup.validation import for_kind_of_data

if TYPE_CHECKING:
    from fedjax_ssp.fleet.tables import DeviceLocation

DEFAULT_DEVICES = 20
_PEOPLE_A_DEVICE = 5  # so that each device has one for its test split
DEFAULT_STEPS = 5


@dataclass(frozen=True)
class Federation:
    """The devices of a run, each with its speed and its examples."""

    config: Config
    names: list[str] | list[int]  # devices that nothing names go by their index
    fleet: Fleet
    data: FederatedData
    from_arrays: bool = False
    idle_data_keys: Reasons = field(default_factory=dict)
    site_refusals: Callable[[], list[str]] = list  # finds why the sites that a table names would refuse this run


def make_federation(
    config: Config, dataset: Dataset, pace: Pace, own_loss: bool, cache: Cache, kept: dict[str, Any]
) -> Federation:
    """Make the fleet, and deal the data out to its devices. `kept` has fields that the encoding must have."""
    default_devices = DEFAULT_DEVICES
    if dataset.train.group is not None:
        people = len(np.unique(dataset.train.group))
        default_devices = min(DEFAULT_DEVICES, people // _PEOPLE_A_DEVICE or 1)
    fleet, names = make_fleet(config, dataset.device_names(), dataset.origin, default_devices)
    config = resolve(config, pace, len(fleet), dataset.is_table)
    declared = declared_in(config)
    speeds = fleet.step_seconds
    key = (config.data.model_dump_json(), config.seed, fleet.speeds_digest(), repr((kept, declared)))
    data = cache("data", key, lambda: federate(dataset, config.data, speeds, config.seed, own_loss, kept, declared))
    from_arrays = dataset.origin in (FROM_ARRAYS, FROM_FRAME)
    site_refusals = partial(_site_refusals, dataset, config, data.encoding)
    return Federation(config, names, fleet, data, from_arrays, idle_data_keys(config, dataset), site_refusals)


def _site_refusals(dataset: Dataset, config: Config, encoding: Encoding) -> list[str]:
    if not dataset.is_table or dataset.train.device is None:
        return []
    from fedjax_ssp.disclosure import lone_files, rehearsal  # they import pandas

    sites = rehearsal.sites_in(dataset)
    return rehearsal.refusals_to_start(sites, config, encoding) + (
        lone_files.refusals_to_fit(dataset, config) if sites else []
    )


def resolve(config: Config, pace: Pace, devices: int, is_table: bool | None) -> Config:
    """Fill in the defaults that depend on the data and the fleet. `is_table` is None until devices read their files."""
    if not config.data.holds_out:
        raise InputError("data.test_share: must be above 0, except under newton")
    config = for_kind_of_data(config, is_table, pace.needs_validation_set)
    defaults: dict[str, Any] = {
        "data.devices": devices,
        "data.standardise": is_table,
        "fleet.concurrency": devices,
        "fleet.turn": pace.default_turn,
    }
    if config.local.epochs is None:
        defaults["local.steps"] = DEFAULT_STEPS
    given = flatten(config)
    config = with_keys(config, {key: value for key, value in defaults.items() if given[key] is None})

    concurrency = config.fleet.concurrency or devices
    turn = config.fleet.turn or 1
    if concurrency > devices:
        raise InputError(f"fleet.concurrency: {concurrency} slots, but only {devices} devices")
    if concurrency < devices and pace.threshold is not None and turn <= pace.threshold:
        raise InputError(f"fleet.turn: a turn of {turn} would never meet the gate at method.threshold {pace.threshold}")
    carried_over = {
        "method.fragments": config.method.fragments > 1,
        "method.overlap": config.method.overlap,
        "compression.download": config.compression.download == "sparse",
    }
    if concurrency < devices and turn == 1 and (key := next(filter(carried_over.get, carried_over), None)):
        raise InputError(f"{key}: builds on a device's last job, but its turn ends after each. Raise fleet.turn.")
    return with_default_stop(config, is_table)


def make_fleet(
    config: Config, names: list[str] | None, origin: str, default_devices: int = DEFAULT_DEVICES
) -> tuple[Fleet, list[str] | list[int]]:
    """Return the fleet and its devices' names. `names` are the devices that the data at `origin` names, if any."""
    wanted = config.data.devices
    if config.fleet.table:
        from fedjax_ssp.fleet.tables import read_fleet  # pandas is slow to import

        fleet, names = read_fleet(Path(config.fleet.table), names, skips_others=bool(config.runtime.sites))
        origin = config.fleet.table
    else:
        fleet = synthetic_fleet(config.fleet, len(names) if names else wanted or default_devices)
    if wanted is not None and wanted != len(fleet):
        raise InputError(f"data.devices: is {wanted}, but {origin} names {len(fleet)} devices")
    ids: list[str] | list[int] = names if names else [*range(len(fleet))]
    return with_hours(fleet, config, ids), ids


def with_hours(fleet: Fleet, config: Config, names: Sequence[str | int]) -> Fleet:
    """Return the fleet with the hours online that `fleet.availability` gives its devices."""
    if not config.fleet.availability:
        return fleet
    from fedjax_ssp.fleet.tables import read_availability

    path = Path(config.fleet.availability)
    skips_others = bool(config.runtime.sites)
    return replace(fleet, switches=read_availability(path, [str(name) for name in names], skips_others))


def find_sites(config: Config) -> "dict[str, DeviceLocation] | None":
    """Return where each device runs and keeps its file, or None unless the devices have their own files."""
    runtime = config.runtime
    if config.is_served:
        raise InputError("runtime.engine: sites is for the serve command. To simulate, add --runtime.engine simulator.")
    if runtime.engine == "threads" and runtime.address:
        raise InputError("runtime.address: is for runtime.engine = ray")
    if runtime.engine == "simulator" or not (config.fleet.table or runtime.address):
        return None
    if not config.fleet.table:
        raise InputError("fleet.table: with runtime.address, a table must give each device's node and data")
    from fedjax_ssp.fleet.tables import read_sites

    sites = read_sites(Path(config.fleet.table), on_cluster=bool(runtime.address))
    if not sites:
        return None
    return select_named({name: sites[name] for name in natural_order(sites)}, config, config.fleet.table)
