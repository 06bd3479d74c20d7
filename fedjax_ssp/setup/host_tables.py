"""Shares a folder of tables among several hosts, so that each host reads only its own devices' files.

The hosts agree on the encoding as real devices do. Only the test and validation rows are exchanged, since every
accelerator evaluates.
"""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization

from fedjax_ssp.config import Config, with_keys
from fedjax_ssp.data.dataset import Dataset, Examples
from fedjax_ssp.data.device_file import DeviceFile
from fedjax_ssp.data.encoding import Encoding
from fedjax_ssp.data.federated import PROBE_EXAMPLES, FederatedData
from fedjax_ssp.data.sources.load import device_tables
from fedjax_ssp.data.tables.schema.agreement import agree
from fedjax_ssp.data.tables.schema.file_summary import read_summary
from fedjax_ssp.data.tables.schema.public import declared_in
from fedjax_ssp.errors import InputError
from fedjax_ssp.inputs.paths import file_digest
from fedjax_ssp.schedule.pace import Pace
from fedjax_ssp.setup.federation import Federation, make_fleet, resolve
from fedjax_ssp.setup.fitting import fitted
from fedjax_ssp.setup.idle_data_keys import idle_data_keys
from fedjax_ssp.setup.user_code import UserCode
from fedjax_ssp.simulate.hosts import from_all_hosts
from fedjax_ssp.simulate.layout import devices_of_this_host


def tables_to_share(config: Config, pace: Pace) -> dict[str, Path]:
    """Return each device's table, or nothing if there is one host or a host needs more than its own devices' rows."""
    keys = config.data
    needs_all = keys.test or keys.device_column or pace.needs_validation_set or config.eval.split == "validation"
    return {} if jax.process_count() == 1 or needs_all or declared_in(config) else device_tables(config)


def share_out(
    config: Config, files: dict[str, Path], pace: Pace, code: UserCode, saved: Encoding | None
) -> tuple[Federation, Dataset]:
    """Read this host's tables, agree on the encoding, and return the federation with a stand-in for the data set."""
    names = list(files)
    fleet, _ = make_fleet(config, names, config.data.source)
    config = resolve(config, pace, len(names), is_table=True)
    for_one_file = with_keys(config, {"runtime.sites": []})
    own: dict[int, DeviceFile] = {}
    disclosed: dict[str, Any] = {}
    for device in sorted(devices_of_this_host(fleet.step_times()).tolist()):
        try:
            path = str(files[names[device]])
            own[device] = DeviceFile(for_one_file, path, device, code.has_loss(config), saved, fewest=1)
            disclosed[names[device]] = json.dumps(
                own[device].summary()._replace(digest=file_digest(files[names[device]]))
            )
        except InputError as error:
            disclosed[names[device]] = {"error": str(error)}
    disclosed = _all_gather(disclosed)
    if errors := [disclosed[name]["error"] for name in names if isinstance(disclosed[name], dict)]:
        raise InputError(errors[0])
    summaries = {str(files[name]): read_summary(disclosed[name]) for name in names}
    stand_in, blank = fitted(
        partial(agree, summaries, config.data, None), config, code, saved.fields() if saved else {}
    )
    data = _with_examples(blank, own, names, validates=bool(config.data.validation_share))
    federation = Federation(config, names, fleet, data, idle_data_keys=idle_data_keys(config, stand_in))
    return federation, replace(stand_in, files=replace(stand_in.files, digests=stand_in.files.stand_in_for))


def _with_examples(
    blank: FederatedData, own: dict[int, DeviceFile], names: list[str], validates: bool
) -> FederatedData:
    """Fill the blank data with this host's training rows, and with every host's test and validation rows."""
    parts = {device: file.encoded(blank.encoding) for device, file in own.items()}
    by_use = {"test": {names[device]: part.evaluated for device, part in parts.items()}}
    if validates:
        by_use["validation"] = {names[device]: part.validation for device, part in parts.items()}
    held_out = {use: _of_all_hosts(own_parts, names, f"data.{use}_share") for use, own_parts in by_use.items()}
    first = names.index(min(names))  # it has the rows on which one host would probe a model
    probe = _all_gather({"": list(own[first].first_rows(blank.encoding, PROBE_EXAMPLES)[:2])} if first in own else {})[
        ""
    ]
    x = np.concatenate([probe[0], *(part.training.x for part in parts.values())])
    y = np.concatenate([probe[1], *(part.training.y for part in parts.values())])
    is_own = np.repeat(np.isin(np.arange(len(names)), list(own)), blank.sizes)
    rows = np.where(is_own, len(probe[1]) + np.cumsum(is_own) - 1, len(x))
    return replace(blank, x=x, y=y, rows=rows, test=held_out["test"], validation=held_out.get("validation"))


def _of_all_hosts(own: dict[str, Any], names: list[str], key: str) -> Examples:
    """Return one split's examples from every device, in the order of `names`."""
    shared = _all_gather({name: list(examples[:2]) for name, examples in own.items()})
    x = np.concatenate([shared[name][0] for name in names])
    y = np.concatenate([shared[name][1] for name in names])
    if not len(y):
        raise InputError(f"{key}: no device has an example to spare")
    return Examples(x, y, np.repeat(np.arange(len(names)), [len(shared[name][1]) for name in names]))


def _all_gather(own: dict[str, Any]) -> dict[str, Any]:
    """Return the union of every host's dict."""
    messages = from_all_hosts(serialization.msgpack_serialize(own))
    return {name: value for message in messages for name, value in serialization.msgpack_restore(message).items()}
