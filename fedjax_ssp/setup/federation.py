"""Joins the data, the fleet and the method's pace, and fills in the keys that depend on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedjax_ssp.cache import Cache
from fedjax_ssp.config import Config, flatten, with_keys
from fedjax_ssp.data.dataset import FROM_ARRAYS, FROM_FRAME, Dataset, natural_order
from fedjax_ssp.data.federated import FederatedData, federate
from fedjax_ssp.data.site_selection import select_named
from fedjax_ssp.data.tables.public_schema import declared_in
from fedjax_ssp.errors import InputError
from fedjax_ssp.fleet.synthetic import synthetic_fleet
from fedjax_ssp.schedule.fleet import Fleet
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.setup.idle_data_keys import Reasons, idle_data_keys
from fedjax_ssp.setup.validation import with_validation

if TYPE_CHECKING:
    from fedjax_ssp.fleet.tables import Site

DEFAULT_DEVICES = 20
_PEOPLE_A_DEVICE = 5  # so that each can hold one out
DEFAULT_STEPS = 5
DEFAULT_UPDATES = 1000


@dataclass(frozen=True)
class Federation:
    config: Config
    names: list[str] | list[int]  # devices that nothing names go by their index
    fleet: Fleet
    data: FederatedData
    from_arrays: bool = False
    idle_data_keys: Reasons = field(default_factory=dict)
    refusals: list[str] = field(default_factory=list)  # why the sites that a table names would refuse


def make_federation(
    config: Config, dataset: Dataset, pace: Pace, own_loss: bool, reuse: Cache, kept: dict[str, Any]
) -> Federation:
    group = dataset.train.group
    usual = DEFAULT_DEVICES if group is None else min(DEFAULT_DEVICES, len(np.unique(group)) // _PEOPLE_A_DEVICE or 1)
    fleet, names = make_fleet(config, dataset.device_names(), dataset.origin, usual)
    config = resolve(config, pace, len(fleet), dataset.is_table)
    declared, speeds = declared_in(config), fleet.step_seconds
    key = (config.data.model_dump_json(), config.seed, fleet.speeds_digest(), repr((kept, declared)))
    data = reuse("data", key, lambda: federate(dataset, config.data, speeds, config.seed, own_loss, kept, declared))
    refusals = []
    if dataset.is_table and dataset.train.device is not None:
        from fedjax_ssp.disclosure import rehearsal  # it imports pandas

        refusals = rehearsal.refusals_to_start(rehearsal.sites_in(dataset), config, data.encoding)
    from_arrays = dataset.origin in (FROM_ARRAYS, FROM_FRAME)
    return Federation(config, names, fleet, data, from_arrays, idle_data_keys(config, dataset), refusals)


def resolve(config: Config, pace: Pace, devices: int, is_table: bool | None) -> Config:
    """`is_table` is None where the devices have yet to read their own files."""
    if not config.data.test_share:
        raise InputError("data.test_share: must be above 0, except under newton")
    config = with_validation(config, is_table, pace.needs_validation_set)
    defaults: dict[str, Any] = {
        "data.devices": devices,
        "data.standardise": is_table,
        "fleet.concurrency": devices,
        "fleet.turn": pace.default_turn,
    }
    if config.local.epochs is None:
        defaults["local.steps"] = DEFAULT_STEPS
    if not config.stop.model_dump(exclude_none=True):
        defaults["stop.updates"] = DEFAULT_UPDATES
    given = flatten(config)
    config = with_keys(config, {key: value for key, value in defaults.items() if given[key] is None})

    concurrency, turn = config.fleet.concurrency or devices, config.fleet.turn or 1
    if concurrency > devices:
        raise InputError(f"fleet.concurrency: {concurrency} slots, but only {devices} devices")
    if concurrency < devices and pace.threshold is not None and turn <= pace.threshold:
        raise InputError(f"fleet.turn: a turn of {turn} would never meet the gate at method.threshold {pace.threshold}")
    return config


def make_fleet(
    config: Config, names: list[str] | None, origin: str, usual: int = DEFAULT_DEVICES
) -> tuple[Fleet, list[str] | list[int]]:
    """`names` are the devices that the data at `origin` has, if any."""
    wanted = config.data.devices
    if config.fleet.table:
        from fedjax_ssp.fleet.tables import read_fleet  # pandas is slow to import

        fleet, names = read_fleet(Path(config.fleet.table), names, skips_others=bool(config.runtime.sites))
        origin = config.fleet.table
    else:
        fleet = synthetic_fleet(config.fleet, len(names) if names else wanted or usual)
    if wanted is not None and wanted != len(fleet):
        raise InputError(f"data.devices: is {wanted}, but {origin} names {len(fleet)} devices")
    ids: list[str] | list[int] = names if names else [*range(len(fleet))]
    return with_hours(fleet, config, ids), ids


def with_hours(fleet: Fleet, config: Config, names: Sequence[str | int]) -> Fleet:
    if not config.fleet.availability:
        return fleet
    from fedjax_ssp.fleet.tables import read_availability

    path, skips_others = Path(config.fleet.availability), bool(config.runtime.sites)
    return replace(fleet, switches=read_availability(path, [str(name) for name in names], skips_others))


def find_sites(config: Config) -> "dict[str, Site] | None":
    """Where each device runs and keeps its file, if this is a real run of devices with files of their own."""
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
